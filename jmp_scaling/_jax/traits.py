"""Groups of primitives that behave alike, and small questions about one equation."""

import math
from collections.abc import Collection, Iterable

import jax.numpy as jnp

from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn

_POWERS = {"mul": (1, 1), "div": (1, -1), "square": (2,), "sqrt": (0.5,), "rsqrt": (-0.5,)}
# These change only where a value is stored.
PLACEMENTS = frozenset({"sharding_constraint", "reshard", "pvary", "copy"})
# These move the elements of their first operand, and use no element twice.
REARRANGEMENTS = PLACEMENTS | frozenset(
    """
    all_gather dynamic_slice reshape rev slice split squeeze stop_gradient transpose unstack
    """.split()
)

# These reorder the axes of their operand, or repeat it along new ones.
LAYOUT = PLACEMENTS | {Op.BROADCAST, Op.RESHAPE, Op.SQUEEZE, Op.TRANSPOSE}
LAYOUT_OR_CAST = LAYOUT | {Op.CONVERT}
SUMS = frozenset({Op.ADD, Op.SUBTRACT, "add_any"})
# These are linear in all their operands together.
ADDITIVE = (
    REARRANGEMENTS
    | LAYOUT_OR_CAST
    | SUMS
    | frozenset("concatenate cumsum name neg pad psum psum_invariant reduce_sum stack".split())
)
# These are linear in the operands given here. Their other operands are indices or predicates.
SELECTIONS: dict[str, slice] = {
    Op.SELECT: slice(1, None),
    Op.GATHER: slice(1),
    Op.DYNAMIC_SLICE: slice(1),
    Op.DYNAMIC_UPDATE_SLICE: slice(2),
    Op.SCATTER: slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}
COLLECTIVES = frozenset({"all_gather", "psum", "psum_invariant"})
INEQUALITIES = frozenset({"lt", "le", "gt", "ge"})
COMPARISONS = INEQUALITIES | {Op.EQUAL, Op.NOT_EQUAL}
RANDOM_DRAWS = frozenset({"random_bits", "random_split", "random_fold_in"})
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
# These scale, mask, cast or repeat the elements of an operand.
RESCALINGS = frozenset({Op.MULTIPLY, Op.DIVIDE, Op.SELECT, Op.CONVERT, Op.BROADCAST})
# What may stand between a softmax and the matmul that reads its weights: layout and dropout.
WEIGHT_PRESERVING = RESCALINGS | {Op.TRANSPOSE, Op.RESHAPE, Op.SQUEEZE}


def is_linear(eqn: Eqn, operands: Collection[int]) -> bool:
    """Whether a primitive is linear in these operands together, apart from a term without them."""
    if op(eqn) in (Op.CONVERT, Op.DIVIDE):
        return set(operands) <= {0} and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
    if op(eqn) in (Op.MULTIPLY, Op.DOT):
        return len(operands) <= 1
    if op(eqn) in SELECTIONS:
        return set(operands) <= set(range(len(eqn.invars))[SELECTIONS[op(eqn)]])
    return op(eqn) in ADDITIVE


def has_partial_sums(eqn: Eqn) -> bool:
    """Whether a value has a `reduced` or `unreduced` sharding. Our primitives take neither."""
    shardings = (getattr(v.aval, "sharding", None) for v in (*eqn.invars, *eqn.outvars))
    return any(s is not None and (s.spec.reduced or s.spec.unreduced) for s in shardings)


def main_operands(eqn: Eqn) -> list[int] | None:
    """Returns the operands whose elements make up a primitive's result, such as `x` in `x * gain`.

    None if the result counts as a new array.
    """
    if op(eqn) == Op.GATHER:  # Picking whole matrices keeps a weight. Picking rows is an embedding.
        return [0] if sum(size != 1 for size in eqn.params["slice_sizes"]) > 1 else None
    if op(eqn) == Op.DYNAMIC_SLICE:
        return [0]
    if op(eqn) == Op.DYNAMIC_UPDATE_SLICE:  # A cache that receives new keys is no weight.
        return [0, 1]
    if op(eqn) == Op.SCATTER:
        return [0, 2]
    avals = dict(enumerate(v.aval for v in eqn.invars))
    if op(eqn) == Op.CONCATENATE:
        return list(avals)
    # A gain or a bias is smaller than the main operand, and a mask is boolean.
    avals = {i: a for i, a in avals.items() if getattr(a, "dtype", None) != jnp.bool_} or avals
    largest = max((rough_size(getattr(a, "shape", ())) for a in avals.values()), default=0)
    return [i for i, a in avals.items() if rough_size(getattr(a, "shape", ())) == largest]


def rough_size(shape: Iterable[object]) -> int:
    """Returns the number of elements. A symbolic dimension, such as a batch, counts as large."""
    return math.prod(d if isinstance(d, int) else 2**20 for d in shape)


def reduced_axes(eqn: Eqn) -> tuple[int, ...]:
    return tuple(eqn.params["axes"])


def operand_powers(eqn: Eqn) -> tuple[float, ...] | None:
    """Returns each operand's exponent, if a primitive is a product of powers of its operands."""
    if op(eqn) == "integer_pow":
        return (eqn.params["y"],)
    return _POWERS.get(op(eqn))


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
