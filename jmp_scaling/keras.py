"""Mixed precision for Keras's own `fit`, `evaluate` and `predict`, on the JAX backend."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import autocast_with
from jmp_scaling._base.branch import select
from jmp_scaling._base.tree import PyTree, is_inexact_array
from jmp_scaling._policy import PolicyLike
from jmp_scaling._reports.explain import Explanation
from jmp_scaling._reports.explain import explain as _explain
from jmp_scaling._scale.config import LossScaleConfig

__all__ = ["autocast", "explain"]


def autocast(model: Any, policy: PolicyLike, **options: Any) -> None:
    """Makes a compiled Keras model run `fit`, `evaluate` and `predict` under `autocast`.

    Callbacks, metrics and `model.save` work as before. The saved file is a plain float32 model, so
    call this again after `load_model`.

    To skip a step that overflows, compile with `keras.optimizers.LossScaleOptimizer(optimizer)`.
    A policy with a dynamic loss scale requires that. The scale is then held within the policy's
    limits, and a skipped step also leaves batch norm's statistics as they were.

    Args:
        model: A `keras.Model`, after `compile`. Leave its own dtype policy at float32.
        policy: As for `jmp_scaling.autocast`.
        **options: Any of that function's options. `rules` match the variables' paths.
    """
    import keras  # Importing it fixes its backend, which is the user's to choose.

    if keras.backend.backend() != "jax":
        raise ValueError("This needs Keras's JAX backend. Set KERAS_BACKEND=jax before the import.")
    if not (isinstance(model, keras.Model) and model.compiled):
        raise TypeError(f"model must be a keras.Model on which compile was called, not {model!r}.")
    settings = Options.create(policy, **{"widen_params": True, **options})
    config, own = settings.scale_config, type(model)
    _scale_index(model, config)
    casts: list[object] = []

    cast = functools.partial(autocast_with, options=settings)

    def compute_loss_and_updates(*args: Any, **kwargs: Any) -> PyTree:
        casts.append(None)
        fn = functools.partial(own.compute_loss_and_updates, model)
        return _call_with_paths(model, cast, fn, *args, **kwargs)

    def predict_step(state: PyTree, data: PyTree) -> PyTree:
        fn = lambda weights, others, data: own.predict_step(model, (weights, others), data)
        return _call_with_paths(model, cast, fn, *state, data)

    def train_step(state: PyTree, data: PyTree) -> PyTree:
        casts.clear()
        index = _scale_index(model, config)  # The model may have been compiled again.
        logs, new_state = own.train_step(model, state, data)
        if not casts:
            raise TypeError(
                f"{own.__name__}.train_step does not call self.compute_loss_and_updates, so it "
                "would run in float32. Wrap its loss function in jmp_scaling.autocast instead."
            )
        return logs, new_state if index is None else _protected(new_state, state, index, config)

    model.compute_loss_and_updates = compute_loss_and_updates
    model.train_step, model.predict_step = train_step, predict_step
    model.train_function = model.test_function = model.predict_function = None


def explain(model: Any, policy: PolicyLike, **options: Any) -> Callable[..., Explanation]:
    """Like `jmp_scaling.explain`, for the loss that a built and compiled model's `fit` takes.

    Returns:
        A function of one batch, `x` and `y`.
    """

    def loss_fn(weights: PyTree, others: PyTree, x: PyTree, y: PyTree) -> PyTree:
        out, _ = model.stateless_call(weights, others, x, training=True)
        state = weights, others, model.metrics_variables
        return model.stateless_compute_loss(*state, x=x, y=y, y_pred=out)[0]

    def report(x: PyTree, y: PyTree = None) -> Explanation:
        groups = model.trainable_variables, model.non_trainable_variables
        weights, others = ([v.value for v in group] for group in groups)
        explained = functools.partial(_explain, policy=policy, **{"widen_params": True, **options})
        return _call_with_paths(model, explained, loss_fn, weights, others, x, y)

    return report


def _call_with_paths(
    model: Any,
    transform: Callable[..., Any],
    fn: Callable[..., PyTree],
    /,
    *args: PyTree,
    **kwargs: PyTree,
) -> PyTree:
    """Returns `transform(fn)(*args)`, with Keras's two lists of variables as dicts for `rules`."""
    paths = _paths(model.trainable_variables), _paths(model.non_trainable_variables)

    def with_lists(weights: PyTree, others: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        lists = ([d[k] for k in keys] for keys, d in zip(paths, (weights, others), strict=True))
        return fn(*lists, *args, **kwargs)

    dicts = (dict(zip(keys, x, strict=True)) for keys, x in zip(paths, args[:2], strict=True))
    return transform(with_lists)(*dicts, *args[2:], **kwargs)


def _paths(variables: list[Any]) -> list[str]:
    """Returns the variables' paths, with its index before any that is not unique."""
    counts = collections.Counter(v.path for v in variables)
    return [v.path if counts[v.path] == 1 else f"{i}/{v.path}" for i, v in enumerate(variables)]


def _scale_index(model: Any, config: LossScaleConfig) -> int | None:
    """Returns the loss scale's place among the optimizer's variables, if it has been built."""
    if hasattr(model.optimizer, "inner_optimizer"):
        names = [variable.name for variable in model.optimizer.variables]
        return names.index("dynamic_scale") if "dynamic_scale" in names else None
    if config.enabled and config.dynamic:
        raise ValueError(
            "This policy needs a loss scale, or small gradients are lost. Compile the model with "
            "optimizer=keras.optimizers.LossScaleOptimizer(optimizer)."
        )
    return None


def _protected(new: PyTree, old: PyTree, index: int, config: LossScaleConfig) -> PyTree:
    """Returns the new state with its scale within limits, and the old statistics after a skip."""
    weights, others, slots, metrics = new
    was_skipped = slots[index] < old[2][index]
    # Seeds are integers, and move on.
    others = [
        select(was_skipped, a, b) if is_inexact_array(a) else b
        for a, b in zip(old[1], others, strict=True)
    ]
    # Keras's scale has no floor, and at 0 it would make every weight NaN.
    limits = (config.min_scale, config.max_scale) if config.dynamic else (1, 1)
    scale = jnp.clip(slots[index], *(limits if config.enabled else (1, 1)))
    return weights, others, [*slots[:index], scale, *slots[index + 1 :]], metrics
