"""A linear function with a transpose of one's choosing.

`custom_vjp` would rule out forward mode, and `jax.custom_derivatives.linear_call` rules out `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_linear_p = core.Primitive("fp8_tangent")


def linear(forward: Callable[..., Any], transpose: Callable[..., Any], x: Any, *fixed: Any) -> Any:
    """`forward(x, *fixed)`, which a backward pass turns into `transpose(cotangent, *fixed)`."""
    (aval,) = jax.make_jaxpr(forward)(x, *fixed).out_avals
    return _linear_p.bind(x, *fixed, forward=forward, transpose=transpose, aval=aval)


def _apply(*args: Any, forward: Callable[..., Any], **_: Any) -> Any:
    return forward(*args)


def _transpose(cotangent: Any, x: Any, *fixed: Any, transpose: Any, **_: Any) -> list[Any]:
    result = None if isinstance(cotangent, ad.Zero) else transpose(cotangent, *fixed)
    return [result] + [None] * len(fixed)


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, forward: Any, transpose: Any, aval: Any
) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*args, forward=forward, transpose=transpose, aval=aval), None
    x = batching.bdim_at_front(args[0], dims[0], axis.size, axis.explicit_mesh_axis)
    mapped = (jax.vmap(fn, (0, *dims[1:])) for fn in (forward, transpose))
    return linear(*mapped, x, *args[1:]), 0


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
# The two fixed arguments, FP8 values and their scale, never have tangents.
ad.defjvp(_linear_p, lambda t, x, *fixed, **params: _linear_p.bind(t, *fixed, **params), None, None)
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
