"""Converting between NNX objects, which are mutable graphs, and pytrees of arrays."""

from collections.abc import Callable, Collection, Sequence

import jax
from flax import nnx
from flax.typing import PathParts

from jmp_scaling._base.tree import PyTree, map_nodes, split
from jmp_scaling._graph.forwarding import forwarded_inputs
from jmp_scaling._jax.trace import is_input, trace

_OBJECTS = (nnx.Pytree, nnx.Variable)


@jax.tree_util.register_static
class _Slot(int):
    """A placeholder for an NNX object that `take_objects` removed: that object's index."""


def is_object(x: object) -> bool:
    return isinstance(x, _OBJECTS)


def take_objects(tree: PyTree) -> tuple[tuple[PyTree, ...], PyTree]:
    """Returns the NNX objects in a tree, and the tree with a placeholder for each of them."""
    objects: list[PyTree] = []

    def take(x: PyTree) -> _Slot:
        objects.append(x)
        return _Slot(len(objects) - 1)

    rest = map_nodes(take, tree, _OBJECTS)
    return tuple(objects), rest


def put_objects(objects: Sequence[PyTree], tree: PyTree) -> PyTree:
    """Inverts `take_objects`."""
    return map_nodes(lambda slot: objects[slot], tree, _Slot)


def array_ids(state: nnx.State) -> list[tuple[PathParts, list[int]]]:
    """Returns each variable's path and the `id`s of its arrays, which change on assignment."""
    return [(path, [*map(id, jax.tree.leaves(v))]) for path, v in nnx.to_flat_state(state)]


def handed_back(
    run: Callable[[nnx.State], nnx.State], before: nnx.State, paths: Collection[PathParts]
) -> set[PathParts]:
    """Returns those of `paths` whose variables have new arrays after `run`, but their old values.

    `nnx.remat` assigns to every variable that passes through it. Only a trace shows that.
    """
    if not paths:
        return set()
    traced, (arrays, rebuild) = trace(run, before), split(before, is_input)
    labels = [object() for _ in arrays]
    results = [None if i is None else labels[i] for i in forwarded_inputs(traced.jaxpr)]
    states = rebuild(labels), traced.rebuild(results)
    old, new = (dict(array_ids(state)) for state in states)
    return {path for path in paths if path in old and old[path] == new[path]}


def check_graph(actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(
            "The function changes a module's structure or static attributes, and that change would "
            "be lost. Call train() and eval() outside it, and pop what it sows."
        )


def unboxed(tree: PyTree) -> PyTree:
    """Replaces each variable by its raw value. Reading its ordinary value would run its hooks."""
    return map_nodes(lambda x: x.get_raw_value(), tree, _OBJECTS)


def boxed(arrays: PyTree, like: nnx.State) -> nnx.State:
    """Inverts `unboxed`: puts the arrays into variables like those of `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(arrays))
