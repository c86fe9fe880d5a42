"""Makes the gradient of an array that is broadcast and added cheaper, on a GPU.

    y = x @ w + bias
    tokens = patches @ w + positions

Conditions: the sum is float32. A bias's cotangent is rounded only if its matmul rounds it anyway.

Gain: that gradient is a sum over the batch, which XLA handles badly in two ways:

- The sum reads the float32 cotangent, while the backward matmuls read a 16-bit copy. XLA then
  writes both to memory. So the sum reads the 16-bit copy too, and still adds in float32.
- For a table of positions, XLA makes the batch the innermost axis of the whole residual stream,
  and transposes at every matmul. So the cotangent's layout is fixed.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import traits
from jmp_scaling._jax.derivatives import with_cotangent_through
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.target import hinted_on_gpu
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul, ScaledMatmul


def find(context: Context) -> Iterator[Match]:
    for node, operand in _additions(context):
        bias, dot = node.inputs[operand], _lowered_dot(node.inputs[1 - operand], context)
        # Only a stream of (batch, tokens, features) is known to be best in row-major order.
        is_table = len(bias.shape) == 3 and bias.shape[2] != 1 and bias.shape[:2] != (1, 1)
        if dot or is_table:
            dtype = dot[1].recipe.result if dot else None
            yield Match((node.index,), BiasAdd(operand, dtype, is_table))


def scaled_dots_with_a_bias(context: Context) -> dict[int, Rewrite]:
    """Returns new rewrites for those dots, which know that their cotangent's columns are summed."""
    dots = (_lowered_dot(node.inputs[1 - i], context) for node, i in _additions(context))
    return {
        index: dataclasses.replace(dot, has_bias=True)
        for index, dot in filter(None, dots)
        if isinstance(dot, ScaledMatmul)
    }


def _additions(context: Context) -> Iterator[tuple[Node, int]]:
    """Yields each float32 addition that broadcasts one operand, with that operand's index."""
    for node in context.graph.nodes if context.rewrites and context.on_gpu else ():
        if node.op != Op.ADD or node.inside or traits.has_partial_sums(node.eqn):
            continue
        result, operand = node.outputs[0], int(node.inputs[1].size < node.inputs[0].size)
        if result.aval.dtype == FLOAT32 and node.inputs[1 - operand].shape == result.shape:
            if 1 < node.inputs[operand].size < result.size:
                yield node, operand


def _lowered_dot(value: Value, context: Context) -> tuple[int, DowncastMatmul] | None:
    """Returns the index and rewrite of the dot whose rounded result is `value`, and only that."""
    while value.only_user and (node := value.maker):
        dot = context.rewrites.get(node.index)
        if node.op == Op.DOT and isinstance(dot, DowncastMatmul) and not dot.wide_result:
            return node.index, dot
        if node.op not in (Op.RESHAPE, Op.TRANSPOSE):
            break
        value = node.inputs[0]
    return None


class BiasAdd(Rewrite):
    """An addition whose broadcast operand has a hint on its gradient.

    Attributes:
        operand: The index of the operand that is broadcast.
        dtype: What the cotangent is rounded to before it is summed, if anything.
        fixes_layout: Whether the cotangent must be in row-major order.
    """

    operand: int
    dtype: np.dtype | None
    fixes_layout: bool

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        bias, other = args[self.operand], args[1 - self.operand]
        whole = lax.add(lax.full_like(other, -0.0), bias)  # With the sharding of `other`.
        hint = functools.partial(hinted_on_gpu, self._hint)
        return [lax.add(other, with_cotangent_through(hint, whole))]

    def _hint(self, cotangent: Array) -> Array:
        x = cotangent
        if self.dtype is not None:
            # XLA would remove the two casts if nothing stood between them.
            info = jnp.finfo(self.dtype)
            x = lax.reduce_precision(x.astype(self.dtype), info.nexp, info.nmant)
        if self.fixes_layout:
            x = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
        return x.astype(cotangent.dtype)
