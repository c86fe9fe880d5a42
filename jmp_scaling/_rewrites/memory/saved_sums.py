"""Saves every second sum of a residual stream for the backward pass.

    x = x + attention(x)
    x = x + mlp(x)  # Saved.

Conditions: none. No value changes.

Gain: otherwise the backward pass would add up the stream again from its start. That moves more
bytes, and makes each layer's kernels differ from the previous layer's, so XLA compiles them all.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array

from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.residual_stream import is_float32_sum
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph


def find(context: Context) -> Iterator[Match]:
    if not context.saves_memory or context.options.recompute:
        return
    last_matmul = -1
    recomputed: dict[Value, int] = {}
    for node in context.graph.nodes:
        if node.index in context.rewrites:
            last_matmul = node.index
        elif is_float32_sum(node):
            if any(recomputed.get(x, node.index) < last_matmul for x in node.inputs):
                yield Match((node.index,), _SavedSum())
            else:
                recomputed[node.outputs[0]] = node.index


@dataclasses.dataclass(frozen=True)
class _SavedSum(Rewrite):
    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [mark(subgraph.as_written(args)[0], SAVED)]

    def describe(self) -> str:
        return "a residual sum is kept"
