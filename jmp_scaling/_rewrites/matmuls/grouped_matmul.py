"""Runs a mixture of experts' ragged dot, and both of its gradients, in tokamax's grouped matmul.

    lax.ragged_dot(tokens, stacked_weights, group_sizes)

Conditions: the extra `kernels` is installed, the dot runs in 16 bits on a Hopper card, and XLA does
not partition it: it is on one card, or in `shard_map`.

Gain: on a GPU, XLA multiplies every token by every expert. The kernel multiplies it by its own.
"""

import dataclasses
from collections.abc import Iterator

from jmp_scaling._base.axes import is_partitioned
from jmp_scaling._base.extras import is_installed
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.blocks.downstream import has_static_shape
from jmp_scaling._rewrites.interface import Context, Declined, Match
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul


def find(context: Context) -> Iterator[Match | Declined]:
    for index in context.matmuls if context.on_gpu else ():
        dot, (node, *_) = context.chosen[index], context.graph.nodes_at(index)
        if node.op != Op.RAGGED_DOT or not isinstance(dot, HalfMatmul) or dot.in_jvp_rule:
            continue
        if not matmuls.is_by_experts(node.eqn) or not has_static_shape(node):
            yield Declined(node, "it is not a matrix of a known size times a stack of them")
        elif is_partitioned(context.graph.mesh):
            yield Declined(node, "XLA cannot partition the kernel: put the layer in shard_map")
        elif not is_installed("tokamax"):
            yield Declined(node, "tokamax is not installed (the extra jmp_scaling[kernels] has it)")
        elif context.rewrites.get(index, dot) is dot:  # Otherwise `diagnose` is watching it.
            yield Match((index,), dataclasses.replace(dot, is_grouped=True))
