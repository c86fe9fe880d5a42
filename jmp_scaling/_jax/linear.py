"""Linear and bilinear functions with a transpose of one's choosing.

`custom_vjp` would rule out forward mode, and `jax.custom_derivatives.linear_call` rules out `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._jax.wrapper import wrapper_primitive

_linear_p = core.Primitive("linear_with_transpose")


def linear(
    forward: Callable[..., Any],
    transpose: Callable[..., Sequence[Any]],
    xs: Sequence[Any],
    fixed: Sequence[Any],
    like: Any,
) -> Any:
    """`forward(xs, *fixed)`, which a backward pass turns into `transpose(cotangent, *fixed)`.

    Args:
        forward: Linear in the list `xs`. It is traced only in forward mode.
        transpose: Returns a cotangent for each of `xs`.
        xs: Tangents.
        fixed: Other arrays. Neither function may close over any.
        like: An array of the result's type.
    """
    return _linear_p.bind(
        *xs, *fixed, forward=forward, transpose=transpose, count=len(xs), aval=jax.typeof(like)
    )


def _apply(*args: Any, forward: Callable[..., Any], count: int, **_: Any) -> Any:
    return forward(list(args[:count]), *args[count:])


def _transpose(cotangent: Any, *args: Any, transpose: Any, count: int, **_: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    results = zip(args, transpose(cotangent, *args[count:]), strict=False)
    return [g if ad.is_undefined_primal(x) else None for x, g in results] + [None] * len(
        args[count:]
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, count: int, **params: Any) -> Any:
    xs, fixed = primals[:count], primals[count:]
    moved = list(map(ad.instantiate_zeros, tangents))
    tangent = _linear_p.bind(*moved[:count], *fixed, count=count, **params)
    if not all(isinstance(t, ad.Zero) for t in tangents[count:]):  # A second derivative.
        of_fixed = lambda *fixed: params["forward"](list(xs), *fixed)
        tangent += jax.jvp(of_fixed, list(fixed), moved[count:])[1]
    return _linear_p.bind(*primals, count=count, **params), tangent


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, count: int, **params: Any
) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*args, count=count, **params), None
    pairs = zip(args[:count], dims, strict=False)
    xs = [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]
    forward, transpose = (jax.vmap(params[f], (0, *dims[count:])) for f in ("forward", "transpose"))
    aval = core.unmapped_aval(axis.size, 0, params["aval"], axis.explicit_mesh_axis)
    params = {"forward": forward, "transpose": transpose, "aval": aval}
    return _linear_p.bind(*xs, *args[count:], count=count, **params), 0


_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch


_bilinear_p = wrapper_primitive("bilinear_with_transpose")


def bilinear(fn: Callable[..., Any], transpose: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, which is linear in each of its first two arguments.

    `transpose(side, cotangent, other, *rest)` gives the cotangent of one of them.
    """
    return _bilinear_p.bind(*args, call=jax.make_jaxpr(fn)(*args), transpose=transpose)[0]


def _transpose_one_side(cotangents: Any, *args: Any, call: Any, transpose: Any) -> list[Any]:
    results, side = [None] * len(args), int(ad.is_undefined_primal(args[1]))
    if not isinstance(cotangents[0], ad.Zero):
        results[side] = transpose(side, cotangents[0], args[1 - side], *args[2:])
    return results


ad.primitive_transposes[_bilinear_p] = _transpose_one_side
