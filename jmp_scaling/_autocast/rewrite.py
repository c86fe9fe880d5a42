"""Evaluating a jaxpr according to a plan.

No value changes its type, so each call, loop and branch is bound again with a rewritten body and
with its other parameters untouched.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp

from jmp_scaling._autocast import cache, jaxprs, residuals
from jmp_scaling._autocast.checkpoint import checkpoint
from jmp_scaling._autocast.evaluate import Values, variables
from jmp_scaling._autocast.jaxprs import Eqn, Jaxpr
from jmp_scaling._autocast.lowering import HalfMatmul
from jmp_scaling._autocast.survey import Call, Plan, RuleContext, Survey
from jmp_scaling._autocast.tracing import is_input, trace

Keep: TypeAlias = Callable[..., bool] | None  # A checkpoint policy, or None for no checkpoints.


def run(jaxpr: Jaxpr, plan: Plan, keep: Keep, *args: Any) -> list[Any]:
    """The results of `jaxpr` on `args`, with the steps of `plan` in place of their equations."""
    body, values = jaxprs.opened(jaxpr), Values.of(jaxpr, args)
    steps = dict(plan)
    if keep is residuals.keep_operands_and_results:
        steps |= dict.fromkeys(residuals.running_sums(body.eqns, steps), residuals.kept_sum)
    if keep is not None:
        steps |= _softmax_steps(body, steps)

    def can_checkpoint(index: int) -> bool:
        return keep is not None and residuals.can_checkpoint(body.eqns[index])

    for eligible, group in itertools.groupby(range(len(body.eqns)), can_checkpoint):
        stretch = [(index, body.eqns[index], steps.get(index)) for index in group]
        if eligible and any(step for _, _, step in stretch):
            _run_checkpointed(stretch, values, keep)
        else:
            _run_stretch(stretch, values, keep)
    return values.read(body.outvars)


def _run_stretch(stretch: list[tuple[int, Eqn, Any]], values: Values, keep: Keep) -> None:
    for index, eqn, step in stretch:
        action = functools.partial(_call, step, keep) if isinstance(step, Call) else step
        with jaxprs.context_of(eqn):
            apply = functools.partial(action or jaxprs.bind, eqn)
            values.advance(index, eqn.invars, eqn.outvars, apply)


def _run_checkpointed(stretch: list[tuple[int, Eqn, Any]], values: Values, keep: Any) -> None:
    end = stretch[-1][0]
    used = dict.fromkeys(v for _, eqn, _ in stretch for v in variables(eqn.invars))
    inputs = [v for v in used if v in values.values]
    outputs = [v for _, eqn, _ in stretch for v in eqn.outvars if values.last_use.get(v, -1) > end]

    def autocast(*args: Any) -> list[Any]:
        inner = Values(dict(zip(inputs, args, strict=True)), values.last_use)
        _run_stretch(stretch, inner, None)
        return inner.read(outputs)

    weights = {
        eqn.invars[side].aval.shape
        for _, eqn, step in stretch
        for side in getattr(step, "weights", ())
    }
    values.advance(end, inputs, outputs, lambda args: checkpoint(autocast, args, keep, weights))


def _softmax_steps(body: Any, steps: dict[int, Any]) -> dict[int, Any]:
    """Steps for the softmaxes whose results go only to 16-bit matmuls of one dtype."""
    made_at = {eqn.outvars[0]: i for i, eqn in enumerate(body.eqns) if residuals.is_softmax(eqn)}
    wanted: dict[Any, set[Any]] = {v: set() for v in made_at if v not in variables(body.outvars)}
    for index, eqn in enumerate(body.eqns):
        for v in filter(wanted.__contains__, variables(eqn.invars)):
            step = steps.get(index)
            wanted[v].add(step.dtype.name if isinstance(step, HalfMatmul) else None)
    return {
        made_at[v]: residuals.narrow_softmax(jnp.dtype(*dtypes))
        for v, dtypes in wanted.items()
        if len(dtypes) == 1 and None not in dtypes
    }


def _call(call: Call, keep: Keep, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
    name = eqn.primitive.name
    bodies = [body.jaxpr for body in jaxprs.bodies(eqn)]
    if call.rules is not None:
        primal = functools.partial(run, *bodies, *call.plans, None)
        return jaxprs.bind_with_rules(eqn, args, primal, functools.partial(_rule, call.rules))
    if jaxprs.is_high_level(eqn):
        body = functools.partial(run, *bodies, *call.plans, None)
        return jaxprs.bind_high_level_checkpoint(eqn, args, body)
    if name in ("remat2", "while"):  # The user has said what to keep, or there is no backward pass.
        keep = None

    def remake(jaxpr: Jaxpr, plan: Plan) -> Jaxpr:
        def make() -> Jaxpr:
            return jaxprs.retrace(lambda *xs: run(jaxpr, plan, keep, *xs), jaxpr)

        return cache.rewritten(jaxpr, (plan, keep), make)

    if name == "shard_map":
        return jaxprs.bind_shard_map(eqn, args, lambda: remake(bodies[0], call.plans[0]))
    return jaxprs.bind(eqn, args, jaxprs.with_bodies(eqn, list(map(remake, bodies, call.plans))))


def _rule(
    context: RuleContext, rule: Callable[..., Any], positions: list[int] | None, *args: Any
) -> Any:
    """Calls a custom derivative rule with its matmuls lowered."""
    traced = trace(rule, args, {})
    pairs = zip(positions, args, strict=True) if positions else ()
    origins = [context.origins[i] for i, x in pairs if is_input(x)]
    place = context.place if positions else context.place._replace(in_backward_rule=True)
    plan = Survey(context.choose).plan(traced.jaxpr, origins, place)
    return traced.rebuild(run(traced.jaxpr, plan, None, *traced.inputs))
