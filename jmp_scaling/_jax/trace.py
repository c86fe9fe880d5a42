"""Tracing a call whose arguments and results may hold leaves that are not arrays."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jmp_scaling._base.tree import PyTree, is_array, split
from jmp_scaling._jax.markers import mark


class Traced(NamedTuple):
    """A call as a jaxpr.

    Attributes:
        jaxpr: Takes `inputs`.
        inputs: The arrays among the arguments.
        rebuild: Makes the call's result from the jaxpr's outputs.
    """

    jaxpr: core.ClosedJaxpr
    inputs: list[Array]
    rebuild: Callable[[Sequence[object]], PyTree]


def is_input(x: object) -> bool:
    """Whether a leaf is traced. Numbers stay as they are, so that they can be shapes and counts."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct | jax.core.ShapedArray):
        return True
    return is_array(x) and not isinstance(x, np.generic)


def trace(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Traced:
    """Traces a call. It bypasses JAX's cache, which could hold stale values from a closure."""
    inputs, rebuild_call = split((args, kwargs), is_input)
    rebuilds = []

    def flat(*tracers: Array) -> list[Array]:
        args, kwargs = rebuild_call(tracers)
        outputs, rebuild = split(fn(*args, **kwargs), lambda x: isinstance(x, jax.core.Tracer))
        rebuilds.append(rebuild)
        return outputs

    # So that JAX's errors give the name and the line of `fn`.
    vars(flat).update(__signature__=inspect.signature(flat), __wrapped__=fn)
    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    return Traced(jax.make_jaxpr(flat)(*inputs), inputs, rebuilds[0])


def is_staging() -> bool:
    """Whether operations are being traced into a jaxpr, as under `jit`, and not run at once."""
    return isinstance(mark(cast(Array, np.float32(0)), None), jax.core.Tracer)
