"""Primitives that return their operand, so that they can carry a parameter through a trace."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def identity_primitive(name: str) -> core.Primitive:
    """Makes a primitive that returns its first operand. Its derivative leaves it out."""
    primitive = core.Primitive(name)
    primitive.def_impl(lambda x, *others, **_: x)
    primitive.def_abstract_eval(lambda x, *others, **_: x)
    mlir.register_lowering(primitive, lambda _, x, *others, **params: [x])
    batching.defvectorized(primitive)
    ad.defjvp(primitive, lambda tangent, x, **_: tangent)
    ad.primitive_transposes[primitive] = lambda cotangent, x, **_: [cotangent]
    return primitive


_hook_p = identity_primitive("lowering_hook")


def with_lowering_hook(x: Array, hook: Callable[[], None]) -> Array:
    """Returns `x`. The trace keeps `hook` alive, and calls it when it is lowered for compiling."""
    return _hook_p.bind(x, hook=hook)


def _lower(_: object, x: Any, hook: Callable[[], None]) -> list[Any]:
    hook()
    return [x]


mlir.register_lowering(_hook_p, _lower)
