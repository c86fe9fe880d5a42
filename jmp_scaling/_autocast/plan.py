"""Turning a survey into a plan: a choice for each matmul, and then the patterns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jmp_scaling._autocast import interpreter, patterns
from jmp_scaling._autocast.cast_inputs import computing_in
from jmp_scaling._autocast.choice import Choice, Groups, choose
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Plan, Rewrite, Subgraph
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import cache, calls, versions
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.trace import is_input, trace
from jmp_scaling._jax.types import Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened
from jmp_scaling._roles.analysis import Analysis, CallSite, RuleSite, survey
from jmp_scaling._roles.matmul import Matmul

# Gives the step that is to run for a matmul, in place of the one that was chosen for it.
Watch: TypeAlias = Callable[[Matmul, Rewrite | None], Rewrite | None]


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes the plans that training, `explain` and `diagnose` all use.

    Attributes:
        options: Those of `autocast`.
        groups: Those of the whole function's matmuls.
        watch: Lets `diagnose` put its marks on each matmul.
    """

    options: Options
    groups: Groups
    watch: Watch | None = None

    def choose(self, site: Matmul) -> Choice:
        return choose(site, self.options, self.groups)

    def plan(self, found: Analysis, saves_memory: bool = True) -> Plan:
        """The plan for a jaxpr. With `saves_memory`, we decide what its backward pass keeps."""
        if not any(isinstance(item, Matmul | CallSite) for item in found.found.values()):
            return ()
        return patterns.apply(self.context(found, saves_memory))

    def context(self, found: Analysis, saves_memory: bool = True) -> Context:
        """What the patterns are given."""
        chosen, steps = {}, {}
        for index, item in found.found.items():
            step: Rewrite | None = None
            if isinstance(item, Matmul):
                step = chosen[index] = self.choose(item).step
                step = self.watch(item, step) if self.watch else step
            elif isinstance(item, CallSite):
                step = self._call(item, op(opened(found.jaxpr).eqns[index]), saves_memory)
            if step is not None:
                steps[index] = step
        options = self.options
        if self.watch or not options.enabled:  # A watched matmul stays whole and in view.
            options = dataclasses.replace(options, attention="plain", logits="whole")
        return Context(found, options, chosen, steps, saves_memory)

    def _call(self, call: CallSite, kind: str, saves_memory: bool) -> "Call | None":
        # In a checkpoint or a custom rule the user has said what to keep. A while loop has no
        # backward pass.
        inside = saves_memory and call.rules is None and kind not in (Op.CHECKPOINT, Op.WHILE)
        plans = tuple(self.plan(body, inside) for body in call.bodies)
        if call.rules is not None:
            return CallWithRules(plans, None, self, call.rules)
        keep = interpreter.what_to_keep(self.options) if inside else None
        return Call(plans, keep) if any(plans) else None


@dataclasses.dataclass(frozen=True)
class Call(Rewrite):
    """Binds a call, a loop or a branch again, with a plan for each body.

    No value changes its type, so all its other parameters stay as they are.

    Attributes:
        plans: One for each body.
        keep: The checkpoint policy for the bodies, unless a checkpoint of ours is around the call.
    """

    plans: tuple[Plan, ...]
    keep: interpreter.Keep

    @property
    def can_checkpoint(self) -> bool:
        return all(placed.step.can_checkpoint for plan in self.plans for placed in plan)

    def apply(self, region: Subgraph, args: Sequence[Any], checkpoints: bool = False) -> list[Any]:
        eqn, keep = region.eqn, self.keep if checkpoints else None
        bodies = [body.jaxpr for body in calls.bodies(eqn)]
        if is_hijax_call(eqn):
            body = functools.partial(interpreter.run, bodies[0], self.plans[0], None)
            return versions.bind_hijax_checkpoint(eqn, args, body)

        def remake(jaxpr: Jaxpr, plan: Plan) -> Jaxpr:
            def make() -> Jaxpr:
                return calls.retrace(lambda *xs: interpreter.run(jaxpr, plan, keep, *xs), jaxpr)

            return cache.rewritten(jaxpr, (plan, keep), make)

        if op(eqn) == Op.SHARD_MAP:
            return calls.bind_shard_map(eqn, args, lambda: remake(bodies[0], self.plans[0]))
        return calls.bind(eqn, args, calls.with_bodies(eqn, list(map(remake, bodies, self.plans))))

    def apply_with_checkpoints(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        return self.apply(region, args, checkpoints=True)


@dataclasses.dataclass(frozen=True)
class CallWithRules(Call):
    """Binds a `custom_jvp` or `custom_vjp` call again. Its rules are planned on demand."""

    planner: Planner
    site: RuleSite

    def apply(self, region: Subgraph, args: Sequence[Any], checkpoints: bool = False) -> list[Any]:
        bodies = [body.jaxpr for body in calls.bodies(region.eqn)]
        primal = functools.partial(interpreter.run, *bodies, *self.plans, None)
        return calls.bind_with_rules(region.eqn, args, primal, self._run_rule)

    def _run_rule(self, rule: Callable[..., Any], positions: list[int] | None, *args: Any) -> Any:
        with computing_in(self.planner.options.policy, self.planner.options.enabled):
            traced = trace(rule, *args)
        pairs = zip(positions, args, strict=True) if positions else ()
        origins = [self.site.origins[i] for i, x in pairs if is_input(x)]
        place = self.site.place if positions else self.site.place._replace(in_backward_rule=True)
        # A backward rule's results are gradients, some of them weights'.
        found = survey(traced.jaxpr, origins, place, self.site.uses if positions else Use.OUTPUT)
        plan = self.planner.plan(found, saves_memory=False)
        return traced.rebuild(interpreter.run(traced.jaxpr, plan, None, *traced.inputs))


def all_steps(plan: Plan) -> Iterator[Rewrite]:
    """The steps of a plan at any depth."""
    for _, step, _ in plan:
        yield step
        if isinstance(step, Call):
            yield from (inner for body in step.plans for inner in all_steps(body))
