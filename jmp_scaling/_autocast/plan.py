"""Turning an analysis into a plan: a precision for each matmul, and then the patterns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from jax import Array

from jmp_scaling._autocast import interpreter
from jmp_scaling._autocast.cast_inputs import computing_in
from jmp_scaling._autocast.choice import Choice, choose
from jmp_scaling._autocast.options import Options
from jmp_scaling._base.tree import PyTree
from jmp_scaling._formats.format import BFLOAT16
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._graph.graph import graph_of
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import cache, calls, versions
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.target import is_probably_on_gpu
from jmp_scaling._jax.trace import is_input, trace
from jmp_scaling._jax.types import Eqn, FlatFunction, Jaxpr
from jmp_scaling._rewrites import matching
from jmp_scaling._rewrites.interface import Context, Match, Plan, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul
from jmp_scaling._rewrites.memory import rematerialization
from jmp_scaling._rewrites.memory.rematerialization import SavePolicy
from jmp_scaling._rewrites.weights import scan_gradients, scan_weights
from jmp_scaling._rewrites.weights.bfloat16_gradients import sole_reader_of_operand
from jmp_scaling._roles.analysis import Analysis, CallSite, RuleContext, analyze
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.provenance import Provenance

# Given a matmul and the rewrite that was chosen for it, returns the rewrite to run instead.
Watch: TypeAlias = Callable[[Matmul, Rewrite | None], Rewrite | None]


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes the plans that `autocast`, `explain`, `diagnose` and `tune` all use.

    Attributes:
        options: The options of `autocast`.
        small: The numbers of the matmuls that are too small a share of the work to downcast.
        watch: Lets `diagnose` instrument each matmul.
        sole_readers: The matmul's number and the operand for each weight that nothing else reads.
    """

    options: Options
    small: frozenset[int]
    watch: Watch | None = None
    sole_readers: frozenset[tuple[int, int]] = frozenset()

    @property
    def saves(self) -> SavePolicy | None:
        """The policy of our checkpoints, or None if there are none."""
        is_on = "rematerialization" in self.options.rewrites
        return SavePolicy(self.options.recompute) if is_on else None

    def choose(self, matmul: Matmul) -> Choice:
        choice = choose(matmul, self.options, self.small)
        if not (rewrite := choice.rewrite) or not self._may_round_gradients(matmul, rewrite):
            return choice
        rounded = [i for i in rewrite.wide_gradients if (matmul.number, i) in self.sole_readers]
        # In a scan, the gradient is written into a stack, so the stack's dtype decides.
        if matmul.location.repeats != 1:
            rounded = [i for i in rounded if self._stacks_narrow(matmul, i)]
        return choice._replace(rewrite=dataclasses.replace(rewrite, rounded_on_gpu=tuple(rounded)))

    def _may_round_gradients(self, matmul: Matmul, rewrite: DowncastMatmul) -> bool:
        """Whether a GPU may keep the gradients of a matmul's weights in bfloat16."""
        if "bfloat16_gradients" not in self.options.rewrites or not is_probably_on_gpu(matmul.mesh):
            return False
        if rewrite.wide_result or self.options.accumulates or matmul.role.is_attention:
            return False
        # A derivative rule numbers its matmuls anew, so `sole_readers` does not hold there.
        return rewrite.recipe.result == BFLOAT16 and matmul.location.is_differentiated

    def plan(self, analysis: Analysis, saves_memory: bool = True) -> Plan:
        """Plans a jaxpr. `saves_memory` says whether we decide what its backward pass keeps."""
        context = self.context(analysis, saves_memory)
        return matching.plan(context) if context.chosen or context.rewrites else ()

    def context(self, analysis: Analysis, saves_memory: bool = True) -> Context:
        """Chooses a rewrite for each matmul and call of a jaxpr, for the patterns to build on."""
        chosen: dict[int, Rewrite | None] = {}
        rewrites = {}
        saves_memory = saves_memory and self.saves is not None
        for index, item in analysis.found.items():
            rewrite: Rewrite | None = None
            if isinstance(item, Matmul):
                choice = self.choose(item)
                chosen[index] = choice.rewrite or choice.already_cast
                rewrite = self.watch(item, choice.rewrite) if self.watch else choice.rewrite
            elif isinstance(item, CallSite):
                eqn = graph_of(analysis.jaxpr).eqns[index]
                rewrite = self._call(item, eqn, saves_memory)
            if rewrite is not None:
                rewrites[index] = rewrite
        options = self.options
        if self.watch or not options.enabled:  # No pattern may absorb an instrumented matmul.
            options = dataclasses.replace(options, attention="plain", logits="whole")
        return Context(analysis, options, chosen, rewrites, saves_memory)

    def _call(self, call: CallSite, eqn: Eqn, saves_memory: bool) -> "RewrittenCall | None":
        saves_memory = saves_memory and rematerialization.applies_inside(eqn)
        plans = tuple(self.plan(body, saves_memory) for body in call.bodies)
        if call.rules is not None:
            return RewrittenCustomRule(plans, None, self, call.rules)
        saves = self.saves if saves_memory else None
        if stacks := self._narrow_stacks(call, eqn):
            is_wanted = self.options.short_of_memory and "scan_gradients" in self.options.rewrites
            if is_wanted and scan_gradients.are_checkpointed(eqn, stacks):
                return ScanWithNarrowGradients(plans, saves, stacks)
            return ScanOverNarrowStacks(plans, saves, stacks)
        return RewrittenCall(plans, saves) if any(plans) else None

    def _narrow_stacks(self, call: CallSite, eqn: Eqn) -> tuple[int, ...]:
        """Returns the operands of a scan that are stacks of weights with rounded gradients."""
        if op(eqn) != Op.SCAN:
            return ()
        stacks = []
        for position in range(sum(versions.scan_layout(eqn)), len(eqn.invars)):
            if reader := sole_reader_of_operand(call, position):
                matmul, operand = reader
                dot = self.choose(matmul).rewrite
                if dot and operand in dot.rounded_on_gpu and self._stacks_narrow(matmul, operand):
                    stacks.append(position)
        return tuple(stacks)

    def _stacks_narrow(self, matmul: Matmul, operand: int) -> bool:
        """Whether a scan may stack the gradients of a weight in bfloat16.

        Only a train step knows that a weight is trained. Otherwise the cast would only cost memory.
        """
        is_trained = any(x.is_parameter for x in matmul.provenance[operand].copy_of)
        is_on = "scan_weights" in self.options.rewrites and not self.options.recompute
        return is_trained and is_on and not self.watch


class RewrittenCall(Rewrite):
    """A call, a loop or a branch, with a plan for each body.

    No result changes its type, so the equation's other parameters stay as they are.

    Attributes:
        saves: The checkpoint policy for the bodies, unless our checkpoint is around the whole call.
    """

    plans: tuple[Plan, ...]
    saves: SavePolicy | None

    @property
    def can_checkpoint(self) -> bool:
        return all(match.rewrite.can_checkpoint for plan in self.plans for match in plan)

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        return self._bind(subgraph.eqn, args, None)

    def apply_with_checkpoints(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        return self._bind(subgraph.eqn, args, self.saves)

    def _bind(self, eqn: Eqn, args: Sequence[Array], saves: SavePolicy | None) -> Sequence[Array]:
        dtypes = _narrowed_weights(eqn, args)

        def rewritten(number: int, body: calls.Body) -> Jaxpr:
            run, how = self._body(eqn, number, saves), (self.plans[number], saves, dtypes)
            return cache.rewritten(body.jaxpr, how, lambda: calls.retrace(run, body.jaxpr, dtypes))

        if versions.is_hijax_call(eqn):
            return versions.bind_hijax_checkpoint(eqn, args, self._body(eqn, 0, None))
        return calls.bind_with_bodies(eqn, args, rewritten)

    def _body(self, eqn: Eqn, number: int, saves: SavePolicy | None) -> FlatFunction:
        jaxpr = calls.bodies(eqn)[number].jaxpr
        return functools.partial(interpreter.run, jaxpr, self.plans[number], saves)


class ScanOverNarrowStacks(RewrittenCall):
    """A scan with `cast_stacks` applied to its operands at the positions `stacks`."""

    stacks: tuple[int, ...]
    includes = ("scan_weights",)

    def _bind(self, eqn: Eqn, args: Sequence[Array], saves: SavePolicy | None) -> Sequence[Array]:
        return super()._bind(eqn, scan_weights.cast_stacks(args, self.stacks), saves)


class ScanWithNarrowGradients(RewrittenCall):
    """Runs `scan_with_narrow_gradients` for the operands at the positions `stacks`."""

    stacks: tuple[int, ...]
    includes = ("scan_gradients",)

    def _bind(self, eqn: Eqn, args: Sequence[Array], saves: SavePolicy | None) -> Sequence[Array]:
        body = self._body(eqn, 0, saves)
        return scan_gradients.scan_with_narrow_gradients(eqn, body, args, self.stacks)


class RewrittenCustomRule(RewrittenCall):
    """A `custom_jvp` or `custom_vjp` call. Each rule is analyzed and planned when JAX runs it."""

    planner: Planner
    context: RuleContext

    def _bind(self, eqn: Eqn, args: Sequence[Array], saves: SavePolicy | None) -> Sequence[Array]:
        primal = lambda *xs: self._body(eqn, 0, None)(*xs)
        return calls.bind_with_rules(eqn, args, primal, self._run_rule)

    def _run_rule(
        self, rule: Callable[..., PyTree], positions: list[int] | None, *args: PyTree
    ) -> PyTree:
        with computing_in(self.planner.options.policy, self.planner.options.enabled):
            traced = trace(rule, *args)
        location, operands, uses = self.context
        inputs: list[Provenance] = []
        if positions:
            inputs = [operands[i] for i, x in zip(positions, args, strict=True) if is_input(x)]
        else:  # A backward rule returns gradients, some of which are weights'.
            location, uses = location._replace(in_backward_rule=True), Use.OUTPUT
        frame = Frame(traced.jaxpr)
        analysis = analyze(frame, inputs, [uses] * len(frame.graph.outputs), location)
        plan = self.planner.plan(analysis, saves_memory=False)
        return traced.rebuild(interpreter.run(traced.jaxpr, plan, None, *traced.inputs))


def _narrowed_weights(call: Eqn, args: Sequence[Array]) -> tuple[np.dtype | None, ...]:
    """Returns bfloat16 for each operand that `ScanOverNarrowStacks` has cast, or else None."""
    pairs = zip(call.invars, args, strict=True)
    is_cast = (getattr(x, "dtype", None) == BFLOAT16 != v.aval.dtype for v, x in pairs)
    dtypes = tuple(BFLOAT16 if flag else None for flag in is_cast)
    return dtypes if any(x is not None for x in dtypes) else ()


def all_matches(plan: Plan) -> Iterator[Match]:
    """Yields the matches of a plan at any depth."""
    for match in plan:
        yield match
        if isinstance(match.rewrite, RewrittenCall):
            yield from (inner for body in match.rewrite.plans for inner in all_matches(body))
