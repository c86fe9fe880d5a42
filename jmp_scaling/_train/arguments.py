"""Passing leaves that are not arrays through `jit`, without ever using a stale one."""

import argparse
import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree, path_name

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
NUMBERS = (int, float, complex)
_NEVER_CHANGE = (str, bytes, int, enum.Enum, type, types.FunctionType, types.ModuleType, np.dtype)
_SETTINGS = (argparse.Namespace, types.SimpleNamespace, functools.partial)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any
    kind: type  # 1, 1.0 and True are equal, but do not trace alike.
    contents: Hashable = None  # An object is still equal to itself after it has changed.


def wrap(tree: PyTree, *traced: type) -> PyTree:
    """The tree with each leaf made static that is neither an array nor of a `traced` type."""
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
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Static) else x,
        tree,
        is_leaf=lambda x: isinstance(x, _Static),
    )


class Arguments:
    """Wraps a step's arguments, and refuses an object that has changed since the last step."""

    def __init__(self) -> None:
        self._last: list[tuple[Any, dict[str, Hashable]]] = []

    def call(self, fn: Any, args: Any, kwargs: Any) -> Any:
        """`fn(args, kwargs)`, with all but arrays and numbers in them made static."""
        for item, before in self._last:
            if (now := _public_fields(item)) != before:
                self._refuse(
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
    def _refuse(item: Any, fields: list[str], args: Any, kwargs: Any) -> None:
        for path, leaf in jax.tree.leaves_with_path((args, kwargs)):
            if leaf is item:
                raise ValueError(
                    f"The step's argument {path_name(path[1:])!r}, a {type(item).__name__}, has "
                    f"changed in place ({', '.join(fields)}). Such an object is compiled into the "
                    "step. Pass values that change as numbers or arrays, alone or in a dict, and "
                    "settings as a frozen dataclass."
                )


def _fields(x: Any) -> dict[str, Any]:
    if isinstance(x, _NEVER_CHANGE + _ARRAYS):
        return {}
    if isinstance(x, functools.partial):
        return {"args": x.args, "keywords": x.keywords}
    if isinstance(x, types.MethodType):
        return _fields(x.__self__)
    slots = (name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ()))
    return getattr(x, "__dict__", {}) | {n: getattr(x, n, None) for n in slots if n[:2] != "__"}


def _public_fields(x: Any) -> dict[str, Hashable]:
    return {name: _snapshot(value) for name, value in _fields(x).items() if name[0] != "_"}


def _contents(x: Any) -> Hashable:
    """A change to private fields, which may be a cache, is no error. It compiles the step anew."""
    return _snapshot(x) if isinstance(x, set) else _snapshot(_fields(x) or None)


def _snapshot(x: Any, depth: int = 6) -> Hashable:
    """What `x` holds now. Of other objects than containers and settings, only which they are."""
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
    return _Same(x)


@dataclasses.dataclass(frozen=True, eq=False)
class _Same:
    """Equal for the very same object, or for hashable ones that are equal."""

    item: Any

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Same):
            return False
        by_value = isinstance(self.item, Hashable) and not isinstance(self.item, jax.Array)
        return self.item is other.item or (by_value and (self.item == other.item) is True)

    def __hash__(self) -> int:
        return hash(type(self.item))
