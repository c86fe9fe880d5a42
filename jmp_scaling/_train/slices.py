"""Cutting a sharded batch into slices of consecutive rows, without gathering it."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.tree import is_key


def stack_slices(x: jax.Array, count: int) -> jax.Array:
    """Consecutive rows as slices, each spread over the devices as the whole batch was."""
    shape, sharding = (count, x.shape[0] // count, *x.shape[1:]), jax.typeof(x).sharding
    mesh = sharding.mesh
    if mesh.explicit_axes:
        devices = x.shape[0] // sharding.shard_shape(x.shape)[0]
        rows = sharding.spec[0] if shape[1] % devices == 0 else None
        target = sharding.update(spec=jax.P(None, rows, *sharding.spec[1:]))
        with jax.sharding.use_abstract_mesh(mesh):
            cut = functools.partial(stack_slices, count=count)
            return jax.sharding.auto_axes(cut, out_sharding=target)(x)
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if devices == 1 or is_key(x) or x.size == 0:
        return x.reshape(shape)

    # After a plain reshape each slice would lie on a few devices, and XLA would have all the
    # others repeat its work. Which axes the batch is split along is not known here, so the rows
    # are put in an order that has the slices' index last, and split "like the batch".
    def like_batch(y: jax.Array) -> jax.Array:
        return jnp.where(lax.optimization_barrier(True), y.reshape(x.shape), x)

    blocks = count if count % devices == 0 else count * devices
    # With too few values to share out evenly, a gather is cheap. And XLA makes no all-to-all along
    # one axis of several, where indexing moves the least.
    if x.size % (blocks * devices) or devices not in mesh.shape.values():
        order = jnp.arange(x.shape[0]).reshape(shape[:2]).T.ravel()
        return like_batch(x[order]).reshape(shape[1], count, *shape[2:]).swapaxes(0, 1)
    # XLA makes an all-to-all of a transposition only if each device holds whole blocks, and
    # otherwise gathers. Two such transpositions give the order. They move whole rows if they can.
    row = x.shape[1:] if x.shape[0] % (blocks * devices) == 0 else ()
    y = like_batch(x.reshape(blocks, -1, *row).swapaxes(0, 1))
    y = like_batch(y.reshape(-1, blocks // count, *row).swapaxes(0, 1))
    if row:
        return y.reshape(shape[1], count, *row).swapaxes(0, 1)
    return jnp.moveaxis(y.reshape(*shape[1:], count), -1, 0)
