"""Moving between NNX objects and pytrees of arrays."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jmp_scaling._base.tree import PyTree


@jax.tree_util.register_static
class _Slot(int):
    """Stands in the arguments for an NNX object that was taken out of them."""


def is_object(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def take_objects(tree: PyTree) -> tuple[tuple[Any, ...], PyTree]:
    objects: list[Any] = []

    def take(x: Any) -> Any:
        if not is_object(x):
            return x
        objects.append(x)
        return _Slot(len(objects) - 1)

    rest = jax.tree.map(take, tree, is_leaf=is_object)
    return tuple(objects), rest


def put_objects(objects: Sequence[Any], tree: PyTree) -> PyTree:
    def is_slot(x: Any) -> bool:
        return isinstance(x, _Slot)

    return jax.tree.map(lambda x: objects[x] if is_slot(x) else x, tree, is_leaf=is_slot)


def identities(state: nnx.State) -> list[tuple[Any, list[int]]]:
    """The identities of each variable's arrays."""
    return [(path, [*map(id, jax.tree.leaves(v))]) for path, v in nnx.to_flat_state(state)]


def check_graph(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise ValueError(
            "The function changes a module's structure or static attributes, and that change would "
            "be lost. Call train() and eval() outside it, and pop what it sows."
        )


def unboxed(tree: PyTree) -> PyTree:
    """The arrays that variables store. Reading their values would run their hooks."""
    return jax.tree.map(lambda x: x.get_raw_value() if is_object(x) else x, tree, is_leaf=is_object)


def boxed(arrays: PyTree, like: nnx.State) -> nnx.State:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(arrays))
