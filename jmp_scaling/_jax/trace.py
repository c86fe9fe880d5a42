"""Tracing a call whose arguments and results may be anything."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree, is_array, split
from jmp_scaling._jax.types import Jaxpr


class Traced(NamedTuple):
    """A call as a jaxpr.

    Attributes:
        jaxpr: Takes `inputs`.
        inputs: The arrays among the arguments.
        rebuild: Makes the call's result from the jaxpr's outputs.
    """

    jaxpr: Jaxpr
    inputs: list[Any]
    rebuild: Callable[[Sequence[Any]], PyTree]


def is_input(x: Any) -> bool:
    """Whether a leaf is traced. Numbers stay as they are, so that they can be shapes and counts."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct | jax.core.ShapedArray):
        return True
    return is_array(x) and not isinstance(x, np.generic)


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Traced:
    """Traces `fn` afresh, so that it never sees a stale closure."""
    inputs, rebuild_call = split((args, kwargs), is_input)
    rebuilds = []

    def flat(*tracers: Any) -> list[Any]:
        args, kwargs = rebuild_call(tracers)
        outputs, rebuild = split(fn(*args, **kwargs), lambda x: isinstance(x, jax.core.Tracer))
        rebuilds.append(rebuild)
        return outputs

    # So that JAX's errors give the name and the line of `fn`.
    vars(flat).update(__signature__=inspect.signature(flat), __wrapped__=fn)
    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    return Traced(jax.make_jaxpr(flat)(*inputs), inputs, rebuilds[0])
