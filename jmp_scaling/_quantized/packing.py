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

from jmp_scaling._formats.rounding import as_uniform, position_bits
from jmp_scaling._quantized import blocks

BLOCK = 64
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its fraction, times 2**32.


def pack(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a float32 array as int8 codes, and a bfloat16 scale for each block along one axis."""
    scale = block_scales(x, may_be_constant=True)
    return encode(x, scale), scale


def block_scales(x: jax.Array, may_be_constant: bool = False) -> jax.Array:
    """Returns the scales for a float32 array. An inf or a NaN corrupts its whole block."""
    axis = blocks.best_axis(x.shape, range(x.ndim), BLOCK)
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    both = [bits, jnp.where(_sign_and_bits(x) < 0, bits, 0)]
    if may_be_constant:  # XLA takes minutes to fold a joint reduction of constants.
        largest, most_negative = (blocks.block_max(y, axis, BLOCK) for y in both)
    else:
        largest, most_negative = blocks.block_maxima(both, axis, BLOCK)
    # Round the block's maximum up to a power of two. A scale that followed the maximum closely
    # would change the meaning of every code in every step, and the rounding errors would add up.
    exponent = jnp.clip((largest - 1 >> 23) + 1, 1, 255)
    scale = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    return jnp.where(most_negative > 0, scale, -scale).astype(jnp.bfloat16)


def encode(x: jax.Array, scale: jax.Array, step: jax.Array | int = 0, seed: int = 0) -> jax.Array:
    """Returns the codes of `x`, rounded stochastically with bits derived from `step` and `seed`."""
    scale = scale.astype(jnp.float32)
    is_signed = blocks.spread_over(scale > 0, x, BLOCK)
    top = jnp.where(is_signed, np.float32(127), np.float32(255))
    # A CPU would store a quotient in memory. The 2 keeps the inverse of 2**127 from underflowing.
    fraction = jnp.abs(x * blocks.spread_over(2 / scale, x, BLOCK)) / 2
    low = jnp.floor(top * jnp.sqrt(jnp.sqrt(fraction)))
    below, above = _fraction_of_scale(low, is_signed), _fraction_of_scale(low + 1, is_signed)
    # Adding multiples of the golden ratio spreads a value's draws evenly over the steps.
    # Independent draws would turn a slowly decaying average into a random walk.
    draw = as_uniform(position_bits(x.shape, seed) + jnp.uint32(step) * _GOLDEN_RATIO)
    level = jnp.minimum(jnp.where(draw * (above - below) < fraction - below, low + 1, low), top)
    # Optimizers divide by the second moment, and the lowest levels are many times apart from each
    # other. So a positive value gets at least level 4.
    unsigned = jnp.where(_sign_and_bits(x) > 0, jnp.maximum(level, 4) - 128, -128)
    return jnp.where(is_signed, jnp.sign(x) * level, unsigned).astype(jnp.int8)


def _sign_and_bits(x: jax.Array) -> jax.Array:
    """Returns int32 values with the signs of `x`, to compare with zero.

    XLA shares equal constants, so a float32 zero of this shape would become the array in which a
    scan stacks its gradients, and stay in memory.
    """
    return lax.bitcast_convert_type(x, jnp.int32)


def unpack(codes: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns the float32 array that the results of `pack` represent."""
    scale = jnp.asarray(scale, jnp.float32)
    is_signed, values = blocks.spread_over(scale > 0, codes, BLOCK), codes.astype(jnp.float32)
    fraction = _fraction_of_scale(jnp.where(is_signed, values, values + 128), is_signed)
    return blocks.spread_over(jnp.abs(scale), codes, BLOCK) * fraction


def _fraction_of_scale(level: jax.Array, is_signed: jax.Array) -> jax.Array:
    """Returns `sign(level) * (level / 127)**4`, with 255 for 127 in a block that has no signs."""
    # With a division, XLA would hold the moments in float32 rather than unpack them twice.
    root = level * jnp.where(is_signed, np.float32(1 / 127), np.float32(1 / 255))
    return (root * jnp.abs(root)) * (root * root)
