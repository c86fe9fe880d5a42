"""Recomputes the normalized result of one convolution for the next, instead of saving it.

    y = conv(x)
    conv(relu(batch_norm(y)))

Conditions: both convolutions run in 16 bits. No value changes.

Gain: one saved array instead of two. The norm's gradient needs `y`, and the kernel that reads it
for the norm's sums also computes the second convolution's operand again.
"""

import dataclasses
from collections.abc import Iterator

from jmp_scaling._rewrites.convnets.batch_norm import normalizes
from jmp_scaling._rewrites.convnets.convolutions import convnet_nodes, downcast_convolution, path_to
from jmp_scaling._rewrites.interface import Context, Match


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
                yield Match(
                    (node.index,), dataclasses.replace(rewrite, recomputed=(0, *rewrite.recomputed))
                )
