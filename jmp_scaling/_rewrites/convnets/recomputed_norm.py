"""Recomputes the normalized result of one convolution for the next, instead of saving it.

    y = conv(x)
    conv(relu(batch_norm(y)))

Conditions: both convolutions run in 16 bits. No value changes.

Gain: one saved array instead of two. The norm's gradient needs `y`, and the kernel that reads it
for the norm's sums also computes the second convolution's operand again.
"""

from collections.abc import Iterator, Sequence

from jax import Array

from jmp_scaling._jax.markers import recomputed_cast
from jmp_scaling._jax.types import Shape
from jmp_scaling._rewrites.convnets.batch_norm import normalizes
from jmp_scaling._rewrites.convnets.convolutions import convnet_nodes, downcast_convolution, path_to
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul


def find(context: Context) -> Iterator[Match]:
    if not context.saves_memory or context.options.recompute:
        return
    for node in convnet_nodes(context):
        rewrite = downcast_convolution(node, context)
        if not rewrite or rewrite != context.rewrites.get(node.index):  # As under `diagnose`.
            continue
        source, nodes = path_to(node.inputs[0])
        if downcast_convolution(source, context) and any(map(normalizes, nodes)):
            if 0 not in rewrite.wide_gradients:
                yield Match((node.index,), RecomputedOperand(rewrite))


class RecomputedOperand(Rewrite):
    """Runs a convolution, and does not save the 16-bit copy of its first operand."""

    convolution: HalfMatmul

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        x = recomputed_cast(args[0], self.convolution.recipe.result)
        return self.convolution.apply(subgraph, [x, *args[1:]])

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        return self.convolution.shapes_shared_with_backward(subgraph)

    def describe(self) -> str:
        return "a norm's result is recomputed"
