"""Rounding a float32 array or its gradient, so that it crosses memory in bfloat16.

XLA removes a cast to bfloat16 and back. It then writes the array in float32, or computes it again
from everything before it. So a barrier stands between the two casts.
"""

from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._graph.remat import barrier
from jmp_scaling._jax.derivatives import with_cotangent_through


def stored_narrow(x: Array) -> Array:
    """Returns `x`, rounded to bfloat16."""
    return lax.convert_element_type(barrier(lax.convert_element_type(x, BFLOAT16)), FLOAT32)


def with_narrow_gradient(x: Array) -> Array:
    """Returns `x` unchanged. Its gradient is rounded to bfloat16."""
    return with_cotangent_through(stored_narrow, x)
