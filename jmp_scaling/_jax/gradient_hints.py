"""An identity whose gradient passes through a function on an NVIDIA GPU, and nowhere else.

The function steers XLA's choice of kernels, so it must be the identity too, apart from rounding.
"""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._jax.target import by_target, on_gpu

GRADIENT_HINT = "gradient_hint"
_hint_p = core.Primitive(GRADIENT_HINT)


def with_gradient_hint(x: Array, hint: Callable[[Array], Array]) -> Array:
    """Returns `x`. On a GPU, the backward pass applies `hint` to its gradient."""
    return _hint_p.bind(x, hint=hint, is_gradient=False)


def _transpose(cotangent: Array, _: Array, *, hint: object, is_gradient: bool) -> list[Array]:
    return [_hint_p.bind(cotangent, hint=hint, is_gradient=not is_gradient)]


def _lower(ctx: Any, x: Any, *, hint: Callable[[Array], Array], is_gradient: bool) -> Any:
    def hinted(x: Array) -> list[Array]:
        return by_target(lambda x: [x], on_gpu(lambda x: [hint(x)]), x)

    return mlir.lower_fun(hinted)(ctx, x) if is_gradient else [x]


_hint_p.def_impl(lambda x, **_: x)
_hint_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_hint_p, _lower)
batching.defvectorized(_hint_p)
ad.deflinear2(_hint_p, _transpose)
