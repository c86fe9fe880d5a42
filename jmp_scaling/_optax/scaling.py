"""Loss scaling around an optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jmp_scaling._base.axes import Axes, AxisName, as_axes, is_tracked, vary
from jmp_scaling._base.branch import run_if
from jmp_scaling._base.norms import Norm, measure_scaled
from jmp_scaling._base.tree import PyTree, find_nodes, strengthen
from jmp_scaling._optax.clipping import known_norm
from jmp_scaling._optax.inner import as_transformation, params_for
from jmp_scaling._optax.weights import with_missing_master_weights
from jmp_scaling._policy import PolicyLike, get_policy
from jmp_scaling._scale.config import LossScaleConfig, check_config
from jmp_scaling._scale.state import LossScaleState, init_loss_scale, unscale, update_loss_scale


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
    accumulation. A link ahead of this one sees scaled gradients, and one after it is not skipped.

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
    return optax.GradientTransformationExtraArgs(scaler.init, scaler.update)


def mixed_precision(
    inner: optax.GradientTransformation,
    policy: PolicyLike,
    config: LossScaleConfig | None = None,
    *,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """A policy as a transformation: its loss scaling, and master weights where they are needed.

    Parameters stored in 16 bits get float32 master weights, unless a `with_master_weights`,
    `with_kahan_summation` or `with_stochastic_rounding` in `inner` looks after them.

    Args:
        inner: The optimizer.
        policy: Anything that `get_policy` takes.
        config: Replaces `LossScaleConfig.for_policy(policy)`.
        axis_name: As for `with_loss_scaling`.

    Returns:
        A transformation that takes the scaled gradients of `scaled_value_and_grad`.
    """
    policy = get_policy(policy)
    config = LossScaleConfig.for_policy(policy) if config is None else config
    inner = with_missing_master_weights(as_transformation(inner), policy)
    return with_loss_scaling(inner, config, axis_name=axis_name)


@dataclasses.dataclass(frozen=True, eq=False)
class Scaler:
    """What `with_loss_scaling` closes over, as an object, so that a train step can reach it."""

    inner: optax.GradientTransformationExtraArgs
    config: LossScaleConfig
    axes: Axes

    @staticmethod
    def of(optimizer: optax.GradientTransformation) -> "Scaler | None":
        """The scaler that is the outermost layer of `optimizer`, if one is."""
        owner = getattr(optimizer.update, "__self__", None)
        return owner if isinstance(owner, Scaler) else None

    def init(self, params: PyTree) -> LossScalingState:
        inner_state = self.inner.init(params_for(self.inner, params))
        if find_nodes(inner_state, LossScaleState):
            raise ValueError(
                "This optimizer has 2 loss scalers, one inside the other, so gradients would be "
                "unscaled twice. Keep only the outer with_loss_scaling or mixed_precision."
            )
        return LossScalingState(init_loss_scale(self.config), jax.tree.map(strengthen, inner_state))

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, LossScalingState]:
        if not isinstance(state, LossScalingState):
            raise TypeError(
                f"The optimizer state is a {type(state).__name__}, not a LossScalingState. Make it "
                "with the init of the wrapped optimizer."
            )
        norm = measure_scaled(updates, 1 / jnp.asarray(state.loss_scale.scale))
        scale, run_inner = self.prepare(updates, norm, state, params, extra_args)
        updates, inner_state = run_if(~scale.found_inf, run_inner, state.inner_state)
        return updates, LossScalingState(scale, inner_state)

    def prepare(
        self,
        grads: PyTree,
        norm: Norm,
        state: LossScalingState,
        params: PyTree,
        extra_args: dict[str, Any],
    ) -> tuple[LossScaleState, Callable[[], tuple[PyTree, optax.OptState]]]:
        """The next loss scale, and the work to do unless it says to skip.

        `norm` is that of the unscaled gradients. It serves both the check and any clipping, so
        that one pass over them is enough.
        """
        finite = jnp.isfinite(norm.root)
        if self.axes:
            votes = finite.astype(jnp.int32)
            votes = vary(votes, self.axes) if is_tracked(self.axes) else votes
            finite = lax.pmin(votes, self.axes) > 0

        def run_inner() -> tuple[PyTree, optax.OptState]:
            unscaled = unscale(grads, state.loss_scale)
            wide = params_for(self.inner, params)
            with known_norm(unscaled, norm):
                return self.inner.update(unscaled, state.inner_state, wide, **extra_args)

        return update_loss_scale(state.loss_scale, finite, self.config), run_inner
