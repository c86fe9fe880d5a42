"""What kinds of operations there are: cheap ones, pure ones, and those that only rearrange."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jmp_scaling._jax import calls
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.versions import opened

UNKEPT_CAST = "unkept_cast"  # A primitive of ours.
# `lt` is missing on purpose: it ends a Bernoulli draw, and a dropout mask is smaller than the
# random bits behind it.
CHEAP = frozenset(
    """
    abs add add_any and broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dynamic_slice eq erf erfc exp exp2 expm1 gather ge gt integer_pow iota
    is_finite le log log1p logistic max min mul ne neg not one_minus_square or pad pow pvary
    reshape reshard rev rsqrt select_n sharding_constraint sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh tile transpose unstack
    """.split()
)

# These only say where a value lies.
PLACEMENTS = frozenset({"sharding_constraint", "reshard", "pvary", "copy"})
# These move the values of their first operand, and use none of them twice.
REARRANGEMENTS = PLACEMENTS | frozenset(
    """
    all_gather dynamic_slice reshape rev slice split squeeze stop_gradient transpose unstack
    """.split()
)
ELEMENTWISE = PLACEMENTS | frozenset(
    """
    abs add add_any and atan clamp convert_element_type cos div eq erf erfc exp exp2 expm1 floor ge
    gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow reduce_precision
    rem round rsqrt select_n sign sin sqrt square stop_gradient sub tanh xor
    """.split()
)
REDUCTIONS = frozenset(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split()
)
ALONG_ONE_AXIS = frozenset("cumlogsumexp cummax cummin cumprod cumsum sort top_k".split())
EXPONENTIALS = frozenset({"exp", "exp2", "sinh", "cosh", "cumlogsumexp"})
ORDERINGS = frozenset({"sort", "top_k", "approx_top_k", "argmax", "argmin"})
PERIODIC = frozenset({"sin", "cos", "tan", "rem", "floor", "ceil", "round"})
MAKE_RANDOM_BITS = frozenset({"random_wrap", "random_seed", "random_fold_in", "threefry2x32"})
# What may stand between a softmax and the matmul that reads its weights: layout and dropout.
WEIGHT_PRESERVING = frozenset(
    {
        Op.TRANSPOSE,
        Op.RESHAPE,
        Op.SQUEEZE,
        Op.BROADCAST,
        Op.CONVERT,
        Op.SELECT,
        Op.MULTIPLY,
        Op.DIVIDE,
    }
)


def is_cheap(primitive: Any, avals: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether computing it again costs less than keeping it, as a checkpoint policy is asked."""
    if primitive.name == Op.REDUCE_SUM:
        # XLA fuses a sum along rows, as in LayerNorm, into the pass that uses it. Any other sum, as
        # in BatchNorm, would take a pass of its own.
        return tuple(params["axes"]) == (avals[0].ndim - 1,)
    return primitive.name in CHEAP or primitive.name == UNKEPT_CAST


def is_narrowing(primitive: Any, avals: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether it is a cast to fewer bits, and to fewer than 32."""
    limit = min(avals[0].dtype.itemsize, 4) if primitive.name == Op.CONVERT else 0
    return bool(limit) and params["new_dtype"].itemsize < limit


def is_checkpoint_name(primitive: Any) -> bool:
    return primitive.name == Op.CHECKPOINT_NAME


def can_checkpoint(eqn: Eqn) -> bool:
    """Whether a checkpoint of ours around an equation would change nothing but what is kept.

    Effects must happen once, and a user's checkpoints, names and derivative rules already say what
    to keep. Loops and branches get checkpoints inside their bodies instead.
    """
    if eqn.effects or op(eqn) in (Op.CHECKPOINT_NAME, Op.CUSTOM_VJP_TANGENT):
        return False
    if has_partial_sums(eqn):
        return False
    if op(eqn) == Op.JIT or calls.plain_rule_name(eqn):
        return all(map(can_checkpoint, opened(calls.bodies(eqn)[0].jaxpr).eqns))
    return not calls.inner_jaxprs(eqn) or op(eqn).startswith(("scatter", "reduce"))


def has_partial_sums(eqn: Eqn) -> bool:
    """Whether a value has a `reduced` or `unreduced` sharding. Our primitives take neither."""
    shardings = (getattr(v.aval, "sharding", None) for v in (*eqn.invars, *eqn.outvars))
    return any(s is not None and (s.spec.reduced or s.spec.unreduced) for s in shardings)


def main_operands(eqn: Eqn) -> list[int] | None:
    """The operands that an ordinary operation's result is a rearranged or rescaled copy of.

    None if the result is something new.
    """
    if op(eqn) == Op.GATHER:  # Picking whole matrices keeps a weight. Picking rows is an embedding.
        return [0] if sum(size != 1 for size in eqn.params["slice_sizes"]) > 1 else None
    if op(eqn) == Op.DYNAMIC_SLICE:
        return [0]
    if op(eqn) == Op.DYNAMIC_UPDATE_SLICE:  # A cache that has taken in new keys is no weight.
        return [0, 1]
    if op(eqn) == Op.SCATTER:
        return [0, 2]
    avals = dict(enumerate(v.aval for v in eqn.invars))
    if op(eqn) == Op.CONCATENATE:
        return list(avals)
    # A gain, a bias or a mask does not change whose values these are.
    avals = {i: a for i, a in avals.items() if getattr(a, "dtype", None) != jnp.bool_} or avals
    largest = max((rough_size(getattr(a, "shape", ())) for a in avals.values()), default=0)
    return [i for i, a in avals.items() if rough_size(getattr(a, "shape", ())) == largest]


def rough_size(shape: Sequence[Any]) -> int:
    """The number of values. A symbolic dimension is a batch or a length, and counts as large."""
    return math.prod(d if isinstance(d, int) else 2**20 for d in shape)


def reduced_axes(eqn: Eqn) -> tuple[int, ...]:
    return tuple(eqn.params["axes"])


def permutation(transpose: Eqn) -> list[int]:
    return list(transpose.params["permutation"])


def only_adds_or_drops_unit_axes(eqn: Eqn) -> bool:
    if op(eqn) not in (Op.BROADCAST, Op.RESHAPE, Op.SQUEEZE) or len(eqn.invars) != 1:
        return False
    order = eqn.params.get("broadcast_dimensions", ())
    if list(order) != sorted(order) or (op(eqn) == Op.RESHAPE and eqn.params["dimensions"]):
        return False
    before, after = ([n for n in v.aval.shape if n != 1] for v in (*eqn.invars, *eqn.outvars))
    return before == after
