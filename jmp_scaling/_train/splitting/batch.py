"""Splitting a step's arguments into micro-batches, which are called slices here.

Batch arrays are split by rows, random keys by `jax.random.split`, and other arguments are shared.
A slice has consecutive rows, and a sharded batch is sliced without an all-gather.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.axes import Axes, is_tracked, varying
from jmp_scaling._base.tree import PyTree, is_array, is_key, path_name
from jmp_scaling._graph.uses import is_read_as_data
from jmp_scaling._jax.trace import trace

Call: TypeAlias = tuple[tuple[PyTree, ...], dict[str, PyTree]]  # `(args, kwargs)`.


@dataclasses.dataclass(frozen=True)
class Slices:
    """A step's arguments, as slices.

    Attributes:
        count: The number of slices on this device.
        arrays: Arrays with a leading axis of slices, the batch's before any keys. Empty if nothing
            needs slicing.
        rebuild: Makes a call from one slice of each of `arrays`.
        axes: The mesh axes along which each device has other rows.
        whole: Given a number of devices, makes a call that has the shapes of their rows together.
    """

    count: int
    arrays: list[jax.Array]
    rebuild: Callable[[Sequence[jax.Array]], Call]
    axes: Axes = ()
    whole: Callable[[int], Call] = lambda _: ((), {})

    def first(self) -> Call:
        return self.rebuild([x[0] for x in self.arrays])


def slice_call(
    call: Call,
    count: int | None,
    argnums: int | Sequence[int] | None,
    axes: Axes,
    forward: Callable[..., PyTree],
) -> Slices:
    """Splits the arguments at `argnums`, or all arguments if that is None, into `count` slices.

    Args:
        call: The arguments.
        count: None only finds the batch, whose arrays may then differ in length.
        argnums: The positions of the arguments that hold the batch.
        axes: The mesh axes that the batch may be split along.
        forward: The loss function, of `(args, kwargs)`. It is traced only to recognize raw keys.
    """
    argnums = [argnums] if isinstance(argnums, int) else argnums
    chosen = range(len(call[0])) if argnums is None else argnums
    if not set(chosen) <= set(range(len(call[0]))):
        raise ValueError(
            f"batch_argnums={argnums} does not fit the {len(call[0])} arguments after the state, "
            "which count from 0."
        )
    named, treedef = jax.tree.flatten_with_path(call)
    leaves = dict(enumerate(x for _, x in named))

    def rebuild(new: dict[int, jax.Array]) -> Call:
        return jax.tree.unflatten(treedef, (leaves | new).values())

    # A leaf's path starts with 0 for `args` or 1 for `kwargs`, and then has the argument's index.
    batch = {
        index: x
        for index, (path, x) in enumerate(named)
        if is_array(x) and x.ndim > 0
        if (path[1].idx in chosen if path[0].idx == 0 else argnums is None)
    }
    keys = {i: x for i, x in leaves.items() if is_key(x) and x.ndim == 0}
    raw_keys = {i: x for i, x in leaves.items() if _may_be_raw_key(x)}
    # A uint32[2] array may be a key or data. Only its use in the loss function tells which.
    if raw_keys:
        first = {
            i: x[: x.shape[0] // (count or 1) or 1] for i, x in batch.items() if i not in raw_keys
        }
        traced = trace(lambda keys: forward(*rebuild(first | keys)), raw_keys)
        is_data = dict(zip(raw_keys, is_read_as_data(traced.jaxpr), strict=True))
        raw_keys = {i: x for i, x in raw_keys.items() if not is_data[i]}
    rows = {i: x for i, x in batch.items() if i not in raw_keys}
    if axes and is_tracked(axes):
        axes = tuple(axis for axis in axes if any(axis in varying(x) for x in rows.values()))
        rows = {i: x for i, x in rows.items() if count or not varying(x).isdisjoint(axes)}

    def whole(devices: int) -> Call:
        """Only the shapes of this are used, so XLA never computes it."""
        grown = {i: x for i, x in rows.items() if devices > 1 and (count or not _is_one_key(x))}
        return rebuild({i: jnp.concatenate([x] * devices) for i, x in grown.items()})

    if count is None:
        return Slices(1, [], lambda _: call, axes if rows else (), whole)
    sizes = {path_name(named[i][0][1:]): x.shape[0] for i, x in rows.items()}
    _check_sizes(sizes, count, has_raw_key=not raw_keys.keys().isdisjoint(batch))
    sliced = {i: stack_slices(x, count) for i, x in rows.items()}
    for i, key in (keys | raw_keys).items():
        sliced[i] = jax.random.split(key, count) if count > 1 else key[None]

    def from_slices(arrays: Sequence[jax.Array]) -> Call:
        return rebuild(dict(zip(sliced, arrays, strict=True)))

    return Slices(count, list(sliced.values()), from_slices, axes, whole)


def _check_sizes(sizes: dict[str, int], count: int, has_raw_key: bool) -> None:
    if not sizes:
        raise ValueError("microbatches needs a batch to slice. Pass one to step after the state.")
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The arrays to slice differ in their first dimension: {sizes}. Put the batch "
            "first in each, or name the arguments that hold the batch with batch_argnums."
        )
    size = next(iter(sizes.values()))
    if size % count or size == 0:
        raise ValueError(
            f"microbatches={count} does not divide the batch of {size}. Use a divisor of "
            "it, or pad the batch and mask the padding in the loss."
        )
    if size == 2 and has_raw_key:
        raise ValueError(
            "A uint32 array of shape (2,) could be a random key or part of this batch of 2. "
            "Make keys with jax.random.key, and give data another dtype."
        )


def _may_be_raw_key(x: object) -> bool:
    return is_array(x) and (x.shape, x.dtype) == ((2,), jnp.uint32)


def _is_one_key(x: jax.Array) -> bool:
    """Whether an array may be this device's part of an array with a key for each device."""
    return x.shape == (1,) if is_key(x) else (x.shape, x.dtype) == ((1, 2), jnp.uint32)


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
