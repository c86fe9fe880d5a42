"""Applying scaled gradients, all or nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.branch import conform, run_if, select
from jmp_scaling._base.norms import measure, measure_scaled
from jmp_scaling._base.tree import PyTree, find_nodes, is_inexact_array, split, trainable
from jmp_scaling._optax.scaling import LossScalingState, Scaler, mixed_precision
from jmp_scaling._optax.weights import with_missing_master_weights
from jmp_scaling._policy import Policy
from jmp_scaling._scale.access import get_loss_scale, replace_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.state import LossScaleState, unscale
from jmp_scaling._train.parallel import DataParallel


def completed(
    optimizer: optax.GradientTransformationExtraArgs,
    policy: Policy,
    config: LossScaleConfig,
    params: PyTree,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer with a loss scaler and master weights, where it has none of its own."""
    if scaler := Scaler.of(optimizer):
        return mixed_precision(scaler.inner, policy, scaler.config, axis_name=scaler.axes)
    if find_nodes(jax.eval_shape(optimizer.init, params), LossScaleState):
        return with_missing_master_weights(optimizer, policy)
    return mixed_precision(optimizer, policy, config)


def apply_gradients(
    optimizer: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    opt_state: Any,
    params: PyTree,
    devices: DataParallel,
) -> tuple[PyTree, optax.OptState, jax.Array]:
    """The new parameters and optimizer state, and the norm of the unscaled gradients."""
    before = get_loss_scale(opt_state)
    old, rebuild = split(params, is_inexact_array)
    weights = trainable(params)
    if devices.axes:
        norm = measure(unscale(grads, before), devices.axes, devices.specs)
        # Every device skips if one does, whether or not the optimizer was given the axes.
        doomed = before.skip_next | ~jnp.isfinite(norm.root)
        opt_state = replace_loss_scale(opt_state, before._replace(skip_next=doomed))
    else:
        norm = measure_scaled(grads, 1 / jnp.asarray(before.scale))

    if scaler := Scaler.of(optimizer):
        scale, run_inner = scaler.prepare(grads, norm, opt_state, weights, {})

        def work() -> tuple[None, Any]:
            # Applied inside the branch, the updates are never written to memory.
            updates, inner_state = run_inner()
            return None, (jax.tree.leaves(optax.apply_updates(weights, updates)), inner_state)

        _, (new, inner_state) = run_if(~scale.found_inf, work, (old, opt_state.inner_state))
        return rebuild(new), LossScalingState(scale, inner_state), norm.value

    # The scaler is deeper inside, and what surrounds it does not know to skip.
    updates, new_state = optimizer.update(grads, opt_state, weights)
    scale = get_loss_scale(new_state)
    moved = jax.tree.leaves(optax.apply_updates(weights, updates)), new_state
    new, new_state = select(~scale.found_inf, conform(moved, (old, opt_state)), (old, opt_state))
    return rebuild(new), replace_loss_scale(new_state, scale), norm.value
