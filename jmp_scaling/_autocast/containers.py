"""Refusing a change to a dict or a list argument, which the caller would never see.

A traced function works on copies of its arguments. Changing a copy is harmless in these cases:

- The function returns the container, or every value that it stored there.
- The call is under `jit` or `grad`, and the function is a loss function or only removes keys. Such
  code treats the batch as its own, as in `labels = batch.pop("labels")`, and JAX lets it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax

from jmp_scaling._autocast.inputs import positional_names
from jmp_scaling._base.tree import PyTree, is_inexact_array

_Container: TypeAlias = dict[object, PyTree] | list[PyTree] | tuple[PyTree, ...]


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def call_checking_containers(
    fn: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree], is_traced: bool
) -> PyTree:
    """Calls `fn` on copies of a caller's arguments, and raises if it makes a change that is lost.

    `is_traced` says whether the caller's own arguments held tracers.
    """
    named = [*zip(positional_names(fn, len(args)), args, strict=True), *kwargs.items()]
    before = [(name, x, _items(x)) for pair in named for name, x in _containers(*pair)]
    result = fn(*args, **kwargs)
    leaves = jax.tree.leaves(result)
    if is_traced and leaves and is_inexact_array(leaves[0]) and leaves[0].ndim == 0:
        return result
    returned = {*map(id, leaves), *(id(x) for _, x in _containers("", result))}
    for name, container, old in before:
        new = _items(container)
        stored = [key for key in new if key not in old or new[key] is not old[key]]
        lost = [k for k in stored if not returned.issuperset(map(id, jax.tree.leaves(new[k])))]
        if not is_traced:
            lost += [key for key in old if key not in new]
        if lost and id(container) not in returned:
            kind = "dict" if isinstance(container, dict) else "list"
            raise ValueError(
                f"The function changes {name}[{lost[0]!r}] in place. autocast gives it a copy of "
                f"that {kind}, so the change would be lost. Return the {kind}, or if only the "
                f"function needs the change, make it on a copy: {kind}({name})."
            )
    return result


def _containers(name: str, x: PyTree) -> Iterator[tuple[str, _Container]]:
    """Yields the dicts, lists and tuples in `x` with their names, outermost first."""
    # A subclass that is no pytree reaches the function as it is, so its changes are not lost.
    if isinstance(x, dict | list | tuple) and not jax.tree_util.all_leaves([x]):
        yield name, x
        for key, item in _items(x).items():
            yield from _containers(f"{name}[{key!r}]", item)


def _items(x: _Container) -> dict[object, PyTree]:
    return dict(x.items() if isinstance(x, dict) else enumerate(x))
