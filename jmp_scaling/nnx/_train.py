"""Training an NNX model through the core functions."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmp_scaling._base.checks import as_flag, check_callable
from jmp_scaling._base.quantized import Quantized, is_coded
from jmp_scaling._base.tree import PyTree, find_nodes
from jmp_scaling._optax.inner import as_transformation
from jmp_scaling._optax.order import check_order
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._policy import PolicyLike
from jmp_scaling._scale.state import LossScaleState
from jmp_scaling._train.arguments import Arguments, unwrap
from jmp_scaling._train.frozen import Frozen
from jmp_scaling._train.scale_check import ScaleCheck
from jmp_scaling._train.trainer import StepMetrics, Trainer, TrainState
from jmp_scaling.nnx._functional import as_function, frozen_variables, holding
from jmp_scaling.nnx._graph import boxed, put_objects, take_objects, unboxed


def make_train_step(
    loss_fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    donate: bool = False,
    **options: Any,
) -> Callable[..., StepMetrics]:
    """Builds a jitted `step(model, optimizer, *args)` that updates both in place.

    The loss scale lives in the optimizer, so build that as
    `nnx.Optimizer(model, mixed_precision(tx, policy), wrt=nnx.Param)`. A skipped step leaves the
    parameters, the optimizer's state and every other variable, such as statistics or an
    `nnx.MultiMetric` among the arguments, as they were. Random streams and
    `optimizer.step` advance.

    Args:
        loss_fn: `loss_fn(model, *args)`, which returns `loss` or `(loss, aux)`.
        policy: Anything that `get_policy` takes. The model keeps its parameters' dtypes.
        donate: Reuses the memory of the model and the optimizer. That invalidates all else that
            holds their arrays, such as a copy made with `nnx.clone`.
        **options: Any of those of `jmp_scaling.make_train_step` but `has_state` and `trainable`: an
            `nnx.Param` outside `wrt` is frozen. `batch_argnums` counts within `args`, and
            `param_specs` follows `nnx.state(model, optimizer.wrt)`.

    Returns:
        The step, which returns `StepMetrics`, and has `lower` and `trace` as a jitted function
        does.
    """
    check_callable(loss_fn)
    if "has_state" in options:
        raise TypeError("An NNX model holds its own state. Leave has_state out.")
    if "trainable" in options:
        raise TypeError("With NNX, the optimizer's wrt says what is trained. Leave trainable out.")
    given = Trainer.create(policy, **options)
    trainer = dataclasses.replace(
        given, has_aux=True, has_state=True, param_specs=unboxed(given.param_specs)
    )

    def update(model: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> StepMetrics:
        if any(map(is_coded, find_nodes(unboxed(nnx.state(model, optimizer.wrt)), Quantized))):
            raise TypeError(
                "A Quantized cannot be trained. Hold it in an nnx.Variable, or in an nnx.Param "
                "outside the optimizer's wrt."
            )
        others, call = take_objects((args, kwargs))
        check_order(unboxed(optimizer.opt_state))
        objects = (model, *others)

        def step(pure: Any, weights: PyTree, frozen: Frozen, model_state: PyTree) -> Any:
            opt_state, tx = unboxed(optimizer.opt_state), as_transformation(optimizer.tx)
            state = TrainState(optimizer.step[...], weights, opt_state, model_state)
            return trainer.step(pure, tx, state, frozen, *unwrap(call))

        state, metrics = as_function(step, loss_fn, objects, optimizer.wrt, given.has_aux)
        nnx.update(model, boxed(state.params, nnx.state(model, optimizer.wrt)))
        nnx.update(objects, state.model_state[0].streams, state.model_state[1])
        nnx.update(optimizer.opt_state, nnx.state(state.opt_state))
        optimizer.step[...] = state.step
        return metrics

    def apart(model: Any, optimizer: Any, arrays: Any, /, *args: Any, **kwargs: Any) -> StepMetrics:
        with holding(frozen_variables(model, optimizer.wrt), arrays):
            return update(model, optimizer, *args, **kwargs)

    donated = (0, 1) if as_flag(donate, "donate") else ()
    whole, without_frozen = (nnx.jit(f, donate_argnums=donated) for f in (update, apart))
    return _Step(whole, without_frozen, ScaleCheck(trainer.scale_config), bool(donated))


class _Step:
    def __init__(self, jitted: Any, apart: Any, scale_check: ScaleCheck, donates: bool) -> None:
        self._donates, self._unshared = donates, weakref.WeakValueDictionary[int, Any]()
        self._jitted, self._apart = jitted, apart
        self._scale_check, self._arguments = scale_check, Arguments()
        self.__name__ = "step"

    def __call__(
        self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        metrics = self._apply(self._run, model, optimizer, args, kwargs)
        self._scale_check.trust(optimizer.opt_state)
        return metrics

    def _run(self, model: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._donates and id(optimizer) not in self._unshared:
            # A new state may hold a parameter itself, or one array twice, which cannot be donated.
            for _, variable in nnx.to_flat_state(nnx.state(optimizer)):
                variable.set_raw_value(jax.tree.map(jnp.copy, variable.get_raw_value()))
            self._unshared[id(optimizer)] = optimizer
        if not (variables := frozen_variables(model, optimizer.wrt)):
            return self._jitted(model, optimizer, *args, **kwargs)
        # `nnx.jit` returns every variable that it is given, and so would copy the frozen ones.
        with holding(variables, [None] * len(variables)) as arrays:
            return self._apart(model, optimizer, arrays, *args, **kwargs)

    def lower(self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return self._apply(self._jitted.lower, model, optimizer, args, kwargs)

    def trace(self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return self._apply(self._jitted.trace, model, optimizer, args, kwargs)

    def _apply(self, fn: Any, model: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        _check_optimizer(optimizer)
        self._scale_check.check(optimizer.opt_state)
        others, call = take_objects((args, kwargs))

        def run(*wrapped: Any) -> Any:
            args, kwargs = put_objects(others, wrapped)
            return fn(model, optimizer, *args, **kwargs)

        return self._arguments.call(run, *call)


def _check_optimizer(optimizer: Any) -> None:
    fix = "Build it as nnx.Optimizer(model, jmp_scaling.mixed_precision(tx, policy), wrt=nnx.Param)"
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"The step needs an nnx.Optimizer, not a {type(optimizer).__name__}. {fix}."
        )
    is_outermost = isinstance(optimizer.opt_state, LossScalingState)
    if not (is_outermost or find_nodes(optimizer.opt_state, LossScaleState)):
        raise ValueError(f"This optimizer has no loss scaler. {fix}.")
