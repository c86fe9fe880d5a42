"""Applying scaled gradients, all or nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.branch import run_if
from jmp_scaling._base.norms import measure_scaled
from jmp_scaling._base.tree import PyTree, find_nodes, float_leaves, is_inexact_array, split, widen
from jmp_scaling._jax.evaluate import evaluate, only_for_outputs
from jmp_scaling._jax.trace import trace
from jmp_scaling._optax.clipping import GLOBAL_NORM_FN
from jmp_scaling._optax.inner import update_offering
from jmp_scaling._optax.scaling import SCALE_ONLY, Scaler, mixed_precision
from jmp_scaling._optax.shared_norm import with_known_norm
from jmp_scaling._optax.weights import with_missing_master_weights
from jmp_scaling._policy import Policy
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.state import LossScaleState, unscale
from jmp_scaling._train.parallel import DataParallel

# As Python values, so that the scaler knows them while it is traced and makes no check of its own.
_SWITCHED_OFF: dict[str, Any] = {"scale": 1.0, "enabled": False}


def with_scaler_and_masters(
    optimizer: optax.GradientTransformationExtraArgs,
    policy: Policy,
    config: LossScaleConfig,
    params: PyTree,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer with a loss scaler and master weights, where it has none of its own."""
    if isinstance(scaler := optimizer.update, Scaler):
        return mixed_precision(scaler.inner, policy, scaler.config, axis_name=scaler.axes)
    if find_nodes(jax.eval_shape(optimizer.init, params), LossScaleState):
        return with_missing_master_weights(optimizer, policy)
    return mixed_precision(optimizer, policy, config)


# The updates of 16-bit parameters are float32, and optax itself mixes counts with floats.
@jax.numpy_dtype_promotion("standard")
def apply_gradients(
    optimizer: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    opt_state: Any,
    params: PyTree,
    devices: DataParallel,
    veto: jax.Array,
    offers: dict[str, Any],
    given: dict[str, Any],
) -> tuple[PyTree, optax.OptState, jax.Array]:
    """The new parameters and optimizer state, and the norm of the unscaled gradients.

    A `veto` skips the step, as a gradient that is not finite does. The optimizer gets the extra
    arguments that the user has `given`, and those of `offers` that it takes.
    """
    before, weights = get_loss_scale(opt_state), float_leaves(params)
    offers = dict(offers)
    if devices.axes:
        norm = devices.norm(unscale(grads, before))
        offers[GLOBAL_NORM_FN] = devices.norm
    else:
        norm = measure_scaled(grads, 1 / jnp.asarray(before.scale))

    # The scaler may be anywhere in the optimizer, and what surrounds it does not know to skip. So
    # the step asks it for the next scale alone, and then does the unscaling and skipping itself.
    doomed = before._replace(skip_next=before.skip_next | veto | ~jnp.isfinite(norm.root))

    def next_scale() -> LossScaleState:
        wide, state = jax.tree.map(widen, grads), _with_scale(opt_state, doomed)
        asking = offers | {SCALE_ONLY: True, "grad": wide}
        return get_loss_scale(update_offering(optimizer, asking, wide, state, weights, **given)[1])

    asked = trace(next_scale)  # Pruned, so that the other links' callbacks do not run twice.
    scale = asked.rebuild(evaluate(only_for_outputs(asked.jaxpr), []))
    # A wrapper may not have run the scaler in this step. Our verdict must not outlast it.
    scale = scale._replace(skip_next=scale.skip_next & before.skip_next)

    def update(unscaled: PyTree) -> tuple[list[Any], Any]:
        switched_off = _with_scale(opt_state, before._replace(**_SWITCHED_OFF))
        updates, new_state = update_offering(
            optimizer, offers | {"grad": unscaled}, unscaled, switched_off, weights, **given
        )
        # Applied inside the branch, the updates are never written to memory.
        return jax.tree.leaves(optax.apply_updates(weights, updates)), _with_scale(new_state, scale)

    def work() -> tuple[None, Any]:
        unscaled = unscale(grads, before)
        return None, update(unscaled) if devices.axes else with_known_norm(update, unscaled, norm)

    old, rebuild = split(params, is_inexact_array)
    _, (new, opt_state) = run_if(~scale.found_inf, work, (old, _with_scale(opt_state, scale)))
    return rebuild(new), _with_scale(opt_state, scale), norm.value


def _with_scale(opt_state: Any, scale: LossScaleState) -> Any:
    def is_scale(node: Any) -> bool:
        return isinstance(node, LossScaleState)

    return jax.tree.map(lambda x: scale if is_scale(x) else x, opt_state, is_leaf=is_scale)
