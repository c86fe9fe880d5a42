"""Passing leaves that are not arrays, such as strings and config objects, through `jit`.

Such a leaf is made static, so its value is compiled into the step. A mutable object is still equal
to itself after it has changed, and `jit` would reuse the stale program. So we also take a snapshot
of its fields. A change to a public field is an error, and a change to a private field recompiles.
"""

import argparse
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Mapping

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree, T, map_nodes, path_name

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
NUMBERS = (int, float, complex)
_NEVER_CHANGE = (str, bytes, int, enum.Enum, type, types.FunctionType, types.ModuleType, np.dtype)
_SETTINGS = (argparse.Namespace, types.SimpleNamespace, functools.partial)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A pytree node without leaves, which carries `value` through `jit` in the cache key."""

    value: object
    kind: type  # 1, 1.0 and True are equal, but do not trace alike.
    contents: Hashable = None  # From `_contents`.


def wrap(tree: PyTree, *traced: type) -> PyTree:
    """Returns the tree with each leaf made static, except arrays and the `traced` types."""
    # This runs at every step, so look at one leaf of each type.
    examples = {type(x): x for x in jax.tree.leaves(tree)}
    static = {
        kind for kind, x in examples.items() if kind is bool or not isinstance(x, _ARRAYS + traced)
    }
    if not static:
        return tree
    return jax.tree.map(
        lambda x: _Static(x, type(x), _contents(x)) if type(x) in static else x, tree
    )


def unwrap(tree: PyTree) -> PyTree:
    """Inverts `wrap`."""
    return map_nodes(lambda x: x.value, tree, _Static)


class Arguments:
    """Wraps a step's arguments, and rejects an object that has changed since the last step."""

    def __init__(self) -> None:
        self._last: list[tuple[object, dict[str, Hashable]]] = []

    def call(self, fn: Callable[..., T], args: PyTree, kwargs: PyTree) -> T:
        """Returns `fn(args, kwargs)`, with every leaf but arrays and numbers made static."""
        for item, before in self._last:
            if (now := _public_fields(item)) != before:
                self._raise_if_passed(
                    item, [k for k in now | before if now.get(k) != before.get(k)], args, kwargs
                )
        given = args, kwargs
        wrapped = wrap(given, *NUMBERS)
        result = fn(*wrapped)
        # Read after the call, since the loss function may itself write to an object while traced.
        leaves = jax.tree.leaves(given) if wrapped is not given else []
        self._last = [(x, _public_fields(x)) for x in leaves if _fields(x)]
        return result

    @staticmethod
    def _raise_if_passed(item: object, fields: list[str], args: PyTree, kwargs: PyTree) -> None:
        for path, leaf in jax.tree.leaves_with_path((args, kwargs)):
            if leaf is item:
                raise ValueError(
                    f"The step's argument {path_name(path[1:])!r}, a {type(item).__name__}, has "
                    f"changed in place ({', '.join(fields)}). Such an object is compiled into the "
                    "step. Pass values that change as numbers or arrays, alone or in a dict, and "
                    "settings as a frozen dataclass."
                )


def _fields(x: object) -> dict[str, object]:
    """Returns the attributes of a mutable object. For a bound method, returns its object's."""
    if isinstance(x, _NEVER_CHANGE + _ARRAYS):
        return {}
    if isinstance(x, functools.partial):
        return {"args": x.args, "keywords": x.keywords}
    if isinstance(x, types.MethodType):
        return _fields(x.__self__)
    slots = (name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ()))
    return getattr(x, "__dict__", {}) | {n: getattr(x, n, None) for n in slots if n[:2] != "__"}


def _public_fields(x: object) -> dict[str, Hashable]:
    return {name: _snapshot(value) for name, value in _fields(x).items() if name[0] != "_"}


def _contents(x: object) -> Hashable:
    """Returns a snapshot of all fields of `x`, even private fields, which may be caches."""
    return _snapshot(x) if isinstance(x, set) else _snapshot(_fields(x) or None)


def _snapshot(x: object, depth: int = 6) -> Hashable:
    """Returns a hashable copy of what `x` holds now.

    It descends into containers, dataclasses and `_SETTINGS`, and records only the identity of
    others.
    """
    if x is None or isinstance(x, (str, bytes, bool, np.generic, *NUMBERS)):
        return repr(x)
    if isinstance(x, np.ndarray):
        return x.shape, hash(x.tobytes())
    if depth and isinstance(x, Mapping):
        return tuple((str(key), _snapshot(value, depth - 1)) for key, value in x.items())
    if depth and isinstance(x, list | tuple | set):
        return tuple(_snapshot(value, depth - 1) for value in x)
    if depth and (isinstance(x, _SETTINGS) or dataclasses.is_dataclass(x)):
        return type(x).__name__, _snapshot(_fields(x), depth - 1)
    return _SameObject(x)


@dataclasses.dataclass(frozen=True, eq=False)
class _SameObject:
    """Compares its item by identity or, if the item is hashable, also by equality."""

    item: object

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _SameObject):
            return False
        by_value = isinstance(self.item, Hashable) and not isinstance(self.item, jax.Array)
        return self.item is other.item or (by_value and (self.item == other.item) is True)

    def __hash__(self) -> int:
        return hash(type(self.item))
