"""Scaling arrays into FP8 and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmp_scaling._base.checks import as_floating_dtype
from jmp_scaling._formats.format import E4M3, E5M2, Format


class Quantized(NamedTuple):
    """An array as `values * scale`.

    Attributes:
        values: An FP8 array.
        scale: float32. A scalar, or of the values' rank with size 1 on the axes that share a scale.
    """

    values: jax.Array
    scale: jax.Array


def quantize(x: ArrayLike, dtype: DTypeLike, axis: int | Sequence[int] | None = None) -> Quantized:
    """Scales an array so that its largest magnitude is the largest of an FP8 type, and rounds it.

    Finite values stay finite. An inf or a NaN is never hidden, and may spoil all that shares its
    scale. It has no derivative.

    Args:
        x: A real floating array, within the range of float32.
        dtype: `jnp.float8_e4m3fn` or `jnp.float8_e5m2`.
        axis: The axis or axes along which values share a scale: -1 gives a matrix one scale per
            row. None gives one scale in all.

    Examples:
        >>> q = js.quantize(jnp.array([896.0, -3.0]), jnp.float8_e4m3fn)
        >>> print(q.values, q.scale, js.dequantize(q))
        [448 -1.5] 2.0 [896.  -3.]
    """
    target = as_floating_dtype(dtype, "dtype")
    if target not in (E4M3, E5M2):
        raise ValueError(f"dtype must be jnp.float8_e4m3fn or jnp.float8_e5m2, not {target}.")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"x must be a real floating array, not {x.dtype}. Cast it to float32 first."
        )
    axes = None if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim, "axis")
    x = x.astype(jnp.float32)
    return round_with_scale(x, scale_for(x, target, axes), target)


def to_format(x: jax.Array, format: Format, contracted: tuple[int, ...]) -> Quantized:
    """A float32 operand of a product that contracts some of its axes, in a format with scales."""
    axes = contracted if format.block == "row" else None
    return round_with_scale(x, scale_for(x, format.dtype, axes), format.dtype)


def scale_for(x: jax.Array, dtype: np.dtype, axes: tuple[int, ...] | None) -> jax.Array:
    largest = jnp.max(jnp.abs(_underivable(x)), axes, keepdims=axes is not None, initial=0)
    return jnp.maximum(largest / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)


def round_with_scale(x: jax.Array, scale: jax.Array, dtype: np.dtype) -> Quantized:
    # No clamp is needed: rounding can overshoot the largest value only by far less than a step.
    return Quantized((x * (1 / scale)).astype(dtype), scale)


@jax.custom_jvp
def _underivable(x: jax.Array) -> jax.Array:
    return x


@_underivable.defjvp
def _no_derivative(*args: Any) -> NoReturn:
    # JAX's own rule would round tangents to FP8 with no scale of their own, and lose most of them.
    raise TypeError(
        "Rounding to FP8 has no derivative, so FP8 matmuls have first derivatives only. For a "
        "second one, such as a gradient penalty, put that part under "
        "precision_scope('mixed_bfloat16'). For quantize itself, stop the gradient of its input."
    )


def dequantize(q: Quantized) -> jax.Array:
    """The float32 array that the result of `quantize` stands for."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be the result of quantize, not a {type(q).__name__}.")
    values, largest = q.values.astype(jnp.float32), jnp.finfo(jnp.float32).max
    scale = jnp.expand_dims(q.scale, range(jnp.ndim(q.scale), values.ndim))  # As `vmap` leaves it.
    x = values * scale  # The scale's rounding can carry float32's largest value over the edge.
    return jnp.where(jnp.isfinite(values) & jnp.isfinite(scale), jnp.clip(x, -largest, largest), x)
