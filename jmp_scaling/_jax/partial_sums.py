"""A sum over the batch, written as a stack with a partial sum for each device.

On an Auto mesh this tells XLA where the work is done, and in which dtype devices exchange it.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jmp_scaling._base.axes import as_axes
from jmp_scaling._formats.format import BFLOAT16


def most_shards(aval: ShapedArray, axis: int) -> int:
    """Returns into how many shards XLA may split an axis. No type shows an Auto mesh's."""
    mesh, explicit = aval.sharding.mesh, as_axes(aval.sharding.spec[axis])
    return math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *explicit))


def by_shard(x: Array, axis: int, shards: int) -> Array:
    """Splits an axis into shards, and stacks them along a new first axis."""
    return jnp.moveaxis(
        x.reshape(*x.shape[:axis], shards, x.shape[axis] // shards, *x.shape[axis + 1 :]), axis, 0
    )


def sum_of_shards(stack: Array) -> Array:
    """Adds up partial sums. If XLA puts them on several devices, it exchanges bfloat16."""
    if len(stack) == 1:
        return stack[0]
    return lax.reduce_sum(stack.astype(BFLOAT16), (0,)).astype(stack.dtype)
