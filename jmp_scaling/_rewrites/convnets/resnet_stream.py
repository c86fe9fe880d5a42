"""Rounds a ResNet's residual stream and its gradient to bfloat16 in each block.

    x = relu(x + batch_norm(conv(... conv(x))))

Conditions: a convolution rounds `x` anyway. Rounding would lose small increments, so the branch
must be of unit size: normalized, and not scaled by a step size afterwards. float16 is left alone,
because the stream's gradient could overflow it.

Gain: the addition reads the rounded copy, so no float32 copy is written in either pass.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.residual_stream import is_float32_sum
from jmp_scaling._jax import calls
from jmp_scaling._jax.names import RELU_FUNCTION, Op
from jmp_scaling._rewrites.convnets import batch_norm
from jmp_scaling._rewrites.convnets.convolutions import (
    convnet_nodes,
    is_bfloat16,
    path_to,
    stored_narrow,
    with_narrow_gradient,
)
from jmp_scaling._rewrites.interface import Context, Declined, Match, Rewrite, Subgraph
from jmp_scaling._roles.matmul import Matmul

_MOST_BLOCKS = 40  # In a row. ResNet-152 has 36.


class _Block(NamedTuple):
    """An addition, with the last convolution of each operand that is a branch, and else None."""

    add: Node
    branches: list[Matmul | None]


def find(context: Context) -> Iterator[Match | Declined]:
    for blocks in _streams(context):
        if len(blocks) > _MOST_BLOCKS:
            yield Declined(blocks[0].add, f"the stream has over {_MOST_BLOCKS} blocks")
        elif _is_iteration(blocks):
            yield Declined(blocks[0].add, "its blocks are in a loop, or repeat a weight")
        else:
            for block in blocks:
                yield from _matches(block)


def _streams(context: Context) -> list[list[_Block]]:
    """Returns the runs of blocks in which each block adds to the result of an earlier one."""
    streams: list[list[_Block]] = []
    stream_of: dict[Node | None, list[_Block]] = {}
    for node in convnet_nodes(context):
        if not is_float32_sum(node):
            continue
        block = _Block(node, [_last_convolution(x, context) for x in node.inputs])
        rest = [x for x, branch in zip(node.inputs, block.branches, strict=True) if not branch]
        if len(rest) == 2 or not all(_is_rounded_anyway(x, context) for x in rest):
            continue
        previous = path_to(rest[0], stop_at=stream_of).source if rest else None
        if (stream := stream_of.get(previous)) is None:
            streams.append(stream := [])
        stream.append(block)
        stream_of[node] = stream
    return streams


def _last_convolution(value: Value, context: Context) -> Matmul | None:
    """Returns the bfloat16 convolution of which a value is the normalized result, if it is one."""
    source, nodes = path_to(value)
    if not source or not is_bfloat16(source, context) or not value.only_user:
        return None
    matmul = context.analysis.found[source.index]
    assert isinstance(matmul, Matmul)
    return (
        matmul if any(map(batch_norm.normalizes, nodes)) and not any(map(_steps, nodes)) else None
    )


def _steps(node: Node) -> bool:
    """Whether a node may multiply by a step size: a scalar, or a factor for each example."""
    step = batch_norm.step_at(node.outputs[0])
    if not step or node.op not in (Op.MULTIPLY, Op.DIVIDE) or batch_norm.normalizes(node):
        return False
    return step.coefficient.size == 1 or step.coefficient.shape[0] != 1


def _is_rounded_anyway(stream: Value, context: Context) -> bool:
    # An input may be the state of an iteration that cannot be seen from here.
    return stream.maker is not None and any(is_bfloat16(user, context) for user in stream.users)


def _is_iteration(blocks: Sequence[_Block]) -> bool:
    """Whether the blocks are in a loop or repeat a weight, as the steps of a neural ODE do."""
    convolutions = [x for block in blocks for x in block.branches if x]
    if any(x.location.repeats != 1 or x.location.in_while_loop for x in convolutions):
        return True
    weights = [x.provenance[1].ancestors for x in convolutions]
    return len(set(weights)) < len(weights)


def _matches(block: _Block) -> Iterator[Match]:
    streams = tuple(i for i, branch in enumerate(block.branches) if not branch)
    yield Match((block.add.index,), NarrowSum(streams))
    for user in block.add.outputs[0].users:
        if calls.plain_rule_name(user.eqn) == RELU_FUNCTION and not user.inside:
            yield Match((user.index,), NarrowRelu())


class NarrowSum(Rewrite):
    """A residual addition that rounds its gradient, and the operands that are `streams`."""

    streams: tuple[int, ...]

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        args = [stored_narrow(x) if i in self.streams else x for i, x in enumerate(args)]
        return [with_narrow_gradient(*subgraph.as_written(args))]


class NarrowRelu(Rewrite):
    """A ReLU that is differentiated from the bfloat16 copy of its result.

    The next convolution saves that copy. The ReLU's operand would be recomputed from two arrays.
    """

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        relu = jax.custom_jvp(lambda x: jax.nn.relu(x))
        relu.defjvps(lambda t, y, _: jnp.where(lax.convert_element_type(y, BFLOAT16) > 0, t, 0))
        return [relu(*args)]
