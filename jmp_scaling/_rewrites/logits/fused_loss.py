"""Runs a large output layer and its loss in blocks of rows, with no extra matmul.

    losses = cross_entropy(x @ w, labels)
    loss = losses.mean()  # Or DPO's `-log_sigmoid(...)`, or anything else.

This is a fused linear cross-entropy (https://arxiv.org/abs/2410.10989), for any loss. A weighted
sum of the tokens' losses has its gradients at the end of the loop: see `weighted_sum.py`. Any other
function of them keeps one 16-bit gradient for each logit: see `per_token.py`.

Conditions: the layer runs in 16 bits, and each token's loss depends on its own logits alone.

Gain: float32 logits exist only a block at a time. If they are also returned and something reads
them, they exist whole, but their gradient still does not.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from jmp_scaling._base.axes import is_partitioned
from jmp_scaling._formats.format import BFLOAT16, FLOAT16
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import MATMULS
from jmp_scaling._jax.partial_sums import most_shards
from jmp_scaling._rewrites.blocks import label_comparison
from jmp_scaling._rewrites.blocks.downstream import free_axes
from jmp_scaling._rewrites.blocks.row_loop import RowLoop
from jmp_scaling._rewrites.interface import Context, Declined, Match, Unsupported
from jmp_scaling._rewrites.logits.loss_in_blocks import LossInBlocks
from jmp_scaling._rewrites.logits.loss_total import WeightedSum, inputs_with_gradient
from jmp_scaling._rewrites.logits.online_softmax import softmax_sums
from jmp_scaling._rewrites.logits.per_token import FusedTokenLosses, TokenLosses
from jmp_scaling._rewrites.logits.search import Blocks, try_each
from jmp_scaling._rewrites.logits.weighted_sum import FusedWeightedSum
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul


def find(context: Context) -> Iterator[Match | Declined]:
    return try_each(context, _match)


def _match(context: Context, blocks: Blocks) -> Match:
    matmul, loop, axis, size = blocks
    dot = loop.downstream.dot
    if not context.is_on("fused_loss"):
        raise Unsupported("the rewrite 'fused_loss' is off")
    if not isinstance(rewrite := context.chosen[dot.index], HalfMatmul):
        raise Unsupported("the layer does not run in 16 bits")
    if matmul.location.in_jvp_rule or traits.has_partial_sums(dot.eqn):
        raise Unsupported("the layer is in a custom_jvp function, or has a reduced sharding")
    if dot.inputs[0] is dot.inputs[1] or not free_axes(dot, 0) or not free_axes(dot, 1):
        raise Unsupported("it is not a matrix times another")
    if any(x.aval.dtype == FLOAT16 for x in loop.downstream.large):
        raise Unsupported("its logits are float16, so their gradient needs the loss scale")
    loop, make = _form(context, loop, axis)
    if any(node.op in MATMULS for node in loop.downstream.nodes[1:]):
        raise Unsupported("another matmul follows")
    is_online = context.on_gpu and context.is_on("online_softmax")
    is_mesh_known = is_partitioned(context.graph.mesh)
    return make(
        loop,
        axis,
        size,
        ((dot.index, dataclasses.replace(rewrite, rounded_on_gpu=())),),
        label_comparison.applies(context, loop.downstream),
        dtype=rewrite.recipe.result,
        shards=_shards(context, dot, axis, rewrite),
        softmax_sums=softmax_sums(loop) if is_online else (),
        is_one_block_if_split=not is_mesh_known and context.options.logits != "blockwise",
    ).as_match(context.graph)


def _shards(context: Context, dot: Node, axis: SubAxis, rewrite: HalfMatmul) -> int:
    """Returns the number of partial sums for "bfloat16_exchange", along the rows' first axis."""
    if not context.is_on("bfloat16_exchange") or rewrite.recipe.result != BFLOAT16:
        return 1
    rows = [axes for axes in (free_axes(dot, 0), free_axes(dot, 1)) if axis.axis in axes]
    first = rows[0][0]
    size = axis.outer if first == axis.axis else dot.outputs[0].shape[first]
    return math.gcd(size, most_shards(dot.outputs[0].aval, first))


def _form(
    context: Context, loop: RowLoop, axis: SubAxis
) -> tuple[RowLoop, Callable[..., LossInBlocks]]:
    """Returns the form of the fused loss that keeps the least, with its loop."""
    start = loop.downstream
    made = {x for node in start.nodes for x in node.outputs}
    inputs = {x for node in start.nodes for x in node.inputs if x.literal is None} - made
    if not inputs_with_gradient(loop.results, inputs):
        loop.check_results_are_small()
        return loop, LossInBlocks
    with contextlib.suppress(Unsupported):
        total = WeightedSum.of(context, start, axis)
        return total.loop, functools.partial(FusedWeightedSum, found=total)
    if context.options.logits == "blockwise":
        raise Unsupported("recomputing its blocks takes less memory")
    losses = TokenLosses.of(context, start, axis)
    return losses.loop, functools.partial(FusedTokenLosses, found=losses)
