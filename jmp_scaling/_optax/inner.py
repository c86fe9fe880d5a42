"""Helpers for the wrappers in this directory, each of which wraps an optimizer called `inner`.

A 16-bit parameter is "handled" if a wrapper from `weights.py` takes care of rounding its updates.
Wrappers further out must pass such a parameter in as it is stored, and widen all others to float32.
"""

import jax
import optax

from jmp_scaling._base.tree import PyTree, is_narrow, split, widen
from jmp_scaling._graph.graph import Graph
from jmp_scaling._jax.markers import ROUNDED_BY_WRAPPER, label_of, mark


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

    optax asks transformations to ignore extra arguments that they do not use, but a user's may not.
    Inside a chain its signature is hidden, so only the text of the `TypeError` names the argument.
    """
    try:
        return optimizer.update(*args, **(optional | required))
    except TypeError as error:
        rest = {k: v for k, v in optional.items() if f"keyword argument '{k}'" not in str(error)}
        if "unexpected" not in str(error) or len(rest) == len(optional):
            raise
    return update_with_optional_args(optimizer, rest, *args, **required)


def mark_handled(leaves: list[jax.Array]) -> None:
    """Marks 16-bit parameters as handled, in the jaxpr of a wrapper's `init`."""
    for leaf in leaves:
        if isinstance(leaf, jax.core.Tracer):
            mark(leaf, ROUNDED_BY_WRAPPER)


def unhandled_narrow(inner: optax.GradientTransformation, params: PyTree) -> list[bool]:
    """Returns, for each leaf, whether it is a 16-bit parameter that no wrapper in `inner` handles.

    It looks for the marks of `mark_handled` in the jaxpr of `inner.init`, and so follows masks and
    partitions. The state would not tell, because stochastic rounding stores nothing per parameter.
    """
    narrow, rebuild = split(params, is_narrow)
    if not narrow:
        return [False] * len(jax.tree.leaves(params))

    def init(*leaves: jax.Array) -> None:
        inner.init(rebuild(leaves))

    inputs = Graph(jax.make_jaxpr(init)(*narrow)).inputs[-len(narrow) :]
    # A mark inside a jitted `init` does not count. Such optimizers have master weights in the
    # states that users have stored, and that structure must not change.
    unmarked = (
        all(label_of(u.eqn) != ROUNDED_BY_WRAPPER or u.inside for u in x.users) for x in inputs
    )
    return [is_narrow(p) and next(unmarked) for p in jax.tree.leaves(params)]


def params_for(inner: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Returns the parameters to pass to `inner`: in float32, except those that `inner` handles."""
    leaves, treedef = jax.tree.flatten(params)
    pairs = zip(leaves, unhandled_narrow(inner, params), strict=True)
    return jax.tree.unflatten(treedef, [widen(p) if unhandled else p for p, unhandled in pairs])
