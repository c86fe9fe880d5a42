"""Quantizing a matmul's operands in the form for which a GPU moves the fewest bytes.

A scale needs the maximum, so there are two kernels. The first computes the operand and takes the
maximum. The second writes 8 bits in each layout that the matmuls read. It either computes the
operand again or reads it in bfloat16, whichever XLA finds cheaper.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats.format import BFLOAT16, FLOAT32, largest_of
from jmp_scaling._jax.target import hinted_on_gpu
from jmp_scaling._quantized.quantize import forbid_derivative


def quantize_tensor(
    x: Array, dtype: np.dtype, is_computed: bool, by_columns: bool = False
) -> Quantized:
    """Quantizes a float32 array that is not empty to FP8, with one scale.

    Args:
        x: The operand.
        dtype: An FP8 dtype.
        is_computed: Whether `x` is not in memory yet, as a weight is.
        by_columns: Whether to take each column's maximum first, in the kernel that sums the
            columns for a bias's gradient.
    """
    x = forbid_derivative(in_bfloat16(x) if is_computed else x)
    # Any arithmetic on a scalar is a kernel of its own. So it all comes before the maximum.
    scales = jnp.maximum(jnp.abs(x) / largest_of(dtype), jnp.finfo(FLOAT32).tiny)
    if by_columns:
        scales = lax.optimization_barrier(scales.max(range(x.ndim - 1)))
    scale = scales.max()
    # Left free, XLA would compute one layout from the other in a further pass.
    return Quantized(laid_out((x / scale).astype(dtype), ()), scale)


def in_bfloat16(x: Array) -> Array:
    """Rounds `x`, so that XLA stores it in bfloat16 if it stores it at all."""
    # XLA would remove the two casts if nothing stood between them.
    return lax.reduce_precision(x.astype(BFLOAT16), 8, 7).astype(FLOAT32)


def laid_out(x: Array, innermost: tuple[int, ...]) -> Array:
    """Returns `x`, which a GPU stores with these axes last. 8-bit matmuls contract those."""
    order = *(axis for axis in range(x.ndim) if axis not in innermost), *innermost
    return hinted_on_gpu(lambda x: with_layout_constraint(x, Layout(order)), x)
