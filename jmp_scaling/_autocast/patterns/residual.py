"""Keeping every second sum of a residual stream for the backward pass.

Otherwise that pass adds the stream up again from its start. That moves more bytes, and makes each
layer's kernels unlike the last's, so that XLA compiles them all.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._jax.names import Op


def find(context: Context) -> Iterator[Match]:
    if not context.saves_memory or context.options.recompute or not context.steps:
        return
    last_matmul = -1
    recomputed: dict[Value, int] = {}
    for node in context.graph.nodes:
        if node.index in context.steps:
            last_matmul = node.index
        elif _is_plain_sum(node):
            if any(recomputed.get(x, node.index) < last_matmul for x in node.inputs):
                yield Match((node.index,), KeptSum())
            else:
                recomputed[node.outputs[0]] = node.index


def _is_plain_sum(node: Node) -> bool:
    if node.op != Op.ADD or node.inside or traits.has_partial_sums(node.eqn):
        return False
    a, b = node.inputs
    return a.shape == b.shape and a.aval.dtype == FLOAT32


@dataclasses.dataclass(frozen=True)
class KeptSum(Rewrite):
    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        return [mark(calls.bind(region.eqn, args)[0], SAVED)]

    def describe(self) -> str:
        return "a residual sum is kept"
