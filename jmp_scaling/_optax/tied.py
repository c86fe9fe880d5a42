"""Refusing an NNX model with tied weights where it would be taken as a plain pytree.

A pytree has no identity, so the same array or dict at two paths is two parameters. In NNX, the same
variable or module at two paths is one, and flattening the model would untie it.
"""

from collections.abc import Container, Iterator

import jax

from jmp_scaling._base.tree import PyTree, is_inexact_array, path_name


def check_not_tied(tree: PyTree, frozen: Container[int] = ()) -> None:
    """Raises if NNX shares a floating leaf between two paths, unless both are in `frozen`."""
    first: dict[tuple[int, str], tuple[int, str]] = {}
    for index, (path, leaf, identity) in enumerate(_leaves(tree, (), None)):
        if identity and is_inexact_array(leaf):
            other, name = first.setdefault(identity, (index, path))
            if other != index and not (index in frozen and other in frozen):
                raise ValueError(
                    f"{name!r} and {path!r} are one tied NNX variable. As a plain pytree they "
                    "would be updated apart. Use jmp_scaling.nnx.make_train_step, or pass the "
                    "state from nnx.split(model) and call nnx.merge in the loss function."
                )


def _leaves(
    node: PyTree, path: tuple[object, ...], owner: tuple[int, int] | None
) -> Iterator[tuple[str, object, tuple[int, str] | None]]:
    """Yields each path, leaf and identity. The last is its innermost NNX object and its path in it.

    `owner` is the `id` of the innermost NNX object so far, and the length of that object's path.
    """
    if _is_nnx_object(node):
        owner = id(node), len(path)
    for key, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if not key:
            yield path_name(path), node, owner and (owner[0], path_name(path[owner[1] :]))
        else:
            yield from _leaves(child, (*path, *key), owner)


def _is_nnx_object(x: object) -> bool:
    # By name, because Flax is optional. An `nnx.State` is a plain mapping, and has no identity.
    return any(
        kind.__module__.startswith("flax.nnx") and kind.__name__ in ("Variable", "Pytree")
        for kind in type(x).__mro__
    )
