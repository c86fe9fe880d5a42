"""Follows rows through a gather, a scatter or a sort along the batch.

Each can keep the slices apart, as in `logits[arange(len(labels)), labels]`, or where a mixture of
experts sorts its tokens and later puts them back. To see that, we compute the indices. A sort by
data gets some one order, and its rows may meet only rows that were sorted by the same keys.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jmp_scaling._base.eager import run_now
from jmp_scaling._graph import indexing
from jmp_scaling._graph.dataflow import Call, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Shape
from jmp_scaling._train.splitting import row_rules
from jmp_scaling._train.splitting.axis_labels import labels_of
from jmp_scaling._train.splitting.row_cuts import picks_alike
from jmp_scaling._train.splitting.row_ids import Fact, Obstacle, Rows
from jmp_scaling._train.splitting.row_rules import by_labels

_PICKS = "picks rows by their position in the batch"


@dataclasses.dataclass
class Indices:
    """The integers that depend on nothing but positions, and the rules that need them.

    Attributes:
        arrays: The values of the constants.
        own: The operands that a slice must compute for itself, because they hold its positions.
        ranks: The results of a sort that are positions, and so are only fit to serve as indices.
    """

    arrays: Mapping[Value, object]
    own: dict[Call, set[int]] = dataclasses.field(default_factory=dict)
    ranks: set[tuple[Frame, Value]] = dataclasses.field(default_factory=set)
    _known: dict[tuple[Frame, Value], np.ndarray | None] = dataclasses.field(default_factory=dict)

    def apply(self, call: Call, operands: Sequence[Fact]) -> list[Fact] | None:
        """Returns the facts of a primitive's results, or None if no rule here applies."""
        node = call.node
        if _is_indexing(node) and (results := self._indexed(call, operands)):
            return results
        if any(isinstance(x, Rows) and x.has_positions for x in operands):
            raise Obstacle("depends on a row's position in the batch")
        if node.op == Op.RAGGED_DOT:
            self.own[call] = {2}
        if node.op == Op.CONCATENATE and all(map(_is_indexing, node.outputs[0].users)):
            return self._table(call, operands)
        return self._sorted(call, operands) if node.op == "sort" else None

    def _table(self, call: Call, operands: Sequence[Fact]) -> list[Fact]:
        """Handles the columns of indices for `x[arange(len(labels)), labels]`."""
        try:
            return row_rules.apply(call.node, operands)
        except Obstacle:
            if call.node.outputs[0].is_float or call.node.outputs[0].is_output:
                raise
        self.own[call] = {i for i, x in enumerate(operands) if not isinstance(x, Rows)}
        uniform = [x if isinstance(x, Rows) else (1,) * len(x) for x in operands]
        (rows,) = by_labels(call.node, uniform, *_labels(call.node))
        return [dataclasses.replace(rows, has_positions=True)]

    def numbers(self, frame: Frame, value: Value) -> np.ndarray | None:
        """Returns a value that depends on no data. In a table of indices, data columns are NaN."""
        while value in frame.aliases:
            frame, value = frame.callers[0].frame, frame.aliases[value]
        if (frame, value) not in self._known:
            is_static = not value.is_float and all(isinstance(n, int) for n in value.shape)
            self._known[frame, value] = self._compute(frame, value) if is_static else None
        return self._known[frame, value]

    def _compute(self, frame: Frame, value: Value) -> np.ndarray | None:
        if not (node := value.maker):
            array = self.arrays.get(value, value.literal)
            is_known = array is not None and not isinstance(array, jax.core.Tracer)
            return np.asarray(array, float) if is_known else None
        if not indexing.is_understood(node.eqn):
            return None
        args: list[Any] = [self.numbers(frame, x) for x in node.inputs]
        if node.op == Op.CONCATENATE:
            pairs = zip(args, node.inputs, strict=True)
            columns = [np.full(x.shape, np.nan) if a is None else a for a, x in pairs]
            return np.concatenate(columns, node.eqn.params["dimension"])
        if any(x is None or np.isnan(x).any() for x in args):
            return None
        if node.op in traits.PLACEMENTS:
            return args[0]
        args = [a.astype(x.aval.dtype) for a, x in zip(args, node.inputs, strict=True)]
        results = run_now(lambda: indexing.bind_part(node.eqn, args, value.shape, {}))
        return np.asarray(results[node.outputs.index(value)], float)

    def _sorted(self, call: Call, operands: Sequence[Fact]) -> list[Fact] | None:
        (frame, node), rows = call, operands[0]
        axis, shape = node.eqn.params["dimension"], node.inputs[0].shape
        if not isinstance(rows, Rows) or axis not in rows.axes:
            return None
        numbers = [self.numbers(frame, x) for x in node.inputs]
        for fact, known in zip(operands, numbers, strict=True):
            if len(shape) > 1 or not (fact == rows or known is not None):
                raise Obstacle("works along the rows of the batch")
        ids = rows.expanded(shape, [0])
        if numbers[0] is None:  # Any order will do in which neighbours come from different slices.
            order = np.arange(len(ids)).reshape(len(rows.ids), -1).T.ravel()[::-1]
            found = Rows.of(ids[order], (frame, node.inputs[0]))
        else:
            order = np.argsort(numbers[0], stable=True)
            found = _restored(ids[order])
        for value, known in zip(node.outputs, numbers, strict=True):
            if known is not None:
                self._known[frame, value] = known[order]
                self.ranks.add((frame, value))
        self.own[call] = {i for i, x in enumerate(numbers) if x is not None}
        return [found] * len(node.outputs)

    def _indexed(self, call: Call, operands: Sequence[Fact]) -> list[Fact] | None:
        """Handles a gather or a scatter whose indices point along the rows of its first operand."""
        (frame, node), (base, indices, *updates) = call, operands
        inputs, outputs = _labels(node)
        sources = zip(operands, inputs, strict=True) if updates else [(base, inputs[0])]
        labels = {each[axis] for x, each in sources if isinstance(x, Rows) for axis in x.axes}
        if labels <= set(inputs[0]) - {None}:  # The rows only ride along.
            return None
        if (table := self.numbers(frame, node.inputs[1])) is None:
            return None  # Data decides where each row goes, as in `segment_sum`.
        axis, positions = _positions(node, table, base)
        if not np.isnan(table).any():
            self.own[call] = {1}
        # From here on, the rows that the indices pick stand in for the first operand.
        picking = dataclasses.replace(node, inputs=[node.inputs[1], *node.inputs[1:]])
        uniform, inputs = (1,) * table.ndim, [inputs[1], *inputs[1:]]
        others = [indices if isinstance(indices, Rows) else uniform, *updates]
        if not isinstance(base, Rows):
            if base[axis] != 1 or any(x not in inputs[1] for x in labels):
                raise Obstacle(_PICKS)
            (written,) = by_labels(picking, [uniform, *others], inputs, [inputs[1][:-1]])
            base = _filled(node.inputs[0].shape, axis, positions, written)
        ids = base.expanded(node.inputs[0].shape, [axis]).ravel()[positions]
        size = node.inputs[0].shape[axis]
        if base.sorted_by is None and not picks_alike(positions, size, len(base.ids)):
            raise Obstacle(_PICKS)
        order = indices.sorted_by if isinstance(indices, Rows) else None
        picked = Rows.of(ids, order) if base.sorted_by is None else _restored(ids)
        (found,) = by_labels(picking, [picked, *others], inputs, inputs[2:] or outputs)
        return [base if updates else found]


def _positions(node: Node, table: np.ndarray, base: Fact) -> tuple[int, np.ndarray]:
    """Returns the axis of the rows in an indexed array, and the row that each index points at."""
    numbers, shape = indexing.gather_numbers(node.eqn), node.inputs[0].shape
    for column, axis in enumerate(numbers.start_index_map):
        positions, sizes = table[..., column], node.eqn.params.get("slice_sizes")
        is_row_axis = base.axes == (axis,) if isinstance(base, Rows) else np.ptp(positions) > 0
        takes_one = sizes[axis] == 1 if sizes else axis in numbers.collapsed_slice_dims
        if is_row_axis and takes_one and ((positions >= 0) & (positions < shape[axis])).all():
            return axis, positions.astype(int)
    raise Obstacle(_PICKS)


def _filled(shape: Shape, axis: int, positions: np.ndarray, written: Rows) -> Rows:
    """Returns the rows of a uniform array after a scatter has written rows all along an axis."""
    ids = np.full(shape[axis], -1)
    ids[positions] = written.expanded(positions.shape, range(positions.ndim))
    if (ids < 0).any():
        raise Obstacle(_PICKS)
    return Rows.of(ids).moved([axis])


def _restored(ids: np.ndarray) -> Rows:
    """Returns sorted rows that are back in the order of the batch, or raises if they are not."""
    if (np.diff(ids.ravel()) < 0).any():
        raise Obstacle("picks rows by their rank in the batch")
    return Rows.of(ids)


def _is_indexing(node: Node) -> bool:
    return node.op == Op.GATHER or node.op.startswith(Op.SCATTER)


def _labels(node: Node) -> tuple[list[indexing.Labels], list[indexing.Labels]]:
    labels = labels_of(node.eqn)
    assert labels is not None
    return labels
