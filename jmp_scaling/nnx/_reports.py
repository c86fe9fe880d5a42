"""`explain`, `diagnose` and `tune` for NNX models, which are given a pure form of the loss."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx
from flax.nnx.filterlib import Filter

from jmp_scaling._base.tree import PyTree, T
from jmp_scaling._diagnosis.diagnose import diagnose as _diagnose
from jmp_scaling._diagnosis.report import Diagnosis
from jmp_scaling._policy import PolicyLike
from jmp_scaling._reports.explain import Explanation
from jmp_scaling._reports.explain import explain as _explain
from jmp_scaling._train.frozen import Frozen
from jmp_scaling._tuning.report import Tuning
from jmp_scaling._tuning.tune import tune as _tune
from jmp_scaling.nnx._functional import call_with_pure_loss
from jmp_scaling.nnx._graph import take_objects


def explain(
    fn: Callable[..., PyTree], policy: PolicyLike, *, wrt: Filter = nnx.Param, **options: Any
) -> Callable[..., Explanation]:
    """Like `jmp_scaling.explain`, but splits the model as the NNX train step does.

    `fn(model, *args)` may change the model's state, which stays as it is. `wrt` selects the
    variables to differentiate, as for `nnx.Optimizer`.
    """
    return _for_nnx(_explain, fn, wrt, dict(options, policy=policy), all_outputs=True)


def diagnose(
    fn: Callable[..., PyTree],
    policy: PolicyLike,
    *,
    loss_scale: float = 1.0,
    wrt: Filter = nnx.Param,
    **options: Any,
) -> Callable[..., Diagnosis]:
    """Like `jmp_scaling.diagnose`, but splits the model as the NNX train step does.

    The core function takes a module as a plain pytree, which unties shared parameters and
    differentiates every floating variable.

    Args:
        fn: `fn(model, *args)`, which returns the loss, or a tuple that starts with it.
        policy: As for `jmp_scaling.diagnose`.
        loss_scale: As for `jmp_scaling.diagnose`.
        wrt: The variables to differentiate, as for `nnx.Optimizer`.
        **options: Any option of `jmp_scaling.diagnose`.
    """
    return _for_nnx(_diagnose, fn, wrt, dict(options, policy=policy, loss_scale=loss_scale))


def tune(
    fn: Callable[..., PyTree],
    candidates: Sequence[PolicyLike],
    *,
    max_error: float,
    wrt: Filter = nnx.Param,
    **options: Any,
) -> Callable[..., Tuning]:
    """Like `jmp_scaling.tune`, but splits the model as the NNX train step does.

    `wrt` selects the variables to differentiate, as for `nnx.Optimizer`.
    """
    options |= {"candidates": candidates, "max_error": max_error}
    return _for_nnx(_tune, fn, wrt, options, all_outputs=options.get("by") == "outputs")


def _for_nnx(
    core: Callable[..., Callable[..., T]],
    fn: Callable[..., PyTree],
    wrt: Filter,
    options: dict[str, Any],
    all_outputs: bool = False,
) -> Callable[..., T]:
    """Returns `core(fn, **options)` as a function of an NNX model, where `core` makes a report.

    If `fn` returns a tuple, only its first item is measured, unless `all_outputs` is set.
    """
    core(fn, **options)  # Checks the options now.

    def loss_alone(*args: PyTree, **kwargs: PyTree) -> PyTree:
        out = fn(*args, **kwargs)
        return out[0] if isinstance(out, tuple) and not all_outputs else out

    def report(model: nnx.Module, /, *args: PyTree, **kwargs: PyTree) -> T:
        others, (args, kwargs) = take_objects((args, kwargs))

        def run(pure: Any, weights: PyTree, frozen: Frozen, model_state: PyTree) -> T:
            flags = [i not in frozen.leaves for i in range(frozen.treedef.num_leaves)]
            without_state = functools.wraps(pure)(lambda *xs, **named: pure(*xs, **named)[0])
            measure = core(without_state, trainable=frozen.treedef.unflatten(flags), **options)
            return measure(frozen.merged(weights), model_state, *args, **kwargs)

        return call_with_pure_loss(run, loss_alone, (model, *others), wrt, has_aux=False)

    return report
