"""`jax.jit` for a step whose state and arguments may hold leaves that are not arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any
    kind: type  # 1, 1.0 and True are equal, but do not trace alike.


class JittedStep:
    """A jitted function that donates its first argument, with `lower` and `trace` like any other.

    Strings, functions and booleans are static, and so are numbers in the state and the result,
    such as an Equinox model's settings. Numbers among the other arguments are traced.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._returns_static = False

        def step(state: PyTree, /, *args: Any, **kwargs: Any) -> Any:
            state, args, kwargs = unwrap((state, args, kwargs))
            result = fn(state, *args, **kwargs)
            wrapped = _wrap(result)
            self._returns_static |= wrapped is not result
            return wrapped

        self._jitted = jax.jit(step, donate_argnums=0)
        self.__name__ = "step"

    def __call__(self, state: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        result = _apply(self._jitted, state, args, kwargs)
        return unwrap(result) if self._returns_static else result

    def lower(self, state: PyTree, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return _apply(self._jitted.lower, state, args, kwargs)

    def trace(self, state: PyTree, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return _apply(self._jitted.trace, state, args, kwargs)


def _apply(fn: Callable[..., Any], state: PyTree, args: Any, kwargs: Any) -> Any:
    args, kwargs = wrap_arguments(args, kwargs)
    return fn(_wrap(state), *args, **kwargs)


def wrap_arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments with all but arrays and numbers made static. `unwrap` undoes it."""
    return _wrap((args, kwargs), int, float, complex)


def _wrap(tree: PyTree, *numbers: type) -> PyTree:
    def is_static(kind: type, x: Any) -> bool:
        return kind is bool or not isinstance(x, _ARRAYS + numbers)

    # This runs at every step, so look at one leaf of each type.
    examples = {type(x): x for x in jax.tree.leaves(tree)}
    static = {kind for kind, x in examples.items() if is_static(kind, x)}
    if not static:
        return tree
    return jax.tree.map(lambda x: _Static(x, type(x)) if type(x) in static else x, tree)


def unwrap(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Static) else x,
        tree,
        is_leaf=lambda x: isinstance(x, _Static),
    )
