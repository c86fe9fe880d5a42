"""Evaluating a jaxpr according to a plan."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array

from jmp_scaling._base.blame import blaming
from jmp_scaling._graph.graph import graph_of
from jmp_scaling._jax import calls, evaluate, sources
from jmp_scaling._jax.evaluate import Segment, variables
from jmp_scaling._jax.types import Atom, Jaxpr
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.interface import Plan, Rewrite, Subgraph
from jmp_scaling._rewrites.memory import rematerialization
from jmp_scaling._rewrites.memory.rematerialization import SavePolicy


@dataclasses.dataclass(frozen=True)
class _Task(Subgraph):
    """A subgraph with its rewrite, or with None a single equation that runs as written."""

    rewrite: Rewrite | None = None
    names: tuple[str, ...] = ()

    @property
    def can_checkpoint(self) -> bool:
        allows = self.rewrite is None or self.rewrite.can_checkpoint
        return allows and all(map(rematerialization.can_checkpoint, self.eqns))

    def run(self, args: Sequence[Array], with_checkpoints: bool = False) -> Sequence[Array]:
        with sources.context_of(self.eqn), blaming(*self.names):
            if self.rewrite is None:
                return calls.bind(self.eqn, args)
            apply = self.rewrite.apply_with_checkpoints if with_checkpoints else self.rewrite.apply
            return apply(self, args)


def _run_checkpointed(
    segment: Segment[_Task], args: Sequence[Array], saves: SavePolicy
) -> Sequence[Array]:
    tasks = segment.operations

    def autocast(*args: Array) -> list[Array]:  # Profiles show this name.
        known = dict(zip(segment.invars, args, strict=True))
        return evaluate.run(tasks, known, segment.outvars, _Task.run)

    shared = (x.rewrite.shapes_shared_with_backward(x) for x in tasks if x.rewrite)
    with blaming("rematerialization"):
        return rematerialization.checkpoint(autocast, args, saves, set().union(*shared))


def run(jaxpr: Jaxpr, plan: Plan, saves: SavePolicy | None, *args: Array) -> list[Array]:
    """Evaluates a jaxpr with a plan's rewrites. With `saves`, it also adds our checkpoints."""

    def apply(item: _Task | Segment[_Task], operands: list[Array]) -> Sequence[Array]:
        if isinstance(item, _Task):
            return item.run(operands, with_checkpoints=saves is not None)
        assert saves is not None
        return _run_checkpointed(item, operands, saves)

    tasks, outputs = _schedule(jaxpr, plan), opened(jaxpr).outvars
    work: Sequence[_Task | Segment[_Task]] = list(_in_segments(tasks, outputs)) if saves else tasks
    return evaluate.run(work, evaluate.inputs_of(jaxpr, args), outputs, apply)


def _schedule(jaxpr: Jaxpr, plan: Plan) -> list[_Task]:
    """Returns the rewrites, and the equations that no rewrite replaces, in order."""
    graph = graph_of(jaxpr)
    ending_at = {match.indices[-1]: match for match in plan}
    replaced = {index for match in plan for index in match.indices}
    inlined = {index for match in plan for index in match.inlined}
    needed, tasks = set(variables(opened(jaxpr).outvars)), []
    for index, eqn in reversed(list(enumerate(graph.eqns))):
        if match := ending_at.get(index):
            task = _Task.of_match(graph, match, needed)
            tasks.append(dataclasses.replace(task, rewrite=match.rewrite, names=match.names))
        elif index in replaced or (index in inlined and needed.isdisjoint(eqn.outvars)):
            continue
        else:
            tasks.append(_Task.of_equation(eqn))
        needed.update(variables(tasks[-1].invars))
    return tasks[::-1]


def _in_segments(tasks: list[_Task], outputs: Sequence[Atom]) -> Iterator[_Task | Segment[_Task]]:
    """Joins each run of tasks that can be checkpointed into a segment, if it has a rewrite."""
    for item in evaluate.with_segments(tasks, outputs, lambda task: task.can_checkpoint):
        if isinstance(item, Segment) and not any(task.rewrite for task in item.operations):
            yield from item.operations
        else:
            yield item
