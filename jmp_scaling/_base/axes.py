"""Helpers for the named axes of a device mesh, mostly for code inside `shard_map`.

With `check_vma=True`, an array's type records the axes over which the array is "varying", which
means that it may differ from one device to the next. These functions read and change that record.
"""

import math
from collections.abc import Hashable, Iterable
from typing import TypeAlias

import jax
from jax import lax
from jax.typing import ArrayLike

from jmp_scaling._base.tree import PyTree

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None
Axes: TypeAlias = tuple[Hashable, ...]


def as_axes(axis_name: AxisName) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def varying(x: ArrayLike) -> frozenset[Hashable]:
    """Returns the axes over which the type of `x` is varying, or none with `check_vma=False`."""
    return jax.typeof(x).manual_axis_type.varying


def is_tracked(axes: Axes) -> bool:
    """Whether types record variation over `axes`, as in `shard_map` with `check_vma=True`."""
    return bool(varying(lax.axis_index(axes)))


def vary(x: jax.Array, axes: Iterable[Hashable]) -> jax.Array:
    """Returns `x` with its type marked as varying over `axes` too."""
    missing = tuple(axis for axis in axes if axis not in varying(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Returns the arrays, each marked as varying over every axis that any of them varies over."""
    axes = frozenset().union(*map(varying, arrays))
    return [vary(x, axes) for x in arrays]


def spec_axes(spec: jax.P) -> frozenset[Hashable]:
    """Returns the mesh axes that a `PartitionSpec` names."""
    return frozenset(axis for entry in spec for axis in as_axes(entry))


def explicit_shards(aval: jax.core.ShapedArray, axis: int) -> int:
    """Returns into how many shards an array's type says that one of its axes is split."""
    return math.prod(aval.sharding.mesh.shape[name] for name in as_axes(aval.sharding.spec[axis]))


def sharded_axes(tree: PyTree, axes: Axes, specs: PyTree) -> PyTree:
    """Returns a tree that holds, for each leaf, the subset of `axes` that it is sharded over.

    Args:
        tree: Arrays inside a `shard_map`.
        axes: The axes of interest.
        specs: A prefix tree of `PartitionSpec`, or None to read the arrays' types. If the types
            do not track `axes`, every leaf counts as sharded over all of them.
    """
    if specs is not None:

        def from_spec(spec: jax.P, subtree: PyTree) -> PyTree:
            return jax.tree.map(lambda _: spec_axes(spec).intersection(axes), subtree)

        return jax.tree.map(from_spec, specs, tree, is_leaf=lambda x: isinstance(x, jax.P))
    if is_tracked(axes):
        return jax.tree.map(lambda x: varying(x).intersection(axes), tree)
    return jax.tree.map(lambda _: frozenset(axes), tree)


def may_be_split(x: jax.Array) -> bool:
    """Whether `x` is on a mesh with an axis that XLA partitions, rather than `shard_map`."""
    return is_partitioned(jax.typeof(x).sharding.mesh)


def is_partitioned(mesh: jax.sharding.AbstractMesh) -> bool:
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))
