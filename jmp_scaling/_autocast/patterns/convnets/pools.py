"""Gives a max pool a gradient that moves less memory. `_ops/max_pool.py` has that gradient.

    lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

Conditions: the pool is float32 and not dilated, in a function with a 16-bit convolution. Its
gradient is written in bfloat16 only if it goes on to a convolution that rounds it anyway.

Gain: the backward pass keeps one byte for each maximum, and needs no second pool and no scatter.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array

from jmp_scaling._autocast.patterns.convnets.convolutions import convnet_nodes, is_bfloat16, path_to
from jmp_scaling._autocast.patterns.pattern import Context, Declined
from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jax.pooling import max_pool_window
from jmp_scaling._ops.max_pool import MaxPool
from jmp_scaling._ops.narrow_storage import with_narrow_gradient


def find(context: Context) -> Iterator[Match | Declined]:
    for node in convnet_nodes(context):
        if node.inside or not (window := max_pool_window(node.eqn)):
            continue
        (x,), pool = node.inputs, MaxPool(window)
        if x.aval.dtype != FLOAT32:
            yield Declined(node, "it is not float32")
        elif not pool.supports(x.aval):
            yield Declined(node, "its window is too large, or runs along a sharded axis")
        else:
            yield Match((node.index,), LabelledPool(pool, is_bfloat16(path_to(x).source, context)))


@dataclasses.dataclass(frozen=True)
class LabelledPool(Rewrite):
    pool: MaxPool
    narrow_gradient: bool

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [self.pool(with_narrow_gradient(args[0]) if self.narrow_gradient else args[0])]

    def describe(self) -> str:
        return "a max pool keeps the positions of its maxima"
