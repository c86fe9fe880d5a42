"""The pytree of an array in 8 or 4 bits, which functions over pytrees must know from a tuple."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Quantized(NamedTuple):
    """An array as `values * scale`.

    Attributes:
        values: An FP8, FP4 or int8 array, of the original's shape.
        scale: For FP8 and int8, float32: a scalar, or of the values' rank with size 1 on the axes
            that share a scale. For MXFP8 and MXFP4, a power of two for each block. For NVFP4,
            itself a `Quantized`: an FP8 value for each block, under one float32 scale.
    """

    values: jax.Array
    scale: Any


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def is_coded(x: Any) -> bool:
    """Whether `x` is a `Quantized` whose dtypes say how to read it. A cast would spoil it."""
    if not is_quantized(x):
        return False
    dtypes = [getattr(part, "dtype", None) for part in x]
    return is_quantized(x.scale) or dtypes[0] == jnp.int8 or dtypes[1] == jnp.float8_e8m0fnu
