"""Giving a value or a function another derivative than JAX would."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, T, is_floating, replaced
from jmp_scaling._jax.linear import linear
from jmp_scaling._jax.types import FlatFunction


def nonzero(tangents: Sequence[Array]) -> dict[int, Array]:
    """Returns the tangents that are no symbolic zeros, by their positions."""
    return {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}


def of_arguments(
    fn: Callable[..., T], argnums: Collection[int], args: Sequence[Array]
) -> tuple[Callable[..., T], list[Array]]:
    """Returns `fn` as a function of the arguments at `argnums` alone, and those arguments."""
    return lambda *xs: fn(*replaced(args, argnums, xs)), [args[i] for i in argnums]


def partial_vjp(
    fn: Callable[..., T], argnums: Collection[int], arrays: Sequence[Array]
) -> tuple[T, Callable[[T], Sequence[Array]]]:
    """Returns `jax.vjp` of `fn(*arrays)` with respect to the arrays at `argnums` only."""
    of_active, primals = of_arguments(fn, argnums, arrays)
    return jax.vjp(of_active, *primals)


def partial_gradients(
    fn: Callable[..., Array], argnums: Collection[int], cotangent: Array, *args: Array
) -> list[Array]:
    """Returns the gradients of `fn(*args)` by the arguments at `argnums`."""
    return list(partial_vjp(fn, argnums, args)[1](cotangent))


def tangent_with_gradients(
    fn: Callable[..., Array],
    gradients: Callable[..., Sequence[Array]],
    args: Sequence[Array],
    tangents: Mapping[int, Array],
    like: Array,
    kept: Sequence[Array] = (),
) -> Array:
    """Returns the tangent of `fn(*args)`, for a derivative rule that has its own backward pass.

    Args:
        fn: The function in plain JAX. It is traced only in forward mode.
        gradients: Maps `(cotangent, *args, *kept)` to a gradient for each of `tangents`.
        args: The arguments.
        tangents: The tangents of some arguments, by position.
        like: An array of the result's type.
        kept: What the forward pass has computed for `gradients`.
    """
    argnums, count = list(tangents), len(args)

    def forward_mode(active: list[Array], *fixed: Array) -> Array:
        return jax.jvp(*of_arguments(fn, argnums, fixed[:count]), active)[1]

    return linear(forward_mode, gradients, list(tangents.values()), [*args, *kept], like)


def differentiated_as(plain: FlatFunction, fast: FlatFunction) -> FlatFunction:
    """Returns `fast`, with the derivative of `plain`, which computes the same in plain JAX.

    `fast` may return further arrays. Those get no derivative.
    """

    def derivative(args: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        results, (_, dots) = with_rule(*args), jax.jvp(plain, args, tangents)
        dots = [*dots, *map(jnp.zeros_like, results[len(dots) :])]
        pairs = zip(results, dots, strict=True)
        return results, [dot.astype(x.dtype) if is_floating(x) else dot for x, dot in pairs]

    with_rule = with_derivative(fast, derivative, symbolic_zeros=False)
    return with_rule


@jax.custom_jvp
def with_tangent_of(value: Array, source: Array) -> Array:
    """Returns `value`, with the derivative of `source`, which must equal it apart from rounding."""
    return value


with_tangent_of.defjvps(None, lambda tangent, result, *_: tangent.astype(result.dtype))


def with_cotangent_through(
    fn: Callable[..., Array], x: Array, *fixed: Array, at_every_order: bool = False
) -> Array:
    """Returns `x`. The first backward pass, or each, maps its cotangent to `fn(it, *fixed)`."""

    def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        x, *fixed = primals
        tangent = linear(lambda ts, *_: ts[0], lambda *xs: [fn(*xs)], tangents[:1], fixed, like=x)
        return with_rule(x, *fixed) if at_every_order else x, tangent

    with_rule = with_derivative(lambda x, *_: x, derivative, symbolic_zeros=False)
    return with_rule(x, *fixed)


def without_derivative(error: Callable[[], Exception], x: Array) -> Array:
    """Returns `x`, and raises `error()` if that is differentiated. It is for what is rounded."""

    def refuse(*_: object) -> NoReturn:
        raise error()

    return with_derivative(lambda x: x, refuse)(x)
