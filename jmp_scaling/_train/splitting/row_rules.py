"""How one primitive moves the rows of its operands to its results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jmp_scaling._base.eager import run_now
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.indexing import Labels
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.axis_labels import IDENTITIES, labels_of
from jmp_scaling._train.splitting.row_ids import (
    Fact,
    Obstacle,
    Periods,
    Rows,
    common_period,
    joined,
    reshaped_periods,
)

_DRAWS = traits.RANDOM_DRAWS | {"random_seed"}
_REARRANGE = frozenset({Op.SLICE, Op.CONCATENATE, "rev", "split", "stack", "tile", "unstack"})


class Reduced(Exception):
    """The primitive reduces all the axes along which `rows` change."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows


def apply(node: Node, operands: Sequence[Fact]) -> list[Fact]:
    """Returns the facts of a primitive's results, or raises `Obstacle` or `Reduced`."""
    name, first = node.op, operands[0] if operands else ()
    if name in IDENTITIES:
        return list(operands)
    if name == Op.RESHAPE and not node.eqn.params["dimensions"]:
        shapes = node.inputs[0].shape, node.outputs[0].shape
        return [
            first.reshaped(*shapes) if isinstance(first, Rows) else reshaped_periods(first, *shapes)
        ]
    rows = [x for x in operands if isinstance(x, Rows)]
    if not rows:
        return list(_periods(node, operands))  # type: ignore[arg-type]
    if name in _REARRANGE and not _leaves_rows(node, operands):
        return _rearranged(node, operands)
    if not (labels := labels_of(node.eqn)):
        raise Obstacle("may combine rows in a way that the step cannot see")
    return list(by_labels(node, operands, *labels))


def by_labels(
    node: Node, operands: Sequence[Fact], inputs: list[Labels], outputs: list[Labels]
) -> list[Rows]:
    """Lines the operands up by their labels, as an einsum does."""
    sizes = [1] * (1 + max((x for each in inputs for x in each if x is not None), default=0))
    facts: list[Fact] = []
    for value, fact, labels in zip(node.inputs, operands, inputs, strict=True):
        axes = {label: i for i, label in enumerate(labels) if label is not None}
        for label, axis in axes.items():
            sizes[label] = sizes[label] if value.shape[axis] == 1 else value.shape[axis]
        if not isinstance(fact, Rows):
            facts.append(tuple(fact[axes[x]] if x in axes else 1 for x in range(len(sizes))))
        elif None in (moved := [labels[axis] for axis in fact.axes]):
            raise Obstacle("works along the rows of the batch")
        else:
            facts.append(fact.moved(moved))  # type: ignore[arg-type]
    rows = joined(facts, tuple(sizes))
    assert isinstance(rows, Rows)
    if all(label in each for each in outputs for label in rows.axes):
        return [rows.moved([each.index(label) for label in rows.axes]) for each in outputs]
    if any(label in each for each in outputs for label in rows.axes):
        raise Obstacle("combines different rows of the batch")
    raise Reduced(rows)


def _periods(node: Node, operands: Sequence[Periods]) -> list[Periods]:
    """Returns the periods of the results of a primitive that reads no rows."""
    shapes = [x.shape for x in node.outputs]
    if node.op in _DRAWS:
        return [(1,) * len(shape) for shape in shapes]
    if node.op == Op.IOTA:
        axis = node.eqn.params["dimension"]
        return [tuple(size if i == axis else 1 for i, size in enumerate(shapes[0]))]
    if node.op == "tile":
        return [operands[0]]
    if not (labels := labels_of(node.eqn)):
        return shapes
    # A part of a constant axis is constant, as in `random.split(key, len(x) + 1)[1:]`.
    is_part = node.op in (Op.SLICE, "split")

    def period(label: int | None, axis: int, size: int) -> int:
        if label is None:
            return 1 if size == 1 or (is_part and operands[0][axis] == 1) else size
        pairs = zip(labels[0], operands, strict=True)
        return common_period((x[each.index(label)] for each, x in pairs if label in each), size)

    return [
        tuple(map(period, each, range(len(shape)), shape))
        for each, shape in zip(labels[1], shapes, strict=True)
    ]


def _leaves_rows(node: Node, operands: Sequence[Fact]) -> bool:
    """Whether a primitive works along axes that do not tell the slices apart."""
    labels, rows = labels_of(node.eqn), [x for x in operands if isinstance(x, Rows)]
    assert labels is not None
    is_alike = all(x == rows[0] for x in rows)
    return is_alike and all(labels[0][0][axis] is not None for axis in rows[0].axes)


def _rearranged(node: Node, operands: Sequence[Fact]) -> list[Fact]:
    """Applies a primitive that cuts or joins arrays to their ids."""
    params, shape = node.eqn.params, node.inputs[0].shape
    rows = [x for x in operands if isinstance(x, Rows)]
    if len(rows) < len(operands):
        raise Obstacle("puts other values among the rows of the batch")
    if any(x.sorted_by is not None for x in rows):
        raise Obstacle("picks rows by their rank in the batch")
    axes = {axis for x in rows for axis in x.axes}
    axes |= {params["dimension"]} if node.op == Op.CONCATENATE else set()
    ids = [x.expanded(value.shape, axes) for x, value in zip(rows, node.inputs, strict=True)]
    if node.op == Op.SLICE:
        steps = params["strides"] or [1] * len(shape)
        cuts = list(map(slice, params["start_indices"], params["limit_indices"], steps))
        found = [ids[0][tuple(cuts[i] if i in axes else slice(None) for i in range(len(shape)))]]
    else:
        arrays: list[Any] = ids
        found = run_now(lambda: list(map(np.asarray, calls.bind(node.eqn, arrays))))
    return [Rows.of(x) if x.size else (1,) * x.ndim for x in map(np.asarray, found)]


def combiner(node: Node) -> str | None:
    """Returns how slices' results combine for a reduction over rows, as a name in `jax.numpy`."""
    if node.op in (Op.REDUCE_SUM, Op.DOT, "psum", "scatter-add"):
        return "sum"
    names = {"reduce_max": "max", "reduce_min": "min", "reduce_or": "any", "reduce_and": "all"}
    return names.get(node.op) if node.op in traits.REDUCTIONS else None
