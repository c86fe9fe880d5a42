"""The `Format` of one array: its element dtype, its scales and its rounding mode.

`quantize.py` converts arrays to a format, and `recipe.py` assigns formats to a matmul's operands.
"""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np

FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16))
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
E2M1, E8M0, INT8 = map(np.dtype, (jnp.float4_e2m1fn, jnp.float8_e8m0fnu, jnp.int8))
# The block length for each dtype of block scale. It cannot be inferred from the arrays' shapes,
# because the last block may be short.
BLOCK_LENGTHS = {E8M0: 32, E4M3: 16}


@dataclasses.dataclass(frozen=True)
class Format:
    """An element type, the scales that go with it, and how values are rounded into it.

    Attributes:
        dtype: The dtype of the elements.
        block: The values that share a float32 scale: the whole "tensor", or each "row" along a
            matmul's contraction. None for no such scale.
        block_scale: The dtype of a scale for each short block along the contraction, if any.
        square: Whether blocks are square tiles over two axes, so that a weight is rounded the same
            way in the forward and the backward matmul.
        stochastic: Whether values are rounded up or down at random, and so without bias.
        rotated: Whether each block first goes through a Hadamard transform, which spreads an
            outlier over the block. In a matmul the two operands' transforms cancel.
    """

    dtype: np.dtype
    block: Literal["tensor", "row"] | None = None
    block_scale: np.dtype | None = None
    square: bool = False
    stochastic: bool = False
    rotated: bool = False

    @property
    def name(self) -> str:
        plain = Format(self.dtype, self.block, self.block_scale)
        return next((name for name, f in NAMED_FORMATS.items() if f == plain), self.dtype.name)

    @property
    def bits(self) -> int:
        return 8 if self.dtype == INT8 else jnp.finfo(self.dtype).bits

    @property
    def is_scaled(self) -> bool:
        return self.block is not None or self.block_scale is not None


NAMED_FORMATS = {
    "mxfp8": Format(E4M3, block_scale=E8M0),
    "mxfp4": Format(E2M1, block_scale=E8M0),
    "nvfp4": Format(E2M1, "tensor", block_scale=E4M3),
    "int8": Format(INT8, "row"),
}


def largest_of(dtype: np.dtype) -> float:
    """Returns the largest finite value of int8 or of a floating dtype."""
    return float((jnp.iinfo if dtype == INT8 else jnp.finfo)(dtype).max)


def needs_scale(dtype: np.dtype) -> bool:
    """Whether a floating type's range is too small for a plain cast."""
    return jnp.finfo(dtype).bits < 16


def is_wide(dtype: np.dtype) -> bool:
    """Whether a floating type has 32 bits or more."""
    return jnp.finfo(dtype).bits >= 32
