"""What every wrapper does for the optimizer inside it."""

from typing import Any

import jax
import optax

from jmp_scaling._base.tree import PyTree, is_narrow, split, widen
from jmp_scaling._graph.graph import Graph
from jmp_scaling._jax.markers import ROUNDED_BY_WRAPPER, label_of, mark


def as_transformation(inner: Any, name: str = "inner") -> optax.GradientTransformationExtraArgs:
    """`inner`, made to accept extra arguments."""
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"{name} must be an optax transformation such as optax.adam(1e-3), not {inner!r}."
        )
    return optax.with_extra_args_support(inner)


def update_offering(
    optimizer: optax.GradientTransformationExtraArgs,
    offers: dict[str, Any],
    *args: Any,
    **needed: Any,
) -> tuple[PyTree, optax.OptState]:
    """`optimizer.update`, with those of `offers` that it takes as further extra arguments.

    optax asks a transformation to ignore the ones that it has no use for, but a user's may not.
    """
    try:
        return optimizer.update(*args, **(offers | needed))
    except TypeError as error:
        taken = {k: v for k, v in offers.items() if f"keyword argument '{k}'" not in str(error)}
        if "unexpected" not in str(error) or len(taken) == len(offers):
            raise
    return update_offering(optimizer, taken, *args, **needed)


def claim(leaves: list[Any]) -> None:
    """Called from `init` by a wrapper that looks after the rounding of these 16-bit parameters."""
    for leaf in leaves:
        if isinstance(leaf, jax.core.Tracer):
            mark(leaf, ROUNDED_BY_WRAPPER)


def unclaimed(inner: optax.GradientTransformation, params: PyTree) -> list[bool]:
    """For each leaf, whether it is a 16-bit parameter that nothing in `inner` looks after.

    The answer is read from the jaxpr of `inner.init`, so it follows masks and partitions. The state
    would not tell, as stochastic rounding keeps nothing for each parameter.
    """
    narrow, rebuild = split(params, is_narrow)
    if not narrow:
        return [False] * len(jax.tree.leaves(params))

    def init(*leaves: Any) -> None:
        inner.init(rebuild(leaves))

    inputs = Graph(jax.make_jaxpr(init)(*narrow)).inputs[-len(narrow) :]
    # A claim inside a jitted `init` does not count: stored states of such optimizers have masters.
    free = (all(label_of(u.eqn) != ROUNDED_BY_WRAPPER or u.inside for u in x.users) for x in inputs)
    return [is_narrow(p) and next(free) for p in jax.tree.leaves(params)]


def params_for(inner: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The parameters in float32, but for those that a wrapper in `inner` must see as stored."""
    leaves, treedef = jax.tree.flatten(params)
    pairs = zip(leaves, unclaimed(inner, params), strict=True)
    return jax.tree.unflatten(treedef, [widen(p) if free else p for p, free in pairs])
