"""State that a model updates itself, such as BatchNorm's statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_scaling._base.branch import select, with_types_of
from jmp_scaling._base.tree import PyTree, is_array, is_inexact, is_key, path_name, structure


class Advancing(NamedTuple):
    """Marks the part of a model state that a skip does not restore: its random streams."""

    streams: PyTree


def like_old_state(new: PyTree, old: PyTree) -> PyTree:
    """The state that a loss function returned, with the types of the one that it was given."""
    if structure(new) != structure(old):
        raise TypeError(
            "The loss function must return a model state with the structure that it was given, "
            f"{structure(old)}, but returned {structure(new)}."
        )
    for (path, a), b in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True):
        if is_array(b) and (jnp.shape(a) != b.shape or is_inexact(a) != is_inexact(b)):
            raise TypeError(
                f"The model state at {path_name(path)!r} went in as {jax.typeof(b)} and came out "
                f"as {jax.typeof(a)}. Give init a state of the type that the loss function returns."
            )
    return with_types_of(new, old)


def keep_unless(flag: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `flag` is set and `old` if not, except that random keys always advance."""

    def advances(x: Any) -> bool:
        return isinstance(x, Advancing) or is_key(x)

    return jax.tree.map(
        lambda a, b: a if advances(a) else select(flag, a, b), new, old, is_leaf=advances
    )


def is_spoilt(new: PyTree, old: PyTree) -> jax.Array:
    """Whether `new` holds an inf or a NaN that `old` did not."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    flags = [
        jnp.any(~jnp.isfinite(a) & jnp.isfinite(b) | jnp.isnan(a) & ~jnp.isnan(b))
        for a, b in pairs
        if a is not b and is_inexact(a)
    ]
    return jnp.stack(flags).any() if flags else jnp.array(False)
