"""A whole train step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._autocast.choice import Chooser, Rules
from jmp_scaling._autocast.transform import autocast_with, check_callable
from jmp_scaling._base.axes import Axes, AxisName, as_axes
from jmp_scaling._base.tree import (
    PyTree,
    floats_to_arrays,
    is_array,
    strengthen,
    trainable,
    widen,
)
from jmp_scaling._optax.inner import as_transformation
from jmp_scaling._optax.order import check_order
from jmp_scaling._policy import Policy, PolicyLike, get_policy
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._train.gradients import as_pair, scaled_gradients
from jmp_scaling._train.jit import JittedStep
from jmp_scaling._train.microbatch import Microbatches
from jmp_scaling._train.model_state import checked, keep_unless
from jmp_scaling._train.parallel import DataParallel
from jmp_scaling._train.update import apply_gradients, completed


class TrainState(NamedTuple):
    """All that a train step reads and writes.

    Attributes:
        step: How many times the step has been called, skips included.
        params: The parameters, in the policy's `param_dtype`.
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
        loss: The true loss, before the update, in at least float32.
        aux: What the loss function returned beside it, or None. With micro-batches, each array has
            a leading axis of slices.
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


def make_train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    policy: PolicyLike,
    *,
    has_aux: bool = False,
    has_state: bool = False,
    microbatches: int = 1,
    microbatch_weight: Callable[..., Any] | None = None,
    batch_argnums: int | Sequence[int] | None = None,
    rules: Rules | None = None,
    recompute: bool = False,
    axis_name: AxisName = None,
    param_specs: PyTree = None,
) -> tuple[Callable[..., TrainState], Callable[..., tuple[TrainState, StepMetrics]]]:
    """Builds a jitted mixed-precision train step for a float32 loss function.

    A step whose gradients are not finite is skipped: parameters, optimizer state and model state
    stay bit for bit as they were, except that typed random keys in the model state advance.

    Args:
        loss_fn: `loss_fn(params, *args)`, which returns `loss` or `(loss, aux)`. With `has_state`,
            `loss_fn(params, model_state, *args)`, which returns `(loss, model_state)` or
            `(loss, (model_state, aux))`. It sees the parameters in at least float32.
        optimizer: Any optax transformation. If it has no loss scaler it gets the policy's, and it
            gets master weights for 16-bit parameters that it does not look after.
        policy: Anything that `get_policy` takes.
        has_aux: Whether `loss_fn` also returns values to report.
        has_state: Whether `loss_fn` takes and returns a model state.
        microbatches: Cuts the batch into this many slices of consecutive rows, and averages their
            gradients in float32 for one update. Each slice gets its own split of any random key.
        microbatch_weight: A function of a slice's arguments that gives its weight in the average,
            such as its number of tokens. A slice of weight 0 is left out.
        batch_argnums: Which of the step's arguments after the state, counting from 0, are sliced.
            By default every array with at least one dimension is.
        rules: As for `autocast`.
        recompute: As for `autocast`.
        axis_name: For a step that is called inside `shard_map`, every axis that the batch or the
            parameters are split along. The step minimises the mean of the devices' losses.
        param_specs: With `axis_name` and `check_vma=False`, the `PartitionSpec`s of parameters
            that are not replicated.

    Returns:
        `(init, step)`. `init(params)`, or `init(params, model_state)`, copies its arguments into a
        `TrainState`. `step(state, *args)` returns the next state and `StepMetrics`. It donates
        `state`, which must not be used again.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean((x @ w) ** 2)
        >>> init, step = js.make_train_step(loss_fn, optax.sgd(0.1), "mixed_bfloat16")
        >>> state, metrics = step(init(jnp.ones((2, 2))), jnp.ones((4, 2)))
        >>> print(metrics.loss, metrics.applied)
        4.0 True
    """
    check_callable(loss_fn)
    policy = storage_policy(policy)
    slicing = Microbatches(microbatches, microbatch_weight, batch_argnums)
    chooser = dataclasses.replace(Chooser.create(policy, rules), accumulates=slicing.count > 1)
    cast_fn = autocast_with(loss_fn, chooser, recompute)
    config = config_for(policy, rules)
    complete = functools.partial(
        completed, as_transformation(optimizer, "optimizer"), policy, config
    )
    trainer = Trainer(cast_fn, has_aux, has_state, slicing, as_axes(axis_name), param_specs)

    def init(params: PyTree, model_state: PyTree = None) -> TrainState:
        if has_state and model_state is None:
            raise TypeError("With has_state=True, call init(params, model_state).")
        if not has_state and model_state is not None:
            raise TypeError("init got a model state. Pass has_state=True to make_train_step.")
        params = policy.cast_to_param(floats_to_arrays(params))
        weights = jax.tree.map(strengthen, trainable(params))
        opt_state = complete(weights).init(weights)
        get_loss_scale(opt_state)
        check_order(opt_state)
        model_state = _numbers_to_arrays(model_state)
        return _own_copy(TrainState(jnp.zeros((), jnp.int32), params, opt_state, model_state))

    def step(state: TrainState, /, *args: Any, **kwargs: Any) -> tuple[TrainState, StepMetrics]:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"step needs a TrainState, not a {type(state).__name__}. Get one from init(params)."
            )
        return trainer.step(complete(trainable(state.params)), state, args, kwargs)

    return init, JittedStep(step)


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The work of a step, before `jit`."""

    loss_fn: Callable[..., Any]
    has_aux: bool
    has_state: bool
    slicing: Microbatches
    axes: Axes = ()
    param_specs: PyTree = None

    def step(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        state: TrainState,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[TrainState, StepMetrics]:
        scale = get_loss_scale(state.opt_state)
        devices = DataParallel(self.axes, state.params, self.param_specs)
        wide = devices.local(jax.tree.map(widen, state.params))

        def gradient(model_state: PyTree, share: Any, args: Any, kwargs: Any) -> Any:
            loss, (model_state, aux), grads = scaled_gradients(
                lambda params: self._loss(params, model_state, args, kwargs),
                wide,
                scale,
                lambda loss: devices.objective(loss) * jnp.asarray(share, jnp.result_type(loss)),
            )
            return widen(jnp.asarray(loss)), model_state, aux, grads

        loss, model_state, aux, grads = self.slicing.accumulate(
            gradient, wide, state.model_state, (args, kwargs), devices
        )
        params, opt_state, grad_norm = apply_gradients(
            optimizer, devices.total(grads), state.opt_state, state.params, devices
        )
        after = get_loss_scale(opt_state)
        applied = ~after.found_inf
        model_state = keep_unless(applied, model_state, state.model_state)
        return (
            TrainState(optax.safe_increment(state.step), params, opt_state, model_state),
            StepMetrics(
                devices.mean(loss), aux, applied, scale.scale, grad_norm, after.consecutive_skips
            ),
        )

    def _loss(self, params: PyTree, old: PyTree, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """`(loss, (model_state, aux))`, whichever of them the user's function has."""
        if not self.has_state:
            out = self.loss_fn(params, *args, **kwargs)
            loss, aux = as_pair(out, "(loss, aux)", "has_aux") if self.has_aux else (out, None)
            return loss, (old, aux)
        form = "(loss, (model_state, aux))" if self.has_aux else "(loss, model_state)"
        loss, rest = as_pair(self.loss_fn(params, old, *args, **kwargs), form, "has_state")
        new, aux = as_pair(rest, form, "has_aux") if self.has_aux else (rest, None)
        return loss, (checked(new, old), aux)


def config_for(policy: PolicyLike, rules: Rules | None) -> LossScaleConfig:
    """The policy's loss scale, unless a rule brings in a dtype that needs a higher one."""
    configs = [LossScaleConfig.for_policy(p) for p in (policy, *(rules or {}).values())]
    return max(configs, key=lambda config: config.init_scale if config.enabled else 0)


def storage_policy(spec: PolicyLike) -> Policy:
    """The policy that `spec` names, if parameters can be trained in its `param_dtype`."""
    policy = get_policy(spec)
    if jnp.dtype(policy.param_dtype).itemsize == 1:
        raise ValueError(
            f"Parameters cannot be trained in {policy.param_dtype}. Use 'mixed_float8', which "
            "stores them in float32 and runs the matmuls in FP8."
        )
    return policy


def _numbers_to_arrays(tree: PyTree) -> PyTree:
    # A counter left as a Python number would be static, and each step would compile anew.
    return jax.tree.map(strengthen, tree, is_leaf=lambda x: not isinstance(x, dict | list | tuple))


def _own_copy(state: TrainState) -> TrainState:
    """A state that shares no buffer, with each array placed where the step will leave it."""
    shardings = [
        x.sharding
        for x in jax.tree.leaves(state.params)
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
    ]
    home = shardings[0] if shardings else None
    if isinstance(home, jax.NamedSharding):
        home = jax.NamedSharding(home.mesh, jax.P())

    def copy(x: Any) -> Any:
        if not is_array(x):
            return x
        x = jnp.copy(strengthen(x))
        return (
            x
            if isinstance(x, jax.core.Tracer) or x.committed or not home
            else jax.device_put(x, home)
        )

    return jax.tree.map(copy, state)
