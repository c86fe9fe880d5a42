"""Quantizing arrays to 8 or 4 bits with scales, and back.

`quantize` and `dequantize` are public. The low-precision matmuls call `to_format`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jmp_scaling._base.quantized import Quantized, is_quantized
from jmp_scaling._base.tree import PyTree, is_array, map_nodes
from jmp_scaling._formats.format import (
    BLOCK_LENGTHS,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FLOAT32,
    INT8,
    NAMED_FORMATS,
    Format,
    largest_of,
)
from jmp_scaling._formats.rounding import round_hashed, round_to_e2m1, via_bfloat16
from jmp_scaling._jax.derivatives import without_derivative
from jmp_scaling._quantized import blocks
from jmp_scaling._quantized.restored import check_format


def quantize(x: ArrayLike, dtype: DTypeLike, axis: int | Sequence[int] | None = None) -> Quantized:
    """Scales an array to fill the range of an 8-bit or 4-bit format, and rounds it.

    Finite values stay finite. An inf or a NaN is never hidden, and may corrupt all values that
    share its scale. This function has no derivative.

    Args:
        x: A real floating array, within the range of float32.
        dtype: "float8" or `jnp.float8_e4m3fn`, which are the same, `jnp.float8_e5m2`, "int8", or a
            block format: "mxfp8" or "mxfp4" with blocks of 32, or "nvfp4" with blocks of 16. The
            last block may be short.
        axis: The axis along which values share a scale: -1 gives a matrix one scale per row, or
            blocks along its rows. FP8 and int8 take several axes too. None means one scale for
            the whole array with the two FP8 dtypes, and -1 with the other formats.

    Examples:
        >>> q = js.quantize(jnp.array([896.0, -3.0]), jnp.float8_e4m3fn)
        >>> print(q.values, q.scale, js.dequantize(q))
        [448 -1.5] 2.0 [896.  -3.]
        >>> js.quantize(jnp.ones((3, 70)), "mxfp4").scale.shape
        (3, 3)
    """
    if is_quantized(x):
        raise TypeError("x is already quantized. To change its format, pass dequantize(x).")
    leaves = jax.tree.leaves(x)
    if isinstance(x, Mapping) or any(
        leaf is not x and is_array(leaf) and leaf.ndim for leaf in leaves
    ):
        raise TypeError(
            f"quantize takes one array, not a {type(x).__name__}. For a tree of parameters, use "
            "quantize_params."
        )
    format, x = as_format(dtype, axis), jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"x must be a real floating array, not {x.dtype}. Cast it to float32 first."
        )
    axes: tuple[int, ...] = ()
    if format.block != "tensor" or format.block_scale is not None:
        axes = np.lib.array_utils.normalize_axis_tuple(-1 if axis is None else axis, x.ndim, "axis")
    if format.block_scale is not None and len(axes) != 1:
        raise ValueError(f"The blocks of {format.name} run along one axis, not along {axis}.")
    return to_format(x.astype(jnp.float32), format, axes)


def as_format(dtype: DTypeLike, axis: object, argument: str = "dtype") -> Format:
    name = dtype.lower() if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    name = E4M3.name if name in ("float8", "fp8") else name
    if name in NAMED_FORMATS:
        return NAMED_FORMATS[name]
    if name in (E4M3.name, E5M2.name):
        return Format(np.dtype(name), "tensor" if axis is None else "row")
    raise ValueError(
        f"{argument} must be jnp.float8_e4m3fn or jnp.float8_e5m2, or one of 'float8', "
        f"{', '.join(map(repr, NAMED_FORMATS))}, not {dtype!r}."
    )


def to_format(
    x: jax.Array, format: Format, contracted: tuple[int, ...], free: tuple[int, ...] = ()
) -> Quantized:
    """Quantizes a float32 operand of a matmul to a format that has scales.

    Args:
        x: The operand.
        format: The format. If it is `rotated`, so is the result.
        contracted: The axes that the matmul sums over. Blocks run along one of them.
        free: The axes that only this operand has. Square blocks run along one of them too.
    """
    if format.block_scale is None:
        axes = contracted if format.block == "row" else None
        return round_with_scale(x, scale_for(x, format.dtype, axes), format.dtype)
    x, length = forbid_derivative(x), BLOCK_LENGTHS[format.block_scale]
    axis = block_axis(x.shape, format, contracted)
    x = via_bfloat16(blocks.rotated(x, axis)) if format.rotated else x
    # As integers, magnitudes keep their order, and NaN is the largest on every device.
    largest = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    # With one order of a square's axes, XLA sees that both products quantize a weight alike.
    others = [block_axis(x.shape, format, free)] if format.square and free else []
    for along in sorted([axis, *others], reverse=True):
        largest = blocks.block_max(largest, along, length)
    scale: Any
    if format.block_scale == E8M0:
        scale, inverse = _powers_of_two(largest, format.dtype)
    else:
        scale, inverse = _two_level_scales(lax.bitcast_convert_type(largest, FLOAT32), format.dtype)
    if others:  # A kernel takes a scale for each row of a square.
        rows = [largest.shape[i] if i == axis else size for i, size in enumerate(x.shape)]
        scale = Quantized(blocks.spread(scale.values, rows, length), scale.scale)
    top = largest_of(format.dtype)
    scaled = jnp.clip(x * blocks.spread(inverse, x.shape, length), -top, top)
    if format.stochastic:
        scaled = round_hashed(scaled, format.dtype, scale.scale)
    elif format.dtype == E2M1:
        scaled = round_to_e2m1(scaled)
    return Quantized(scaled.astype(format.dtype), scale)


def block_axis(shape: Sequence[int], format: Format, axes: tuple[int, ...]) -> int:
    """Returns the axis, among `axes`, along which the blocks of a block format run."""
    return blocks.best_axis(shape, axes, BLOCK_LENGTHS[np.dtype(format.block_scale)])


def _powers_of_two(largest: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns the smallest power-of-two scales that avoid clipping, in E8M0, and their inverses.

    `largest` holds each block's largest magnitude, as float32 bits viewed as int32.
    """
    # A quotient or a logarithm would be rounded, and so be wrong at exact powers of two.
    top = np.float32(largest_of(dtype)).view(np.int32)
    exponent = jnp.maximum(((largest - top + (2**23 - 1)) >> 23) + 127, 0)
    inverse = lax.bitcast_convert_type((254 - exponent) << 23, FLOAT32)
    # FP4 has no NaN, so an inf or a NaN is recorded as a NaN scale, which is 255 in E8M0.
    exponent = jnp.where(largest >= 255 << 23, 255, exponent)
    return lax.bitcast_convert_type(exponent.astype(jnp.uint8), E8M0), inverse


def _two_level_scales(largest: jax.Array, dtype: np.dtype) -> tuple[Quantized, jax.Array]:
    """Returns NVFP4's scales, E4M3 per block times one float32, and the products' inverses."""
    top, least = largest_of(dtype), float(jnp.finfo(E4M3).tiny)
    # The floor keeps the inverses finite.
    floor = 2.0**-119
    overall = jnp.maximum(largest / (top * largest_of(E4M3)), floor)
    overall = overall.max(initial=floor if largest.size == 0 else None)
    scales = jnp.clip(largest / top / overall, least, largest_of(E4M3)).astype(E4M3)
    return Quantized(scales, overall), 1 / overall / scales.astype(FLOAT32)


def scale_for(x: jax.Array, dtype: np.dtype, axes: tuple[int, ...] | None) -> jax.Array:
    """Returns the scale that maps the largest magnitude along `axes` to the maximum of `dtype`."""
    largest = jnp.max(jnp.abs(forbid_derivative(x)), axes, keepdims=axes is not None, initial=0)
    return jnp.maximum(largest / largest_of(dtype), jnp.finfo(jnp.float32).tiny)


def round_with_scale(x: jax.Array, scale: jax.Array, dtype: np.dtype) -> Quantized:
    """Divides `x` by a scale from `scale_for`, and rounds the result to `dtype`."""
    # No clamp is needed: `scaled` exceeds the dtype's maximum by far less than one rounding step.
    scaled = x * (1 / scale)
    return Quantized((jnp.round(scaled) if dtype == INT8 else scaled).astype(dtype), scale)


def split_scales(q: Quantized) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns `(block scales, float32 scales)`, with None for a kind that `q` does not have."""
    if isinstance(q.scale, Quantized):
        return q.scale.values, q.scale.scale
    return (q.scale, None) if jnp.result_type(q.scale) == E8M0 else (None, q.scale)


def times_block_scales(values: jax.Array, scales: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Returns `values` times their block scales in `dtype`. This is exact even in bfloat16."""
    if scales is None:
        return values.astype(dtype)
    length = BLOCK_LENGTHS[scales.dtype]
    return values.astype(dtype) * blocks.spread(scales.astype(dtype), values.shape, length)


def forbid_derivative(x: jax.Array) -> jax.Array:
    """JAX's rule would round tangents to FP8 with no scale of their own, and lose most of them."""
    message = (
        "Rounding to 8 or 4 bits has no derivative, so such matmuls have first derivatives only. "
        "For a second one, such as a gradient penalty, put that part under "
        "precision_scope('mixed_bfloat16'). For quantize itself, stop the gradient of its input."
    )
    return without_derivative(lambda: TypeError(message), x)


def dequantize(tree: PyTree) -> PyTree:
    """Returns a tree with a float32 array in place of each `Quantized`.

    The tree may be a single `Quantized`. Every other leaf is returned as it is.

    Raises:
        ValueError: If a `Quantized` was saved in one format and restored in another. Under `jit`,
            where it has no values yet, that cannot be seen.
    """
    return map_nodes(_expand, tree, Quantized)


def _expand(q: Quantized) -> jax.Array | None:
    if q.values is None:  # In the half of a partitioned tree that lacks this weight.
        return None
    check_format(q)
    (per_block, scale), largest = split_scales(q), jnp.finfo(jnp.float32).max
    x, finite = times_block_scales(q.values, per_block, FLOAT32), jnp.array(True)
    if scale is not None:
        # Under `vmap`, a scalar scale has gained the leading batch axes but no others.
        scale = jnp.expand_dims(scale, range(jnp.ndim(scale), x.ndim))
        x, finite = x * scale, jnp.isfinite(x) & jnp.isfinite(scale)
    # A value near float32's maximum may have been rounded up past it, so clip. That hides no inf
    # among the inputs of `quantize`: a power-of-two scale records an inf as NaN.
    return jnp.where(finite, jnp.clip(x, -largest, largest), x)
