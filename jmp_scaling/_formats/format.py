"""How the values of one array are stored."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np

FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16))
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)


@dataclasses.dataclass(frozen=True)
class Format:
    """An element type, and the scales that go with it.

    Attributes:
        dtype: That of the elements.
        block: The values that share a scale: the whole "tensor", or each "row" along a product's
            contraction. None for a plain cast.
    """

    dtype: np.dtype
    block: Literal["tensor", "row"] | None = None

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def bits(self) -> int:
        return jnp.finfo(self.dtype).bits

    @property
    def is_scaled(self) -> bool:
        return self.block is not None


def needs_scale(dtype: np.dtype) -> bool:
    """Whether a floating type's range is too small for a plain cast."""
    return jnp.finfo(dtype).bits < 16


def is_wide(dtype: np.dtype) -> bool:
    """Whether a floating type has at least float32's bits."""
    return jnp.finfo(dtype).bits >= 32
