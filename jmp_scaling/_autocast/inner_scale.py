"""A loss scale that stays inside one function, so that its callers see true gradients."""

import functools
from collections.abc import Sequence

import jax

from jmp_scaling._base.tree import is_inexact_array
from jmp_scaling._jax.types import FlatFunction


def with_inner_scale(
    fn: FlatFunction, scale: float, args: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """Returns `fn(*args)`, with `scale` times the true cotangents inside its backward pass."""
    if scale == 1:
        return fn(*args)

    def scaled(x: jax.Array, factor: float) -> jax.Array:
        has_gradient = isinstance(x, jax.core.Tracer) and is_inexact_array(x)
        return _scale_cotangent(x, factor) if has_gradient else x

    inner = [scaled(x, 1 / scale) for x in args]
    originals = {id(copy): x for copy, x in zip(inner, args, strict=True)}
    return [originals.get(id(y), scaled(y, scale)) for y in fn(*inner)]


# Not `optax.scale_gradient`: in forward mode, that would shrink the tangents until they underflow.
@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _scale_cotangent(x: jax.Array, factor: float) -> jax.Array:
    return x


_scale_cotangent.defvjp(lambda x, _: (x, None), lambda factor, _, ct: (ct * factor,))
