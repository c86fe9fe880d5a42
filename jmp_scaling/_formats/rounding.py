"""Rounding float32 to a narrow type's values in ways that a compiler cannot optimise away.

XLA may drop a cast down and up again, and `lax.reduce_precision` flushes float16's subnormals.
So these functions round explicitly, and return float32 values that the narrow type holds exactly.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def round_nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the value of `x.astype(dtype).astype(float32)`."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(x, info.nexp, info.nmant)
    if not _has_wider_subnormals(dtype):
        return normal
    spacing = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, normal)


def round_to_e2m1(x: jax.Array) -> jax.Array:
    """Rounds an `x` within FP4's range to FP4. XLA's cast may go via float16 and round twice."""
    step = jnp.where(
        jnp.abs(x) < 2, np.float32(0.5), jnp.where(jnp.abs(x) < 4, 1, 2).astype(x.dtype)
    )
    return jnp.round(x / step) * step


def round_stochastic(x: jax.Array, dtype: np.dtype, key: jax.Array) -> jax.Array:
    """Rounds `x` up or down to `dtype` at random, so that the expected result is `x`."""
    sharding = jax.typeof(x).sharding
    noise = jax.random.bits(
        key, x.shape, jnp.uint32, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
    rounded = _round_with_noise(x, dtype, noise)
    # Past the largest value there is no finite upper neighbour, and noise could carry out of a NaN.
    return jnp.where(jnp.abs(x) <= float(jnp.finfo(dtype).max), rounded, round_nearest(x, dtype))


def round_hashed(x: jax.Array, dtype: np.dtype, seed: jax.Array) -> jax.Array:
    """Rounds like `round_stochastic` but needs no key. `x` must be within the range of `dtype`.

    The random bits are a hash of each value, its position, and the float32 scalar `seed`.
    """
    value_bits, seed_bits = (lax.bitcast_convert_type(y, jnp.uint32) for y in (x, seed))
    return _round_with_noise(x, dtype, _hash(position_bits(x.shape, seed_bits) + value_bits))


def position_bits(shape: Sequence[int], seed: jax.Array | int) -> jax.Array:
    """Returns 32 random bits for each position in an array, independently of its sharding."""
    bits = _hash(jnp.uint32(seed))
    for axis in range(len(shape)):
        along = [size if i == axis else 1 for i, size in enumerate(shape)]
        bits = _hash(bits + lax.broadcasted_iota(jnp.uint32, along, axis) + np.uint32(1))
    return bits


def as_uniform(noise: jax.Array) -> jax.Array:
    """Converts random bits to float32 values in [0, 1)."""
    return (noise >> 8).astype(jnp.float32) * 2.0**-24


def _hash(h: jax.Array) -> jax.Array:
    """Hashes uint32 values bijectively, with the constants of MurmurHash3's finalizer."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


def _round_with_noise(x: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """Adds noise to the mantissa bits that `dtype` lacks, and then truncates those bits."""
    info = jnp.finfo(dtype)
    dropped = np.uint32(2 ** (23 - info.nmant) - 1)
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + (noise & dropped)) & ~dropped
    rounded = lax.bitcast_convert_type(bits, jnp.float32)
    if _has_wider_subnormals(dtype):
        spacing = float(info.smallest_subnormal)
        steps = jnp.floor(x / spacing)
        up = as_uniform(noise) < x / spacing - steps
        small = jnp.where(up, steps + 1, steps) * spacing
        rounded = jnp.where(jnp.abs(x) < float(info.tiny), small, rounded)
    return rounded


def _has_wider_subnormals(dtype: np.dtype) -> bool:
    """Whether the subnormals of `dtype` are normal in float32, and so need separate rounding."""
    return bool(jnp.finfo(dtype).nexp < jnp.finfo(jnp.float32).nexp)


def via_bfloat16(x: jax.Array) -> jax.Array:
    """Rounds `x` through a bfloat16 buffer.

    Quantizing has to store `x` while it finds the maximum. This halves that memory traffic.
    """
    return lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(jnp.float32)
