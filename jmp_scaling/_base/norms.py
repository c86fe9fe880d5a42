"""Norms and finiteness checks of pytrees, correct over the whole range of every float dtype.

A plain sum of squares overflows float32 once values pass about 1e19, and loses values below about
1e-19. In those cases the values are divided by a `unit` before they are squared.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._base.axes import (
    Axes,
    AxisName,
    as_axes,
    is_tracked,
    may_be_split,
    sharded_axes,
    vary,
)
from jmp_scaling._base.tree import PyTree, is_inexact

_SMALL_SIZE = 2**14
_MOST_OPERANDS = 64  # A GPU's kernel can take only so many.


class Norm(NamedTuple):
    """A norm stored as `root * unit`, because the norm of finite values may itself overflow.

    `root` is finite exactly when all the values are.
    """

    root: jax.Array
    unit: jax.Array

    @property
    def value(self) -> jax.Array:
        return self.root * self.unit


def all_finite(tree: PyTree) -> jax.Array:
    """Whether a pytree holds no inf and no NaN.

    Args:
        tree: Any pytree. Leaves that are not floating or complex count as finite.

    Returns:
        A boolean scalar.

    Examples:
        >>> print(js.all_finite({"w": jnp.array([1.0, jnp.inf]), "name": "dense"}))
        False
    """
    flags = [jnp.isfinite(x).all() for x in jax.tree.leaves(tree) if is_inexact(x)]
    return jnp.stack(flags).all() if flags else jnp.array(True)


def global_norm(tree: PyTree, *, axis_name: AxisName = None, specs: PyTree = None) -> jax.Array:
    """Returns the L2 norm of all the floating and complex values in a pytree.

    Squares neither overflow nor underflow. The result is inf or NaN only if a value is, or if the
    norm itself is beyond the range of its dtype.

    Args:
        tree: Any pytree.
        axis_name: Inside `shard_map`, the axis or axes that leaves are split along. A leaf that
            is replicated counts once. Under `jit` alone the norm is global without it.
        specs: With `check_vma=False`, where types do not show which leaves are split, the tree's
            `PartitionSpec`s (or a prefix of them).

    Returns:
        A scalar in float32, or in float64 if a leaf is.

    Examples:
        >>> print(js.global_norm([jnp.float16(300), jnp.float16(400)]))
        500.0
    """
    return measure(tree, as_axes(axis_name), specs).value


_known = contextvars.ContextVar[tuple[list[jax.Array], Norm] | None]("known_norm", default=None)


def with_known_norm(update: Callable[[PyTree], PyTree], grads: PyTree, norm: Norm) -> PyTree:
    """Returns `update(grads)`, in which `measure` of these very arrays returns `norm`.

    So one pass serves both the finiteness check and clipping. XLA would merge the two, but on a CPU
    the optimizer runs inside a `cond`, and XLA merges nothing across that boundary.
    """
    token = _known.set((list(filter(is_inexact, jax.tree.leaves(grads))), norm))
    try:
        return update(grads)
    finally:
        _known.reset(token)


def measure(tree: PyTree, axes: Axes = (), specs: PyTree = None) -> Norm:
    """Returns the global norm of a tree whose leaves may be sharded over `axes` in `shard_map`."""
    if not axes:
        leaves = filter(is_inexact, jax.tree.leaves(tree))
        if (known := _known.get()) and list(map(id, leaves)) == list(map(id, known[0])):
            return known[1]
        return measure_scaled(tree, None)
    tracked = is_tracked(axes)
    if specs is None and not tracked:
        raise ValueError(
            f"The types here do not show which leaves are split along {axes}, and a replicated "
            "leaf must count only once in the norm. Pass `specs`, the tree's PartitionSpecs or one "
            "for all leaves, or use shard_map with check_vma=True."
        )
    tree = jax.tree.map(lambda x: x if is_inexact(x) else None, tree)
    groups: dict[Axes, list[jax.Array]] = {}
    leaf_axes = jax.tree.leaves(sharded_axes(tree, axes, specs))
    for leaf, split in zip(jax.tree.leaves(tree), leaf_axes, strict=True):
        groups.setdefault(tuple(a for a in axes if a in split), []).extend(real_parts(leaf))
    dtype = norm_dtype(tree)

    def total(unit: float) -> jax.Array:
        result = jnp.zeros((), dtype)
        for split, parts in groups.items():
            local = _sum_of_squares(parts, dtype, unit)
            result += lax.psum(vary(local, split) if tracked else local, split)
        return result

    return _in_best_unit(total, dtype)


def measure_scaled(tree: PyTree, factor: jax.Array | None) -> Norm:
    """Returns the norm of `tree * factor` on this device, without materializing that product."""
    parts = real_parts(tree)
    if not parts:
        return Norm(jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32))
    return norm_of_parts(parts, factor)


@jax.jit
def norm_of_parts(parts: list[jax.Array], scale: jax.Array | None) -> Norm:
    """Returns the norm of real arrays, times `scale`."""
    dtype = norm_dtype(parts)
    factor = jnp.ones((), dtype) if scale is None else scale.astype(dtype)

    def in_one_pass() -> Norm:
        scaled = [x.astype(dtype) * factor for x in _small_arrays_joined(parts, dtype)]
        units = 1.0, _limits(dtype)[1], 1 / _limits(dtype)[1]
        factors = [_inverse(unit, dtype) for unit in units]
        totals = _add([_squares_in_units(x, factors) for x in scaled])
        return _in_best_unit(lambda unit: totals[units.index(unit)], dtype)

    def relative_to_largest() -> Norm:
        largest = jnp.stack([_largest(x.astype(dtype)) for x in parts]).max()
        unit = jnp.clip(largest, jnp.finfo(dtype).tiny, 1 / jnp.finfo(dtype).tiny)
        root = jnp.sqrt(_add([_squares(x.astype(dtype), 1 / unit) for x in parts]))
        return Norm(
            jnp.where(jnp.isfinite(largest * factor), root, largest * factor), unit * factor
        )

    def plain_first() -> Norm:
        # An accelerator fuses the three sums of `in_one_pass`. On a CPU each would be a separate
        # pass, so try the plain sum first and rescale only if it is out of range.
        total = _sum_of_squares(parts, dtype, 1.0)
        root = jnp.sqrt(total) * factor
        in_range = (total >= _limits(dtype)[0]) & jnp.isfinite(root)
        return lax.cond(in_range, lambda: Norm(root, jnp.ones_like(root)), relative_to_largest)

    return lax.platform_dependent(cpu=plain_first, default=in_one_pass)


def _small_arrays_joined(parts: Sequence[jax.Array], dtype: np.dtype) -> list[jax.Array]:
    """Concatenates arrays such as biases, which would each cost a kernel to launch and compile."""
    large: list[jax.Array] = []
    small: list[jax.Array] = []
    for x in parts:
        is_small = isinstance(x.size, int) and x.size <= _SMALL_SIZE and not may_be_split(x)
        (small if is_small else large).append(x)
    groups = (small[i : i + _MOST_OPERANDS] for i in range(0, len(small), _MOST_OPERANDS))
    joined = [lax.concatenate([x.astype(dtype).ravel() for x in xs], 0) for xs in groups]
    # Fused into the sums, a long concatenation would take a second to compile.
    return large + list(map(lax.optimization_barrier, joined))


def _limits(dtype: np.dtype) -> tuple[float, float]:
    """Returns the smallest accurate sum of squares, and the unit for sums that are out of range.

    In float32 these are 2^-60 and 2^90. With up to 2^40 values, the squares lost to underflow stay
    below the sum's rounding error, and one of the three units avoids overflow.
    """
    bits = jnp.finfo(dtype).maxexp // 128
    return 2.0 ** (-60 * bits), 2.0 ** (90 * bits)


def _in_best_unit(total: Callable[[float], jax.Array], dtype: np.dtype) -> Norm:
    """Returns the norm in a unit that neither overflows nor underflows.

    `total(unit)` is the sum of the squares of the values divided by `unit`.
    """
    smallest, unit = _limits(dtype)
    plain = total(1.0)
    large, small = ~jnp.isfinite(plain), plain < smallest
    best = jnp.where(large, total(unit), jnp.where(small, total(1 / unit), plain))
    units = np.array([unit, 1 / unit, 1], dtype)
    return Norm(jnp.sqrt(best), jnp.where(large, units[0], jnp.where(small, units[1], units[2])))


def _sum_of_squares(parts: Sequence[jax.Array], dtype: np.dtype, unit: float) -> jax.Array:
    factor = _inverse(unit, dtype)
    return _add([_squares(x.astype(dtype), factor) for x in parts] or [jnp.zeros((), dtype)])


def _inverse(unit: float, dtype: np.dtype) -> jax.Array | None:
    # Given a constant, XLA may rewrite (x * c)^2 as x^2 * c^2, which is the overflow to avoid.
    return None if unit == 1 else lax.optimization_barrier(jnp.asarray(1 / unit, dtype))


@jax.jit
def _squares_in_units(x: jax.Array, factors: list[jax.Array | None]) -> jax.Array:
    """Returns a vector with `_squares` for each factor."""
    # A GPU sums a large array in two kernels. With the rows' sums stacked, all share the second.
    is_long = x.ndim > 1 and isinstance(x.shape[-1], int) and x.shape[-1] >= 128
    axis = -1 if is_long and not may_be_split(x) else None
    sums = jnp.stack([jnp.square(x if f is None else x * f).sum(axis) for f in factors])
    return sums.sum(range(1, sums.ndim))


def _add(scalars: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, scalars)


@jax.jit
def _largest(x: jax.Array) -> jax.Array:
    return jnp.abs(x).max(initial=0)


@jax.jit
def _squares(x: jax.Array, factor: jax.Array | None) -> jax.Array:
    return jnp.sum(jnp.square(x if factor is None else x * factor))


def max_abs(tree: PyTree) -> jax.Array:
    """Returns the largest magnitude in a tree: NaN if it holds a NaN, and 0 if it is empty."""
    # Magnitudes order as their bit patterns do, with NaN above inf. A floating maximum can lose a
    # NaN in XLA's vectorised CPU code.
    dtype = norm_dtype(tree)
    unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
    maxima = [jnp.abs(x.astype(dtype)).view(unsigned).max(initial=0) for x in real_parts(tree)]
    return functools.reduce(jnp.maximum, maxima, jnp.zeros((), unsigned)).view(dtype)


def real_parts(tree: PyTree) -> list[jax.Array]:
    """Returns the floating leaves, and the real and imaginary parts of the complex leaves."""
    parts = []
    for leaf in filter(is_inexact, jax.tree.leaves(tree)):
        x = jnp.asarray(leaf)
        parts += [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    return parts


def norm_dtype(tree: PyTree) -> np.dtype:
    leaves = filter(is_inexact, jax.tree.leaves(tree))
    wide = any(jnp.finfo(jnp.result_type(x)).bits > 32 for x in leaves)
    return np.dtype(np.float64 if wide else np.float32)
