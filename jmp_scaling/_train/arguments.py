"""Passing leaves that are not arrays, such as strings and config objects, through `jit`.

Such a leaf is made static, so its value is compiled into the step. A mutable object is still equal
to itself after it has changed, and `jit` would reuse the stale program. So we also take a snapshot
of its fields, at any depth. A change to a public field is an error, and a change to a private
field recompiles.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree, T, map_nodes, path_name

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
NUMBERS = (int, float, complex)
_VALUES = (type(None), str, bytes, np.generic, *NUMBERS)
_SEQUENCES = (list, tuple, collections.deque)
_SETTINGS = (argparse.Namespace, types.SimpleNamespace, functools.partial, types.MethodType)
# Objects from these packages, such as loggers, files and meshes, hold no settings of the user's.
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"jax", "numpy"}

_Path: TypeAlias = tuple[Hashable, ...]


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
        self._last: list[tuple[object, dict[_Path, Hashable]]] = []

    def call(self, fn: Callable[..., T], args: PyTree, kwargs: PyTree) -> T:
        """Returns `fn(args, kwargs)`, with every leaf but arrays and numbers made static."""
        for item, before in self._last:
            if (now := _snapshot(item, private=False)) != before:
                self._raise_if_passed(item, _changed_fields(before, now), args, kwargs)
        given = args, kwargs
        wrapped = wrap(given, *NUMBERS)
        result = fn(*wrapped)
        # Read after the call, since the loss function may itself write to an object while traced.
        leaves = jax.tree.leaves(given) if wrapped is not given else []
        self._last = [(x, _snapshot(x, private=False)) for x in leaves if _fields(x)]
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
    """Returns the attributes of an object that may hold settings, with those of its class."""
    if isinstance(x, functools.partial):
        return {"func": x.func, "args": x.args, "keywords": x.keywords}
    if isinstance(x, types.MethodType):
        return {"self": x.__self__}
    mro = x.__mro__ if isinstance(x, type) else type(x).__mro__
    kinds = [k for k in mro if str(k.__module__).partition(".")[0] not in _OPAQUE_PACKAGES]
    if isinstance(x, (enum.Enum, *_ARRAYS)) or not (kinds or _is_record(x)):
        return {}
    in_class = {name: value for kind in kinds[::-1] for name, value in vars(kind).items()}
    fields = {n: v for n, v in in_class.items() if n[0] != "_" and not hasattr(v, "__get__")}
    if isinstance(x, type):
        return fields
    slots = [n for n, v in in_class.items() if isinstance(v, types.MemberDescriptorType)]
    fields |= getattr(x, "__dict__", {}) | {n: getattr(x, n, None) for n in slots}
    cached = functools.cached_property  # Reading one adds an attribute, and changes no setting.
    return {n: v for n, v in fields.items() if not isinstance(in_class.get(n), cached)}


def _is_record(x: object) -> bool:
    """Whether `x` is no more than its fields, so that an equal copy can replace it."""
    return isinstance(x, _SETTINGS) or (dataclasses.is_dataclass(x) and not isinstance(x, type))


def _contents(x: object) -> Hashable:
    """Returns a snapshot of all fields of `x`, even private fields, which may be caches."""
    return tuple(_snapshot(x, private=True).items())


def _snapshot(root: object, private: bool) -> dict[_Path, Hashable]:
    """Returns a hashable record of everything that `root` holds now, by path."""
    found: dict[_Path, Hashable] = {}
    seen: dict[int, _Path] = {}
    pending: list[tuple[_Path, object]] = [((), root)]
    for path, x in pending:
        if isinstance(x, _VALUES):
            found[path] = repr(x)
        elif isinstance(x, np.ndarray):
            found[path] = x.shape, hash(x.tobytes())
        elif isinstance(x, set | bytearray):
            found[path] = frozenset(x) if isinstance(x, set) else bytes(x)
        elif seen.setdefault(id(x), path) != path and not isinstance(x, tuple):
            found[path] = "the same as", seen[id(x)]  # Objects may refer to each other.
        else:
            children: dict[Hashable, object] = {}
            children |= {n: v for n, v in _fields(x).items() if private or n[:1] != "_"}
            if isinstance(x, (Mapping, *_SEQUENCES)):
                children |= x.items() if isinstance(x, Mapping) else enumerate(x)
                found[path] = tuple(children)
            elif isinstance(x, types.MethodType):
                found[path] = x.__func__
            else:
                found[path] = type(x).__name__ if _is_record(x) else _SameObject(x)
            pending += [((*path, key), child) for key, child in children.items()]
    return found


def _changed_fields(before: dict[_Path, Hashable], now: dict[_Path, Hashable]) -> list[str]:
    """Names the first few paths at which two snapshots differ, such as `loss.weight`."""
    paths = [path for path in now | before if path and now.get(path) != before.get(path)]
    return [".".join(map(str, path)) for path in paths[:5]]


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
