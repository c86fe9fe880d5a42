"""The loss scale's state, and pure functions that scale a loss, unscale gradients and update it.

`_optax/scaling.py` combines them into an optax transformation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmp_scaling._base.checks import LARGEST_COUNT
from jmp_scaling._base.tree import PyTree, T, is_array, is_inexact, widen
from jmp_scaling._scale import reads
from jmp_scaling._scale.config import LossScaleConfig, check_config


class LossScaleState(NamedTuple):
    """A loss scale, as scalar arrays. Change it with `set_loss_scale`.

    Attributes:
        scale: The current scale, in float32. It is 1 while disabled.
        enabled: Whether losses are scaled and non-finite steps are skipped.
        growth_tracker: Finite steps in a row since the last skip or the last growth interval.
            It is -1 in place of 0 while `set_loss_scale` has the state disabled.
        found_inf: Whether the last step was skipped.
        consecutive_skips: Skipped steps in a row.
        total_skips: Skipped steps in all.
        stored_scale: The scale that a disabled state returns to when it is enabled. In an enabled
            state, 0 records that a scale of 1 was set or reached, and is not a policy's default.
        skip_next: Whether `set_loss_scale(found_inf=True)` has marked the next step to be skipped.
    """

    scale: jax.Array
    enabled: jax.Array
    growth_tracker: jax.Array
    found_inf: jax.Array
    consecutive_skips: jax.Array
    total_skips: jax.Array
    stored_scale: jax.Array
    skip_next: jax.Array


def _read_scale(state: LossScaleState) -> jax.Array:
    """The current scale."""
    reads.note(state[0])
    return state[0]


LossScaleState.scale = property(_read_scale)  # type: ignore[assignment]


def init_loss_scale(config: LossScaleConfig = LossScaleConfig()) -> LossScaleState:
    """Returns the loss scale's state before the first step.

    Examples:
        >>> print(js.init_loss_scale(js.LossScaleConfig(init_scale=1024)).scale)
        1024.0
    """
    check_config(config)
    return LossScaleState(
        scale=jnp.array(config.init_scale if config.enabled else 1, jnp.float32),
        enabled=jnp.array(config.enabled),
        growth_tracker=jnp.zeros((), jnp.int32),
        found_inf=jnp.array(False),
        consecutive_skips=jnp.zeros((), jnp.int32),
        total_skips=jnp.zeros((), jnp.int32),
        stored_scale=jnp.array(config.init_scale, jnp.float32),
        skip_next=jnp.array(False),
    )


def scale_loss(loss: ArrayLike, state: LossScaleState) -> jax.Array:
    """Multiplies a real scalar loss by the scale, in at least float32.

    Examples:
        >>> print(js.scale_loss(jnp.float16(4), js.init_loss_scale()))
        262144.0
    """
    _check_state(state)
    check_loss(loss)
    return multiply(loss, state.scale)


def unscale(grads: T, state: LossScaleState) -> T:
    """Divides gradients by the scale, in at least float32.

    Leaves that are not floating or complex pass through. Check the result, not the argument, with
    `all_finite`: a scale below 1 can make it overflow.
    """
    _check_state(state)
    inverse = 1 / jnp.asarray(state.scale)
    return jax.tree.map(lambda g: multiply(g, inverse) if is_inexact(g) else g, grads)


def unscale_after_check(grads: T, state: LossScaleState, found_inf: jax.Array) -> T:
    """`unscale` for a step that is applied, with a result that has to wait for `found_inf`.

    Otherwise XLA may compute the optimizer's new moments in the kernel that checks the gradients,
    and hold all of them in float32 until the check is over.
    """
    return unscale(grads, state._replace(scale=jnp.where(found_inf, 1, state.scale)))


def update_loss_scale(
    state: LossScaleState, grads_finite: ArrayLike, config: LossScaleConfig = LossScaleConfig()
) -> LossScaleState:
    """Returns the loss scale's state after a step.

    The scale grows on the `growth_interval`-th finite step in a row, up to `max_scale`. A
    non-finite step zeroes that count. From the `hysteresis`-th in a row it also makes the scale
    back off, down to `min_scale`.

    Args:
        state: The state that the step was scaled with.
        grads_finite: A boolean scalar: `all_finite` of the unscaled gradients.
        config: The settings.

    Returns:
        The new state. Its `found_inf` says whether to skip the step.

    Examples:
        >>> state = js.update_loss_scale(js.init_loss_scale(), False)
        >>> print(state.scale, state.found_inf)
        32768.0 True
    """
    _check_state(state)
    check_config(config)
    finite = jnp.asarray(grads_finite)
    if finite.shape != () or finite.dtype != bool:
        raise TypeError(
            f"grads_finite must be a boolean scalar, not {finite.dtype}{list(finite.shape)}. "
            "Pass all_finite(grads)."
        )
    skip = state.enabled & (~finite | state.skip_next)
    streak = jnp.where(skip, _increment(state.consecutive_skips, skip), 0)
    tracker = jnp.where(skip, 0, _increment(state.growth_tracker, state.enabled))
    grow = state.enabled & (tracker >= config.growth_interval)
    scale = scale_when_enabled(state)
    if config.dynamic:
        # `set_loss_scale` may have put the scale outside its range. Even then, growing must not
        # lower it and backing off must not raise it.
        higher = jnp.maximum(scale, jnp.minimum(scale * config.growth_factor, config.max_scale))
        lower = jnp.minimum(scale, jnp.maximum(scale * config.backoff_factor, config.min_scale))
        scale = jnp.where(grow, higher, jnp.where(streak >= config.hysteresis, lower, scale))
    # See `resuming.py`. A dynamic scale that is at 1 must not be taken for bfloat16's static 1.
    chosen_one = state.enabled & (scale == 1) & ((state.stored_scale != 1) | config.dynamic)
    return LossScaleState(
        scale=jnp.where(state.enabled, scale, 1),
        enabled=jnp.asarray(state.enabled),
        growth_tracker=jnp.where(grow, 0, tracker),
        found_inf=skip,
        consecutive_skips=streak,
        total_skips=_increment(state.total_skips, skip),
        stored_scale=jnp.where(chosen_one, 0, scale),
        skip_next=jnp.zeros_like(state.skip_next),
    )


def scale_when_enabled(state: LossScaleState) -> jax.Array:
    """Returns the current scale or, for a disabled state, the scale that enabling would restore."""
    return jnp.where(state.enabled, state.scale, state.stored_scale)


def multiply(x: ArrayLike, factor: ArrayLike) -> jax.Array:
    """Returns `x * factor` in at least float32, under any of JAX's dtype promotion modes."""
    x = widen(jnp.asarray(x))
    return x * jnp.asarray(factor).astype(x.dtype)


def check_loss(loss: PyTree) -> None:
    if isinstance(loss, tuple | list | dict):
        raise TypeError(
            f"The loss must be a real scalar, not a {type(loss).__name__}. If the function returns "
            "(loss, aux), pass has_aux=True."
        )
    if not (is_array(loss) or isinstance(loss, int | float | complex)):
        raise TypeError(f"The loss must be a real scalar, not {loss!r}. Return it as an array.")
    if jnp.shape(loss) != ():
        raise TypeError(
            f"The loss must be a real scalar, but its shape is {jnp.shape(loss)}. "
            "Reduce it, for instance with .mean()."
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise TypeError(
            f"The loss must be a real scalar of a floating dtype, not {jnp.result_type(loss)}. "
            "Compute it in floats, and take abs() or .real of a complex one."
        )


def _increment(count: jax.Array, flag: jax.Array) -> jax.Array:
    """Adds 1 to `count` if `flag` is set, saturating at the int32 maximum."""
    return jnp.where(flag & (count < LARGEST_COUNT), count + 1, count)


def _check_state(state: object) -> None:
    if not isinstance(state, LossScaleState):
        raise TypeError(
            f"state must be a LossScaleState, not {type(state).__name__}. Make one with "
            "init_loss_scale(config), or find an optimizer's with get_loss_scale(opt_state)."
        )
