"""Tells the statistics of a batch norm from other sums over rows. Each slice keeps its own.

A batch norm divides by the root of a sum that has a value for each channel, and its mean is a sum
of the same array. A trained layer follows it, or if it reads the model's results, at least a gain
for each channel. A loss that standardizes its targets or a score over the batch is no batch norm.
"""

from collections.abc import Callable

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node, Value, walk
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.rows import RowFlow
from jmp_scaling._train.splitting.two_sizes import MAY_VANISH

ROOTS = frozenset({"rsqrt", "sqrt", Op.POWER})
_ARITHMETIC = traits.ELEMENTWISE | MAY_VANISH | {Op.REDUCE_SUM}
_GAIN, _LAYER = 1, 2  # What follows a value.


def find_statistics(
    whole: Frame,
    flow: RowFlow,
    sums_under_roots: set[Call],
    of_model: set[Call],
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

    def transfer(frame: Frame, node: Node, results: list[int]) -> list[int]:
        follows = max(results, default=0)
        if any((frame, x) in flow.rows for x in node.outputs):
            if any(is_weight(frame, x) and not _is_one_number(x) for x in node.inputs):
                follows = max(follows, _LAYER if matmuls.is_matmul(node.eqn) else _GAIN)
        return [follows] * len(node.inputs)

    following = dataflow.backward(Flow(0, transfer, max), whole)
    summands = {
        call: _summands(call, flow)
        for call in candidates
        if following.of(call.frame, call.node.outputs)[0] >= (_GAIN if call in of_model else _LAYER)
    }
    normalized = set().union(*(summands[x] for x in sums_under_roots.intersection(summands)))
    return {call for call, values in summands.items() if not normalized.isdisjoint(values)}


def _is_one_number(value: Value) -> bool:
    return value.before(Op.BROADCAST, *traits.PLACEMENTS).size == 1


def _summands(call: Call, flow: RowFlow) -> set[tuple[Frame, Value]]:
    """Returns the floating arrays from which simple arithmetic makes the terms of a sum."""

    def with_rows(node: Node | None) -> list[Value]:
        return (
            [x for x in node.inputs if x.is_float and (call.frame, x) in flow.rows] if node else []
        )

    found = walk(with_rows(call.node), lambda x: with_rows(x.made_by(*_ARITHMETIC)))
    return {(call.frame, x) for x in found}
