"""Following an axis through operations, to run them on a part of it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.versions import opened

Labels: TypeAlias = tuple[int | None, ...]  # As in an einsum. None for an axis that cannot be cut.
_ACTIVATIONS: dict[Any, Any] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": jnp.logaddexp,
}


class SubAxis(NamedTuple):
    """Where some positions, such as the rows of a matmul's result, lie in an array.

    Attributes:
        axis: The axis that has them.
        outer: If that axis is several merged ones, the size of those before the positions.
        inner: And of those after them.
        shift: What to add to a position to get its index.
    """

    axis: int
    outer: int = 1
    inner: int = 1
    shift: int = 0

    def length(self, shape: Sequence[int]) -> int:
        return shape[self.axis] // (self.outer * self.inner)

    def resized(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.axis], self.outer * length * self.inner, *shape[self.axis + 1 :])

    def unmerged(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape with three axes for this one, of which the positions are the second."""
        parts = self.outer, self.length(shape), self.inner
        return (*shape[: self.axis], *parts, *shape[self.axis + 1 :])


def is_understood(eqn: Eqn) -> bool:
    return op(eqn) == Op.RESHAPE or labels(eqn) is not None


def forward(eqn: Eqn, operand: int, cut: SubAxis) -> SubAxis | None:
    """Where an operand's positions lie in the results. None if they are mixed or lost."""
    before, after = eqn.invars[operand].aval.shape, eqn.outvars[0].aval.shape
    if op(eqn) == Op.RESHAPE:
        return None if eqn.params["dimensions"] else _regrouped(cut, before, after)
    if op(eqn) == Op.SLICE and _is_shortened(eqn, cut):
        return cut._replace(shift=cut.shift - eqn.params["start_indices"][cut.axis])
    if not (found := labels(eqn)) or (label := found[0][operand][cut.axis]) is None:
        return None
    return cut._replace(axis=found[1].index(label)) if label in found[1] else None


def backward(eqn: Eqn, cut: SubAxis) -> list[SubAxis | None] | None:
    """Where the results' positions lie in each operand. None if they cannot be computed apart."""
    if op(eqn) == Op.RESHAPE:
        before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        source = None if eqn.params["dimensions"] else _regrouped(cut, after, before)
        return [source] if source else None
    if op(eqn) == Op.SLICE and _is_shortened(eqn, cut):
        return [cut._replace(shift=cut.shift + eqn.params["start_indices"][cut.axis])]
    if not (found := labels(eqn)) or found[1][cut.axis] is None:
        return None
    return _with_label(eqn, found[0], found[1][cut.axis], cut)


def sideways(eqn: Eqn, operand: int, cut: SubAxis) -> list[SubAxis | None] | None:
    """Where one operand's positions lie in each operand."""
    if not (found := labels(eqn)) or (label := found[0][operand][cut.axis]) is None:
        return [cut] if len(eqn.invars) == 1 and forward(eqn, 0, cut) else None
    return _with_label(eqn, found[0], label, cut)


def _with_label(
    eqn: Eqn, operands: list[Labels], label: int | None, cut: SubAxis
) -> list[SubAxis | None]:
    axes = [own.index(label) if label in own else None for own in operands]
    return [
        None if axis is None or v.aval.shape[axis] == 1 else cut._replace(axis=axis)
        for axis, v in zip(axes, eqn.invars, strict=True)
    ]


def _regrouped(cut: SubAxis, before: Sequence[int], after: Sequence[int]) -> SubAxis | None:
    ahead, length = math.prod(before[: cut.axis]) * cut.outer, cut.length(before)
    for axis, size in enumerate(after):
        outer, rest = divmod(ahead, math.prod(after[:axis]))
        if outer and not rest and size % (outer * length) == 0:
            return SubAxis(axis, outer, size // (outer * length), cut.shift)
    return None


def _is_shortened(eqn: Eqn, cut: SubAxis) -> bool:
    strides = eqn.params["strides"]
    return cut.outer == cut.inner == 1 and (strides is None or strides[cut.axis] == 1)


def labels(eqn: Eqn) -> tuple[list[Labels], Labels] | None:
    """The labels of each operand's axes, and of the results'. None for an unknown operation."""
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
        gone, own = params["dimensions" if name == Op.SQUEEZE else "axes"], range(len(shapes[0]))
        return [tuple(own)], tuple(axis for axis in own if axis not in gone)
    if name in traits.ALONG_ONE_AXIS or name in (Op.CONCATENATE, Op.SLICE, Op.PAD):
        spared = tuple(None if axis in _touched_axes(eqn) else axis for axis in out)
        return [spared if shape else () for shape in shapes], spared
    if name == Op.DOT:
        return dot_labels(len(shapes[0]), len(shapes[1]), params["dimension_numbers"])
    return _gather_labels(eqn) if name == Op.GATHER else None


def dot_labels(lhs_rank: int, rhs_rank: int, dimension_numbers: Any) -> tuple[list[Any], Any]:
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimension_numbers
    paired = dict(zip([*rhs_sum, *rhs_batch], [*lhs_sum, *lhs_batch], strict=True))
    left = tuple(range(lhs_rank))
    right = tuple(paired.get(axis, lhs_rank + axis) for axis in range(rhs_rank))
    return [left, right], (*lhs_batch, *(x for x in left + right if x not in paired.values()))


def _is_activation(eqn: Eqn) -> bool:
    same = all(v.aval.shape in ((), eqn.outvars[0].aval.shape) for v in eqn.invars)
    if calls.plain_rule_name(eqn) not in _ACTIVATIONS or not same:
        return False
    inside = opened(calls.bodies(eqn)[0].jaxpr).eqns
    return all(op(e) != Op.TRANSPOSE for e in inside)  # As `vmap` may have put in.


def _touched_axes(eqn: Eqn) -> list[int]:
    before, after, params = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape, eqn.params
    if op(eqn) == Op.SLICE:
        return [axis for axis, size in enumerate(before) if size != after[axis]]
    if op(eqn) == Op.PAD:
        return [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    return [params.get("dimension", params.get("axis", -1)) % len(before)]


def _gather_labels(eqn: Eqn) -> tuple[list[Labels], Labels]:
    numbers, operand = eqn.params["dimension_numbers"], eqn.invars[0].aval
    out: list[int | None] = list(range(eqn.outvars[0].aval.ndim))
    of_indices = [axis for axis in out if axis not in numbers.offset_dims]
    own: list[int | None] = [None] * operand.ndim
    for axis, partner in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        own[axis] = of_indices[partner]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(operand.ndim) if axis not in dropped]
    for axis, result in zip(kept, numbers.offset_dims, strict=True):
        is_whole = eqn.params["slice_sizes"][axis] == operand.shape[axis]
        own[axis] = out[result] = (
            result if is_whole and axis not in numbers.start_index_map else None
        )
    return [tuple(own), (*of_indices, None)], tuple(out)


def indexed_component(eqn: Eqn, cut: SubAxis) -> int | None:
    """For a gather of single values, as in `x[rows, labels]`, the part of an index along a cut."""
    if op(eqn) != Op.GATHER or (cut.outer, cut.inner) != (1, 1):
        return None
    numbers, fills = eqn.params["dimension_numbers"], jax.lax.GatherScatterMode.FILL_OR_DROP
    if (
        numbers.offset_dims
        or cut.axis not in numbers.start_index_map
        or eqn.params["mode"] == fills
    ):
        return None
    return numbers.start_index_map.index(cut.axis)


def unsharded(eqn: Eqn) -> Eqn:
    """The equation without the explicit sharding of its result, for use under `auto_axes`."""
    names = {"sharding", "out_sharding"} & eqn.params.keys()
    is_constraint = op(eqn) in traits.PLACEMENTS
    return eqn if is_constraint else eqn.replace(params=eqn.params | dict.fromkeys(names))


def bind_part(
    eqn: Eqn, args: Sequence[Any], shape: Sequence[int], starts: dict[int, Any]
) -> list[Any]:
    """The equation on parts of its operands, for a result of `shape` that starts at `starts`."""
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


def counts_along(eqn: Eqn) -> int | None:
    """The axis along which an iota counts."""
    return eqn.params["dimension"] if op(eqn) == Op.IOTA else None
