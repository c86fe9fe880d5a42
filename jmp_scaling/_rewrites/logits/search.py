"""Finds each output layer with its loss, and chooses the blocks of rows to run them in.

    logits = hidden @ embedding.T
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

Any loss matches that exponentiates the logits and treats each row independently.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op, op
from jmp_scaling._rewrites.blocks.downstream import Downstream, free_axes, has_static_shape
from jmp_scaling._rewrites.blocks.row_loop import RowLoop
from jmp_scaling._rewrites.interface import Context, Declined, Match, Unsupported
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role

# For each device. Every block reads the weight and adds to its float32 gradient. With this many
# rows, that takes less time than the block's arithmetic.
_ROWS_IN_A_BLOCK = 2048
# A narrow layer needs fewer: with 16 rows for each feature, the weight is small beside the logits.
_ROWS_FOR_EACH_FEATURE = 16
_ROWS_IN_A_NARROW_BLOCK = 512  # At least, because each block launches its own kernels.
_LEAST_BLOCKS = 4
LEAST_LOGITS = 2**22  # Fewer take too little memory to matter.


class Blocks(NamedTuple):
    """An output layer's matmul, and a loop over blocks of `size` positions along its `axis`."""

    matmul: Matmul
    loop: RowLoop
    axis: SubAxis
    size: int


def try_each(
    context: Context, match: Callable[[Context, Blocks], Match]
) -> Iterator[Match | Declined]:
    """Yields what `match`, which may raise `Unsupported`, makes of each output layer."""
    if context.options.logits == "whole":
        return
    for index, matmul in context.matmuls.items():
        # Contrastive losses have logits that are a product of two activations.
        is_last = matmul.role in (Role.HEAD, Role.ACTIVATIONS) and Use.MATMUL not in matmul.uses
        if is_last and op(matmul.eqn) == Op.DOT and Use.EXPONENTIAL in matmul.uses:
            dot = context.graph.nodes_at(index)[0]
            try:
                yield match(context, _blocks(context, matmul, dot))
            except Unsupported as why:
                yield Declined(dot, str(why))


def _blocks(context: Context, matmul: Matmul, dot: Node) -> Blocks:
    """Returns the blocks for one output layer, or raises `Unsupported`."""
    if not has_static_shape(dot):
        raise Unsupported("its shape is symbolic")
    logits, insists = dot.outputs[0], context.options.logits == "blockwise"
    if not insists and logits.size < LEAST_LOGITS:
        raise Unsupported("they are small")
    mesh = logits.aval.sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))
    loop, axis = _find_loop(context, dot, devices)
    columns, width = loop.downstream.row_size, matmul.sizes.contracted
    rows_per_position = logits.size // columns // axis.length(logits.shape)
    rows = min(max(_ROWS_FOR_EACH_FEATURE * width, _ROWS_IN_A_NARROW_BLOCK), _ROWS_IN_A_BLOCK)
    most = max(rows * devices // rows_per_position, 1)
    # With fewer rows than this, adding up the weight's gradient costs more than blocks save.
    least = 1 if insists else math.ceil(width / 2 * devices / rows_per_position)
    size = min(most, max(least, math.ceil(len(loop.rows) / _LEAST_BLOCKS)))
    size = next((n for n in range(size, size * 3 // 4, -1) if len(loop.rows) % n == 0), size)
    if not insists and (columns < 4 * width or size >= len(loop.rows)):
        raise Unsupported("blocks would save little memory")
    return Blocks(matmul, loop, axis, size)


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
