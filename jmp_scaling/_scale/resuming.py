"""Resuming a loss scale that was saved under other settings.

A float32 run leaves a disabled state, and a bfloat16 run leaves a scale of 1. Those values are the
old settings' defaults, so the settings of the new run replace them. The same values are kept if
they were *chosen*: set by `set_loss_scale`, or reached by a dynamic scale.

Stored checkpoints fix the state's fields, so a choice is recorded in values that are otherwise
unused: a `growth_tracker` of -1 in a disabled state, and a `stored_scale` of 0 in an enabled one.
"""

import jax
import jax.numpy as jnp

from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.state import LossScaleState


def resumed(state: LossScaleState, config: LossScaleConfig) -> LossScaleState:
    """Returns the state with `config`'s switch and scale in place of other settings' defaults."""
    if not config.enabled:
        return state
    never_enabled = jnp.logical_not(state.enabled) & (state.growth_tracker == 0)
    never_enabled &= state.total_skips == 0
    static_one = state.enabled & (state.scale == 1) & (state.stored_scale == 1)
    has_own_scale = never_enabled & (state.stored_scale != LossScaleConfig.init_scale)
    start = jnp.where(has_own_scale, state.stored_scale, config.init_scale)
    restarts = never_enabled | static_one
    return state._replace(
        scale=jnp.where(restarts, start, state.scale),
        enabled=state.enabled | never_enabled,
        stored_scale=jnp.where(restarts, start, state.stored_scale),
    )


def with_chosen_switch(state: LossScaleState) -> LossScaleState:
    """Records that `state.enabled` was chosen."""
    tracker = jnp.maximum(state.growth_tracker, 0)
    return state._replace(growth_tracker=jnp.where(state.enabled | (tracker > 0), tracker, -1))


def with_chosen_scale(state: LossScaleState) -> LossScaleState:
    """Records that `state.scale` was chosen."""
    is_one = state.enabled & (state.scale == 1)
    return state._replace(stored_scale=jnp.where(is_one, 0, state.stored_scale))


def is_marked_as_chosen(state: LossScaleState) -> jax.Array:
    return (state.growth_tracker < 0) | (state.stored_scale == 0)
