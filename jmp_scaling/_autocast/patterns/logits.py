"""Matches an output layer with its loss, and runs them a block of rows at a time.

    logits = hidden @ embedding.T
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

The logits, which are rows by vocabulary, are then never in memory whole. Any loss matches that
exponentiates the logits and treats each row independently. `logits="blockwise"` turns this on.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scaling._autocast.patterns.blockwise import Blockwise, RowLoop
from jmp_scaling._autocast.patterns.downstream import (
    Downstream,
    Unsupported,
    free_axes,
    has_static_shape,
)
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match, Rewrite
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op, op
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role

# For each device. Every block reads the weight and adds to its gradient, so large blocks are best.
_ROWS_IN_A_BLOCK = 1024
_LEAST_BLOCKS = 4


class BlockwiseLogits(Blockwise):
    def describe(self) -> str:
        return f"an output layer runs in blocks of {self.size} rows"


class Outcome(NamedTuple):
    """An output layer's matmul, with its match or else the reason why it has none."""

    matmul: Matmul
    match: Match | None
    reason: str = ""


def is_output_layer(rewrite: Rewrite) -> bool:
    return isinstance(rewrite, BlockwiseLogits)


def find(context: Context) -> Iterator[Match]:
    return (outcome.match for outcome in outcomes(context) if outcome.match)


def outcomes(context: Context) -> Iterator[Outcome]:
    """Yields the outcome for each output layer."""
    if context.options.logits != "blockwise":
        return
    for index, matmul in context.matmuls.items():
        # Contrastive losses have logits that are a product of two activations.
        is_last = matmul.role in (Role.HEAD, Role.ACTIVATIONS) and Use.MATMUL not in matmul.uses
        if is_last and op(matmul.eqn) == Op.DOT and Use.EXPONENTIAL in matmul.uses:
            try:
                yield Outcome(matmul, _match(context, context.graph.nodes_at(index)[0]))
            except Unsupported as why:
                yield Outcome(matmul, None, str(why))


def _match(context: Context, dot: Node) -> Match:
    """Returns the match along the first axis whose rows are independent, or raises."""
    if not has_static_shape(dot):
        raise Unsupported("its shape is symbolic")
    logits, error = dot.outputs[0], None
    mesh = logits.aval.sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))
    # Try each operand as the activations. The weight's axis always fails, as the softmax mixes it.
    for operand in (0, 1):
        columns = math.prod(logits.shape[axis] for axis in free_axes(dot, 1 - operand))
        downstream = Downstream.of(context.graph, dot, columns)
        for axis in _axes_to_try(downstream, free_axes(dot, operand), devices):
            try:
                loop = RowLoop.of(downstream, axis)
            except Unsupported as why:
                if operand == 0 or error is None:  # The activations are usually on the left.
                    error = why
                continue
            rows_per_position = logits.size // columns // axis.length(logits.shape)
            size = max(_ROWS_IN_A_BLOCK * devices // rows_per_position, 1)
            size = min(size, math.ceil(len(loop.rows) / _LEAST_BLOCKS))
            matmuls = context.rewrites_of(downstream.indices)
            return BlockwiseLogits(loop, axis, size, matmuls).as_match(context.graph)
    raise error or Unsupported("it has one row")


def _axes_to_try(downstream: Downstream, axes: list[int], devices: int) -> Iterator[SubAxis]:
    """Yields the sub-axes to loop over. The first axis is usually sharded, so it comes last."""
    shape = downstream.dot.outputs[0].shape
    # If there is only one axis, a block should take some rows from each device's shard.
    outers = [devices, 1] if len(axes) == 1 else [1]
    # An axis may also be a batch and a length merged, which a later reshape takes apart.
    reshaped = [node.outputs[0].shape for node in downstream.nodes if node.op == Op.RESHAPE]
    outers += [each[0] for each in reshaped if each]
    for axis in reversed(axes):
        for outer in dict.fromkeys(outers):
            if shape[axis] % outer == 0 and shape[axis] > outer:
                yield SubAxis(axis, outer)
