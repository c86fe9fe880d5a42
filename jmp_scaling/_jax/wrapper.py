"""Primitives that stand for a jaxpr, and differ from it in one rule."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._base.tree import replaced


def wrapper_primitive(name: str) -> core.Primitive:
    """A primitive that does all that its parameter `call` does, and dissolves under `vmap`."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        tangents = list(map(ad.instantiate_zeros, tangents))
        _, results = jax.jvp(functools.partial(call, **params), list(primals), tangents)
        return primitive.bind(*primals, **params), results

    primitive.def_impl(call)
    primitive.def_abstract_eval(lambda *_, call, **__: call.out_avals)
    mlir.register_lowering(primitive, mlir.lower_fun(call))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = batch_as_call
    primitive.to_lojax = call  # type: ignore[method-assign]  # For `jax_custom_jvp3`.
    return primitive


def call(*args: Any, call: Any, **_: Any) -> list[Any]:
    return core.jaxpr_as_fun(call)(*args)


def _transpose(cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
    unknown = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}

    def of_unknown(values: dict[int, Any]) -> list[Any]:
        return call(*replaced(args, values, values.values()), **params)

    (found,) = jax.linear_transpose(of_unknown, unknown)(
        list(map(ad.instantiate_zeros, cotangents))
    )
    return [found.get(i) for i in range(len(args))]


def batch_as_call(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(call, **params), tuple(axes))(*args)
    return results, [0] * len(results)
