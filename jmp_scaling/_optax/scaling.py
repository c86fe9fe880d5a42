"""Loss scaling as an optax wrapper: unscale the gradients, skip bad steps and adjust the scale."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jmp_scaling._base.axes import Axes, AxisName, as_axes, is_tracked, vary
from jmp_scaling._base.branch import run_if
from jmp_scaling._base.identity import with_lowering_hook
from jmp_scaling._base.norms import measure_scaled, with_known_norm
from jmp_scaling._base.tree import PyTree, find_nodes, is_shaped, split, strongly_typed, widen
from jmp_scaling._optax.inner import (
    announce,
    announced_by_init,
    as_transformation,
    check_state,
    params_for,
)
from jmp_scaling._optax.weights import with_missing_master_weights
from jmp_scaling._policy import PolicyLike, get_policy
from jmp_scaling._scale import reads
from jmp_scaling._scale.config import LossScaleConfig, check_config, highest_scale
from jmp_scaling._scale.resuming import resumed
from jmp_scaling._scale.state import (
    LossScaleState,
    init_loss_scale,
    unscale,
    unscale_after_check,
    update_loss_scale,
)

# With this extra argument, the scaler only advances the loss scale and does not run the optimizer.
# `_train/update.py` passes it, after setting `skip_next` if the gradients are not finite. Its value
# is the `LossScaleConfig` to follow.
SCALE_ONLY = "loss_scale_only"


class LossScalingState(NamedTuple):
    """The state of `with_loss_scaling` and `mixed_precision`.

    Attributes:
        loss_scale: The loss scale.
        inner_state: The state of the wrapped transformation.
    """

    loss_scale: LossScaleState
    inner_state: optax.OptState


def with_loss_scaling(
    inner: optax.GradientTransformation,
    config: LossScaleConfig = LossScaleConfig(),
    *,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Unscales gradients to float32, checks them, runs `inner` and adjusts the scale.

    If a gradient is not finite the step is skipped: the updates are zero and the state of `inner`
    stays bit for bit as it was. Put all of the optimizer inside, with its clipping and
    accumulation: `scaled_value_and_grad` refuses a chain with other links around this one.

    Args:
        inner: The optimizer. It sees gradients and parameters in at least float32.
        config: How the scale starts and moves.
        axis_name: Inside `shard_map`, the axis or axes whose devices must all skip together.

    Returns:
        A transformation that takes the scaled gradients of `scaled_value_and_grad`.

    Examples:
        >>> tx = js.with_loss_scaling(optax.sgd(0.5), js.LossScaleConfig(init_scale=8))
        >>> updates, opt_state = tx.update(jnp.array([8.0, 16.0]), tx.init(jnp.ones(2)))
        >>> print(updates)
        [-0.5 -1. ]
    """
    check_config(config)
    scaler = Scaler(as_transformation(inner), config, as_axes(axis_name))
    return optax.GradientTransformationExtraArgs(scaler.init, scaler)


def mixed_precision(
    inner: optax.GradientTransformation,
    policy: PolicyLike,
    config: LossScaleConfig | None = None,
    *,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds a policy's loss scaling to an optimizer, and master weights where they are needed.

    Parameters stored in 16 bits get float32 master weights, unless a `with_master_weights`,
    `with_kahan_summation` or `with_stochastic_rounding` in `inner` handles them.

    Args:
        inner: The optimizer.
        policy: Anything that `get_policy` takes.
        config: Replaces `LossScaleConfig.for_policy(policy)`.
        axis_name: As for `with_loss_scaling`.

    Returns:
        A transformation that takes the scaled gradients of `scaled_value_and_grad`.
    """
    policy = get_policy(policy)
    inner = with_missing_master_weights(as_transformation(inner), policy)
    if config is not None:
        return with_loss_scaling(inner, config, axis_name=axis_name)
    scaler = Scaler(inner, LossScaleConfig.for_policy(policy), as_axes(axis_name), is_default=True)
    return optax.GradientTransformationExtraArgs(scaler.init, scaler)


@dataclasses.dataclass(frozen=True, eq=False)
class Scaler:
    """The `update` function of `with_loss_scaling`.

    It is a class so that a train step can recognize it, and add master weights around `inner`.
    `is_default` says that `config` came from a policy, and not from the user.
    """

    inner: optax.GradientTransformationExtraArgs = dataclasses.field(repr=False)
    config: LossScaleConfig
    axes: Axes
    is_default: bool = False
    _reads_at_start: int = dataclasses.field(default_factory=reads.count, repr=False)

    def config_in_step(self, needed: LossScaleConfig) -> LossScaleConfig:
        """Returns the settings to follow in a train step whose policy asks for `needed`."""
        return highest_scale(self.config, needed) if self.is_default else self.config

    @reads.uncounted()
    def init(self, params: PyTree) -> LossScalingState:
        inner_state = self.inner.init(params_for(self.inner, params))
        if find_nodes(inner_state, LossScaleState):
            raise ValueError(
                "This optimizer has 2 loss scalers, one inside the other, so gradients would be "
                "unscaled twice. Keep only the outer with_loss_scaling or mixed_precision."
            )
        announce(self)  # For `find_scaler`.
        return LossScalingState(
            init_loss_scale(self.config), jax.tree.map(strongly_typed, inner_state)
        )

    def __call__(
        self, updates: PyTree, state: LossScalingState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, LossScalingState]:
        check_state(state, LossScalingState)
        with reads.uncounted():
            result, new = self._update(updates, state, params, **extra_args)
            if SCALE_ONLY not in extra_args and state.loss_scale.enabled is not False:
                result = self._checked(result, state.loss_scale)
            return result, new

    def _checked(self, updates: PyTree, state: LossScaleState) -> PyTree:
        """Returns the updates, or raises if the gradients cannot have carried the scale.

        Who chooses the scale, or keeps it fixed, may multiply by that number without reading it.
        """
        config, default = self.config, LossScaleConfig()
        is_unknown = config.enabled and config.dynamic and config.init_scale == default.init_scale
        reads.forget(state.scale)
        if not is_unknown or reads.may_have_scaled(self._reads_at_start):
            return updates

        def check() -> None:
            if not reads.may_have_scaled(self._reads_at_start):
                raise ValueError(
                    "This optimizer divides gradients by its loss scale, but nothing has read that "
                    "scale, so they cannot have been multiplied by it. Take the gradient with "
                    "scaled_value_and_grad(loss_fn, opt_state) in place of jax.grad. To scale by "
                    "hand, multiply the loss by get_loss_scale(opt_state).scale. If a trainer "
                    "takes the gradient, use a plain optimizer and autocast(loss_scale=1024)."
                )

        tracers, rebuild = split(updates, lambda x: isinstance(x, jax.core.Tracer))
        if not tracers:
            check()
            return updates
        # Under `jit` it waits for the lowering, so that `jax.eval_shape` is no error.
        return rebuild([with_lowering_hook(tracers[0], check), *tracers[1:]])

    def _update(
        self, updates: PyTree, state: LossScalingState, params: PyTree, /, **extra_args: object
    ) -> tuple[PyTree, LossScalingState]:
        if isinstance(config := extra_args.pop(SCALE_ONLY, None), LossScaleConfig):
            return unscale(updates, state.loss_scale), state._replace(
                loss_scale=self._next_scale(state.loss_scale, jnp.array(True), config)
            )

        def run_inner(grads: PyTree) -> tuple[PyTree, optax.OptState]:
            wide = params_for(self.inner, params)
            return self.inner.update(grads, state.inner_state, wide, **extra_args)

        # A Python False, which a train step passes when it does the unscaling and skipping itself.
        if state.loss_scale.enabled is False:
            updates, inner_state = run_inner(jax.tree.map(widen, updates))
            return updates, state._replace(inner_state=inner_state)

        norm = measure_scaled(updates, 1 / jnp.asarray(state.loss_scale.scale))
        # The gradients carry the state's scale, so a resumed scale counts from the next step on.
        current = resumed(state.loss_scale, self.config)
        scale = self._next_scale(current, jnp.isfinite(norm.root), self.config)

        def work() -> tuple[PyTree, optax.OptState]:
            unscaled = unscale_after_check(updates, state.loss_scale, scale.found_inf)
            return with_known_norm(run_inner, unscaled, norm)

        updates, inner_state = run_if(~scale.found_inf, work, state.inner_state)
        return updates, LossScalingState(scale, inner_state)

    def _next_scale(
        self, scale: LossScaleState, finite: jax.Array, config: LossScaleConfig
    ) -> LossScaleState:
        """Returns the next loss scale. If any device along `axes` must skip, all of them do."""
        if self.axes:
            ok = (finite & ~scale.skip_next).astype(jnp.int32)
            ok = vary(ok, self.axes) if is_tracked(self.axes) else ok
            finite = lax.pmin(ok, self.axes) > 0
            scale = scale._replace(skip_next=jnp.array(False))
        return update_loss_scale(scale, finite, config)


def find_scaler(optimizer: optax.GradientTransformation, params: PyTree) -> Scaler | None:
    """Returns the optimizer's scaler. Inside a chain, only a trace of `init` shows it."""
    if isinstance(optimizer.update, Scaler):
        return optimizer.update

    with jax.disable_jit():  # A cached trace of a jitted `init` would announce nothing.
        announced = announced_by_init(optimizer, params, is_shaped)
    return next((x for x in announced if isinstance(x, Scaler)), None)
