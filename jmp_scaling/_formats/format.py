"""How the values of one array are stored."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np

FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16))
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
E2M1, E8M0, INT8 = map(np.dtype, (jnp.float4_e2m1fn, jnp.float8_e8m0fnu, jnp.int8))
# By the dtype of their scales, how long blocks are. The shapes alone do not tell, as the last block
# may be short.
BLOCK_LENGTHS = {E8M0: 32, E4M3: 16}


@dataclasses.dataclass(frozen=True)
class Format:
    """An element type, the scales that go with it, and how values are rounded into it.

    Attributes:
        dtype: That of the elements.
        block: The values that share a float32 scale: the whole "tensor", or each "row" along a
            product's contraction. None for no such scale.
        block_scale: The dtype of a scale for each short block along the contraction, if any.
        square: Whether blocks extend as far along a second axis, so that a weight is rounded alike
            in both products that read it.
        stochastic: Whether values are rounded up or down at random, and so without bias.
        rotated: Whether each block first goes through a Hadamard transform, which spreads an
            outlier over it. In a product the two operands' transforms cancel.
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
    return float((jnp.iinfo if dtype == INT8 else jnp.finfo)(dtype).max)


def needs_scale(dtype: np.dtype) -> bool:
    """Whether a floating type's range is too small for a plain cast."""
    return jnp.finfo(dtype).bits < 16


def is_wide(dtype: np.dtype) -> bool:
    """Whether a floating type has at least float32's bits."""
    return jnp.finfo(dtype).bits >= 32
