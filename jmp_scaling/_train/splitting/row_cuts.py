"""Follows rows that are cut in the middle of a slice, until they are put together again.

`e[::3]` may take equally many elements from each slice, but not those that the slices would take
themselves. `lax.map` and a Python loop cut the batch anywhere too, and then join all the pieces.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.row_ids import Fact, Rows


@dataclasses.dataclass
class Cuts:
    """The nodes that cut slices apart, and those that may join them, with their axes' lengths."""

    _cuts: dict[Call, int] = dataclasses.field(default_factory=dict)
    _joins: dict[Call, int] = dataclasses.field(default_factory=dict)

    def note(self, call: Call, operands: Sequence[Fact], results: Sequence[Fact]) -> None:
        node, rows = call.node, operands[0]
        if node.op in (Op.CONCATENATE, "stack") and isinstance(joined := results[0], Rows):
            if len(joined.axes) == 1 and (np.diff(joined.ids) > 0).all():
                self._joins[call] = node.outputs[0].shape[joined.axes[0]]
        elif node.op in (Op.SLICE, "split", "unstack") and isinstance(rows, Rows):
            for axis, runs in zip(rows.axes, rows.ids.shape, strict=True):
                size = node.inputs[0].shape[axis]
                if not all(picks_alike(x, size, runs) for x in _pieces(node, axis)):
                    self._cuts[call] = size

    def of_pieces(self, whole: Frame, sums: Iterable[Call]) -> list[Call]:
        """Returns the sums that read rows which were cut and not joined again."""

        def transfer(
            frame: Frame, node: Node, operands: list[frozenset[int]]
        ) -> list[frozenset[int]]:
            call, lengths = Call(frame, node), frozenset[int]().union(*operands)
            if call in self._cuts:
                lengths |= {self._cuts[call]}
            return [lengths - {self._joins.get(call)}] * len(node.outputs)

        if not self._cuts:
            return []
        cut = dataflow.forward(Flow(frozenset[int](), transfer), whole)
        return [call for call in sums if any(cut.of(call.frame, call.node.inputs))]


def picks_alike(positions: np.ndarray, size: int, runs: int) -> bool:
    """Whether some positions take whole runs of an axis, or the same part of every run."""
    counts = np.bincount(positions.ravel(), minlength=size).reshape(runs, -1)
    touched = counts[counts.any(1)]
    return bool((touched == touched[:1]).all() and (len(touched) == runs or touched.all()))


def _pieces(node: Node, axis: int) -> list[np.ndarray]:
    """Returns the positions along an axis that go into each result, unless that is all of them."""
    params, size = node.eqn.params, node.inputs[0].shape[axis]
    if node.op == Op.SLICE and size != node.outputs[0].shape[axis]:
        step = params["strides"][axis] if params["strides"] else 1
        return [np.arange(params["start_indices"][axis], params["limit_indices"][axis], step)]
    if node.op == Op.SLICE or axis != params["axis"]:
        return []
    return np.split(np.arange(size), np.cumsum(params.get("sizes", [1] * size))[:-1])
