"""Telling the leaves of a pytree apart, and casting them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_scaling._base.checks import as_floating_dtype
from jmp_scaling._base.quantized import is_coded

PyTree: TypeAlias = Any
T = TypeVar("T")


def is_array(x: Any) -> bool:
    """Whether `x` is an array that can go through `jit`, which one of `float0` cannot."""
    return isinstance(x, jax.Array | np.ndarray | np.generic) and (
        is_key(x) or x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)
    )


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_floating(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def is_inexact_array(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_inexact(x: Any) -> bool:
    """Whether `x` can hold an inf or a NaN."""
    return isinstance(x, float | complex) or is_inexact_array(x)


def is_narrow(x: Any) -> bool:
    """Whether `x` is a floating array of fewer than 32 bits."""
    is_shaped = is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    return is_shaped and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def widen(x: Any) -> Any:
    """A narrow array as float32. Anything else as it is."""
    if not is_narrow(x):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):  # An optimizer's `init` may be given these.
        return x.update(dtype=jnp.float32)
    return jnp.asarray(x).astype(jnp.float32)


def strongly_typed(x: Any) -> Any:
    """A number or an array as an array whose type is not weak. Anything else as it is.

    A weak type turns strong in the first step, which makes `jit` trace the second one again.
    """
    if isinstance(x, int | float | complex) or getattr(x, "weak_type", False):
        return jnp.asarray(x, jnp.result_type(x))
    return x


def is_equinox_module(x: Any) -> bool:
    """Equinox keeps settings, such as a dropout rate, among a module's leaves."""
    return any(kind.__module__.startswith("equinox.") for kind in type(x).__mro__)


def floats_to_arrays(tree: T, is_opaque: Callable[[Any], bool] = is_equinox_module) -> T:
    """Makes arrays of the Python floats, but for those inside an opaque node."""
    return jax.tree.map(
        lambda x: strongly_typed(x) if isinstance(x, float | complex) else x,
        tree,
        is_leaf=is_opaque,
    )


def cast_floating(tree: T, dtype: DTypeLike) -> T:
    """Casts the real floating arrays of a pytree, and leaves every other leaf as it is.

    A cast to an FP8 type stops finite values at the type's largest, where a bare cast gives NaN
    or inf. It does not scale: `quantize` does. A `Quantized` in int8 or a block format is left.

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

    def cast(x: Any) -> Any:
        if not is_floating(x) or x.dtype == target:
            return x
        if target.itemsize == 1:
            x, limit = widen(x), float(jnp.finfo(target).max)
            x = jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x)
        return x.astype(target)

    return jax.tree.map(cast, tree, is_leaf=is_coded)


def split(
    tree: PyTree, wanted: Callable[[Any], bool] = is_array
) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
    """The wanted leaves, and a function that rebuilds the tree around their replacements."""
    leaves, treedef = jax.tree.flatten(tree)
    mask = [wanted(x) for x in leaves]
    others = [None if taken else x for x, taken in zip(leaves, mask, strict=True)]

    def rebuild(replacements: Sequence[Any]) -> PyTree:
        new = iter(replacements)
        return jax.tree.unflatten(
            treedef, [next(new) if t else x for x, t in zip(others, mask, strict=True)]
        )

    return [x for x, taken in zip(leaves, mask, strict=True) if taken], rebuild


def replaced(items: Sequence[Any], indices: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """The items, with new ones at some indices."""
    return list((dict(enumerate(items)) | dict(zip(indices, new, strict=True))).values())


def float_leaves(tree: PyTree) -> PyTree:
    """The tree with None for each leaf that has no gradient."""
    return jax.tree.map(lambda x: x if is_inexact_array(x) else None, tree)


def structure(tree: PyTree) -> Any:
    """`jax.tree.structure`, whose own result type mypy cannot resolve."""
    return jax.tree.structure(tree)


def find_nodes(tree: PyTree, kind: Any) -> list[Any]:
    """The outermost nodes of a tree that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in nodes if isinstance(x, kind)]


def path_name(path: Sequence[Any]) -> str:
    """A key path as `h/3/attn/kernel`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")
