"""Transposing, reshaping, slicing and indexing an array that exists only as its parts.

A part has one axis for each axis of the whole array, and perhaps more after them. Along each, it
has the whole's size, or size 1 if it is shared, or one entry for each block. For a 64 x 32 matrix:

    quantized       values (64, 32), and scales (64, 1) or (64, 2)
    low-rank        factors (64, 1, rank) and (1, 32, rank)
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._base.axes import vary
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Shape

SLICES = frozenset({Op.SLICE, Op.DYNAMIC_SLICE, "split", "unstack"})
_IDENTITIES = frozenset({Op.STOP_GRADIENT, Op.VARY, "copy"})


def is_move(eqn: Eqn) -> bool:
    """Whether `moved` may be able to apply an equation to the parts of its first operand."""
    if op(eqn) == Op.RESHAPE:
        return len(eqn.invars) == 1 and not eqn.params["dimensions"]
    if op(eqn) in (*SLICES, *_IDENTITIES, Op.TRANSPOSE):
        return True
    return traits.only_adds_or_drops_unit_axes(eqn)


def moved(eqn: Eqn, part: Array, indices: Sequence[Array]) -> Sequence[Array] | None:
    """Returns a part of each of a move's results, or None if the results have no such part.

    `indices` are the equation's other operands.
    """
    shape, results = eqn.invars[0].aval.shape, [v.aval.shape for v in eqn.outvars]
    if op(eqn) == Op.VARY:
        return [vary(part, eqn.params["axes"])]
    if op(eqn) in _IDENTITIES:
        return calls.bind(eqn, [part])
    if op(eqn) == Op.TRANSPOSE:
        return [part.transpose(*traits.permutation(eqn), *range(len(shape), part.ndim))]
    if part.shape == shape:
        return calls.bind_varying_alike(eqn, [part, *indices])
    if _is_sharded(part):
        return None
    if op(eqn) not in SLICES:
        new = _reshaped(part.shape, shape, results[0])
        return None if new is None else [part.reshape(new)]
    if op(eqn) in (Op.SLICE, Op.DYNAMIC_SLICE):
        axes = [i for i, size in enumerate(shape) if size != results[0][i]]
    else:
        axes = [eqn.params["axis"]]
    if any(part.shape[i] not in (1, shape[i]) for i in axes):  # The slice could cut a block.
        return None
    return _sliced(eqn, part, indices, [i for i in axes if part.shape[i] != 1])


def _sliced(eqn: Eqn, part: Array, indices: Sequence[Array], axes: list[int]) -> Sequence[Array]:
    """Applies a slicing equation along `axes` alone."""
    params = eqn.params
    if op(eqn) == "split":
        return lax.split(part, params["sizes"], axes[0]) if axes else [part] * len(eqn.outvars)
    if op(eqn) == "unstack":
        layers = jnp.unstack(part, axis=params["axis"])
        return layers if axes else layers * len(eqn.outvars)
    for i in axes:
        if op(eqn) == Op.DYNAMIC_SLICE:
            size = params["slice_sizes"][i]
            part = lax.dynamic_slice_in_dim(part, indices[i], size, i, allow_negative_indices=False)
        else:
            stride = params["strides"][i] if params["strides"] else 1
            start, stop = params["start_indices"][i], params["limit_indices"][i]
            part = lax.slice_in_dim(part, start, stop, stride, i)
    return [part]


def _reshaped(part: Shape, old: Shape, new: Shape) -> Shape | None:
    """Returns a part's shape after the whole is reshaped, or None if that mixes unlike axes."""
    if not all(isinstance(size, int) and size for size in (*old, *new)):
        return None
    # An axis belongs to the group that ends where both shapes have covered as many elements.
    ends = [list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (old, new)]
    result, start = [1] * len(new), 1
    for end in sorted(set(ends[0]) & set(ends[1])):
        before, after = (
            [i for i, size in enumerate(shape) if size > 1 and start < covered[i] <= end]
            for shape, covered in zip((old, new), ends, strict=True)
        )
        size = math.prod(part[i] for i in before)
        if len(before) == len(after) == 1:
            result[after[0]] = size
        elif size == end // start:
            result = [new[i] if i in after else n for i, n in enumerate(result)]
        elif size != 1:
            return None
        start = end
    return (*result, *part[len(old) :])


def has_layers(part: Array, count: int) -> bool:
    """Whether each index of the whole's first axis, of size `count`, has a slice of this part."""
    return part.shape[0] in (1, count)


def by_layer(part: Array, count: int) -> Array:
    """Repeats a part that the layers share, so that a scan can slice it."""
    return part if part.shape[0] == count else jnp.broadcast_to(part, (count, *part.shape[1:]))


def is_lookup(eqn: Eqn, may_be_sharded: bool = False) -> bool:
    """Whether an equation is `table[ids]`. By default, neither may have an explicit sharding."""
    if op(eqn) != Op.GATHER:
        return False
    if not may_be_sharded and any(any(v.aval.sharding.spec) for v in eqn.invars):
        return False
    table, ids = (v.aval for v in eqn.invars)
    rows = lax.GatherDimensionNumbers(
        tuple(range(ids.ndim - 1, ids.ndim + table.ndim - 2)), (0,), (0,)
    )
    is_whole = tuple(eqn.params["slice_sizes"]) == (1, *table.shape[1:])
    return is_whole and eqn.params["dimension_numbers"] == rows


def looked_up(part: Array, count: int, ids: Array) -> Array:
    """Returns a part of a lookup in `count` rows. An id out of range gets the nearest row."""
    if part.shape[0] != count:
        return part.reshape(*[1] * (ids.ndim - 1), *part.shape[1:])
    return part.at[ids[..., 0]].get(mode="clip", wrap_negative_indices=False)


def _is_sharded(x: Array) -> bool:
    return any(jax.typeof(x).sharding.spec)
