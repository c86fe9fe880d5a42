"""Primitives that wrap a jaxpr.

Such a primitive computes its parameter `call`, and is differentiated, batched and lowered like that
jaxpr. Its owner then overrides one rule, such as the lowering for one platform, or only uses its
name to recognise it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jmp_scaling._base.tree import PyTree, replaced
from jmp_scaling._jax.types import FlatFunction


def wrapper_primitive(name: str) -> core.Primitive:
    """Makes a primitive that behaves as its parameter `call`. `vmap` replaces it by that jaxpr."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> PyTree:
        tangents = list(map(ad.instantiate_zeros, tangents))
        _, results = jax.jvp(functools.partial(call, **params), list(primals), tangents)
        return primitive.bind(*primals, **params), results

    primitive.def_impl(call)
    primitive.def_abstract_eval(lambda *_, call, **__: call.out_avals)
    mlir.register_lowering(primitive, mlir.lower_fun(call))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch_as_call
    primitive.to_lojax = call  # type: ignore[method-assign]  # For `jax_custom_jvp3`.
    return primitive


def call(*args: Array, call: core.ClosedJaxpr, **_: object) -> list[Array]:
    return core.jaxpr_as_fun(call)(*args)


def transpose(cotangents: Sequence[Array], *args: Array, **params: Any) -> list[Array | None]:
    unknown = {i: x.aval for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def of_unknown(values: dict[int, Array]) -> dict[int, Array]:
        results = call(*replaced(args, values, values.values()), **params)
        return {i: results[i] for i in given}

    (found,) = jax.linear_transpose(of_unknown, unknown)(given)
    return [found.get(i) for i in range(len(args))]


def batch_as_call(
    args: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    results = jax.vmap(functools.partial(call, **params), tuple(axes))(*args)
    return results, [0] * len(results)


_unless_read_p = wrapper_primitive("unless_read")


def unless_read(
    fn: FlatFunction, cheaper: FlatFunction, results: Sequence[int], *args: Array
) -> list[Array]:
    """Returns `fn(*args)`. If JAX finds that none of these `results` is read, `cheaper` runs."""
    call, other = (jax.make_jaxpr(f)(*args) for f in (fn, cheaper))
    return _unless_read_p.bind(*args, call=call, cheaper=other, results=tuple(results))


def _when_pruned(is_read: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # jax 0.12 passes a further argument before it.
    if not any(is_read[i] for i in eqn.params["results"]):
        eqn = eqn.replace(params=eqn.params | {"call": eqn.params["cheaper"]})
    return [any(is_read)] * len(eqn.invars), eqn if any(is_read) else None


partial_eval.dce_rules[_unless_read_p] = _when_pruned
