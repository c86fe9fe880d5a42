"""Finds the sums over the batch that a loss is made of, or raises `JoinsRows`.

Most losses are a short formula, here called the tail, of a few sums over rows:

    (errors * mask).sum() / maximum(mask.sum(), 1) + 0.1 * penalty(params)

`mask.sum()` is a *count*: it can be computed for the whole batch without the trained parameters.
The other sum is a *term*, which each slice differentiates. A row may also read a value that depends
on counts or on the batch's size, as in `(errors * (mask / mask.sum())).sum()`. The slices are then
*handed* the whole batch's value.
"""

import enum
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting import batch_norms
from jmp_scaling._train.splitting.loss_tail import degree_of_loss, is_affine
from jmp_scaling._train.splitting.row_rules import combiner
from jmp_scaling._train.splitting.rows import RowFlow
from jmp_scaling._train.splitting.taps import Operand, Tap, call_of, can_tap, scan_lengths
from jmp_scaling._train.splitting.two_sizes import JoinsRows, TwoSizes


class BatchSums(NamedTuple):
    """The sums of a loss, as nodes of the whole batch's trace.

    Attributes:
        counts: The sums that do not need the model.
        terms: The other sums that the tail reads.
        handed: The values that slices take from the whole batch, with the counts that each reads.
        degree: 0 or 1 if the loss is the mean or the sum of the slices' own losses, and else None.
    """

    counts: list[Call]
    terms: list[Call]
    handed: dict[Tap, frozenset[Call]]
    degree: float | None


class Source(enum.Enum):
    """What a value without rows may read, besides sums."""

    SIZE = enum.auto()  # A constant that depends on the size of the batch.
    MODEL = enum.auto()  # A trained parameter, or state that changes between slices.


class Need(enum.Flag):
    """Who needs a value, and in which version."""

    NOBODY = 0
    TAIL = enum.auto()  # The formula that combines the sums, or that makes a value to hand over.
    SLICE = enum.auto()  # A slice's rows, which need the value that the whole batch would have.
    OWN = enum.auto()  # A slice, for its own statistics or positions.


_Reads = frozenset[Call | Source]


def find_sums(traces: TwoSizes, is_model: Sequence[bool]) -> BatchSums:
    """Splits the first output into sums and a tail.

    Args:
        traces: The loss function.
        is_model: For each input, whether a count must not depend on it.
    """
    return _Analysis(traces, is_model).result()


class _Analysis:
    """Runs the dataflow analyses. `result` then checks each node that the loss needs.

    Attributes:
        of_model: The sums that depend on the model.
        reads: For each value without rows, the sums and the `Source`s that it is computed from.
        statistics: The sums that belong to batch norms.
        needs: Who needs each value.
    """

    def __init__(self, traces: TwoSizes, is_model: Sequence[bool]) -> None:
        self.traces, self.flow, whole = traces, RowFlow(traces), traces.whole
        needs_model = dataflow.reached(whole, is_model)
        self.of_model = {x for x in self.flow.sums if needs_model.of(x.frame, x.node.outputs)[0]}
        self.under_roots: set[Call] = set()
        self.reads = self._find_reads(is_model)
        self.statistics = batch_norms.find_statistics(
            whole,
            self.flow,
            self.under_roots,
            self.of_model,
            lambda *slot: Source.MODEL in self._reads(*slot),
        )
        self.handed: dict[Tap, frozenset[Call]] = {}
        self.partial: set[Call] = set()  # The nodes whose rows reach the tail without a sum.
        flow = Flow(Need.NOBODY, self._needs_of_operands, through_conditions=True)
        self.needs = dataflow.backward(flow, whole, [Need.TAIL])

    def _find_reads(self, is_model: Sequence[bool]) -> Facts[_Reads]:
        """Finds what each value without rows is computed from, by way of other such values."""

        def transfer(frame: Frame, node: Node, operands: list[_Reads]) -> list[_Reads]:
            if (call := Call(frame, node)) in self.flow.sums:
                return [frozenset([call])]
            if node.outputs and (frame, node.outputs[0]) in self.flow.rows:
                return [_Reads()] * len(node.outputs)
            reads = _Reads().union(*operands)
            if node.op in batch_norms.ROOTS:
                self.under_roots.update(_sums(reads))
            return [reads] * len(node.outputs)

        inputs = [_Reads([Source.MODEL] if flag else []) for flag in is_model]
        sized = {slot: _Reads([Source.SIZE]) for slot, d in self.traces.constants.items() if d}
        flow = Flow(_Reads(), transfer, through_conditions=True)
        return dataflow.forward(flow, self.traces.whole, inputs, sized)

    def _reads(self, frame: Frame, value: Value) -> _Reads:
        return _Reads() if (frame, value) in self.flow.rows else self.reads.of(frame, [value])[0]

    def _needs_of_operands(self, frame: Frame, node: Node, results: list[Need]) -> list[Need]:
        call, need = Call(frame, node), functools.reduce(operator.or_, results, Need.NOBODY)
        if not need:
            return [need] * len(node.inputs)
        if (frame, node.outputs[0]) in self.flow.rows:
            if Need.TAIL in need:
                self.partial.add(call)
                need = Need.SLICE
        elif Need.SLICE in need:
            reads = _Reads().union(*(self._reads(frame, x) for x in node.outputs))
            if not reads.isdisjoint(self.statistics):
                need = need & ~Need.SLICE | Need.OWN
            elif reads - {Source.MODEL} and self._has_one_size(call):
                self.handed[call] = _sums(reads)
                need = need & ~Need.SLICE | Need.TAIL
        own = self.flow.indices.own.get(call)
        if call in self.flow.sums or call in self.flow.obstacles or own is not None:
            need = Need.SLICE
        return [Need.OWN if i in (own or ()) else need for i in range(len(node.inputs))]

    def _has_one_size(self, call: Call) -> bool:
        """Whether a node's only result has the same shape for a slice as for the whole batch."""
        twin, outputs = self.traces.in_part.get(call), call.node.outputs
        return bool(twin and len(outputs) == 1 and outputs[0].shape == twin.node.outputs[0].shape)

    def result(self) -> BatchSums:
        traces, sums = self.traces, []
        needs = {x: self.needs.joined(x.frame, x.node.outputs) for x in traces.whole.calls()}
        for call, need in needs.items():
            if need and call in self.flow.obstacles:
                raise JoinsRows(call, self.flow.obstacles[call])
        for call, need in needs.items():
            if need:
                self._hand_constants(call)
                self._check(call, need)
                is_combined = Need.TAIL in need or call in self.handed
                sums += [call] if call in self.flow.sums and is_combined else []
        counts = [call for call in sums if call not in self.of_model]
        terms = [call for call in sums if call in self.of_model]
        if not counts and not self.handed:
            if (degree := degree_of_loss(traces, terms) or 0) in (0, 1):
                return BatchSums([], terms, {}, degree)
        for call in (*sums, *map(call_of, self.handed)):
            twin = traces.in_part.get(call)
            if not twin or scan_lengths(call) != scan_lengths(twin):
                raise JoinsRows(call, "needs the whole batch, whose trace differs there")
            if not (can_tap(call) and can_tap(twin)):
                where = "a branch, a while loop, a shard_map or a custom derivative rule"
                raise JoinsRows(call, f"needs the whole batch, and is inside {where}")
        return BatchSums(counts, terms, self.handed, None)

    def _hand_constants(self, call: Call) -> None:
        """Hands the slices a node's constants that depend on the size, as in `e / len(e)`."""
        (frame, node), twin = call, self.traces.in_part.get(call)
        for position, x in enumerate(node.inputs):
            need = self.needs.joined(frame, [x])
            if not x.maker and self.traces.constants.get((frame, x)) and Need.SLICE in need:
                if not twin or twin.node.inputs[position].shape != x.shape or Need.OWN in need:
                    raise JoinsRows(call, "reads a constant of the batch's size")
                self.handed[Operand(call, position)] = frozenset()

    def _check(self, call: Call, need: Need) -> None:
        """Raises if slices could not give the loss what it needs from a node."""
        (frame, node), is_handed = call, call in self.handed
        terms = self.of_model & self._reads(frame, node.outputs[0])
        is_for_rows = Need.SLICE in need or not terms.isdisjoint(self.statistics)
        if is_for_rows and node not in frame.bodies and (others := terms - self.statistics):
            term = min(others, key=lambda x: x.node.position)
            raise JoinsRows(
                term, "reduces the model's results over the batch, and each row reads that"
            )
        if call in self.partial:
            raise JoinsRows(call, "reads only some rows of the batch")
        if call in self.flow.sums:
            if Need.SLICE in need and not is_handed and call not in self.statistics:
                raise JoinsRows(call, "reduces over the batch, and each row reads that")
            if Need.TAIL in need and terms and combiner(node) != "sum":
                raise JoinsRows(call, "compares the model's results for different rows")
        elif Need.TAIL in need:
            self._check_affine(call)
        if is_handed and Need.OWN in need:
            raise JoinsRows(call, "is read both by a batch norm and by the loss")
        ranks = [x for x in node.outputs if (frame, x) in self.flow.indices.ranks]
        if Need.SLICE in self.needs.joined(frame, ranks):
            raise JoinsRows(call, "ranks the rows of the batch")
        if node.op == Op.RAGGED_DOT and (frame, node.outputs[0]) in self.flow.rows:
            if not _sums(self._reads(frame, node.inputs[2])):
                raise JoinsRows(call, "has group sizes that are not counted from the batch")

    def _check_affine(self, call: Call) -> None:
        frame, node = call
        operands = [
            position
            for position, x in enumerate(node.inputs)
            if not self.of_model.isdisjoint(self._reads(frame, x))
            if Need.TAIL in self.needs.joined(frame, [x])
        ]
        if operands and not is_affine(node, operands):
            raise JoinsRows(call, "is a nonlinear function of a sum over the batch")


def _sums(reads: _Reads) -> frozenset[Call]:
    return frozenset(x for x in reads if isinstance(x, Call))
