"""Checking and restoring the state that a model updates itself, such as BatchNorm's statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmp_scaling._base.branch import select, with_types_of
from jmp_scaling._base.tree import PyTree, is_array, is_inexact, is_key, path_name, structure


class RandomStreams(NamedTuple):
    """Marks NNX's random streams in a model state. They advance even in a skipped step."""

    streams: PyTree


def conform_model_state(new: PyTree, old: PyTree) -> PyTree:
    """Checks the model state that a loss function returned, and casts it to the types of `old`."""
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


def always_advances(x: object) -> bool:
    """Whether a part of a model state is random state, which advances even in a skipped step."""
    return isinstance(x, RandomStreams) or is_key(x)


def select_model_state(flag: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """Returns `new` if `flag` is set and otherwise `old`. Random keys always come from `new`."""
    return jax.tree.map(
        lambda a, b: a if always_advances(a) else select(flag, a, b),
        new,
        old,
        is_leaf=always_advances,
    )


def has_new_nonfinite(new: PyTree, old: PyTree) -> jax.Array:
    """Whether `new` holds an inf or a NaN that `old` did not."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    flags = [
        jnp.any(~jnp.isfinite(a) & jnp.isfinite(b) | jnp.isnan(a) & ~jnp.isnan(b))
        for a, b in pairs
        if a is not b and is_inexact(a)
    ]
    return jnp.stack(flags).any() if flags else jnp.array(False)
