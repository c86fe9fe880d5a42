"""The 8-bit format of `with_quantized_state`. Checkpoints hold it, so it must never change.

A block of 64 values shares a scale, which is a power of two. If the block has a negative value, the
int8 code `c` means `scale * sign(c) * (c / 127)**4`. Otherwise, as with a second moment, the scale
is stored negated and `c` means `-scale * ((c + 128) / 255)**4`.

The fourth power gives a wide range, which a first moment needs too. If its smallest nonzero value
were above the square root of the second moment's, rounding up could make Adam take a giant step.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._formats import blocks
from jmp_scaling._formats.rounding import as_uniform, position_bits

BLOCK = 64
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its fraction, times 2**32.


def pack(x: jax.Array, step: jax.Array | int = 0, seed: int = 0) -> tuple[jax.Array, jax.Array]:
    """Returns a float32 array as int8 codes, and a bfloat16 scale for each block along one axis.

    Rounding is stochastic, with random bits derived from `step` and `seed`. An inf or a NaN
    corrupts its whole block.
    """
    axis = blocks.best_axis(x.shape, range(x.ndim), BLOCK)
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    # Round the block's maximum up to a power of two. A scale that followed the maximum closely
    # would change the meaning of every code in every step, and the rounding errors would add up.
    exponent = jnp.clip((blocks.block_max(bits, axis, BLOCK) - 1 >> 23) + 1, 1, 255)
    scale = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    has_negative = blocks.block_max(jnp.where(x < 0, bits, 0), axis, BLOCK) > 0
    scale = jnp.where(has_negative, scale, -scale).astype(jnp.bfloat16)

    value_scale = blocks.spread_over(scale.astype(jnp.float32), x, BLOCK)
    top = jnp.where(value_scale > 0, np.float32(127), np.float32(255))
    fraction = jnp.abs(x / value_scale)
    low = jnp.floor(top * jnp.sqrt(jnp.sqrt(fraction)))
    below, above = _fraction_of_scale(low, value_scale), _fraction_of_scale(low + 1, value_scale)
    # Adding multiples of the golden ratio spreads a value's draws evenly over the steps.
    # Independent draws would turn a slowly decaying average into a random walk.
    draw = as_uniform(position_bits(x.shape, seed) + jnp.uint32(step) * _GOLDEN_RATIO)
    level = jnp.minimum(jnp.where(draw * (above - below) < fraction - below, low + 1, low), top)
    # Optimizers divide by the second moment, and the lowest levels are many times apart from each
    # other. So a positive value gets at least level 4.
    unsigned = jnp.where(x > 0, jnp.maximum(level, 4), 0) - 128
    return jnp.where(value_scale > 0, jnp.sign(x) * level, unsigned).astype(jnp.int8), scale


def unpack(codes: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns the float32 array that the results of `pack` represent."""
    value_scale = blocks.spread_over(jnp.asarray(scale, jnp.float32), codes, BLOCK)
    level = codes.astype(jnp.float32) + jnp.where(value_scale > 0, 0.0, 128.0)
    return jnp.abs(value_scale) * _fraction_of_scale(level, value_scale)


def _fraction_of_scale(level: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns `sign(level) * (level / 127)**4`, with 255 for 127 where `scale` is negative."""
    # With a division, XLA would hold the moments in float32 rather than unpack them twice.
    root = level * jnp.where(scale > 0, np.float32(1 / 127), np.float32(1 / 255))
    return (root * jnp.abs(root)) * (root * root)
