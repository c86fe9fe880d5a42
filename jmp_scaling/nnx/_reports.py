"""Diagnosing and tuning an NNX model through the core functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jmp_scaling._base.tree import PyTree
from jmp_scaling._diagnosis.diagnose import diagnose as _diagnose
from jmp_scaling._diagnosis.report import Diagnosis
from jmp_scaling._policy import PolicyLike
from jmp_scaling._train.frozen import Frozen
from jmp_scaling._tuning.report import Tuning
from jmp_scaling._tuning.tune import tune as _tune
from jmp_scaling.nnx._functional import as_function
from jmp_scaling.nnx._graph import take_objects


def diagnose(
    fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    loss_scale: float = 1.0,
    wrt: Any = nnx.Param,
    **options: Any,
) -> Callable[..., Diagnosis]:
    """`jmp_scaling.diagnose`, seeing a model as the train step does.

    The core function takes a module as a plain pytree, which unties shared parameters and
    differentiates every floating variable.

    Args:
        fn: `fn(model, *args)`, which returns the loss, or a tuple that starts with it.
        policy: As for `jmp_scaling.diagnose`.
        loss_scale: As for `jmp_scaling.diagnose`.
        wrt: The variables to differentiate, as for `nnx.Optimizer`.
        **options: Any of those of `jmp_scaling.diagnose`.
    """
    with_options = lambda fn, **more: _diagnose(
        fn, policy, loss_scale=loss_scale, **more, **options
    )
    return _measuring(with_options, fn, wrt)


def tune(
    fn: Callable[..., Any],
    candidates: Sequence[PolicyLike],
    *,
    max_error: float,
    wrt: Any = nnx.Param,
    **options: Any,
) -> Callable[..., Tuning]:
    """`jmp_scaling.tune`, seeing a model as the train step does. See `diagnose` for `wrt`."""
    with_options = lambda fn, **more: _tune(fn, candidates, max_error=max_error, **more, **options)
    return _measuring(with_options, fn, wrt, whole=options.get("by") == "outputs")


def _measuring(
    make: Callable[..., Any], fn: Callable[..., Any], wrt: Any, whole: bool = False
) -> Callable[..., Any]:
    """`make(pure, trainable=...)` as a function of a model, where `pure` is `fn` on its arrays.

    Of a tuple that `fn` returns, only the first item counts unless it is wanted `whole`.
    """
    make(fn)  # Checks the options now.

    def loss_alone(*args: Any, **kwargs: Any) -> Any:
        out = fn(*args, **kwargs)
        return out[0] if isinstance(out, tuple) and not whole else out

    def measured(model: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        others, (args, kwargs) = take_objects((args, kwargs))

        def run(pure: Any, weights: PyTree, frozen: Frozen, model_state: PyTree) -> Any:
            flags = [i not in frozen.leaves for i in range(frozen.treedef.num_leaves)]
            without_state = functools.wraps(pure)(lambda *xs, **named: pure(*xs, **named)[0])
            measure = make(without_state, trainable=frozen.treedef.unflatten(flags))
            return measure(frozen.merged(weights), model_state, *args, **kwargs)

        return as_function(run, loss_alone, (model, *others), wrt, has_aux=False)

    return measured
