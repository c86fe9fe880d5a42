"""The three matmuls of an output layer, `logits = x @ w`, on a block of the rows of `x`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._base.axes import may_be_split
from jmp_scaling._base.tree import widen
from jmp_scaling._formats.format import FLOAT16, FLOAT32
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window, slice_of
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._jax.partial_sums import by_shard, sum_of_shards
from jmp_scaling._jax.types import Shape
from jmp_scaling._quantized.dot_axes import Axes, align
from jmp_scaling._rewrites.blocks.downstream import free_axes
from jmp_scaling._rewrites.matmuls.half_dot import HalfDot

_ALIGNMENT = 8  # XLA would pad and slice any other vocabulary again in every block.


class Cotangent(NamedTuple):
    """The logits' gradient in 16 bits. In float16, each row is multiplied by a `scale`."""

    values: Array
    scale: Array | None = None


class OutputLayer:
    """A dot whose operands are cast once, before the loop over its blocks.

    Attributes:
        x: The operand that has the rows.
        x_rows: Where they lie in it.
        w: The other operand.
        weight: Its value in the compute dtype, padded with zeros to an aligned vocabulary.
    """

    def __init__(
        self, dot: Node, rows: SubAxis, dtype: np.dtype, known: Mapping[Value, Array]
    ) -> None:
        self._product, self._dtype = Product.of(indexing.unsharded(dot.eqn)), dtype
        self._known = known
        self._dot, self._shape, self._rows = dot, dot.outputs[0].shape, rows
        ((self._x_index, self.x_rows),) = _operand_axes(dot, rows)
        self.x, self.w = dot.inputs[self._x_index], dot.inputs[1 - self._x_index]
        self._cast = with_whole_features(dot, {x: known[x].astype(dtype) for x in dot.inputs})
        self._columns = free_axes(dot, 1 - self._x_index)
        self._vocabulary = self._columns[-1]
        ((_, columns),) = _operand_axes(dot, SubAxis(self._vocabulary))
        self._missing = -self._shape[self._vocabulary] % _ALIGNMENT
        self.weight = _padded(self._cast[self.w], columns.axis, 0, self._missing)

    def rows_of_x(self, rows: Window) -> Array:
        return slice_of(self.x, {self.x_rows: rows}, self._cast)

    def logits(self, rows: Window) -> Array:
        """Returns a block's logits in the model's dtype, with the columns of the padding."""
        (logits,), x = self._dot.outputs, self.rows_of_x(rows)
        if logits in self._known:
            block = slice_of(logits, {self._rows: rows}, self._known)
            return _padded(block, self._vocabulary, 0, self._missing)
        operands = (self.weight, x) if self._x_index else (x, self.weight)
        return HalfDot(self._product, self._dtype, logits.aval.dtype == FLOAT32)(*operands)

    def padded_shape(self, rows: int) -> Shape:
        """Returns the shape of `logits` for so many rows."""
        columns = self._shape[self._vocabulary] + self._missing
        return SubAxis(self._vocabulary).resized(self._rows.resized(self._shape, rows), columns)

    def without_padding(self, logits: Array) -> Array:
        return lax.slice_in_dim(logits, 0, self._shape[self._vocabulary], axis=self._vocabulary)

    def downcast(self, dlogits: Array) -> Cotangent:
        if self._dtype != FLOAT16:
            return Cotangent(dlogits.astype(self._dtype))
        scale = _float16_scale(dlogits, self._columns)
        return Cotangent((dlogits / scale).astype(FLOAT16), scale)

    def like_x(self, by_row: Array) -> Array:
        """Lays out logits with a vocabulary of 1, so that they broadcast against `x`."""
        lhs, rhs = (len(x.shape) for x in self._dot.inputs)
        labels, out = indexing.dot_labels(lhs, rhs, matmuls.dimension_numbers(self._dot.eqn))
        return align(by_row, Axes(out), Axes(labels[self._x_index]))

    def gradient_of_x(self, x: Array, dlogits: Cotangent) -> Array:
        """Returns the gradient of some rows of `x`, of which it reads only the type."""
        if dlogits.scale is None:
            return self._transposed(self._x_index, x, dlogits.values, self.weight, wide=False)
        found = self._transposed(self._x_index, x, dlogits.values, self.weight, wide=True)
        return found * self.like_x(dlogits.scale)

    def zero_gradients(self, shards: int) -> Array:
        return jnp.zeros_like(self.weight, FLOAT32, shape=(shards, *self.weight.shape))

    def partial_gradients(self, x: Array, dlogits: Cotangent, shards: int) -> Array:
        """Returns a stack with the gradient of `weight` from each shard of some rows."""
        if shards == 1:
            return self._gradient_of_weight(x, dlogits)[None]
        axis = free_axes(self._dot, self._x_index)[0]
        ((_, in_x),) = _operand_axes(self._dot, SubAxis(axis))
        parts = by_shard(x, in_x.axis, shards), Cotangent(by_shard(dlogits.values, axis, shards))
        return jax.vmap(self._gradient_of_weight)(*parts)

    def summed(self, partial_gradients: Array) -> Array:
        """Returns the gradient of `w`, without the padding."""
        total = sum_of_shards(partial_gradients)
        return lax.slice(total, [0] * total.ndim, self.w.shape)

    def _gradient_of_weight(self, x: Array, dlogits: Cotangent) -> Array:
        """Returns the share that some rows of `x` have in the gradient of `weight`."""
        index = 1 - self._x_index
        if dlogits.scale is None:
            return self._transposed(index, self.weight, dlogits.values, x, wide=True)
        scaled = widen(x) * self.like_x(dlogits.scale)
        scale = _float16_scale(scaled, range(x.ndim)).squeeze()
        return self._transposed(index, self.weight, dlogits.values, scaled / scale, True) * scale

    def _transposed(
        self, index: int, operand: Array, cotangent: Array, other: Array, wide: bool
    ) -> Array:
        def via(product: Product, *operands: Array) -> Array:
            return HalfDot(product, self._dtype, wide)(*operands)

        aval = jax.typeof(operand).update(dtype=self._dtype)
        return self._product.transpose(index, aval, cotangent, other.astype(self._dtype), via=via)

    def with_all_rows(self, dx: Array, rows: range) -> Array:
        """Adds zeros for the rows that the loss does not read, as when it shifts the logits."""
        return _padded(dx, self.x_rows.axis, rows.start, self._rows.length(self._shape) - rows.stop)


def with_whole_features(dot: Node, known: Mapping[Value, Array]) -> dict[Value, Array]:
    """Returns `known`, with the dot's operands gathered along the axes that it contracts.

    Without this constraint, XLA would gather a weight that FSDP shards so in every block.
    """
    found = dict(known)
    for x, features in zip(dot.inputs, matmuls.dimension_numbers(dot.eqn)[0], strict=True):
        if x in known and may_be_split(known[x]):
            spec = [None if i in features else jax.P.UNCONSTRAINED for i in range(len(x.shape))]
            mesh = jax.typeof(known[x]).sharding.mesh
            found[x] = lax.with_sharding_constraint(known[x], jax.NamedSharding(mesh, jax.P(*spec)))
    return found


def _float16_scale(x: Array, axes: Iterable[int]) -> Array:
    """Returns the divisor that brings `x` to the top of float16's range. No loss scale is known."""
    return jnp.maximum(jnp.abs(x).max(tuple(axes), keepdims=True) / 2**14, 2.0**-114)


def _operand_axes(dot: Node, axis: SubAxis) -> list[tuple[int, SubAxis]]:
    """Returns the operands that have an axis of the result, each with where it lies there."""
    return [(i, sub) for i, sub in enumerate(indexing.backward(dot.eqn, axis) or ()) if sub]


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
    return jnp.pad(x, widths) if before or after else x
