"""Saves the matmuls' 16-bit operands and results, and recomputes the cheap work between them.

    h = gelu(norm(x) @ w)  # Keeps two 16-bit arrays, where JAX would keep several in float32.

Each run of equations that has a cast or a rewrite in it goes under a checkpoint. An operation can
override its policy for one value: `mark(x, SAVED)` saves it, and `recomputed_cast` does not.
`_graph/remat.py` is the mechanism.

Conditions: the equations have no effects, and no checkpoint, name or derivative rule of the user's.
No value changes.

Gain: the backward pass keeps about what a hand cast's does. The other choices of what to save build
on this one, and are off without it.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray

from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32
from jmp_scaling._formats.storage import Bits, Int8Blocks
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._graph.linearization import Form, Kept, Linearization
from jmp_scaling._graph.min_cut import cheapest_cut
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.gradient_hints import GRADIENT_HINT
from jmp_scaling._jax.markers import RECOMPUTED_CAST, keep_nothing
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Params
from jmp_scaling._jax.versions import opened
from jmp_scaling._roles.tolerance import COMPARISONS, Need, Origin, Origins, find_needs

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

    def __call__(self, name: str, operands: Sequence[ShapedArray], params: Params) -> bool:
        if name == Op.REDUCE_SUM:
            # XLA fuses a sum along rows, as in RMSNorm, into the kernel that uses it. Any other
            # sum, as in BatchNorm, would need another pass over memory.
            return tuple(params["axes"]) != (operands[0].ndim - 1,)
        if name == Op.CHECKPOINT_NAME:  # The FP8 dot names its operands.
            return not self.recompute
        if name == Op.CONVERT:
            is_narrowing = params["new_dtype"].itemsize < min(operands[0].dtype.itemsize, 4)
            return is_narrowing and not self.recompute
        if name in COMPARISONS and _compares_with_a_statistic(*operands):
            return True
        return name not in CHEAP and name not in (RECOMPUTED_CAST, GRADIENT_HINT)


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


# Below this many elements, a value is not worth the kernels that pack it.
_FEWEST_TO_PACK = 1024


class Operand(NamedTuple):
    """An argument of some equations. It `is_resident` if it stays in memory in any case."""

    origin: Origin
    is_resident: bool


def in_int8(operands: Sequence[Operand], whole: Linearization) -> dict[Atom, Kept]:
    """Chooses the fewest bytes from which cheap operations can recompute what the gradient reads.

    A value counts as int8 if the gradient tolerates that. In a transformer this keeps the input of
    each norm and of each activation function in int8, and the attention's operands as they are.
    `_roles/tolerance.py` says which values may be rounded.
    """
    body, frame = opened(whole.jaxpr), Frame(whole.jaxpr)
    tangents = [Origin()] * (len(body.invars) - len(operands))
    origins = Origins(frame, [*(x.origin for x in operands), *tangents])
    given = zip(body.invars, operands, strict=False)
    resident = {*body.constvars, *(v for v, x in given if x.is_resident)}

    def origin(v: Atom) -> Origin:
        return origins.of(frame, frame.graph.values([v]))[0]

    candidates, made_from = dict.fromkeys(whole.residuals), dict[Atom, list[Atom]]()
    for eqn in reversed(body.eqns):
        results = [v for v in eqn.outvars if v in candidates]
        if results and _may_recompute(eqn, all(origin(v).is_weight for v in results)):
            made_from |= dict.fromkeys(results, variables(eqn.invars))
            candidates |= dict.fromkeys(variables(eqn.invars))
    needs = find_needs(whole, frame, origins, made_from)
    forms = {
        v: None if v in resident else _compact_form(v.aval, origin(v), need)
        for v, need in zip(candidates, needs.of(frame, frame.graph.values(candidates)), strict=True)
    }

    def size(v: Atom) -> float:
        each = form.bytes_per_value if (form := forms[v]) else v.aval.dtype.itemsize
        return 0 if v in resident else each * traits.rough_size(v.aval.shape)

    def how_to_keep(v: Atom) -> Kept:
        if not jnp.issubdtype(v.aval.dtype, jnp.generic):  # A random key.
            return Kept(None, behind_barrier=False, on_demand=False)
        # If both passes share the narrow copy of a sharded weight, it is gathered only once.
        is_shared = origin(v).is_weight and v.aval.dtype.itemsize < 4 and v not in body.invars
        is_large = traits.rough_size(v.aval.shape) >= _FEWEST_TO_PACK and not origin(v).is_weight
        return Kept(forms[v], behind_barrier=not is_shared, on_demand=is_large)

    kept = cheapest_cut({v: size(v) for v in candidates}, made_from, whole.residuals)
    return {v: how_to_keep(v) for v in kept}


def _may_recompute(eqn: Eqn, of_weights: bool) -> bool:
    """Whether `in_int8` may recompute an equation. Of weights it keeps what `SavePolicy` does."""
    if op(eqn) == Op.CUSTOM_JVP:
        return calls.plain_rule_name(eqn) is not None
    if op(eqn) == "reduce_precision":  # JAX puts one on each value that a checkpoint saves.
        return not of_weights
    if op(eqn) in COMPARISONS and not of_weights:  # Rounding would flip a ReLU's mask.
        return False
    if op(eqn) == Op.CONVERT and eqn.outvars[0].aval.dtype.itemsize == 1:
        return False
    return op(eqn) in CHEAP or op(eqn) in (RECOMPUTED_CAST, GRADIENT_HINT)


def _compact_form(aval: ShapedArray, origin: Origin, need: Need) -> Form | None:
    if traits.rough_size(aval.shape) < _FEWEST_TO_PACK:
        return None
    if aval.dtype == bool:
        return Bits.fitting(aval)
    if aval.dtype not in (FLOAT32, BFLOAT16, FLOAT16) or aval.weak_type:
        return None
    if origin.is_weight or not origin.has_even_range or need & ~Need.OWN_CHANNELS:
        return None
    axis = aval.ndim - (2 if need else 1)
    return Int8Blocks.fitting(aval, axis) if axis >= 0 else None
