"""Matches an array that is broadcast and added, and makes its gradient cheaper on a GPU.

    y = x @ w + bias
    tokens = patches @ w + positions

That gradient is a sum over the batch, which XLA handles badly in two ways:

- The sum reads the float32 cotangent, while the backward matmuls read a 16-bit copy. XLA then
  writes both to memory. So the sum reads the 16-bit copy too, and still adds in float32.
- For a table of positions, XLA makes the batch the innermost axis of the whole residual stream,
  and transposes at every matmul. So the cotangent's layout is fixed.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Value
from jmp_scaling._jax import traits
from jmp_scaling._jax.gradient_hints import with_gradient_hint
from jmp_scaling._jax.names import Op


def find(context: Context) -> Iterator[Match]:
    for node in context.graph.nodes if context.rewrites else ():
        if node.op != Op.ADD or node.inside or traits.has_partial_sums(node.eqn):
            continue
        result, operand = node.outputs[0], int(node.inputs[1].size < node.inputs[0].size)
        bias, other = node.inputs[operand], node.inputs[1 - operand]
        if result.aval.dtype != FLOAT32 or other.shape != result.shape:
            continue
        if not 1 < bias.size < result.size:
            continue
        dtype = _cotangent_dtype(other, context)
        # Only a stream of (batch, tokens, features) is known to be best in row-major order.
        is_table = len(bias.shape) == 3 and bias.shape[2] != 1 and bias.shape[:2] != (1, 1)
        if dtype is not None or is_table:
            yield Match((node.index,), BiasAdd(operand, dtype, is_table))


def _cotangent_dtype(value: Value, context: Context) -> np.dtype | None:
    """Returns the 16-bit dtype of the dot whose result is `value`, if nothing else reads that."""
    while len(value.users) == 1 and not value.is_output and (node := value.maker):
        dot = context.rewrites.get(node.index)
        if node.op == Op.DOT and isinstance(dot, HalfMatmul) and not dot.wide_result:
            return dot.recipe.result
        if node.op not in (Op.RESHAPE, Op.TRANSPOSE):
            break
        value = node.inputs[0]
    return None


@dataclasses.dataclass(frozen=True)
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
        return [lax.add(other, with_gradient_hint(whole, self))]

    def __call__(self, cotangent: Array) -> Array:
        """The hint. Unlike a bound method it compares by value, so JAX lowers equal ones once."""
        x = cotangent
        if self.dtype is not None:
            # XLA would remove the two casts if nothing stood between them.
            info = jnp.finfo(self.dtype)
            x = lax.reduce_precision(x.astype(self.dtype), info.nexp, info.nmant)
        if self.fixes_layout:
            x = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
        return x.astype(cotangent.dtype)
