"""Patterns that save passes over memory between 16-bit convolutions."""

from collections.abc import Iterator

from jmp_scaling._autocast.patterns.convnets import activations, batch_norm, pools, stream
from jmp_scaling._autocast.patterns.convnets.convolutions import lowered
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match
from jmp_scaling._jax import traits


def find(context: Context) -> Iterator[Match]:
    graph = context.graph
    if not any(lowered(node, context) for node in graph.nodes):
        return
    if any(map(traits.has_partial_sums, graph.eqns)):
        return
    for pattern in (stream, batch_norm, pools, activations):
        yield from pattern.find(context)
