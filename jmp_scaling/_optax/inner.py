"""Helpers for the wrappers in this directory, each of which wraps an optimizer called `inner`.

A 16-bit parameter is "handled" if a wrapper from `weights.py` takes care of rounding its updates.
Wrappers further out must pass such a parameter in as it is stored, and widen all others to float32.
"""

import contextvars
import re
from collections.abc import Callable

import jax
import optax

from jmp_scaling._base.tree import PyTree, is_narrow, split, widen

_announced = contextvars.ContextVar[list[object] | None]("announced", default=None)
# Python names one argument, as 'a'. A line search lists them all, as ['a', 'b'].
_REJECTED_NAMES = re.compile(r"unexpected keyword argument.*?('\w+'(, '\w+')*)", re.IGNORECASE)


def as_transformation(
    inner: optax.GradientTransformation, name: str = "inner"
) -> optax.GradientTransformationExtraArgs:
    """Checks that `inner` is an optimizer, and makes its `update` accept extra arguments."""
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"{name} must be an optax transformation such as optax.adam(1e-3), not {inner!r}."
        )
    return optax.with_extra_args_support(inner)


def check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"The optimizer state is a {type(state).__name__}, not a {kind.__name__}. Make it "
            "with the init of the wrapped optimizer."
        )


def update_with_optional_args(
    optimizer: optax.GradientTransformationExtraArgs,
    optional: dict[str, object],
    *args: PyTree,
    **required: object,
) -> tuple[PyTree, optax.OptState]:
    """Calls `optimizer.update`, leaving out any `optional` keyword arguments that it rejects.

    optax asks transformations to ignore extra arguments that they do not use, but a user's may not,
    and optax's line searches do not. Inside a chain the signature is hidden, so only the text of
    the `TypeError` names the arguments.
    """
    try:
        return optimizer.update(*args, **(optional | required))
    except TypeError as error:
        match = _REJECTED_NAMES.search(str(error))
        rest = {k: v for k, v in optional.items() if not match or f"'{k}'" not in match[1]}
        if len(rest) == len(optional):
            raise
    return update_with_optional_args(optimizer, rest, *args, **required)


def announce(*things: object) -> None:
    """Called by a wrapper's `init`, to tell the wrappers around it what its state does not show."""
    if (found := _announced.get()) is not None:
        found.extend(things)


def announced_by_init(
    optimizer: optax.GradientTransformation, params: PyTree, traces: Callable[[object], bool]
) -> list[object]:
    """Traces `optimizer.init`, and returns what it announces.

    `traces` picks the leaves to trace. One of those that is announced is given by its index.
    """
    arrays, rebuild = split(params, traces)
    found: list[object] = []

    def init(tracers: list[jax.Array]) -> None:
        traced = rebuild(tracers)
        token = _announced.set(found)
        try:
            optimizer.init(traced)
        finally:
            _announced.reset(token)
        indices = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(traced))}
        found[:] = [indices.get(id(x)) if isinstance(x, jax.core.Tracer) else x for x in found]

    jax.eval_shape(init, arrays)
    return found


def unhandled_narrow(inner: optax.GradientTransformation, params: PyTree) -> list[bool]:
    """Returns, for each leaf, whether it is a 16-bit parameter that no wrapper in `inner` handles.

    Each wrapper's `init` announces its parameters, so this follows masks and partitions. The state
    would not tell, because stochastic rounding stores nothing per parameter.
    """
    narrow = [is_narrow(p) for p in jax.tree.leaves(params)]
    if not any(narrow):
        return narrow
    # A jitted `init` has other tracers, so its wrappers do not count. Such optimizers have master
    # weights in the states that users have stored, and that structure must not change.
    handled = {x for x in announced_by_init(inner, params, is_narrow) if isinstance(x, int)}
    return [flag and index not in handled for index, flag in enumerate(narrow)]


def params_for(inner: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Returns the parameters to pass to `inner`: in float32, except those that `inner` handles."""
    leaves, treedef = jax.tree.flatten(params)
    pairs = zip(leaves, unhandled_narrow(inner, params), strict=True)
    return jax.tree.unflatten(treedef, [widen(p) if unhandled else p for p, unhandled in pairs])
