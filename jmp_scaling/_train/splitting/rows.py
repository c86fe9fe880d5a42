"""Follows each slice's rows through the trace of the whole batch, and finds the sums over rows.

An operation that slices could not repeat is noted as an obstacle. That matters only if the loss
needs its result, which `batch_sums.py` finds out.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Call, Frame
from jmp_scaling._graph.graph import Value
from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting import row_rules
from jmp_scaling._train.splitting.row_cuts import Cuts
from jmp_scaling._train.splitting.row_ids import Fact, Obstacle, Periods, Rows, joined
from jmp_scaling._train.splitting.row_indices import Indices
from jmp_scaling._train.splitting.row_rules import Reduced, combiner
from jmp_scaling._train.splitting.two_sizes import MAY_VANISH, PLUMBING, TwoSizes

_SIZE = "depends on the size of the batch"


class RowFlow:
    """Where the rows go.

    Attributes:
        rows: The values in which each element depends on one slice of the batch.
        sums: The nodes that reduce over all rows, such as a sum, an `any` or a histogram.
        obstacles: The other nodes that join rows, with the reasons.
        indices: What is known of the operands that hold positions.
    """

    def __init__(self, traces: TwoSizes) -> None:
        self._traces, self._cuts, self._is_in_map = traces, Cuts(), False
        self.rows: set[tuple[Frame, Value]] = set()
        self.sums: dict[Call, None] = {}
        self.obstacles = dict(traces.obstacles)
        self.indices = Indices(traces.arrays)
        batch = Rows((0,), np.arange(traces.count))
        pairs = zip(traces.whole.inputs, traces.part.inputs, strict=True)
        self._run(traces.whole, [a.shape if a.shape == b.shape else batch for a, b in pairs])
        for call in self._cuts.of_pieces(traces.whole, self.sums):
            self.obstacles.setdefault(call, "reads only some rows of the batch")

    def _run(self, frame: Frame, inputs: Sequence[Fact]) -> list[Fact]:
        facts = dict(zip(frame.inputs, inputs, strict=True))

        def fact_of(value: Value) -> Fact:
            return facts[value] if value in facts else self._periods_of_constant(value)

        for node in frame.graph.nodes:
            try:
                results = self._apply(Call(frame, node), list(map(fact_of, node.inputs)))
            except Obstacle as obstacle:
                self.obstacles.setdefault(Call(frame, node), str(obstacle))
                results = list(_shapes(node.outputs))
            for value, fact in zip(node.outputs, results, strict=True):
                facts[value] = fact if value.size else (1,) * len(value.shape)
        self.rows.update((frame, x) for x, fact in facts.items() if isinstance(fact, Rows))
        return list(map(fact_of, frame.graph.outputs))

    def _periods_of_constant(self, value: Value) -> Periods:
        array = self._traces.arrays.get(value, value.literal)
        if not value.shape or array is None or isinstance(array, jax.Array):
            return value.shape
        array = np.asarray(array)
        return tuple(1 if _is_constant_along(array, i) else n for i, n in enumerate(array.shape))

    def _apply(self, call: Call, operands: list[Fact]) -> list[Fact]:
        frame, node = call
        if node in frame.bodies:
            return self._call(call, operands)
        has_rows = any(isinstance(x, Rows) for x in operands)
        if not has_rows:
            self._check_sizes_without_rows(call, operands)
            return row_rules.apply(node, operands)
        try:
            results = self.indices.apply(call, operands) or row_rules.apply(node, operands)
        except Reduced as reduced:
            self._add_sum(call, reduced.rows.is_even(self._traces.count))
            return [x.shape for x in node.outputs]
        self._check_sizes(call, results)
        self._cuts.note(call, operands, results)
        return results

    def _add_sum(self, call: Call, is_even: bool) -> None:
        node, twin = call.node, self._traces.in_part.get(call)
        if not combiner(node) or self._is_in_map:
            raise Obstacle("combines different rows of the batch")
        if not is_even:
            raise Obstacle("reads only some rows of the batch")
        if twin and twin.node.outputs[0].size != node.outputs[0].size:
            raise Obstacle(_SIZE)
        if node.op == "scatter-add" and Constants().number(node.inputs[0]) != 0:
            raise Obstacle("adds the rows of the batch to an array that is not zero")
        self.sums[call] = None

    def _check_sizes(self, call: Call, results: Sequence[Fact]) -> None:
        """Raises unless a slice's result is its share of the whole batch's."""
        traces, twin = self._traces, self._traces.in_part.get(call)
        if self._is_in_map or call.node.op in PLUMBING or not call.node.outputs:
            return
        value, rows = call.node.outputs[0], results[0]
        if twin:
            of_slice = math.prod(twin.node.outputs[0].shape)
            is_share = math.prod(value.shape) == traces.count * of_slice
        else:
            is_share = call not in traces.repeated
        if not is_share and isinstance(rows, Rows) and rows.is_even(traces.count):
            raise Obstacle(_SIZE)

    def _check_sizes_without_rows(self, call: Call, operands: Sequence[Fact]) -> None:
        """Notes a sum over an array that has the batch's size, such as a random mask or ones."""
        node, twin = call.node, self._traces.in_part.get(call)
        if not twin or node.op in MAY_VANISH or _shapes(node.inputs) == _shapes(twin.node.inputs):
            return
        if _shapes(node.outputs) != _shapes(twin.node.outputs):
            return
        count, is_even = self._traces.count, True
        for ours, theirs, periods in zip(node.inputs, twin.node.inputs, operands, strict=True):
            assert not isinstance(periods, Rows)
            sizes = zip(ours.shape, theirs.shape, periods, strict=False)
            is_even &= all(a == b or (a == count * b and not b % period) for a, b, period in sizes)
        self._add_sum(call, is_even)

    def _call(self, call: Call, operands: list[Fact]) -> list[Fact]:
        """Runs the bodies of a call, a branch or a loop."""
        frame, node = call
        bodies, shapes = frame.bodies[node], _shapes(node.outputs)
        count = calls.fixed_operands(node.eqn)
        arguments = [body.positions for body in calls.bodies(node.eqn)]

        def run(index: int, given: Sequence[Fact]) -> list[Fact]:
            return self._run(bodies[index], [given[i] for i in arguments[index]])

        if node.op == Op.SCAN:
            return self._scan(call, operands)
        if node.op == Op.WHILE:
            while True:
                stops, carry = run(0, operands), operands[count:]
                new = _merged([carry, run(1, operands)], shapes, stops[0])
                if new == carry:
                    return new
                operands = [*operands[:count], *new]
        results = [run(index, operands) for index in range(len(bodies))]
        return _merged(results, shapes, operands[0] if node.op == Op.COND else ())

    def _scan(self, call: Call, operands: list[Fact]) -> list[Fact]:
        (body,), (start, count) = call.frame.bodies[call.node], versions.scan_layout(call.node.eqn)
        consts, carry, xs = operands[:start], operands[start:][:count], operands[start + count :]
        if any(isinstance(x, Rows) and 0 in x.axes for x in xs):
            if carry or any(isinstance(x, Rows) for x in consts):
                raise Obstacle("carries a value from one row of the batch to another")
            return self._map(call, consts, xs)
        twin, length = self._traces.in_part.get(call), calls.repeats(call.node.eqn)
        if twin and calls.repeats(twin.node.eqn) != length and not self._is_in_map:
            raise Obstacle(_SIZE)
        items = [x.moved([i - 1 for i in x.axes]) if isinstance(x, Rows) else x[1:] for x in xs]
        while True:
            results = self._run(body, [*consts, *carry, *items])
            new = _merged([carry, results[:count]], _shapes(call.node.outputs[:count]))
            if new == carry:
                break
            carry = new
        ys = results[count:]
        return carry + [
            y.moved([i + 1 for i in y.axes]) if isinstance(y, Rows) else (length, *y) for y in ys
        ]

    def _map(self, call: Call, consts: list[Fact], xs: list[Fact]) -> list[Fact]:
        """Runs a scan along the rows that has no carry, once for each pattern of slices."""
        (body,), node = call.frame.bodies[call.node], call.node
        ids, items = {}, list(xs)
        for i, (x, value) in enumerate(zip(xs, node.inputs[len(consts) :], strict=True)):
            if isinstance(x, Rows) and x.sorted_by is None:
                ids[i] = x.expanded(value.shape)
            elif not isinstance(x, Rows) and x[0] == 1:
                items[i] = x[1:]
            else:
                raise Obstacle("depends on a row's position in the batch")
        steps = math.lcm(*map(len, ids.values()))
        seen: dict[tuple[bytes, ...], list[Fact]] = {}
        stacks: list[list[np.ndarray]] = [[] for _ in node.outputs]
        was_in_map, self._is_in_map = self._is_in_map, True
        for step in range(steps):
            current = {i: x[step * len(x) // steps] for i, x in ids.items()}
            first = min(x.min() for x in current.values())
            pattern = tuple((x - first).tobytes() for x in current.values())
            if pattern not in seen:
                for i, x in current.items():
                    items[i] = Rows.of(np.asarray(x - first))
                seen[pattern] = self._run(body, [*consts, *items])
            for stack, y, value in zip(stacks, seen[pattern], body.graph.outputs, strict=True):
                if isinstance(y, Rows):
                    stack.append(y.expanded(value.shape, y.axes) + first)
        self._is_in_map = was_in_map
        return [
            Rows.of(np.stack(np.broadcast_arrays(*stack))) if stack else (1, *value.shape[1:])
            for stack, value in zip(stacks, node.outputs, strict=True)
        ]


def _merged(
    outcomes: Sequence[Sequence[Fact]], shapes: Sequence[tuple[int, ...]], chooser: Fact = ()
) -> list[Fact]:
    """Returns the facts of results that are those of any one outcome, as `chooser` decides."""
    choosers = [chooser] if isinstance(chooser, Rows) else []
    return [
        joined([*each, *choosers], shape) for shape, *each in zip(shapes, *outcomes, strict=True)
    ]


def _shapes(values: Sequence[Value]) -> list[tuple[int, ...]]:
    return [value.shape for value in values]


def _is_constant_along(array: np.ndarray, axis: int) -> bool:
    parts = np.moveaxis(array, axis, 0)
    return all(np.array_equal(part, parts[0]) for part in parts[1:])
