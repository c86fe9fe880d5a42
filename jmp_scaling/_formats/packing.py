"""The 8-bit format of an optimizer's state. Checkpoints hold it, so it must never change.

A block of 64 values shares a power of two. If it has a negative value, code `c` stands for
`scale * sign(c) * (c / 127)**4`. Otherwise, as with a second moment, the scale is stored negated
and `c` stands for `-scale * ((c + 128) / 255)**4`.

A first moment needs that fourth power's range too: if its least code were above the root of the
second moment's, a rounding could make Adam take a giant step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._formats import blocks
from jmp_scaling._formats.rounding import as_uniform, position_bits

BLOCK = 64
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its fraction, times 2**32.


def pack(x: jax.Array, step: Any = 0, seed: int = 0) -> tuple[jax.Array, jax.Array]:
    """A float32 array as int8 codes, and a bfloat16 scale for each block along one axis.

    It is rounded up or down at random. An inf or a NaN spoils its block.
    """
    axis = blocks.best_axis(x.shape, range(x.ndim), BLOCK)
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    # A scale that followed the maximum closely would move every code's value in every step, and
    # the roundings would add up.
    exponent = jnp.clip((blocks.block_max(bits, axis, BLOCK) - 1 >> 23) + 1, 1, 255)
    scale = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    has_negative = blocks.block_max(jnp.where(x < 0, bits, 0), axis, BLOCK) > 0
    scale = jnp.where(has_negative, scale, -scale).astype(jnp.bfloat16)

    each = blocks.spread_over(scale.astype(jnp.float32), x, BLOCK)
    top, share = jnp.where(each > 0, np.float32(127), np.float32(255)), jnp.abs(x / each)
    low = jnp.floor(top * jnp.sqrt(jnp.sqrt(share)))
    below, above = _share(low, each), _share(low + 1, each)
    # Each value's draws are spread evenly over time. Independent ones would make a slowly decaying
    # average a random walk.
    draw = as_uniform(position_bits(x.shape, seed) + jnp.uint32(step) * _GOLDEN_RATIO)
    level = jnp.minimum(jnp.where(draw * (above - below) < share - below, low + 1, low), top)
    # An optimizer divides by a second moment, and each of the lowest codes is many times the next.
    unsigned = jnp.where(x > 0, jnp.maximum(level, 4), 0) - 128
    return jnp.where(each > 0, jnp.sign(x) * level, unsigned).astype(jnp.int8), scale


def unpack(codes: jax.Array, scale: jax.Array) -> jax.Array:
    each = blocks.spread_over(jnp.asarray(scale, jnp.float32), codes, BLOCK)
    level = codes.astype(jnp.float32) + jnp.where(each > 0, 0.0, 128.0)
    return jnp.abs(each) * _share(level, each)


def _share(level: jax.Array, scale: jax.Array) -> jax.Array:
    # With a division, XLA would hold the moments in float32 rather than unpack them twice.
    root = level * jnp.where(scale > 0, np.float32(1 / 127), np.float32(1 / 255))
    return (root * jnp.abs(root)) * (root * root)
