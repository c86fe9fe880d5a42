"""Evaluating a jaxpr according to a plan, and deciding what its backward pass keeps.

Left alone, that pass would keep the float32 values between the matmuls. Instead those stretches go
under a checkpoint, which keeps the matmuls' narrow operands and results and redoes the cheap work.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.rewrites import Plan, Rewrite, Subgraph
from jmp_scaling._graph.remat import checkpoint
from jmp_scaling._jax import calls, sources, traits, versions
from jmp_scaling._jax.evaluate import Values, variables
from jmp_scaling._jax.types import Jaxpr
from jmp_scaling._jax.versions import opened

Keep: TypeAlias = Callable[..., bool] | None  # A checkpoint policy, or None for no checkpoints.


class _Task(NamedTuple):
    position: int
    region: Subgraph
    step: Rewrite | None  # None runs the equation as written.


def what_to_keep(options: Options) -> Keep:
    if not versions.checkpoint_policies_see_primitives():
        return None
    return _keep_results if options.recompute else _keep_operands_and_results


def _keep_results(primitive: Any, *avals: Any, **params: Any) -> bool:
    return not (traits.is_cheap(primitive, avals, params) or traits.is_checkpoint_name(primitive))


def _keep_operands_and_results(primitive: Any, *avals: Any, **params: Any) -> bool:
    return traits.is_narrowing(primitive, avals, params) or not traits.is_cheap(
        primitive, avals, params
    )


def run(jaxpr: Jaxpr, plan: Plan, keep: Keep, *args: Any) -> list[Any]:
    """The results of `jaxpr` on `args`, with the steps of `plan` in place of their equations."""
    tasks = _schedule(jaxpr, plan)
    values = Values.of(jaxpr, args, [task.region for task in tasks])

    def can_checkpoint(task: _Task) -> bool:
        if task.step is not None and not task.step.can_checkpoint:
            return False
        return keep is not None and all(map(traits.can_checkpoint, task.region.eqns))

    for eligible, group in itertools.groupby(tasks, can_checkpoint):
        stretch = list(group)
        if keep is not None and eligible and any(task.step for task in stretch):
            _run_checkpointed(stretch, values, keep)
        else:
            _run_stretch(stretch, values, checkpoints=keep is not None)
    return values.read(opened(jaxpr).outvars)


def _schedule(jaxpr: Jaxpr, plan: Plan) -> list[_Task]:
    """The steps, and the equations that no step replaces, in order."""
    body = opened(jaxpr)
    last = {placed.indices[-1]: placed for placed in plan}
    replaced = {index for placed in plan for index in placed.indices}
    borrowed = {index for placed in plan for index in placed.borrowed}
    needed, found = set(variables(body.outvars)), []
    for index in reversed(range(len(body.eqns))):
        is_spare = index in borrowed and needed.isdisjoint(body.eqns[index].outvars)
        if index in last or not (index in replaced or is_spare):
            indices, step, also = last.get(index, ((index,), None, ()))
            found.append((region := Subgraph.of(jaxpr, indices, needed, also), step))
            needed.update(variables(region.invars))
    return [_Task(i, *pair) for i, pair in enumerate(reversed(found))]


def _run_stretch(stretch: list[_Task], values: Values, checkpoints: bool) -> None:
    for position, region, step in stretch:
        if step is None:
            apply: Any = functools.partial(calls.bind, region.eqn)
        else:
            apply = functools.partial(
                step.apply_with_checkpoints if checkpoints else step.apply, region
            )
        with sources.context_of(region.eqn):
            values.advance(position, region.invars, region.outvars, apply)


def _run_checkpointed(stretch: list[_Task], values: Values, keep: Callable[..., bool]) -> None:
    end, regions = stretch[-1].position, [task.region for task in stretch]
    used = dict.fromkeys(v for region in regions for v in variables(region.invars))
    inputs = [v for v in used if v in values.values]
    outputs = [v for region in regions for v in region.outvars if values.last_use.get(v, -1) > end]

    def autocast(*args: Any) -> list[Any]:  # Profiles show this name.
        inner = Values(dict(zip(inputs, args, strict=True)), values.last_use)
        _run_stretch(stretch, inner, checkpoints=False)
        return inner.read(outputs)

    weights = {shape for _, r, step in stretch if step for shape in step.shared_shapes(r)}
    values.advance(end, inputs, outputs, lambda args: checkpoint(autocast, args, keep, weights))
