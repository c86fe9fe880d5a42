"""Saves the matmuls' 16-bit operands and results, and recomputes the cheap work between them.

    h = gelu(norm(x) @ w)  # Keeps two 16-bit arrays, where JAX would keep several in float32.

Each run of equations that has a cast or a rewrite in it goes under a checkpoint. An operation can
override its policy for one value: `mark(x, SAVED)` saves it, and `recomputed_cast` does not.
`_graph/remat.py` is the mechanism, or under `jax_remat3` `linearization.py`.

Conditions: the equations have no effects, and no checkpoint, name or derivative rule of the user's.
No value changes.

Gain: the backward pass keeps about what a hand cast's does. The other choices of what to save build
on this one, and are off without it. "int8_activations" takes the place of the checkpoints.
"""

import dataclasses
from collections.abc import Container, Sequence

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jmp_scaling._graph import remat
from jmp_scaling._graph.graph import walk
from jmp_scaling._jax import calls, traits, versions
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.markers import RECOMPUTED_CAST, keep_nothing
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Params, Shape
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.memory.linearization import Kept, Linearization, keeping

# `lt` is missing on purpose: it ends a Bernoulli draw, and a dropout mask is smaller than the
# random bits that it is made from.
CHEAP = frozenset(
    """
    abs add add_any and broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dynamic_slice eq erf erfc exp exp2 expm1 gather ge gt integer_pow iota
    is_finite le log log1p logistic max min mul ne neg not one_minus_square or pad pow pvary
    reshape reshard rev rsqrt select_n sharding_constraint sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh tile transpose unstack
    """.split()
)


@dataclasses.dataclass(frozen=True)
class SavePolicy:
    """Says whether to save a primitive's results for the backward pass, or to recompute them.

    Attributes:
        recompute: Whether the matmuls' narrow operands are recomputed too.
    """

    recompute: bool

    def __call__(self, primitive: core.Primitive, *operands: ShapedArray, **params: object) -> bool:
        return self.keeps(primitive.name, operands, params)

    def keeps(self, name: str, operands: Sequence[ShapedArray], params: Params) -> bool:
        if name == Op.REDUCE_SUM:
            # XLA fuses a sum along rows, as in RMSNorm, into the kernel that uses it. Any other
            # sum, as in BatchNorm, would need another pass over memory.
            return tuple(params["axes"]) != (operands[0].ndim - 1,)
        if name == Op.CHECKPOINT_NAME:  # The FP8 dot names its operands.
            return not self.recompute
        if name == Op.CONVERT:
            is_narrowing = params["new_dtype"].itemsize < min(operands[0].dtype.itemsize, 4)
            return is_narrowing and not self.recompute
        if name in traits.COMPARISONS and _compares_with_a_statistic(*operands):
            return True
        return name not in CHEAP and name != RECOMPUTED_CAST


def checkpoint(
    fn: FlatFunction, args: Sequence[Array], saves: SavePolicy, shared: Container[Shape]
) -> Sequence[Array]:
    """Returns `fn(*args)`, whose backward pass recomputes every value that is not saved.

    `shared` has the shapes of the narrow values, such as copies of weights, that XLA must know to
    be the same in both passes.
    """

    def hides(aval: ShapedArray) -> bool:
        return aval.dtype.itemsize >= 4 or aval.shape not in shared

    def by_policy(whole: Linearization) -> dict[Atom, Kept]:
        eqns = opened(whole.jaxpr).eqns
        cheap = [e for e in eqns if not saves.keeps(op(e), [v.aval for v in e.invars], e.params)]
        operands = {v: variables(eqn.invars) for eqn in cheap for v in eqn.outvars}
        needed = walk(whole.residuals, lambda v: operands.get(v, ()))
        return {v: Kept(None, hides(v.aval), on_demand=False) for v in needed if v not in operands}

    if versions.checkpoint_policies_see_primitives():
        return remat.checkpoint(fn, args, saves, hides)
    return keeping(fn, args, by_policy)  # `jax_remat3` would ignore the policy.


def _compares_with_a_statistic(a: ShapedArray, b: ShapedArray) -> bool:
    """Whether a comparison may be `x == x.max(-1, keepdims=True)`, as in a maximum's derivative.

    The maximum is saved. XLA may fuse a recomputed `x` differently, which changes its last bit. No
    element would then equal the maximum, and the gradient would be 0 / 0.
    """
    return jnp.issubdtype(a.dtype, jnp.floating) and a.ndim == b.ndim and a.shape != b.shape


def applies_inside(call: Eqn) -> bool:
    """Whether we decide what the bodies of a call save.

    In a checkpoint or a custom rule the user has decided. A while loop has no backward pass.
    """
    if calls.checkpoint_policy(call) is keep_nothing:
        return True
    return op(call) not in (Op.CHECKPOINT, Op.WHILE) and not calls.has_user_rule(call)


def can_checkpoint(eqn: Eqn) -> bool:
    """Whether our checkpoint around an equation would change nothing but what is saved.

    Effects must happen once, and a user's checkpoints, names and derivative rules already say what
    to save. Loops and branches get checkpoints inside their bodies instead.
    """
    if eqn.effects or op(eqn) in (Op.CHECKPOINT_NAME, Op.CUSTOM_VJP_TANGENT):
        return False
    if traits.has_partial_sums(eqn):
        return False
    if op(eqn) == Op.JIT or calls.plain_rule_name(eqn):
        return all(map(can_checkpoint, opened(calls.bodies(eqn)[0].jaxpr).eqns))
    return not calls.inner_jaxprs(eqn) or op(eqn).startswith(("scatter", "reduce"))
