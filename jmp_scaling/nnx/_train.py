"""The train step for NNX.

Under `nnx.jit` it splits the model and the optimizer into a `TrainState`, runs the core
`Trainer.step`, and writes the results back to the objects.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmp_scaling._base.checks import as_flag, check_callable
from jmp_scaling._base.quantized import Quantized
from jmp_scaling._base.tree import PyTree, T, find_nodes
from jmp_scaling._optax.inner import as_transformation
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._optax.state_checks import check_order
from jmp_scaling._policy import PolicyLike
from jmp_scaling._scale.state import LossScaleState
from jmp_scaling._train.arguments import Arguments, unwrap
from jmp_scaling._train.frozen import Frozen, is_stored_quantized
from jmp_scaling._train.jit import RestoreCheck, SplitStage
from jmp_scaling._train.splitting.batch import Call
from jmp_scaling._train.trainer import StepMetrics, Trainer, TrainState
from jmp_scaling.nnx._functional import call_with_pure_loss, frozen_variables, temporary_values
from jmp_scaling.nnx._graph import boxed, put_objects, take_objects, unboxed


def make_train_step(
    loss_fn: Callable[..., PyTree], policy: PolicyLike, *, donate: bool = False, **options: Any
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
        **options: Any option of `jmp_scaling.make_train_step` but `has_state` and `trainable`: an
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

    def update(
        model: nnx.Module, optimizer: nnx.Optimizer, /, *args: PyTree, **kwargs: PyTree
    ) -> StepMetrics:
        trained = nnx.state(model, optimizer.wrt)
        if any(map(is_stored_quantized, find_nodes(unboxed(trained), Quantized))):
            raise TypeError(
                "A Quantized cannot be trained. Hold it in an nnx.Variable, or in an nnx.Param "
                "outside the optimizer's wrt."
            )
        others, call = take_objects((args, kwargs))
        check_order(unboxed(optimizer.opt_state))
        objects = (model, *others)

        def step(
            pure: Callable[..., PyTree], weights: PyTree, frozen: Frozen, model_state: PyTree
        ) -> tuple[TrainState, StepMetrics]:
            opt_state, tx = unboxed(optimizer.opt_state), as_transformation(optimizer.tx)
            state = TrainState(optimizer.step[...], weights, opt_state, model_state)
            return trainer.step(pure, tx, state, frozen, *unwrap(call))

        state, metrics = call_with_pure_loss(step, loss_fn, objects, optimizer.wrt, given.has_aux)
        nnx.update(model, boxed(state.params, nnx.state(model, optimizer.wrt)))
        nnx.update(objects, state.model_state[0].streams, state.model_state[1])
        nnx.update(optimizer.opt_state, nnx.state(state.opt_state))
        optimizer.step[...] = state.step
        return metrics

    def split_update(
        model: nnx.Module, optimizer: nnx.Optimizer, frozen: PyTree, /, *args: Any, **kwargs: Any
    ) -> StepMetrics:
        """Runs `update` on a model whose frozen variables are passed separately."""
        with temporary_values(frozen_variables(model, optimizer.wrt), frozen):
            return update(model, optimizer, *args, **kwargs)

    donated = (0, 1) if as_flag(donate, "donate") else ()
    jitted, split_jitted = (nnx.jit(f, donate_argnums=donated) for f in (update, split_update))
    return _Step(jitted, split_jitted, bool(donated))


class _Step:
    """The jitted step, with the checks that must run outside `jit` at every call."""

    def __init__(self, jitted: Any, split_update: Any, donates: bool) -> None:
        self._donates, self._copied = donates, weakref.WeakValueDictionary[int, nnx.Optimizer]()
        self._jitted, self._split_update = jitted, split_update
        self._arguments = Arguments()
        self.__name__ = "step"
        self._restored = RestoreCheck()

    def __call__(
        self, model: nnx.Module, optimizer: nnx.Optimizer, *args: PyTree, **kwargs: PyTree
    ) -> StepMetrics:
        metrics = self._call(self._run, model, optimizer, (args, kwargs))
        self._restored.trust(optimizer.step.get_raw_value())
        return metrics

    def _run(
        self, model: nnx.Module, optimizer: nnx.Optimizer, /, *args: PyTree, **kwargs: PyTree
    ) -> StepMetrics:
        self._restored.check(optimizer.step.get_raw_value(), model, optimizer.opt_state)
        if self._donates and id(optimizer) not in self._copied:
            # A new optimizer state may share a buffer with a parameter, or hold one buffer twice.
            # Such a buffer cannot be donated, so copy the state once.
            for _, variable in nnx.to_flat_state(nnx.state(optimizer)):
                variable.set_raw_value(jax.tree.map(jnp.copy, variable.get_raw_value()))
            self._copied[id(optimizer)] = optimizer
        if not (variables := frozen_variables(model, optimizer.wrt)):
            return self._jitted(model, optimizer, *args, **kwargs)
        return _call_split(self._split_update, variables, model, optimizer, *args, **kwargs)

    def lower(self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **kwargs: Any) -> Any:
        _check_optimizer(optimizer)
        if not frozen_variables(model, optimizer.wrt):
            return self._call(self._jitted.lower, model, optimizer, (args, kwargs))
        lowered = self._run_split(self._split_update.lower, model, optimizer, *args, **kwargs)
        return SplitStage(lowered, self._run_split)

    def _run_split(
        self,
        fn: Callable[..., T],
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        /,
        *args: PyTree,
        **kwargs: PyTree,
    ) -> T:
        split = functools.partial(_call_split, fn, frozen_variables(model, optimizer.wrt))
        return self._call(split, model, optimizer, (args, kwargs))

    def trace(self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._jitted.trace, model, optimizer, (args, kwargs))

    def _call(
        self, fn: Callable[..., T], model: nnx.Module, optimizer: nnx.Optimizer, call: Call
    ) -> T:
        """Calls `fn` with every argument that `jit` cannot trace made static."""
        _check_optimizer(optimizer)
        others, call = take_objects(call)

        def run(*wrapped: PyTree) -> T:
            args, kwargs = put_objects(others, wrapped)
            return fn(model, optimizer, *args, **kwargs)

        return self._arguments.call(run, *call)


def _call_split(
    fn: Callable[..., T],
    frozen: list[nnx.Variable],
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    /,
    *args: PyTree,
    **kwargs: PyTree,
) -> T:
    """Calls `fn` with the arguments of `split_update`."""
    # `nnx.jit` returns every variable that it is given, and so would copy or donate frozen ones.
    with temporary_values(frozen, [None] * len(frozen)) as arrays:
        return fn(model, optimizer, arrays, *args, **kwargs)


def _check_optimizer(optimizer: object) -> None:
    fix = "Build it as nnx.Optimizer(model, jmp_scaling.mixed_precision(tx, policy), wrt=nnx.Param)"
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"The step needs an nnx.Optimizer, not a {type(optimizer).__name__}. {fix}."
        )
    is_outermost = isinstance(optimizer.opt_state, LossScalingState)
    if not (is_outermost or find_nodes(optimizer.opt_state, LossScaleState)):
        raise ValueError(f"This optimizer has no loss scaler. {fix}.")
