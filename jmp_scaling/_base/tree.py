"""Predicates for the leaves of a pytree, and helpers that cast, split and search pytrees."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_scaling._base.checks import as_floating_dtype
from jmp_scaling._base.quantized import is_int8_or_blockwise

PyTree: TypeAlias = Any
T = TypeVar("T")


def is_array(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is a JAX or NumPy array that `jit` accepts. A `float0` array is not."""
    return isinstance(x, jax.Array | np.ndarray | np.generic) and (
        is_key(x) or x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)
    )


def is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_floating(x: object) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def is_inexact_array(x: object) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_inexact(x: object) -> bool:
    """Whether `x` is a floating or complex array or Python number, and so can be inf or NaN."""
    return isinstance(x, float | complex) or is_inexact_array(x)


def is_shaped(x: object) -> TypeGuard[jax.Array | jax.ShapeDtypeStruct]:
    return is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def is_narrow(x: object) -> bool:
    """Whether `x` is a floating array of fewer than 32 bits."""
    return is_shaped(x) and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def widen(x: Any) -> Any:
    """Casts a floating array of fewer than 32 bits to float32. Returns anything else unchanged."""
    if not is_narrow(x):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):  # An optimizer's `init` may be given these.
        return x.update(dtype=jnp.float32)
    return jnp.asarray(x).astype(jnp.float32)


def strongly_typed(x: Any) -> Any:
    """Returns a number or a weakly typed array as a strongly typed array, and others unchanged.

    A weak type turns strong in the first step, which makes `jit` trace the second one again.
    """
    if isinstance(x, int | float | complex) or getattr(x, "weak_type", False):
        return jnp.asarray(x, jnp.result_type(x))
    return x


def is_equinox_module(x: object) -> bool:
    """Whether `x` is an Equinox module, whose leaves may be settings such as a dropout rate."""
    return any(kind.__module__.startswith("equinox.") for kind in type(x).__mro__)


def floats_to_arrays(tree: T, is_opaque: Callable[[object], bool] = is_equinox_module) -> T:
    """Converts a tree's Python floats to arrays, except inside `is_opaque` nodes."""
    return jax.tree.map(
        lambda x: strongly_typed(x) if isinstance(x, float | complex) else x,
        tree,
        is_leaf=is_opaque,
    )


def cast_floating(tree: T, dtype: DTypeLike) -> T:
    """Casts the real floating arrays of a pytree, and leaves every other leaf as it is.

    A cast to an FP8 type saturates finite values at the type's maximum, where a bare cast gives NaN
    or inf. It does not scale: `quantize` does. A `Quantized` in int8 or a block format is not cast.

    Args:
        tree: Any pytree.
        dtype: A real floating dtype.

    Returns:
        A tree of the same structure.

    Examples:
        >>> tree = js.cast_floating({"w": jnp.ones(2), "ids": jnp.arange(2)}, jnp.float16)
        >>> print(tree["w"].dtype, tree["ids"].dtype)
        float16 int32
    """
    target = as_floating_dtype(dtype, "dtype")

    def cast(x: jax.Array) -> jax.Array:
        if not is_floating(x) or x.dtype == target:
            return x
        if target.itemsize == 1:
            x, limit = widen(x), float(jnp.finfo(target).max)
            x = jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x)
        return x.astype(target)

    return jax.tree.map(cast, tree, is_leaf=is_int8_or_blockwise)


def split(
    tree: PyTree, wanted: Callable[[object], bool] = is_array
) -> tuple[list[jax.Array], Callable[[Sequence[object]], PyTree]]:
    """Returns the `wanted` leaves, and a function that rebuilds the tree with new values for them.

    arrays, rebuild = split({"w": w, "name": "dense"})  # arrays == [w]
    rebuild([2 * w])  # {"w": 2 * w, "name": "dense"}
    """
    leaves, treedef = jax.tree.flatten(tree)
    mask = [wanted(x) for x in leaves]
    others = [None if taken else x for x, taken in zip(leaves, mask, strict=True)]

    def rebuild(replacements: Sequence[object]) -> PyTree:
        new = iter(replacements)
        return jax.tree.unflatten(
            treedef, [next(new) if t else x for x, t in zip(others, mask, strict=True)]
        )

    return [x for x, taken in zip(leaves, mask, strict=True) if taken], rebuild


def replaced(items: Sequence[Any], indices: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """Returns a copy of `items` with the values of `new` at `indices`."""
    return list((dict(enumerate(items)) | dict(zip(indices, new, strict=True))).values())


def float_leaves(tree: PyTree) -> PyTree:
    """Returns the tree with None in place of each leaf that is not a floating or complex array."""
    return jax.tree.map(lambda x: x if is_inexact_array(x) else None, tree)


def structure(tree: PyTree) -> Any:
    """Returns `jax.tree.structure(tree)`, whose result type mypy cannot resolve."""
    return jax.tree.structure(tree)


def find_nodes(tree: PyTree, kind: type | tuple[type, ...]) -> list[PyTree]:
    """Returns the outermost nodes of a tree that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in nodes if isinstance(x, kind)]


def are_within(tree: PyTree, is_node: Callable[[object], bool]) -> list[bool]:
    """Returns, for each leaf, whether it is or lies in a node for which `is_node` holds."""
    nodes = jax.tree.leaves(tree, is_leaf=is_node)
    return [is_node(node) for node in nodes for _ in jax.tree.leaves(node)]


def map_nodes(
    fn: Callable[[PyTree], PyTree], tree: PyTree, kind: type | tuple[type, ...]
) -> PyTree:
    """Applies `fn` to the outermost nodes of a tree that are instances of `kind`."""
    is_kind = lambda x: isinstance(x, kind)
    return jax.tree.map(lambda x: fn(x) if is_kind(x) else x, tree, is_leaf=is_kind)


def path_name(path: Sequence[object]) -> str:
    """Formats a key path, as in `h/3/attn/kernel`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")
