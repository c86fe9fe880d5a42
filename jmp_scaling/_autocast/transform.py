"""`autocast` itself."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jmp_scaling._autocast import jaxprs, residuals
from jmp_scaling._autocast.choice import Chooser, Rules
from jmp_scaling._autocast.rewrite import run
from jmp_scaling._autocast.scopes import SETTLED
from jmp_scaling._autocast.sites import Origin
from jmp_scaling._autocast.survey import Plan, Survey
from jmp_scaling._autocast.tracing import Traced, input_paths, trace
from jmp_scaling._policy import PolicyLike
from jmp_scaling._scale.config import as_flag

P = ParamSpec("P")
R = TypeVar("R")


def autocast(
    fn: Callable[P, R],
    policy: PolicyLike,
    *,
    rules: Rules | None = None,
    recompute: bool = False,
    enabled: bool = True,
) -> Callable[P, R]:
    """`fn` with its matmuls and convolutions in the policy's compute type.

    Everything else stays as written, so norms, masks and losses keep their float32. `fn` is traced,
    as under `jit`, so it cannot branch on the values of its array arguments. Its other arguments
    reach it as they are.

    Args:
        fn: Any JAX function.
        policy: Anything that `get_policy` takes. Only its compute type and FP8 recipe are read.
        rules: Policies by regular expression. Each is searched in a matmul's named scope and in
            the paths of the parameters that feed it, and the first to match wins. The rule "#3"
            means the matmul that `explain` numbers 3. A rule that matches nothing is an error.
        recompute: Saves memory in the backward pass by recomputing the matmuls' operands, at the
            cost of more memory traffic. No matmul is computed twice either way.
        enabled: False leaves `fn` as written, also inside another `autocast`.

    Returns:
        A function with the same arguments, whose results have the same dtypes.

    Examples:
        >>> x = jnp.full((1, 2), 1 + 2**-12)
        >>> print(js.autocast(jnp.matmul, "mixed_float16")(x, jnp.ones((2, 1))))
        [[2.]]
    """
    return autocast_with(fn, Chooser.create(policy, rules), recompute, enabled)


def autocast_with(
    fn: Callable[P, R], chooser: Chooser, recompute: bool, enabled: bool = True
) -> Callable[P, R]:
    check_callable(fn)
    enabled, recompute = as_flag(enabled, "enabled"), as_flag(recompute, "recompute")
    keep = residuals.keep_results if recompute else residuals.keep_operands_and_results

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if not enabled:
            with jax.named_scope(SETTLED):
                return fn(*args, **kwargs)
        traced = trace(fn, args, kwargs)
        survey, plan = survey_call(chooser, fn, args, kwargs, traced)
        _warn_if_useless(survey, chooser)
        inputs = [*traced.jaxpr.consts, *traced.inputs]
        differentiable = any(isinstance(x, jax.core.Tracer) for x in inputs)
        differentiable &= jaxprs.checkpoints_follow_policies()
        with jax.named_scope(SETTLED):
            outputs = run(traced.jaxpr, plan, keep if differentiable else None, *traced.inputs)
        return traced.rebuild(outputs)

    return wrapped


def survey_call(
    chooser: Chooser,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    traced: Traced,
) -> tuple[Survey, Plan]:
    """Plans a traced call, and checks that every rule has a use."""
    survey = Survey(chooser)
    plan = survey.plan(traced.jaxpr, input_origins(fn, args, kwargs, traced))
    chooser.check_rules([site for site, _ in survey.matmuls])
    return survey, plan


def input_origins(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], traced: Traced
) -> list[Origin]:
    return [(path,) if path else () for path in input_paths(fn, args, kwargs, traced)]


def check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function, not {fn!r}.")


def _warn_if_useless(survey: Survey, chooser: Chooser) -> None:
    if not all(choice.missed for _, choice in survey.matmuls):
        return
    reasons = [choice.reason for _, choice in survey.matmuls]
    if jnp.dtype(chooser.policy.compute_dtype).itemsize < 4:
        hiding = [
            e for e, scope in survey.closed if jaxprs.contains_matmul(e) and not scope.settled
        ]
        reasons += [f"inside {eqn.primitive.name}" for eqn in hiding]
    if reasons:
        why = "; ".join(sorted(set(reasons)))
        setting = jax.config.values["jax_default_matmul_precision"]
        if setting is not None and "asks for precision" in why:
            why += (
                f"; jax_default_matmul_precision is {setting!r}, which makes every matmul ask for "
                "it. Unset it, or call the function under jax.default_matmul_precision(None)"
            )
        warnings.warn(
            f"autocast could lower none of this function's matmuls ({why}). "
            "explain(fn, policy)(*args) lists them.",
            stacklevel=3,
        )
