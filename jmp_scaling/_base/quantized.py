"""The `Quantized` pytree. It is defined here so that the pytree helpers can recognize it."""

from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp


class Quantized(NamedTuple):
    """An array stored in 8 or 4 bits, which represents `values * scale`.

    Attributes:
        values: An FP8, FP4 or int8 array, of the original's shape.
        scale: For FP8 and int8, float32: a scalar, or of the values' rank with size 1 on the axes
            that share a scale. For MXFP8 and MXFP4, a power of two for each block. For NVFP4,
            itself a `Quantized`: an FP8 value for each block, under one float32 scale.
    """

    values: jax.Array
    scale: Any  # An array or a `Quantized`.


def is_quantized(x: object) -> TypeGuard[Quantized]:
    return isinstance(x, Quantized)


def is_int8_or_blockwise(x: object) -> bool:
    """Whether `x` is a `Quantized` in int8, MXFP8, MXFP4 or NVFP4, rather than in plain FP8.

    Its dtypes identify its format, so its arrays must never be cast.
    """
    if not is_quantized(x):
        return False
    dtypes = [getattr(part, "dtype", None) for part in x]
    return is_quantized(x.scale) or dtypes[0] == jnp.int8 or dtypes[1] == jnp.float8_e8m0fnu
