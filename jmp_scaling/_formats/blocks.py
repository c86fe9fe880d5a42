"""Short blocks of values along one axis, of which the last may be incomplete."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._base.axes import as_axes

# Fixed at random. Without them a block of equal values would become one outlier.
_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, 1, 1, 1, -1, -1, -1, 1])
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4)
_ROTATION = (_SIGNS[:, None] * _HADAMARD / 4).astype(np.float32)


def best_axis(shape: Sequence[Any], axes: Sequence[int], length: int) -> int:
    """Of some axes, the last of those along which the blocks are fullest."""

    def fullness(axis: int) -> float:
        size = shape[axis]
        return size / (size + -size % length or 1) if isinstance(size, int) else 0.5

    return max(reversed(axes), key=fullness)


def block_max(x: jax.Array, axis: int, length: int) -> jax.Array:
    """The largest in each block of an array that has no negative value."""
    return _in_blocks(x, axis, length).max(axis + 1)


def spread(scale: jax.Array, shape: Sequence[Any], length: int) -> jax.Array:
    """One value for each block, repeated so that it broadcasts against the array of this shape."""
    for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if count not in (1, size):
            blocks = jnp.expand_dims(scale, axis + 1)
            wide = (*scale.shape[: axis + 1], length, *scale.shape[axis + 1 :])
            blocks = jnp.broadcast_to(blocks, wide, out_sharding=_sharding(scale, axis + 1))
            scale = _joined(blocks, axis, size)
    return scale


def spread_over(scale: jax.Array, x: jax.Array, length: int) -> jax.Array:
    """The same with the shape of `x` and its explicit sharding, which whole blocks may not have."""
    each, sharding = spread(scale, x.shape, length), jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return each
    return jnp.broadcast_to(each, x.shape, out_sharding=sharding)


def rotated(x: jax.Array, axis: int) -> jax.Array:
    """An orthonormal Hadamard transform of each 16 values. The axis is padded to whole blocks."""
    return _joined(_times(x, axis, _ROTATION), axis)


def unrotated(x: jax.Array, axis: int, size: int) -> jax.Array:
    """The inverse of `rotated`, for an axis that had this size."""
    return _joined(_times(x, axis, _ROTATION.T), axis, size)


def _times(x: jax.Array, axis: int, matrix: np.ndarray) -> jax.Array:
    # Written as a sum, so that it fuses with the work before it. A matmul is a kernel of its own.
    blocks = jnp.expand_dims(_in_blocks(x, axis, len(matrix)), axis + 2)
    others = tuple(i for i in range(blocks.ndim) if i not in (axis + 1, axis + 2))
    return (blocks * np.expand_dims(matrix, others)).sum(axis + 1)


def _in_blocks(x: jax.Array, axis: int, length: int) -> jax.Array:
    """`x` with an axis cut in two: one for the blocks, and then one of this length."""
    size, sharding = x.shape[axis], jax.typeof(x).sharding
    shards = math.prod(sharding.mesh.shape[name] for name in as_axes(sharding.spec[axis]))
    if shards > 1 and size % (length * shards):  # A block would lie on two devices.
        x = _whole_along(x, axis)
    padding = [(0, -size % length if i == axis else 0, 0) for i in range(x.ndim)]
    x = lax.pad(x, np.zeros((), x.dtype), padding) if size % length != 0 else x
    shape = (*x.shape[:axis], x.shape[axis] // length, length, *x.shape[axis + 1 :])
    return lax.reshape(x, shape, out_sharding=_sharding(x, axis + 1))


def _joined(blocks: jax.Array, axis: int, size: Any = None) -> jax.Array:
    """The inverse of `_in_blocks`, with the padding cut off if the `size` is given."""
    full = blocks.shape[axis] * blocks.shape[axis + 1]
    shape = (*blocks.shape[:axis], full, *blocks.shape[axis + 2 :])
    x = lax.reshape(blocks, shape, out_sharding=_sharding(blocks, axis + 1, drop=True))
    return (
        x if size in (None, full) else lax.slice_in_dim(_whole_along(x, axis), 0, size, axis=axis)
    )


def _sharding(x: jax.Array, at: int, drop: bool = False) -> Any:
    """The explicit sharding of `x`, if it has one, with an unsharded axis added or dropped."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    spec = (*spec[:at], *spec[at + 1 :]) if drop else (*spec[:at], None, *spec[at:])
    return sharding.update(spec=jax.P(*spec)) if sharding.mesh.explicit_axes else None


def _whole_along(x: jax.Array, axis: int) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is None:
        return x
    spec = (None if i == axis else entry for i, entry in enumerate(sharding.spec))
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))
