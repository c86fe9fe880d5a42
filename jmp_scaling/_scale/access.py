"""Finding and changing the loss scale inside an optimizer state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmp_scaling._base.checks import as_flag, as_scale
from jmp_scaling._base.tree import PyTree, T, find_nodes, map_nodes
from jmp_scaling._scale.resuming import with_chosen_scale, with_chosen_switch
from jmp_scaling._scale.state import LossScaleState, scale_when_enabled


def get_loss_scale(opt_state: PyTree) -> LossScaleState:
    """Returns the loss scale that an optimizer state holds, at any depth.

    Args:
        opt_state: An optimizer state, or any pytree that holds one.

    Raises:
        ValueError: If it holds no loss scale, or more than one.

    Examples:
        >>> opt_state = js.with_loss_scaling(optax.sgd(0.1)).init(jnp.ones(2))
        >>> print(js.get_loss_scale(opt_state).scale)
        65536.0
    """
    found = find_nodes(opt_state, LossScaleState)
    if not found:
        raise ValueError(
            "This optimizer state has no loss scaler. Wrap the optimizer in with_loss_scaling(...) "
            "or mixed_precision(...), and pass the state that its init returns."
        )
    if len(found) > 1:
        raise ValueError(
            f"This optimizer state has {len(found)} loss scalers, and one loss can have only one. "
            "Keep a single with_loss_scaling(...) or mixed_precision(...), around everything else."
        )
    return LossScaleState(*jax.tree.leaves(found[0]))  # NNX wraps each field in a variable.


def set_loss_scale(
    opt_state: T,
    *,
    scale: ArrayLike | None = None,
    enabled: ArrayLike | None = None,
    found_inf: ArrayLike | None = None,
) -> T:
    """Returns an optimizer state with its loss scale changed. Works under `jit`.

    Change `scale` and `enabled` between steps, not between computing gradients and applying them.

    Args:
        opt_state: An optimizer state, or any pytree that holds one.
        scale: The new scale. A disabled state stores it until it is enabled.
        enabled: False switches scaling and skipping off. True brings the stored scale back.
        found_inf: True makes the next update a skip, as a non-finite gradient would, unless the
            state is disabled. False cancels such a request.

    Returns:
        A tree with the same structure, dtypes and shardings.

    Examples:
        >>> opt_state = js.with_loss_scaling(optax.sgd(0.1)).init(jnp.ones(2))
        >>> print(js.get_loss_scale(js.set_loss_scale(opt_state, scale=8)).scale)
        8.0
    """
    state = get_loss_scale(opt_state)
    if scale is not None or enabled is not None:
        stored = scale_when_enabled(state) if scale is None else _checked(scale, "scale", as_scale)
        on = state.enabled if enabled is None else _checked(enabled, "enabled", as_flag)
        state = state._replace(scale=jnp.where(on, stored, 1), enabled=on, stored_scale=stored)
        state = with_chosen_scale(state if enabled is None else with_chosen_switch(state))
    if found_inf is not None:
        flag = _checked(found_inf, "found_inf", as_flag)
        state = state._replace(found_inf=flag, skip_next=flag)
    return replace_loss_scale(opt_state, state)


def replace_loss_scale(opt_state: T, state: LossScaleState) -> T:
    """Writes `state` into an optimizer state, keeping its dtypes, shardings and NNX variables."""

    def fill(old: jax.Array, new: ArrayLike) -> jax.Array:
        # The `where` gives the result the placement of `old`. It also makes a new buffer, which
        # matters because two fields that shared a buffer could not both be donated.
        return jnp.where(True, jnp.asarray(new).astype(old.dtype), old)

    def replace(node: LossScaleState) -> LossScaleState:
        old, treedef = jax.tree.flatten(node)
        return jax.tree.unflatten(treedef, list(map(fill, old, state)))

    return map_nodes(replace, opt_state, LossScaleState)


def _checked(value: ArrayLike, name: str, check: Callable[[ArrayLike, str], ArrayLike]) -> Any:
    """Validates `value` with a function from `_base/checks.py`, even if `value` is a tracer."""
    if not isinstance(value, jax.core.Tracer):
        return check(value, name)
    check(np.ones(value.shape, value.dtype).tolist(), name)  # Only its shape and dtype are known.
    return value
