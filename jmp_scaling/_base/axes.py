"""The named axes of a mesh: which of them a value differs along."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import jax
from jax import lax

from jmp_scaling._base.tree import PyTree

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None
Axes: TypeAlias = tuple[Hashable, ...]


def as_axes(axis_name: AxisName) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def varying(x: Any) -> frozenset[Hashable]:
    """The axes that `x` differs along according to its type. Empty with `check_vma=False`."""
    return jax.typeof(x).manual_axis_type.varying


def is_tracked(axes: Axes) -> bool:
    """Whether types record these axes, as they do in `shard_map` with `check_vma=True`."""
    return bool(varying(lax.axis_index(axes)))


def vary(x: Any, axes: Iterable[Hashable]) -> Any:
    """`x`, typed as differing along `axes` too."""
    missing = tuple(axis for axis in axes if axis not in varying(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """The arrays, each typed as differing along every axis that any of them does."""
    axes = frozenset().union(*map(varying, arrays))
    return [vary(x, axes) for x in arrays]


def spec_axes(spec: jax.P) -> frozenset[Hashable]:
    return frozenset(axis for entry in spec for axis in as_axes(entry))


def sharded_axes(tree: PyTree, axes: Axes, specs: PyTree) -> PyTree:
    """For each leaf, the set of `axes` that it is split along.

    Args:
        tree: Arrays inside a `shard_map`.
        axes: The axes of interest.
        specs: A prefix tree of `PartitionSpec`, or None to read the arrays' types. If those do
            not say, every leaf counts as split along every axis.
    """
    if specs is not None:

        def from_spec(spec: jax.P, subtree: PyTree) -> PyTree:
            return jax.tree.map(lambda _: spec_axes(spec).intersection(axes), subtree)

        return jax.tree.map(from_spec, specs, tree, is_leaf=lambda x: isinstance(x, jax.P))
    if is_tracked(axes):
        return jax.tree.map(lambda x: varying(x).intersection(axes), tree)
    return jax.tree.map(lambda _: frozenset(axes), tree)


def may_be_split(x: Any) -> bool:
    """Whether `x` is on a mesh along which XLA, and not `shard_map`, may split the work."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))
