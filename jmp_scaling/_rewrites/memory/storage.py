"""Compact forms for a value that waits in memory for the backward pass. No matmul reads them."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jmp_scaling._base.axes import explicit_shards
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32
from jmp_scaling._jax.derivatives import without_derivative
from jmp_scaling._quantized.blocks import in_blocks, joined

_BLOCK = 32
_SHORTEST_BLOCK = 7
_STEPS = 253  # Of int8's 255. The rest is room for rounding the scale and the offset.
_LARGEST_OFFSET = 32000  # Within int16, with the same room.


@dataclasses.dataclass(frozen=True)
class Int8Blocks:
    """Stores floats as `(int8 + offset) * scale`, with a scale and an offset for each block.

    The offset centres the 8 bits on the block's range, so a large mean costs no accuracy. It is an
    integer, so zero stays exact. A block with an inf or a NaN comes back as all NaN.

    Attributes:
        aval: The type of the array.
        axis: The axis along which the blocks run.
        block: The number of values in a block.
    """

    aval: ShapedArray
    axis: int
    block: int

    @classmethod
    def fitting(cls, aval: ShapedArray, axis: int) -> "Int8Blocks | None":
        """Returns the form for an array, or None if the axis cannot be divided into blocks."""
        if not isinstance(length := aval.shape[axis], int):
            return None
        on_device = length // explicit_shards(aval, axis)
        block = max(n for n in range(1, _BLOCK + 1) if on_device % n == 0)
        if block < _BLOCK // 2 and on_device == length > 2 * _BLOCK:
            block = _BLOCK  # With padding.
        return cls(aval, axis, block) if block >= _SHORTEST_BLOCK else None

    @property
    def bytes_per_value(self) -> float:
        return 1 + 4 / self.block

    def pack(self, x: Array) -> list[Array]:
        if missing := -x.shape[self.axis] % self.block:
            widths = [(0, missing * (axis == self.axis)) for axis in range(x.ndim)]
            x = jnp.pad(x, widths, mode="edge")
        inner = self.axis + 1
        blocks = in_blocks(without_derivative(_second_derivative, x), self.axis, self.block).astype(
            FLOAT32
        )
        low = blocks.min(inner, keepdims=True)
        # Not every backend's maximum propagates a NaN.
        high = jnp.where(jnp.isfinite(blocks), blocks, jnp.inf).max(inner, keepdims=True)
        scale = jnp.maximum(high / _STEPS - low / _STEPS, jnp.abs(high) / _LARGEST_OFFSET)
        scale = jnp.maximum(scale, jnp.finfo(FLOAT32).tiny)
        scale = lax.reduce_precision(scale, 8, 7)  # To bfloat16. XLA may skip a mere cast.
        offset = jnp.round((high / 2 + low / 2) / scale)
        values = jnp.clip(jnp.round(blocks / scale) - offset, -128, 127).astype(jnp.int8)
        scale = jnp.where(jnp.isfinite(high), scale, jnp.nan)
        return [joined(values, self.axis), scale.astype(BFLOAT16), offset.astype(jnp.int16)]

    def unpack(self, parts: Sequence[Array]) -> Array:
        values, scale, offset = (part.astype(FLOAT32) for part in parts)
        blocks = (in_blocks(values, self.axis, self.block) + offset) * scale
        x = joined(blocks, self.axis, self.aval.shape[self.axis])
        if self.aval.dtype == FLOAT16:  # Rounding up must not overflow.
            x = jnp.clip(x, jnp.finfo(FLOAT16).min, jnp.finfo(FLOAT16).max)
        return x.astype(self.aval.dtype)


@dataclasses.dataclass(frozen=True)
class Bits:
    """Stores a boolean mask without loss, with eight values in each byte."""

    bytes_per_value = 1 / 8

    @classmethod
    def fitting(cls, aval: ShapedArray) -> "Bits | None":
        fits = (
            isinstance(aval.shape[-1], int)
            and aval.shape[-1] % (8 * explicit_shards(aval, -1)) == 0
        )
        return cls() if fits else None

    def pack(self, x: Array) -> list[Array]:
        return [jnp.packbits(x, -1)]

    def unpack(self, parts: Sequence[Array]) -> Array:
        return jnp.unpackbits(parts[0], -1).astype(bool)


def _second_derivative() -> ValueError:
    return ValueError(
        "saved_activations='int8' rounds the values that the gradient is computed from, so that "
        "gradient cannot be differentiated again. For a second derivative, leave the option out, "
        "or take the inner gradient inside the function that has the option."
    )
