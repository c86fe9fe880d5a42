"""Rounding float32 to a 16-bit type's values in ways that a compiler cannot optimise away.

XLA may drop a cast down and up again, and `lax.reduce_precision` flushes float16's subnormals.
So these work on the bits, and return float32 values that the narrow type holds exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def round_nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x.astype(dtype).astype(float32)`."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, info.nexp, info.nmant)
    if not _has_wider_subnormals(dtype):
        return normal
    spacing = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, normal)


def round_stochastic(x: jax.Array, dtype: np.dtype, key: jax.Array) -> jax.Array:
    """One of the two neighbours of `x` in `dtype`, chosen so that the mean is `x`."""
    info = jnp.finfo(dtype)
    sharding = jax.typeof(x).sharding
    noise = jax.random.bits(
        key, x.shape, jnp.uint32, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
    dropped = np.uint32(2 ** (23 - info.nmant) - 1)
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + (noise & dropped)) & ~dropped
    rounded = lax.bitcast_convert_type(bits, jnp.float32)
    if _has_wider_subnormals(dtype):
        spacing = float(info.smallest_subnormal)
        steps = jnp.floor(x / spacing)
        up = (noise >> 8).astype(jnp.float32) * 2.0**-24 < x / spacing - steps
        small = jnp.where(up, steps + 1, steps) * spacing
        rounded = jnp.where(jnp.abs(x) < float(info.tiny), small, rounded)
    # Past the largest value there is no finite upper neighbour, and noise could carry out of a NaN.
    return jnp.where(jnp.abs(x) <= float(info.max), rounded, round_nearest(x, dtype))


def _has_wider_subnormals(dtype: np.dtype) -> bool:
    return bool(jnp.finfo(dtype).nexp < jnp.finfo(jnp.float32).nexp)
