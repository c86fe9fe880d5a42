"""Compact forms for a value that waits in memory for the backward pass. No matmul reads them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jmp_scaling._base.axes import as_axes
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32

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
        on_device = _length_on_device(aval, axis)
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
        blocks = _split_axis(_refusing_derivatives(x), self.axis, self.block).astype(FLOAT32)
        low = blocks.min(inner, keepdims=True)
        # Not every backend's maximum propagates a NaN.
        high = jnp.where(jnp.isfinite(blocks), blocks, jnp.inf).max(inner, keepdims=True)
        scale = jnp.maximum(high / _STEPS - low / _STEPS, jnp.abs(high) / _LARGEST_OFFSET)
        scale = jnp.maximum(scale, jnp.finfo(FLOAT32).tiny)
        scale = lax.reduce_precision(scale, 8, 7)  # To bfloat16. XLA may skip a mere cast.
        offset = jnp.round((high / 2 + low / 2) / scale)
        values = jnp.clip(jnp.round(blocks / scale) - offset, -128, 127).astype(jnp.int8)
        scale = jnp.where(jnp.isfinite(high), scale, jnp.nan)
        return [_merge_axes(values, self.axis), scale.astype(BFLOAT16), offset.astype(jnp.int16)]

    def unpack(self, parts: Sequence[Array]) -> Array:
        values, scale, offset = (part.astype(FLOAT32) for part in parts)
        x = _merge_axes((_split_axis(values, self.axis, self.block) + offset) * scale, self.axis)
        if x.shape != self.aval.shape:
            x = lax.slice_in_dim(x, 0, self.aval.shape[self.axis], axis=self.axis)
        if self.aval.dtype == FLOAT16:  # Rounding up must not overflow.
            x = jnp.clip(x, jnp.finfo(FLOAT16).min, jnp.finfo(FLOAT16).max)
        return x.astype(self.aval.dtype)


@dataclasses.dataclass(frozen=True)
class Bits:
    """Stores a boolean mask without loss, with eight values in each byte."""

    bytes_per_value = 1 / 8

    @classmethod
    def fitting(cls, aval: ShapedArray) -> "Bits | None":
        fits = isinstance(aval.shape[-1], int) and _length_on_device(aval, aval.ndim - 1) % 8 == 0
        return cls() if fits else None

    def pack(self, x: Array) -> list[Array]:
        bits = _split_axis(x, x.ndim - 1, 8).astype(jnp.uint8)
        return [(bits << _positions(bits)).sum(-1, dtype=jnp.uint8)]

    def unpack(self, parts: Sequence[Array]) -> Array:
        packed = parts[0][..., None]
        return _merge_axes((packed >> _positions(packed)) & 1, packed.ndim - 2).astype(bool)


def _positions(like: Array) -> Array:
    return lax.broadcasted_iota(jnp.uint8, (*[1] * (like.ndim - 1), 8), like.ndim - 1)


def _length_on_device(aval: ShapedArray, axis: int) -> int:
    """Returns the length of one shard, as far as the type shows the sharding."""
    length = aval.shape[axis]
    for name in as_axes(aval.sharding.spec[axis]):
        length //= aval.sharding.mesh.shape[name]
    return length


def _split_axis(x: Array, axis: int, block: int) -> Array:
    shape, spec = list(x.shape), list(jax.typeof(x).sharding.spec)
    shape[axis : axis + 1] = shape[axis] // block, block
    return _reshape(x, shape, [*spec[: axis + 1], None, *spec[axis + 1 :]])


def _merge_axes(x: Array, axis: int) -> Array:
    shape, spec = list(x.shape), list(jax.typeof(x).sharding.spec)
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return _reshape(x, shape, [*spec[: axis + 1], *spec[axis + 2 :]])


def _reshape(x: Array, shape: Sequence[int], spec: Sequence[object]) -> Array:
    sharding = jax.typeof(x).sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return lax.reshape(x, shape, out_sharding=sharding)


@jax.custom_jvp
def _refusing_derivatives(x: Array) -> Array:
    """Returns `x`. The derivative of rounding is zero, so a second derivative would be wrong."""
    return x


@_refusing_derivatives.defjvp
def _refuse(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    raise ValueError(
        "saved_activations='int8' rounds the values that the gradient is computed from, so that "
        "gradient cannot be differentiated again. For a second derivative, leave the option out, "
        "or take the inner gradient inside the function that has the option."
    )
