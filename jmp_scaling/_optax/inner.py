"""What every wrapper does for the optimizer inside it."""

import contextvars
from typing import Any

import jax
import optax

from jmp_scaling._base.tree import PyTree, is_narrow, split, widen

_claims: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("claims", default=None)


def as_transformation(inner: Any, name: str = "inner") -> optax.GradientTransformationExtraArgs:
    """`inner`, made to accept extra arguments."""
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"{name} must be an optax transformation such as optax.adam(1e-3), not {inner!r}."
        )
    return optax.with_extra_args_support(inner)


def claim(leaves: list[Any]) -> None:
    """Called from `init` by a wrapper that looks after the rounding of these 16-bit parameters."""
    claims = _claims.get()
    if claims is not None:
        claims.extend(leaves)


def unclaimed(inner: optax.GradientTransformation, params: PyTree) -> list[bool]:
    """For each leaf, whether it is a 16-bit parameter that nothing in `inner` looks after.

    The answer comes from an abstract run of `inner.init`, so it follows masks and partitions.
    """
    narrow, rebuild = split(params, is_narrow)
    if not narrow:
        return [False] * len(jax.tree.leaves(params))
    answer: list[bool] = []

    def probe(*leaves: Any) -> None:
        tree = rebuild(leaves)
        claims: list[Any] = []
        token = _claims.set(claims)
        try:
            inner.init(tree)
        finally:
            _claims.reset(token)
        claimed = set(map(id, claims))
        answer.extend(is_narrow(p) and id(p) not in claimed for p in jax.tree.leaves(tree))

    jax.eval_shape(probe, *narrow)
    return answer


def params_for(inner: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The parameters in float32, but for those that a wrapper in `inner` must see as stored."""
    leaves, treedef = jax.tree.flatten(params)
    pairs = zip(leaves, unclaimed(inner, params), strict=True)
    return jax.tree.unflatten(treedef, [widen(p) if free else p for p, free in pairs])
