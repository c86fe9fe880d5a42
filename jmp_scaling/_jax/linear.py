"""Linear and bilinear functions with a custom transpose.

A `custom_jvp` rule that computes its tangent through `linear` chooses its own backward pass.
`custom_vjp` would rule out forward mode, and `jax.custom_derivatives.linear_call` rules out `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._base.blame import blamed, blaming
from jmp_scaling._jax.types import Eqn, FlatFunction, Jaxpr
from jmp_scaling._jax.wrapper import wrapper_primitive

_linear_p = core.Primitive("linear_with_transpose")


def linear(
    forward: Callable[..., Array],
    transpose: Callable[..., Sequence[Array]],
    xs: Sequence[Array],
    fixed: Sequence[Array],
    like: Array,
    is_matmul: bool = False,
) -> Array:
    """Returns `forward(xs, *fixed)`. A backward pass runs `transpose(cotangent, *fixed)`.

    Args:
        forward: Linear in the list `xs`. It is traced only in forward mode.
        transpose: Returns a cotangent for each of `xs`.
        xs: Tangents.
        fixed: Other arrays. Neither function may close over any.
        like: An array of the result's type.
        is_matmul: Whether it only multiplies `xs` by `fixed`, for analyses that cannot look inside.
    """
    params = {"forward": forward, "transpose": transpose, "aval": jax.typeof(like)}
    return _linear_p.bind(*xs, *fixed, count=len(xs), is_matmul=is_matmul, blame=blamed(), **params)


def is_matmul(eqn: Eqn) -> bool:
    """Whether an equation is a call of `linear` that was declared a matmul."""
    return eqn.primitive is _linear_p and eqn.params["is_matmul"]


def _apply(*args: Array, forward: Callable[..., Array], count: int, **params: Any) -> Array:
    with blaming(*params["blame"]):
        return forward(list(args[:count]), *args[count:])


def _transpose(
    cotangent: Array, *args: Array, transpose: FlatFunction, count: int, **params: Any
) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    with blaming(*params["blame"]):
        results = zip(args, transpose(cotangent, *args[count:]), strict=False)
    cotangents = [g if ad.is_undefined_primal(x) else None for x, g in results]
    return cotangents + [None] * (len(args) - count)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, count: int, **params: Any
) -> tuple[Array, Array]:
    xs, fixed = primals[:count], primals[count:]
    dots = list(map(ad.instantiate_zeros, tangents))
    tangent = _linear_p.bind(*dots[:count], *fixed, count=count, **params)
    if not all(isinstance(t, ad.Zero) for t in tangents[count:]):  # A second derivative.
        of_fixed = lambda *fixed: params["forward"](list(xs), *fixed)
        tangent += jax.jvp(of_fixed, list(fixed), dots[count:])[1]
    return _linear_p.bind(*primals, count=count, **params), tangent


def _batch(
    axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, count: int, **params: Any
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*args, count=count, **params), None
    pairs = zip(args[:count], dims, strict=False)
    xs = [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]
    forward, transpose = (jax.vmap(params[f], (0, *dims[count:])) for f in ("forward", "transpose"))
    aval = core.unmapped_aval(axis.size, 0, params["aval"], axis.explicit_mesh_axis)
    params |= {"forward": forward, "transpose": transpose, "aval": aval}
    return _linear_p.bind(*xs, *args[count:], count=count, **params), 0


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch


_bilinear_p = wrapper_primitive("bilinear_with_transpose")


def bilinear(fn: Callable[..., Array], transpose: Callable[..., Array], *args: Array) -> Array:
    """Returns `fn(*args)`, which must be linear in each of its first two arguments.

    `transpose(index, cotangent, other, *rest)` returns the cotangent of argument `index`.
    """
    return _bilinear_p.bind(*args, call=jax.make_jaxpr(fn)(*args), transpose=transpose)[0]


def _transpose_one_operand(
    cotangents: Sequence[Array], *args: Array, call: Jaxpr, transpose: Callable[..., Array]
) -> list[Array | None]:
    results: list[Array | None] = [None] * len(args)
    if not isinstance(cotangents[0], ad.Zero):
        index = int(ad.is_undefined_primal(args[1]))
        results[index] = transpose(index, cotangents[0], args[1 - index], *args[2:])
    return results


ad.primitive_transposes[_bilinear_p] = _transpose_one_operand
