"""Reshaping a sharded batch into micro-batches of consecutive rows, without an all-gather."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.tree import is_key


def stack_slices(x: jax.Array, count: int) -> jax.Array:
    """Returns `x` reshaped to `(count, rows / count, ...)`, with each slice sharded as `x` was."""
    shape, sharding = (count, x.shape[0] // count, *x.shape[1:]), jax.typeof(x).sharding
    mesh = sharding.mesh
    if mesh.explicit_axes:
        devices = x.shape[0] // sharding.shard_shape(x.shape)[0]
        rows = sharding.spec[0] if shape[1] % devices == 0 else None
        target = sharding.update(spec=jax.P(None, rows, *sharding.spec[1:]))
        with jax.sharding.use_abstract_mesh(mesh):
            reshape = functools.partial(stack_slices, count=count)
            return jax.sharding.auto_axes(reshape, out_sharding=target)(x)
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if devices == 1 or is_key(x) or x.size == 0:
        return x.reshape(shape)

    # After a plain reshape each slice would lie on a few devices, and XLA would make all the others
    # repeat their work. With automatic axes the sharding of `x` is unknown here, so we cannot ask
    # for it by name. Instead we reorder the rows so that the slice index varies fastest: rows 0 1 2
    # 3 4 5 in two slices become 0 3 1 4 2 5. Sharded like `x`, that spreads each slice evenly.
    def sharded_like_x(y: jax.Array) -> jax.Array:
        """Returns `y` in the shape of `x`. The select makes XLA give it the sharding of `x`."""
        return jnp.where(lax.optimization_barrier(True), y.reshape(x.shape), x)

    blocks = count if count % devices == 0 else count * devices
    # Reorder by indexing in two cases. If there are too few values to divide evenly, a gather is
    # cheap. If the mesh has several axes, XLA emits no all-to-all, and indexing moves the least
    # data.
    if x.size % (blocks * devices) or devices not in mesh.shape.values():
        order = jnp.arange(x.shape[0]).reshape(shape[:2]).T.ravel()
        return sharded_like_x(x[order]).reshape(shape[1], count, *shape[2:]).swapaxes(0, 1)
    # XLA turns a transpose into an all-to-all only if each device holds whole blocks, and otherwise
    # gathers. Two such transposes give the order. They move whole rows if they can.
    row = x.shape[1:] if x.shape[0] % (blocks * devices) == 0 else ()
    y = sharded_like_x(x.reshape(blocks, -1, *row).swapaxes(0, 1))
    y = sharded_like_x(y.reshape(-1, blocks // count, *row).swapaxes(0, 1))
    if row:
        return y.reshape(shape[1], count, *row).swapaxes(0, 1)
    return jnp.moveaxis(y.reshape(*shape[1:], count), -1, 0)


def join_slices(x: jax.Array) -> jax.Array:
    """The inverse of `stack_slices`."""
    shape, sharding = (x.shape[0] * x.shape[1], *x.shape[2:]), jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.reshape(shape)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        target = sharding.update(spec=jax.P(*sharding.spec[1:]))
        return jax.sharding.auto_axes(lambda x: x.reshape(shape), out_sharding=target)(x)
