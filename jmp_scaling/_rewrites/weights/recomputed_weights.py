"""Expands a quantized weight again in the backward pass, whatever dtype its matmul has.

    x @ dequantize(w)                   # In a matmul that stays in float32.
    x @ dequantize(w).astype(bfloat16)  # The model's own cast.

Conditions: none. No value changes.

Gain: otherwise JAX would keep the float32 weight in the first case, and our checkpoint would keep
the 16-bit copy in the second.
"""

from collections.abc import Iterator, Sequence

from jax import Array

from jmp_scaling._formats.format import is_wide
from jmp_scaling._jax import traits
from jmp_scaling._jax.markers import recomputed_cast
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph


def find(context: Context) -> Iterator[Match]:
    if not context.saves_memory:
        return
    for index, matmul in context.matmuls.items():
        if matmul.quantized_weights and index not in context.rewrites:
            yield Match((index,), _Checkpointed())
        for operand in matmul.quantized_weights:
            node = context.graph.nodes_at(index)[0].inputs[operand].maker
            while node and node.op in (Op.CONVERT, Op.BROADCAST, *traits.REARRANGEMENTS):
                if (
                    node.op == Op.CONVERT
                    and not node.inside
                    and not is_wide(node.outputs[0].aval.dtype)
                ):
                    yield Match((node.index,), _RecomputedCast())
                node = node.inputs[0].maker


class _Checkpointed(Rewrite):
    """Runs as written. Being a rewrite puts it under our checkpoint."""

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return subgraph.as_written(args)


class _RecomputedCast(Rewrite):
    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [recomputed_cast(args[0], subgraph.outvars[0].aval.dtype)]
