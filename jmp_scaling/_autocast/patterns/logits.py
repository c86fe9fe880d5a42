"""Matches an output layer with its loss, and runs them a block of rows at a time.

    logits = hidden @ embedding.T
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

The logits, which are rows by vocabulary, are then never in memory whole. Any loss matches that
exponentiates the logits and treats each row independently. If it is a weighted sum over the rows,
it runs in one pass with its gradients, at no extra cost. `logits="auto"` does so for large layers.
`logits="blockwise"` also takes other losses, and recomputes their blocks in the backward pass.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._autocast.patterns.blockwise import Blockwise, RowLoop
from jmp_scaling._autocast.patterns.downstream import (
    Downstream,
    Unsupported,
    free_axes,
    has_static_shape,
)
from jmp_scaling._autocast.patterns.loss_total import WeightedSum
from jmp_scaling._autocast.patterns.one_pass import OnePassLogits
from jmp_scaling._autocast.patterns.online_softmax import softmax_sums
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import MATMULS, Op, op
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role

# For each device. Every block reads the weight and adds to its float32 gradient. With this many
# rows, that takes less time than the block's arithmetic.
_ROWS_IN_A_BLOCK = 2048
_LEAST_BLOCKS = 4
_LEAST_LOGITS = 2**22  # Fewer take too little memory to matter.


class BlockwiseLogits(Blockwise):
    def describe(self) -> str:
        return f"an output layer runs in blocks of {self.size} rows"


class Outcome(NamedTuple):
    """An output layer's matmul, with its match or else the reason why it has none."""

    matmul: Matmul
    match: Match | None
    reason: str = ""


def find_fused(context: Context) -> Iterator[Match]:
    matches = (x.match for x in outcomes(context) if x.match)
    return (match for match in matches if isinstance(match.rewrite, OnePassLogits))


def find_blockwise(context: Context) -> Iterator[Match]:
    found = outcomes(context) if context.options.logits == "blockwise" else ()
    return (x.match for x in found if x.match and isinstance(x.match.rewrite, BlockwiseLogits))


def outcomes(context: Context) -> Iterator[Outcome]:
    """Yields the outcome for each output layer."""
    if context.options.logits == "whole":
        return
    for index, matmul in context.matmuls.items():
        # Contrastive losses have logits that are a product of two activations.
        is_last = matmul.role in (Role.HEAD, Role.ACTIVATIONS) and Use.MATMUL not in matmul.uses
        if is_last and op(matmul.eqn) == Op.DOT and Use.EXPONENTIAL in matmul.uses:
            try:
                yield Outcome(matmul, _match(context, matmul, context.graph.nodes_at(index)[0]))
            except Unsupported as why:
                yield Outcome(matmul, None, str(why))


def _match(context: Context, matmul: Matmul, dot: Node) -> Match:
    """Returns the match for one output layer, or raises `Unsupported`."""
    if not has_static_shape(dot):
        raise Unsupported("its shape is symbolic")
    logits, insists = dot.outputs[0], context.options.logits == "blockwise"
    if not insists and logits.size < _LEAST_LOGITS:
        raise Unsupported("they are small")
    mesh = logits.aval.sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))
    loop, axis = _find_loop(context, dot, devices)
    columns, width = loop.downstream.row_size, matmul.sizes.contracted
    rows_per_position = logits.size // columns // axis.length(logits.shape)
    most = max(_ROWS_IN_A_BLOCK * devices // rows_per_position, 1)
    # With fewer rows than this, adding up the weight's gradient costs more than blocks save.
    least = 1 if insists else math.ceil(width / 2 * devices / rows_per_position)
    size = min(most, max(least, math.ceil(len(loop.rows) / _LEAST_BLOCKS)))
    size = next((n for n in range(size, size * 3 // 4, -1) if len(loop.rows) % n == 0), size)
    if not insists and (columns < 4 * width or size >= len(loop.rows)):
        raise Unsupported("they are small beside the layer's input or its weight")
    try:
        if not context.is_on("fused_loss"):
            raise Unsupported("the rewrite 'fused_loss' is off")
        if devices > 1:  # XLA would gather a sharded weight, or sum its gradient, for every block.
            raise Unsupported("on a mesh, blocks would send more bytes between devices")
        return _one_pass(context, matmul, loop, axis, size).as_match(context.graph)
    except Unsupported:
        if not insists:
            raise
    matmuls = context.rewrites_of(loop.downstream.indices)
    return BlockwiseLogits(loop, axis, size, matmuls, _compares(context, loop)).as_match(
        context.graph
    )


def _one_pass(
    context: Context, matmul: Matmul, loop: RowLoop, axis: SubAxis, size: int
) -> OnePassLogits:
    dot = loop.downstream.dot
    if not isinstance(rewrite := context.chosen[dot.index], HalfMatmul):
        raise Unsupported("the layer is not lowered to 16 bits")
    if matmul.location.in_jvp_rule or traits.has_partial_sums(dot.eqn):
        raise Unsupported("the layer is in a custom_jvp function, or has a reduced sharding")
    found = WeightedSum.of(context, loop.downstream, axis)
    if any(node.op in MATMULS for node in found.loop.downstream.nodes[1:]):
        raise Unsupported("another matmul follows")
    if dot.inputs[0] is dot.inputs[1] or not free_axes(dot, 0) or not free_axes(dot, 1):
        raise Unsupported("it is not a matrix times another")
    sums = softmax_sums(found.loop) if context.on_gpu and context.is_on("online_softmax") else ()
    return OnePassLogits(
        found.loop,
        axis,
        size,
        ((dot.index, dataclasses.replace(rewrite, rounded_on_gpu=())),),
        _compares(context, found.loop),
        found=found,
        dtype=rewrite.recipe.result,
        softmax_sums=sums,
        is_required=context.options.logits == "blockwise",
    )


def _compares(context: Context, loop: RowLoop) -> bool:
    """Whether the loop picks a label, and may do so by comparison."""
    picks = (indexing.axis_of_one_pick(node.eqn) for node in loop.downstream.nodes)
    return context.is_on("label_comparison") and any(axis is not None for axis in picks)


def _find_loop(context: Context, dot: Node, devices: int) -> tuple[RowLoop, SubAxis]:
    """Returns the loop along the first axis whose rows are independent, or raises."""
    error = None
    # Try each operand as the activations. The weight's axis always fails, as the softmax mixes it.
    for operand in (0, 1):
        columns = math.prod(dot.outputs[0].shape[axis] for axis in free_axes(dot, 1 - operand))
        downstream = Downstream.of(context.graph, dot, columns)
        for axis in _axes_to_try(downstream, free_axes(dot, operand), devices):
            try:
                return RowLoop.of(downstream, axis), axis
            except Unsupported as why:
                if operand == 0 or error is None:  # The activations are usually on the left.
                    error = why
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
