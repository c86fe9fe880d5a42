"""The second half of a train step: run the optimizer on scaled gradients, or skip the step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.branch import run_if, select
from jmp_scaling._base.norms import measure_scaled, with_known_norm
from jmp_scaling._base.tree import (
    PyTree,
    find_nodes,
    float_leaves,
    is_inexact_array,
    map_nodes,
    split,
    widen,
)
from jmp_scaling._jax.evaluate import evaluate, only_for_outputs
from jmp_scaling._jax.trace import trace
from jmp_scaling._optax.clipping import GLOBAL_NORM_FN
from jmp_scaling._optax.inner import update_with_optional_args
from jmp_scaling._optax.scaling import SCALE_ONLY, Scaler, find_scaler, mixed_precision
from jmp_scaling._optax.state_checks import check_fit
from jmp_scaling._optax.weights import with_missing_master_weights
from jmp_scaling._policy import Policy
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.resuming import resumed
from jmp_scaling._scale.state import LossScaleState, unscale, unscale_after_check
from jmp_scaling._train.model_state import has_new_nonfinite
from jmp_scaling._train.objective import Objective
from jmp_scaling._train.parallel import DataParallel

# Fields that disable a `LossScaleState`. They are Python values, so the scaler sees them while it
# is traced and emits no check of its own.
_SWITCHED_OFF: dict[str, Any] = {"scale": 1.0, "enabled": False}


def with_scaler_and_masters(
    optimizer: optax.GradientTransformationExtraArgs,
    policy: Policy,
    config: LossScaleConfig,
    params: PyTree,
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer with a loss scaler and master weights added, if it lacks them."""
    if isinstance(scaler := optimizer.update, Scaler):
        config = scaler.config_in_step(config)
        return mixed_precision(scaler.inner, policy, config, axis_name=scaler.axes)
    if find_nodes(jax.eval_shape(optimizer.init, params), LossScaleState):
        return with_missing_master_weights(optimizer, policy)
    return mixed_precision(optimizer, policy, config)


def with_resumed_scale(
    optimizer: optax.GradientTransformationExtraArgs,
    opt_state: optax.OptState,
    params: PyTree,
    needed: LossScaleConfig,
) -> tuple[optax.OptState, LossScaleConfig]:
    """Returns the state as a step whose policy asks for `needed` takes it, and its settings.

    Raises an error if the state does not fit the optimizer.
    """
    check_fit(optimizer, opt_state, float_leaves(params))
    scaler = find_scaler(optimizer, float_leaves(params))
    config = scaler.config_in_step(needed) if scaler else needed
    return _with_scale(opt_state, resumed(get_loss_scale(opt_state), config)), config


# The updates of 16-bit parameters are float32, and optax itself mixes counts with floats.
@jax.numpy_dtype_promotion("standard")
def apply_gradients(
    optimizer: optax.GradientTransformationExtraArgs,
    config: LossScaleConfig,
    grads: PyTree,
    opt_state: optax.OptState,
    params: PyTree,
    devices: DataParallel,
    veto: jax.Array,
    objective: Objective,
    user_args: dict[str, object],
) -> tuple[PyTree, optax.OptState, jax.Array]:
    """Returns the new parameters, the new optimizer state and the unscaled gradients' norm.

    The step is skipped if `veto` is set or a gradient is not finite. The optimizer gets all of
    `user_args` as extra arguments, and as many of the `objective`'s as it accepts.
    """
    before, weights = get_loss_scale(opt_state), float_leaves(params)
    optional_args = objective.extra_args()
    if devices.axes:
        norm = devices.norm(unscale(grads, before))
        optional_args = optional_args | {GLOBAL_NORM_FN: devices.norm}
    else:
        norm = measure_scaled(grads, 1 / jnp.asarray(before.scale))

    def run_optimizer(grads: PyTree, state: PyTree, more: dict[str, object]) -> PyTree:
        optional = optional_args | more | {"grad": grads}
        return update_with_optional_args(optimizer, optional, grads, state, weights, **user_args)

    # The scaler may be nested anywhere in the optimizer, and the transformations around it cannot
    # skip a step. So the optimizer is called twice: first only to get the next loss scale, and
    # then, unless the step is skipped, on unscaled gradients with the scaler switched off.
    def next_scale(must_skip: jax.Array) -> LossScaleState:
        state = _with_scale(opt_state, before._replace(skip_next=before.skip_next | must_skip))

        def run() -> LossScaleState:
            wide = jax.tree.map(widen, grads)
            return get_loss_scale(run_optimizer(wide, state, {SCALE_ONLY: config})[1])

        # Prune all but the scale, so that callbacks in the other transformations do not run twice.
        traced = trace(run)
        scale = traced.rebuild(evaluate(only_for_outputs(traced.jaxpr), []))
        # If a wrapper did not run the scaler in this step, our `skip_next` is still set. Clear it.
        return scale._replace(skip_next=scale.skip_next & before.skip_next)

    scale = next_scale(veto | ~jnp.isfinite(norm.root))

    def update(unscaled: PyTree) -> tuple[list[jax.Array], optax.OptState]:
        switched_off = _with_scale(opt_state, before._replace(**_SWITCHED_OFF))
        updates, new_state = run_optimizer(unscaled, switched_off, {})
        _check_shapes(updates, weights)
        # Applied inside the branch, the updates are never written to memory.
        return jax.tree.leaves(optax.apply_updates(weights, updates)), _with_scale(new_state, scale)

    def work() -> tuple[None, PyTree]:
        unscaled = unscale_after_check(grads, before, scale.found_inf)
        return None, update(unscaled) if devices.axes else with_known_norm(update, unscaled, norm)

    old, rebuild = split(params, is_inexact_array)
    unchanged = old, _with_scale(opt_state, scale)
    _, changed = run_if(~scale.found_inf, work, unchanged)
    if objective.may_overflow:
        overflowed = devices.anywhere(has_new_nonfinite(changed, unchanged))
        scale = next_scale(scale.found_inf | overflowed)
        changed = select(scale.found_inf, unchanged, changed)
    return rebuild(changed[0]), _with_scale(changed[1], scale), norm.value


def _check_shapes(updates: PyTree, weights: PyTree) -> None:
    """Raises if an update has fewer axes than its weight. `apply_updates` would broadcast it."""
    for update, weight in zip(jax.tree.leaves(updates), jax.tree.leaves(weights), strict=False):
        if jnp.ndim(update) < jnp.ndim(weight) and jnp.ndim(update):
            raise ValueError(
                f"The optimizer returned an update of shape {update.shape} for a weight of shape "
                f"{weight.shape}. One that needs each example's gradient, such as dpsgd, cannot "
                "run in a train step. Use `jax.vmap(jax.grad(autocast(...)))` in your own step."
            )


def _with_scale(opt_state: optax.OptState, scale: LossScaleState) -> optax.OptState:
    return map_nodes(lambda _: scale, opt_state, LossScaleState)
