"""Follows an axis through one equation, so that the equation can run on a slice of that axis.

For `y = x.T`, `forward` says that axis 0 of `x` is axis 1 of `y`, and `backward` says the reverse.
So some columns of `y` can be computed from as many rows of `x`, which is what `bind_part` does.
Most operations are described by einsum-like `labels`. Reshapes and slices have their own rules.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.tree import is_inexact
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.derivatives import with_cotangent_through
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Shape
from jmp_scaling._jax.versions import opened

# One label for each axis of an array. Axes with equal labels correspond, as in an einsum. None
# marks an axis that the operation needs whole, such as the one that `cumsum` runs along.
Labels: TypeAlias = tuple[int | None, ...]
# Elementwise functions with a custom derivative, by name. Their calls are traced for one shape, so
# a slice needs a new call.
_ACTIVATIONS: dict[str | None, Callable[..., jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": jnp.logaddexp,
}


class SubAxis(NamedTuple):
    """Where a logical axis, such as the rows of a matmul's result, lies in an array.

    A reshape may have merged it with other axes. After `[batch, rows, heads] -> [-1]`, the rows
    are `SubAxis(0, outer=batch, inner=heads)`. After `x[1:]`, they are `SubAxis(0, shift=-1)`.

    Attributes:
        axis: The axis of the array that holds the logical axis.
        outer: The total size of the axes that were merged in before the logical axis.
        inner: The total size of the axes that were merged in after it.
        shift: What to add to a logical position to get its index in this array.
    """

    axis: int
    outer: int = 1
    inner: int = 1
    shift: int = 0

    @property
    def is_merged(self) -> bool:
        return self.outer * self.inner > 1

    def length(self, shape: Sequence[int]) -> int:
        return shape[self.axis] // (self.outer * self.inner)

    def resized(self, shape: Sequence[int], length: int) -> Shape:
        """Returns `shape` with `length` positions along this sub-axis."""
        return (*shape[: self.axis], self.outer * length * self.inner, *shape[self.axis + 1 :])

    def unmerged(self, shape: Sequence[int]) -> Shape:
        """Returns `shape` with `axis` split in three: `outer`, this sub-axis and `inner`."""
        parts = self.outer, self.length(shape), self.inner
        return (*shape[: self.axis], *parts, *shape[self.axis + 1 :])


def is_understood(eqn: Eqn) -> bool:
    """Whether this module knows how the equation maps its operands' axes to its results'."""
    return op(eqn) == Op.RESHAPE or labels(eqn) is not None


def forward(eqn: Eqn, operand: int, sub: SubAxis) -> SubAxis | None:
    """Returns where a sub-axis of an operand lies in the results, or None if mixed or lost."""
    before, after = eqn.invars[operand].aval.shape, eqn.outvars[0].aval.shape
    if op(eqn) == Op.RESHAPE:
        return None if eqn.params["dimensions"] else _reshaped(sub, before, after)
    if op(eqn) == Op.SLICE and _is_contiguous(eqn, sub):
        return sub._replace(shift=sub.shift - eqn.params["start_indices"][sub.axis])
    if not (found := labels(eqn)) or (label := found[0][operand][sub.axis]) is None:
        return None
    return sub._replace(axis=found[1].index(label)) if label in found[1] else None


def backward(eqn: Eqn, sub: SubAxis) -> list[SubAxis | None] | None:
    """Returns where a sub-axis of the results lies in each operand.

    An entry is None for an operand that lacks the sub-axis or is broadcast along it. The whole
    result is None if a slice of the results cannot be computed from slices of the operands.
    """
    if op(eqn) == Op.RESHAPE:
        before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        source = None if eqn.params["dimensions"] else _reshaped(sub, after, before)
        return [source] if source else None
    if op(eqn) == Op.SLICE and _is_contiguous(eqn, sub):
        return [sub._replace(shift=sub.shift + eqn.params["start_indices"][sub.axis])]
    if not (found := labels(eqn)) or found[1][sub.axis] is None:
        return None
    return _with_label(eqn, found[0], found[1][sub.axis], sub)


def sideways(eqn: Eqn, operand: int, sub: SubAxis) -> list[SubAxis | None] | None:
    """Returns where a sub-axis of one operand lies in each operand, in `backward`'s format."""
    if not (found := labels(eqn)) or (label := found[0][operand][sub.axis]) is None:
        return [sub] if len(eqn.invars) == 1 and forward(eqn, 0, sub) else None
    return _with_label(eqn, found[0], label, sub)


def _with_label(
    eqn: Eqn, operands: list[Labels], label: int | None, sub: SubAxis
) -> list[SubAxis | None]:
    axes = [each.index(label) if label in each else None for each in operands]
    return [
        None if axis is None or v.aval.shape[axis] == 1 else sub._replace(axis=axis)
        for axis, v in zip(axes, eqn.invars, strict=True)
    ]


def _reshaped(sub: SubAxis, before: Sequence[int], after: Sequence[int]) -> SubAxis | None:
    """Returns where a sub-axis lies after a reshape, or None if the reshape splits it."""
    ahead, length = math.prod(before[: sub.axis]) * sub.outer, sub.length(before)
    for axis, size in enumerate(after):
        outer, rest = divmod(ahead, math.prod(after[:axis]))
        if outer and not rest and size % (outer * length) == 0:
            return SubAxis(axis, outer, size // (outer * length), sub.shift)
    return None


def _is_contiguous(eqn: Eqn, sub: SubAxis) -> bool:
    """Whether a slice takes a contiguous range of a sub-axis, which only shifts its positions."""
    strides = eqn.params["strides"]
    return not sub.is_merged and (strides is None or strides[sub.axis] == 1)


def labels(eqn: Eqn) -> tuple[list[Labels], Labels] | None:
    """Returns the labels of each operand and of the results, or None for an unknown operation."""
    name, params = op(eqn), eqn.params
    shapes = [getattr(v.aval, "shape", ()) for v in eqn.invars]
    if not eqn.outvars:
        return None
    out = tuple(range(len(getattr(eqn.outvars[0].aval, "shape", ()))))
    if name in traits.ELEMENTWISE or name == Op.IOTA or _is_activation(eqn):
        return [out if shape else () for shape in shapes], out
    if name == Op.BROADCAST:
        return [tuple(params["broadcast_dimensions"])], out
    if name == Op.TRANSPOSE:
        return [out], tuple(params["permutation"])
    if name in traits.REDUCTIONS or name == Op.SQUEEZE:
        gone, axes = params["dimensions" if name == Op.SQUEEZE else "axes"], range(len(shapes[0]))
        return [tuple(axes)], tuple(axis for axis in axes if axis not in gone)
    if name in traits.ALONG_ONE_AXIS or name in (Op.CONCATENATE, Op.SLICE, Op.PAD):
        untouched = tuple(None if axis in _touched_axes(eqn) else axis for axis in out)
        return [untouched if shape else () for shape in shapes], untouched
    if name == Op.DOT:
        operands, result = dot_labels(len(shapes[0]), len(shapes[1]), params["dimension_numbers"])
        return list(operands), result
    return _gather_labels(eqn) if name == Op.GATHER else None


def dot_labels(
    lhs_rank: int, rhs_rank: int, dimension_numbers: lax.DotDimensionNumbers
) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
    """Returns the einsum labels of a `dot_general`'s two operands and of its result."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimension_numbers
    paired = dict(zip([*rhs_sum, *rhs_batch], [*lhs_sum, *lhs_batch], strict=True))
    left = tuple(range(lhs_rank))
    right = tuple(paired.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
    return [left, right], (*lhs_batch, *(x for x in left + right if x not in paired.values()))


def _is_activation(eqn: Eqn) -> bool:
    """Whether the equation calls one of `_ACTIVATIONS`, and does nothing else."""
    same = all(v.aval.shape in ((), eqn.outvars[0].aval.shape) for v in eqn.invars)
    if calls.plain_rule_name(eqn) not in _ACTIVATIONS or not same:
        return False
    inside = opened(calls.bodies(eqn)[0].jaxpr).eqns
    return all(op(e) != Op.TRANSPOSE for e in inside)  # `vmap` may have added a transpose.


def _touched_axes(eqn: Eqn) -> list[int]:
    """Returns the axes that a slice, a pad, a concatenation or the like works along."""
    before, after, params = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape, eqn.params
    if op(eqn) == Op.SLICE:
        return [axis for axis, size in enumerate(before) if size != after[axis]]
    if op(eqn) == Op.PAD:
        return [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    axis = params["dimension"] if "dimension" in params else params.get("axis", -1)
    return [axis % len(before)]


def gather_numbers(eqn: Eqn) -> lax.GatherDimensionNumbers:
    """Returns a gather's dimension numbers, or for a scatter those of its transpose."""
    return lax.GatherDimensionNumbers(*eqn.params["dimension_numbers"])


def _gather_labels(eqn: Eqn) -> tuple[list[Labels], Labels]:
    shape, rank = eqn.invars[0].aval.shape, eqn.outvars[0].aval.ndim
    return gather_labels(gather_numbers(eqn), shape, eqn.params["slice_sizes"], rank)


def gather_labels(
    numbers: lax.GatherDimensionNumbers, shape: Shape, slice_sizes: Sequence[int], rank: int
) -> tuple[list[Labels], Labels]:
    """Returns the labels for a gather from an array of `shape`, whose result has `rank` axes."""
    out: list[int | None] = list(range(rank))
    of_indices = [axis for axis in out if axis not in numbers.offset_dims]
    of_operand: list[int | None] = [None] * len(shape)
    for axis, partner in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        of_operand[axis] = of_indices[partner]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    remaining = [axis for axis in range(len(shape)) if axis not in dropped]
    for axis, result in zip(remaining, numbers.offset_dims, strict=True):
        is_whole = slice_sizes[axis] == shape[axis]
        label = result if is_whole and axis not in numbers.start_index_map else None
        of_operand[axis] = out[result] = label
    return [tuple(of_operand), (*of_indices, None)], tuple(out)


def indexed_component(eqn: Eqn, sub: SubAxis) -> int | None:
    """Returns which component of a gather's indices selects along a sub-axis of its operand.

    That is 0 for the rows of `x[rows, labels]`. Returns None unless the equation gathers scalars
    and has no fill value for indices that are out of bounds.
    """
    if op(eqn) != Op.GATHER:
        return None
    numbers, fills = eqn.params["dimension_numbers"], lax.GatherScatterMode.FILL_OR_DROP
    if (
        numbers.offset_dims
        or sub.axis not in numbers.start_index_map
        or eqn.params["mode"] == fills
    ):
        return None
    return numbers.start_index_map.index(sub.axis)


def axis_of_one_pick(eqn: Eqn) -> int | None:
    """For a float32 gather of one element along an axis, as in `take_along_axis`, that axis."""
    operand = eqn.invars[0].aval if op(eqn) == Op.GATHER else None
    if operand is None or operand.dtype != jnp.float32:
        return None
    (of_operand, _), _ = _gather_labels(eqn)
    long = [axis for axis, size in enumerate(operand.shape) if size != 1]
    picked = [axis for axis in long if of_operand[axis] is None]
    kept = [label for axis in long if (label := of_operand[axis]) is not None]
    if len(picked) != 1 or kept != sorted(kept) or operand.shape[picked[0]] > 2**22:
        return None
    return (
        picked[0] if eqn.outvars[0].aval.size * operand.shape[picked[0]] == operand.size else None
    )


def with_bounds(gather: Eqn, indices: jax.Array, result: jax.Array) -> jax.Array:
    """Given a gather's result for clipped indices, treats those out of range as its mode says.

    By default JAX reads the nearest element for such an index, but drops its gradient.
    """
    params, shape = gather.params, gather.invars[0].aval.shape
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return result
    numbers, is_valid = params["dimension_numbers"], jnp.ones(indices.shape[:-1], bool)
    for component, axis in enumerate(numbers.start_index_map):
        last = min(shape[axis] - params["slice_sizes"][axis], jnp.iinfo(indices.dtype).max)
        is_valid &= (indices[..., component] >= 0) & (indices[..., component] <= last)
    is_valid = jnp.expand_dims(is_valid, numbers.offset_dims)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(is_valid, result, jnp.asarray(params["fill_value"], result.dtype))
    if not is_inexact(result):
        return result
    # In forward mode JAX keeps the nearest element's tangent, which a second derivative sees.
    return with_cotangent_through(_masked, result, is_valid, at_every_order=True)


def _masked(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, x, jnp.zeros_like(x))


def unsharded(eqn: Eqn) -> Eqn:
    """Returns the equation without its result's explicit sharding, for use under `auto_axes`."""
    names = {"sharding", "out_sharding"} & eqn.params.keys()
    is_constraint = op(eqn) in traits.PLACEMENTS
    return eqn if is_constraint else eqn.replace(params=eqn.params | dict.fromkeys(names))


def bind_part(
    eqn: Eqn, args: Sequence[jax.Array], shape: Shape, starts: Mapping[int, int | jax.Array]
) -> list[jax.Array]:
    """Applies an equation to slices of its operands, and returns slices of its results.

    The result has `shape`. For each sliced axis, `starts` gives its offset in the whole result.
    """
    name, params, given = op(eqn), dict(unsharded(eqn).params), [jnp.shape(x) for x in args]
    if name == "reshard":
        return list(args)
    if _is_activation(eqn):
        return [_ACTIVATIONS[calls.plain_rule_name(eqn)](*args)]
    if name in (Op.BROADCAST, Op.IOTA, Op.RESHAPE):
        params["new_sizes" if name == Op.RESHAPE else "shape"] = tuple(shape)
    elif name == Op.SLICE:
        ends = enumerate(zip(params["start_indices"], params["limit_indices"], strict=True))
        pairs = [(0, shape[axis]) if axis in starts else pair for axis, pair in ends]
        params["start_indices"], params["limit_indices"] = zip(*pairs, strict=True)
    elif name == Op.GATHER:
        params["slice_sizes"] = tuple(map(min, params["slice_sizes"], given[0]))
        params["indices_are_sorted"] = params["unique_indices"] = False
    results = calls.bind(eqn, args, params)
    if name == Op.IOTA and params["dimension"] in starts:
        return [results[0] + jnp.asarray(starts[params["dimension"]]).astype(params["dtype"])]
    return results


def iota_axis(eqn: Eqn) -> int | None:
    """Returns the axis along which an iota counts, or None for any other equation."""
    return eqn.params["dimension"] if op(eqn) == Op.IOTA else None
