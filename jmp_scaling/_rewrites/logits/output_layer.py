"""The three matmuls of an output layer, `logits = x @ w`, on a block of the rows of `x`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._formats.format import FLOAT16
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window, slice_of
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._rewrites.blocks.downstream import free_axes
from jmp_scaling._rewrites.matmuls.half_dot import HalfDot

_ALIGNMENT = 8  # XLA would pad and slice any other vocabulary again in every block.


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
        self._shape, self._rows = dot.outputs[0].shape, rows
        ((self._x_index, self.x_rows),) = _operand_axes(dot, rows)
        self.x, self.w = dot.inputs[self._x_index], dot.inputs[1 - self._x_index]
        self._narrow_x = {self.x: lax.convert_element_type(known[self.x], dtype)}
        self._vocabulary = free_axes(dot, 1 - self._x_index)[-1]
        ((_, columns),) = _operand_axes(dot, SubAxis(self._vocabulary))
        missing = -self._shape[self._vocabulary] % _ALIGNMENT
        self.weight = _padded(
            lax.convert_element_type(known[self.w], dtype), columns.axis, 0, missing
        )

    def rows_of_x(self, rows: Window) -> Array:
        return slice_of(self.x, {self.x_rows: rows}, self._narrow_x)

    def logits(self, x: Array) -> Array:
        """Returns a block's logits in float32, with the columns of the padding."""
        operands = (self.weight, x) if self._x_index else (x, self.weight)
        return HalfDot(self._product, self._dtype, wide_result=True)(*operands)

    def without_padding(self, logits: Array) -> Array:
        return lax.slice_in_dim(logits, 0, self._shape[self._vocabulary], axis=self._vocabulary)

    def gradients(self, x: Array, dlogits: Array, of_x: bool, of_w: bool) -> list[Array]:
        """Returns a block's gradient of `x` and its share of that of `weight`, if asked for."""
        scale = None
        if self._dtype == FLOAT16:
            # The loss scale is not known yet, so bring the block to the top of float16's range.
            scale = lax.stop_gradient(jnp.maximum(jnp.abs(dlogits).max(), 2.0**-100)) / 2**14
            dlogits /= scale
        cotangent = dlogits.astype(self._dtype)

        def gradient(index: int, operand: Array, other: Array, wide: bool) -> Array:
            def via(product: Product, *operands: Array) -> Array:
                return HalfDot(product, self._dtype, wide or scale is not None)(*operands)

            found = self._product.transpose(index, jax.typeof(operand), cotangent, other, via=via)
            return found if scale is None else found * scale

        dx = [gradient(self._x_index, x, self.weight, wide=False)] if of_x else []
        return dx + ([gradient(1 - self._x_index, self.weight, x, wide=True)] if of_w else [])

    def with_all_rows(self, dx: Array, rows: range) -> Array:
        """Adds zeros for the rows that the loss does not read, as when it shifts the logits."""
        return _padded(dx, self.x_rows.axis, rows.start, self._rows.length(self._shape) - rows.stop)


def _operand_axes(dot: Node, axis: SubAxis) -> list[tuple[int, SubAxis]]:
    """Returns the operands that have an axis of the result, each with where it lies there."""
    return [(i, sub) for i, sub in enumerate(indexing.backward(dot.eqn, axis) or ()) if sub]


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
    return jnp.pad(x, widths) if before or after else x
