"""What one train step computes, before `jit`. `step.py` and `nnx/_train.py` both build on it.

A step differentiates the scaled loss under `autocast`, sums the gradients over micro-batches and
devices, and applies them unless the step must be skipped.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jmp_scaling._autocast.cast_inputs import computing_in
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.quantized import dequantized, dequantizing, keeping_quantized_state
from jmp_scaling._autocast.tracing import trace_pure, with_wide_params
from jmp_scaling._autocast.transform import AnalyzedCall, autocast_with
from jmp_scaling._base.axes import Axes, AxisName, as_axes
from jmp_scaling._base.checks import as_pair
from jmp_scaling._base.tree import PyTree, find_nodes, is_inexact_array, is_narrow, split, widen
from jmp_scaling._optax.gradients import scaled_gradients
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._policy import PolicyLike
from jmp_scaling._scale import reads
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._train.backward_rules import check_backward_rules, has_backward_rule
from jmp_scaling._train.frozen import Frozen
from jmp_scaling._train.model_state import (
    check_no_narrow_sums,
    conform_model_state,
    has_new_nonfinite,
    select_model_state,
)
from jmp_scaling._train.objective import Objective
from jmp_scaling._train.parallel import DataParallel
from jmp_scaling._train.splitting.batch import Slices
from jmp_scaling._train.splitting.microbatch import Microbatches
from jmp_scaling._train.splitting.whole_loss import Model, SliceLoss, slice_loss
from jmp_scaling._train.update import apply_gradients, with_resumed_scale


class TrainState(NamedTuple):
    """Everything that a train step reads and writes.

    Attributes:
        step: How many times the step has been called, skips included.
        params: The parameters, in the policy's `param_dtype`. Frozen ones are as they were given.
        opt_state: The optimizer's state, with the loss scale in it.
        model_state: The model's own state, or None.
    """

    step: jax.Array
    params: PyTree
    opt_state: optax.OptState
    model_state: PyTree


class StepMetrics(NamedTuple):
    """What happened in a step, as arrays that stay on the device until they are read.

    Attributes:
        loss: The unscaled loss, before the update, in at least float32.
        aux: What the loss function returned with the loss, or None. With micro-batches, each array
            has a leading axis of slices.
        applied: False if the step was skipped.
        loss_scale: The scale that this step used.
        grad_norm: The global norm of the unscaled gradients, before any clipping.
        consecutive_skips: Skipped steps in a row, this one included.
    """

    loss: jax.Array
    aux: PyTree
    applied: jax.Array
    loss_scale: jax.Array
    grad_norm: jax.Array
    consecutive_skips: jax.Array


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The validated options of `make_train_step`, and the step that they define."""

    options: Options
    has_aux: bool
    has_state: bool
    slicing: Microbatches
    axes: Axes
    param_specs: PyTree

    @classmethod
    def create(
        cls,
        policy: PolicyLike,
        *,
        has_aux: bool = False,
        has_state: bool = False,
        microbatches: int = 1,
        microbatch_weight: Callable[..., ArrayLike] | None = None,
        microbatch_reduction: str | None = None,
        batch_argnums: int | Sequence[int] | None = None,
        axis_name: AxisName = None,
        param_specs: PyTree = None,
        **autocast_options: Any,
    ) -> "Trainer":
        slicing = Microbatches(microbatches, microbatch_weight, microbatch_reduction, batch_argnums)
        options = Options.create(policy, **autocast_options)
        options = dataclasses.replace(options, accumulates=slicing.count > 1, widen_params=True)
        return cls(options, has_aux, has_state, slicing, as_axes(axis_name), param_specs)

    @reads.uncounted()
    def step(
        self,
        loss_fn: Callable[..., PyTree],
        optimizer: optax.GradientTransformationExtraArgs,
        state: TrainState,
        frozen: Frozen,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
    ) -> tuple[TrainState, StepMetrics]:
        """Runs one step. `state.params` has None in place of the `frozen` leaves."""
        opt_state, config = with_resumed_scale(
            optimizer, state.opt_state, state.params, self.options.scale_config
        )
        kwargs = dict(kwargs)
        user_args = _as_extra_args(kwargs.pop("optimizer_args", None))
        is_unscaled = config == self.options.scale_config and not (
            config.enabled and config.dynamic
        )
        options = dataclasses.replace(
            self.options,
            frozen=frozenset(frozen.leaves),
            lacks_loss_scale=is_unscaled,
            short_of_memory=bool(find_nodes(opt_state, QuantizedState)),
        )
        scale = get_loss_scale(opt_state)
        devices = DataParallel(self.axes, state.params, self.param_specs)
        keep_state = functools.partial(
            keeping_quantized_state, state=state.model_state, has_aux=self.has_aux
        )
        as_written = dequantizing(keep_state(loss_fn))  # For the traces that only inspect it.

        def forward(params: PyTree, model_state: PyTree, *call: PyTree) -> tuple[jax.Array, PyTree]:
            (wide,) = with_wide_params([frozen.merged(params)])
            copy = jax.tree.map(lambda x: x, call)  # The function may change its arguments.
            with computing_in(self.options.policy, self.options.enabled):
                return self._loss(as_written, devices.local(wide), model_state, *copy)

        on_batch = functools.partial(forward, state.params, state.model_state)
        slices = self.slicing.slices((args, kwargs), self.axes, on_batch)
        sliced = self._slice_loss(loss_fn, state, frozen, devices, slices)
        traces: list[AnalyzedCall] = []

        def evaluate(params: PyTree) -> tuple[jax.Array, PyTree, PyTree, PyTree]:
            """Returns the whole batch's loss, model state, aux and scaled gradients."""
            params = devices.local(jax.tree.map(_as_gradient_dtype, params))

            def gradient(
                model_state: PyTree,
                index: ArrayLike,
                share: ArrayLike,
                args: PyTree,
                kwargs: PyTree,
            ) -> PyTree:
                cast_fn = autocast_with(keep_state(sliced.for_slice(index)), options, traces.append)
                loss, (model_state, aux), grads = scaled_gradients(
                    lambda p: self._loss(cast_fn, frozen.merged(p), model_state, args, kwargs),
                    params,
                    scale,
                    lambda x: devices.objective(x) * jnp.asarray(share, jnp.result_type(x)),
                )
                return widen(jnp.asarray(loss)), model_state, aux, grads

            loss, model_state, aux, grads = self.slicing.accumulate(
                gradient, params, state.model_state, slices, sliced, devices
            )
            is_on = traces and devices.axes and "bfloat16_exchange" in options.rewrites
            rounded = traces[0].bfloat16_weights() if is_on else set()
            return devices.mean(loss), model_state, aux, devices.total(grads, rounded)

        on_first_slice = lambda params, old: forward(params, old, *slices.first())
        check_no_narrow_sums(lambda old: on_first_slice(state.params, old)[1][0], state.model_state)
        loss, model_state, aux, grads = evaluate(state.params)
        # With autocast disabled there is no trace.
        if not traces or has_backward_rule(traces[0].traced.jaxpr):
            self._check_rules(
                lambda p: on_first_slice(p, state.model_state)[0], state.params, config
            )
        objective = Objective(loss, evaluate, state.params, scale)
        veto = devices.anywhere(has_new_nonfinite(model_state, state.model_state))
        params, opt_state, grad_norm = apply_gradients(
            optimizer,
            config,
            grads,
            opt_state,
            state.params,
            devices,
            veto,
            objective,
            user_args,
        )
        after = get_loss_scale(opt_state)
        applied = ~after.found_inf
        model_state = select_model_state(applied, model_state, state.model_state)
        return (
            TrainState(optax.safe_increment(state.step), params, opt_state, model_state),
            StepMetrics(loss, aux, applied, scale.scale, grad_norm, after.consecutive_skips),
        )

    def _slice_loss(
        self,
        loss_fn: Callable[..., PyTree],
        state: TrainState,
        frozen: Frozen,
        devices: DataParallel,
        slices: Slices,
    ) -> SliceLoss:
        """Returns the loss function for micro-batches, as the options or the loss's graph say."""
        if not self.slicing.is_automatic or not (slices.arrays or slices.axes):
            share = 1 if self.slicing.reduction == "sum" else 1 / slices.count
            return SliceLoss(lambda _: loss_fn, share)
        (trained,) = with_wide_params([devices.local(state.params)])
        args = with_wide_params([frozen.merged(trained), state.model_state][: 1 + self.has_state])
        model = Model(dequantized(args), split(trained, is_inexact_array)[0])
        with computing_in(self.options.policy, self.options.enabled):
            return slice_loss(loss_fn, trace_pure, model, slices)

    def _loss(
        self,
        loss_fn: Callable[..., PyTree],
        params: PyTree,
        old: PyTree,
        args: PyTree,
        kwargs: PyTree,
    ) -> tuple[jax.Array, PyTree]:
        """Calls the user's function and returns `(loss, (model_state, aux))`, whatever it omits."""
        if not self.has_state:
            out = loss_fn(params, *args, **kwargs)
            loss, aux = as_pair(out, "(loss, aux)", "has_aux") if self.has_aux else (out, None)
            return loss, (old, aux)
        expected = "(loss, (model_state, aux))" if self.has_aux else "(loss, model_state)"
        copy = jax.tree.map(lambda x: x, old)  # Using an Equinox state invalidates it.
        loss, rest = as_pair(loss_fn(params, copy, *args, **kwargs), expected, "has_state")
        new, aux = as_pair(rest, expected, "has_aux") if self.has_aux else (rest, None)
        return loss, (conform_model_state(new, old), aux)

    def _check_rules(
        self, loss_fn: Callable[[PyTree], jax.Array], params: PyTree, config: LossScaleConfig
    ) -> None:
        """Raises if a custom backward rule would see a factor that the step puts on the loss."""
        is_scaled = config.enabled and (config.dynamic or config.init_scale != 1)
        # Slices and devices see the whole batch's cotangents, so an elementwise clip of an
        # activation's would be exact. That of a weight's would not, nor would a clip by a norm.
        has_parts = self.slicing.count > 1 or bool(self.axes and lax.axis_size(self.axes) > 1)
        if config.enabled and config.dynamic:
            factor = "a loss scale that changes"
            fix = (
                "use 'mixed_bfloat16', or multiply the threshold by a static scale: "
                "LossScaleConfig(init_scale=..., dynamic=False)"
            )
        elif is_scaled or has_parts:
            factor = "the loss scale" if is_scaled else "each micro-batch's or device's share"
            fix = "pass microbatch_reduction to clip within each of them"
        else:
            return
        may_clip = not (
            (has_parts and self.slicing.is_automatic) or (config.enabled and config.dynamic)
        )
        check_backward_rules(loss_fn, params, factor, fix, may_clip)


def _as_gradient_dtype(x: jax.Array) -> jax.Array:
    """Widens a narrow parameter, except bfloat16, which alone has the range for a gradient."""
    return x if is_narrow(x) and x.dtype == jnp.bfloat16 else widen(x)


def _as_extra_args(given: object) -> dict[str, object]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"optimizer_args must be a dict, such as {{'value': 0.5}}, not {given!r}.")
    return dict(given or {})
