"""Tells the statistics of a batch norm from other sums over rows. Each slice keeps its own.

A batch norm divides by the root of a sum that has a value for each channel, and a trained layer or
gain follows it. Its mean is a sum of the same array. A loss that standardizes a score over the
batch is no batch norm, since the loss follows at once.
"""

import operator
from collections.abc import Callable

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.rows import RowFlow
from jmp_scaling._graph.two_sizes import LAYOUT
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op

ROOTS = frozenset({"rsqrt", "sqrt", Op.POWER})


def find_statistics(
    whole: Frame,
    flow: RowFlow,
    sums_under_roots: set[Call],
    is_weight: Callable[[Frame, Value], bool],
) -> set[Call]:
    """Returns the sums that are batch norms' means and variances."""
    candidates = [
        call
        for call in flow.sums
        if call.node.op in (Op.REDUCE_SUM, "psum")
        if call.node.outputs[0].size > 1 and call.node.outputs[0].is_float
    ]
    if sums_under_roots.isdisjoint(candidates):
        return set()

    def transfer(frame: Frame, node: Node, results: list[bool]) -> list[bool]:
        has_rows = any((frame, x) in flow.rows for x in node.outputs)
        is_layer = has_rows and any(is_weight(frame, x) for x in node.inputs)
        return [is_layer or any(results)] * len(node.inputs)

    outputs = [False] * len(whole.graph.outputs)
    layered = dataflow.backward(Flow(False, operator.or_, transfer), whole, outputs)
    summands = {x: _summands(x, flow) for x in candidates if layered.of(x.frame, x.node.outputs)[0]}
    normalized = set().union(*(summands[x] for x in sums_under_roots.intersection(summands)))
    return {call for call, values in summands.items() if not normalized.isdisjoint(values)}


def _summands(call: Call, flow: RowFlow) -> set[tuple[Frame, Value]]:
    """Returns the floating arrays from which simple arithmetic makes the terms of a sum."""
    found, pending = set(), list(call.node.inputs)
    while pending:
        value = pending.pop()
        if value.is_float and (slot := (call.frame, value)) in flow.rows and slot not in found:
            found.add(slot)
            if node := value.made_by(*traits.ELEMENTWISE, *LAYOUT, Op.REDUCE_SUM):
                pending += node.inputs
    return found
