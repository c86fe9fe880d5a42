"""Einsum-like labels for the axes of each primitive whose action on rows we know.

`_graph/indexing.py` has those of the primitives that a rewrite can also run on a block. This file
adds the ones that are only analyzed. A primitive with no labels may join rows in any way.
"""

from collections.abc import Callable, Collection
from typing import TypeAlias

from jmp_scaling._graph import indexing
from jmp_scaling._graph.indexing import Labels
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn

_Found: TypeAlias = tuple[list[Labels], list[Labels]]  # Of each operand, and of each result.

# Between devices, each element meets the one at its own place, which is of the same slice.
ACROSS_DEVICES = frozenset({"psum", "psum_invariant", "pmax", "pmin"})
# Their operands and results share their leading axes. A key's words or a draw's axes may follow.
_ELEMENTWISE = ACROSS_DEVICES | frozenset(
    """
    acos acosh asin asinh atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clz
    complex conj cosh cospi digamma eq_to erf_inv fma igamma igammac imag le_to lgamma log2 lt_to
    mark mulhi name nextafter one_minus_square pbroadcast polygamma population_count ppermute
    random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap
    random_wrap real recomputed_cast regularized_incomplete_beta shift_left shift_right_arithmetic
    shift_right_logical sinh sinpi tan threefry2x32 zeta
    """.split()
)
# Result `i` is operand `i`.
IDENTITIES = frozenset(
    {"optimization_barrier", "barrier_except_on_tpu", "device_put", "layout_constraint"}
)
_MATRIX_FUNCTIONS = frozenset(
    """
    cholesky eig eigh geqrf householder_product lu lu_pivots_to_permutation qr svd
    """.split()
)
_POOLS = frozenset({"reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"})


def labels_of(eqn: Eqn) -> _Found | None:
    """Returns the labels of each operand and of each result, or None for an unknown primitive."""
    name, params = op(eqn), eqn.params
    if known := indexing.labels(eqn):
        return known[0], [known[1]] * len(eqn.outvars)
    if rule := _RULES.get(name):
        return rule(eqn)
    if name in ACROSS_DEVICES and (summed := positional_axes(eqn)):
        return _without(eqn, summed)
    if name in _ELEMENTWISE:
        return _all_but(eqn, ())
    if name in _MATRIX_FUNCTIONS:
        first = len(_shapes(eqn)[0]) - (1 if name == "lu_pivots_to_permutation" else 2)
        return _all_but(eqn, range(first, first + 2))
    if name in _POOLS:
        sizes = zip(params["window_dimensions"], _shapes(eqn)[0], _shapes(eqn)[-1], strict=True)
        return _all_but(eqn, [i for i, (window, a, b) in enumerate(sizes) if window > 1 or a != b])
    return _scatter(eqn) if name.startswith(Op.SCATTER) else None


def positional_axes(collective: Eqn) -> list[int]:
    """Returns the axes of its operand that a collective reduces, as `vmap(axis_name=)` has it."""
    return [axis for axis in collective.params["axes"] if isinstance(axis, int)]


def _shapes(eqn: Eqn) -> list[tuple[int, ...]]:
    return [getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)]


def _all_but(eqn: Eqn, mixed: Collection[int]) -> _Found:
    """Labels each axis by its number, except those along which the primitive works."""
    found = [tuple(None if i in mixed else i for i in range(len(s))) for s in _shapes(eqn)]
    return found[: len(eqn.invars)], found[len(eqn.invars) :]


def _without(eqn: Eqn, reduced: Collection[int]) -> _Found:
    operands, _ = _all_but(eqn, ())
    return operands, [tuple(i for i in operands[0] if i not in reduced)] * len(eqn.outvars)


def _part_of_first(eqn: Eqn, part: int) -> _Found:
    """For a primitive that reads or writes a part of its first operand."""
    whole, small = _shapes(eqn)[0], _shapes(eqn)[part]
    return _all_but(eqn, [axis for axis, size in enumerate(whole) if size != small[axis]])


def _convolution(eqn: Eqn) -> _Found:
    numbers, shapes = eqn.params["dimension_numbers"], _shapes(eqn)
    lhs, rhs, out = ([None] * len(shape) for shape in shapes)
    found: list[list[int | None]] = [list(lhs), list(rhs), list(out)]
    if eqn.params["batch_group_count"] == 1:
        found[0][numbers.lhs_spec[0]] = found[2][numbers.out_spec[0]] = 0
    return [tuple(found[0]), tuple(found[1])], [tuple(found[2])]


def _ragged_dot(eqn: Eqn) -> _Found | None:
    """Each row meets the matrix of its group. The sizes of the groups have their own rule."""
    is_plain = [len(shape) for shape in _shapes(eqn)] == [2, 3, 1, 2]
    is_by_rows = tuple(eqn.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions) == (0,)
    return ([(0, None), (None,) * 3, (None,)], [(0, None)]) if is_plain and is_by_rows else None


def _scatter(eqn: Eqn) -> _Found:
    """A scatter is the transpose of a gather, whose result has the axes of the updates."""
    base, _, updates, _ = _shapes(eqn)
    numbers = indexing.gather_numbers(eqn)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = (updates[axis] for axis in numbers.offset_dims)
    sizes = [1 if axis in dropped else next(windows) for axis in range(len(base))]
    (of_base, of_indices), of_updates = indexing.gather_labels(numbers, base, sizes, len(updates))
    return [of_base, of_indices, of_updates], [of_base]


def _all_gather(eqn: Eqn) -> _Found | None:
    return _all_but(eqn, [eqn.params["all_gather_dimension"]]) if eqn.params["tiled"] else None


def _only_the_first_axis(eqn: Eqn) -> _Found:
    return _all_but(eqn, range(1, max(map(len, _shapes(eqn)))))


def _triangular_solve(eqn: Eqn) -> _Found:
    """Each right-hand side is solved on its own."""
    batch = tuple(range(rank := len(_shapes(eqn)[0]) - 2))
    sides = (*batch, None, rank) if eqn.params["left_side"] else (*batch, rank, None)
    return [(*batch, None, None), sides], [sides]


def _fft(eqn: Eqn) -> _Found:
    rank = len(_shapes(eqn)[0])
    return _all_but(eqn, range(rank - len(eqn.params["fft_lengths"]), rank))


def _stacking(eqn: Eqn) -> _Found:
    """For `stack` and `unstack`. The larger side has one more axis, which the other lacks."""
    axis, rank = eqn.params["axis"], max(map(len, _shapes(eqn)))
    whole, item = (*range(axis), None, *range(axis, rank - 1)), tuple(range(rank - 1))
    found = [whole if len(shape) == rank else item for shape in _shapes(eqn)]
    return found[: len(eqn.invars)], found[len(eqn.invars) :]


_RULES: dict[str, Callable[[Eqn], _Found | None]] = {
    Op.CONVOLUTION: _convolution,
    Op.RAGGED_DOT: _ragged_dot,
    Op.DYNAMIC_SLICE: lambda eqn: _part_of_first(eqn, -1),
    Op.DYNAMIC_UPDATE_SLICE: lambda eqn: _part_of_first(eqn, 1),
    "all_gather": _all_gather,
    "all_gather_invariant": _all_gather,
    "all_to_all": lambda eqn: _all_but(eqn, [eqn.params["split_axis"], eqn.params["concat_axis"]]),
    "approx_top_k": lambda eqn: _part_of_first(eqn, -1),
    "dot_product_attention_fwd_wrapper": _only_the_first_axis,  # cuDNN's.
    "fft": _fft,
    "reduce": lambda eqn: _without(eqn, eqn.params["dimensions"]),
    "reduce_scatter": lambda eqn: _all_but(eqn, [eqn.params["scatter_dimension"]]),
    "rev": lambda eqn: _all_but(eqn, eqn.params["dimensions"]),
    "split": lambda eqn: _all_but(eqn, [eqn.params["axis"]]),
    "stack": _stacking,
    "tile": lambda eqn: _part_of_first(eqn, -1),
    "triangular_solve": _triangular_solve,
    "unstack": _stacking,
}
