"""Array operations on blocks: runs of `length` consecutive values along one axis.

Block formats give each block one scale. If `length` does not divide the axis, the last block is
short. These functions preserve explicit shardings, except where a block would span two devices.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._base.axes import explicit_shards

# The signs were drawn at random once. Without them, the Hadamard transform would turn a block of
# equal values into a single outlier.
_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, 1, 1, 1, -1, -1, -1, 1])
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4)
_ROTATION = (_SIGNS[:, None] * _HADAMARD / 4).astype(np.float32)


def best_axis(shape: Sequence[int], axes: Sequence[int], length: int) -> int:
    """Returns the axis among `axes` whose blocks need the least padding, or the last on a tie."""

    def fullness(axis: int) -> float:
        size = shape[axis]
        return size / (size + -size % length or 1) if isinstance(size, int) else 0.5  # Symbolic.

    return max(reversed(axes), key=fullness)


def block_max(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Returns the maximum of each block. `x` must not be negative, as the padding is zeros."""
    return in_blocks(x, axis, length).max(axis + 1)


def block_maxima(xs: Sequence[jax.Array], axis: int, length: int) -> list[jax.Array]:
    """Returns `block_max` of several arrays in one reduction, which a CPU fuses with its inputs."""
    blocks, zeros = [in_blocks(x, axis, length) for x in xs], [np.zeros((), x.dtype) for x in xs]
    return lax.reduce(blocks, zeros, _pairwise_max, [axis + 1])


def _pairwise_max(xs: Sequence[jax.Array], ys: Sequence[jax.Array]) -> list[jax.Array]:
    return list(map(lax.max, xs, ys))


def spread(scale: jax.Array, shape: Sequence[int], length: int) -> jax.Array:
    """Repeats each block's scale over its block, so that the result broadcasts to `shape`."""
    for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if count not in (1, size):
            blocks = jnp.expand_dims(scale, axis + 1)
            wide = (*scale.shape[: axis + 1], length, *scale.shape[axis + 1 :])
            blocks = jnp.broadcast_to(blocks, wide, out_sharding=_sharding(scale, axis + 1))
            scale = joined(blocks, axis, size)
    return scale


def spread_over(scale: jax.Array, x: jax.Array, length: int) -> jax.Array:
    """Returns `spread(scale, ...)` with the explicit sharding of `x`, which `scale` may lack."""
    each, sharding = spread(scale, x.shape, length), jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return each
    return jnp.broadcast_to(each, x.shape, out_sharding=sharding)


def rotated(x: jax.Array, axis: int) -> jax.Array:
    """Applies an orthonormal Hadamard transform to each block of 16, after padding the axis."""
    return joined(_times_matrix(x, axis, _ROTATION), axis)


def unrotated(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Inverts `rotated`, for an axis whose size before padding was `size`."""
    return joined(_times_matrix(x, axis, _ROTATION.T), axis, size)


def _times_matrix(x: jax.Array, axis: int, matrix: np.ndarray) -> jax.Array:
    """Multiplies each block by `matrix`, and returns the blocks as `in_blocks` does."""
    # A product and a sum fuse with the preceding operations. A matmul would be a separate kernel.
    blocks = jnp.expand_dims(in_blocks(x, axis, len(matrix)), axis + 2)
    others = tuple(i for i in range(blocks.ndim) if i not in (axis + 1, axis + 2))
    return (blocks * np.expand_dims(matrix, others)).sum(axis + 1)


def in_blocks(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Pads `axis` with zeros to whole blocks, and reshapes it to two axes, `(blocks, length)`."""
    size, shards = x.shape[axis], explicit_shards(jax.typeof(x), axis)
    if shards > 1 and size % (length * shards):  # A block would lie on two devices.
        x = _unsharded_along(x, axis)
    padding = [(0, -size % length if i == axis else 0, 0) for i in range(x.ndim)]
    x = lax.pad(x, np.zeros((), x.dtype), padding) if size % length != 0 else x
    shape = (*x.shape[:axis], x.shape[axis] // length, length, *x.shape[axis + 1 :])
    return lax.reshape(x, shape, out_sharding=_sharding(x, axis + 1))


def joined(blocks: jax.Array, axis: int, size: int | None = None) -> jax.Array:
    """Inverts `in_blocks`. Removes the padding if the axis's original `size` is given."""
    full = blocks.shape[axis] * blocks.shape[axis + 1]
    shape = (*blocks.shape[:axis], full, *blocks.shape[axis + 2 :])
    x = lax.reshape(blocks, shape, out_sharding=_sharding(blocks, axis + 1, drop=True))
    if size in (None, full):
        return x
    return lax.slice_in_dim(_unsharded_along(x, axis), 0, size, axis=axis)


def _sharding(x: jax.Array, at: int, drop: bool = False) -> jax.NamedSharding | None:
    """Returns the explicit sharding of `x` or None, with an unsharded axis inserted or dropped."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    spec = (*spec[:at], *spec[at + 1 :]) if drop else (*spec[:at], None, *spec[at:])
    return sharding.update(spec=jax.P(*spec)) if sharding.mesh.explicit_axes else None


def _unsharded_along(x: jax.Array, axis: int) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is None:
        return x
    spec = (None if i == axis else entry for i, entry in enumerate(sharding.spec))
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))
