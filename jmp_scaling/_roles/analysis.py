"""Finding a function's matmuls and their roles. Everything that chooses a precision reads this.

`analyze` runs dataflow analyses over the whole function: where values come from (`provenance`),
what they are used for (`uses`), and which matmuls form an attention (`softmax_attention`) or a
linear recurrence (`recurrence`). It then describes each jaxpr in the function with an `Analysis`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Call, Frame
from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.uses import Use, find_uses
from jmp_scaling._jax import calls, matmuls, sources
from jmp_scaling._jax.names import CUSTOM_RULES, Op
from jmp_scaling._jax.traits import rough_size
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._roles.loop_control import find_loop_controls
from jmp_scaling._roles.matmul import Location, Matmul, has_experts
from jmp_scaling._roles.operators import is_operator
from jmp_scaling._roles.provenance import Kind, Provenance, find_provenance, weight_operands
from jmp_scaling._roles.recurrence import MOST_HARMLESS_STEPS, find_recurrences
from jmp_scaling._roles.role import Role, role_of
from jmp_scaling._roles.softmax_attention import find_attention


class RuleContext(NamedTuple):
    """What is needed to analyze a custom derivative rule later, when JAX traces it.

    Attributes:
        location: That of the call's body.
        operands: The provenance of the call's operands.
        uses: Those of all the call's results together.
    """

    location: Location
    operands: tuple[Provenance, ...]
    uses: Use


class CallSite(NamedTuple):
    """A call, a loop or a branch. It has `rules` if it has custom derivative rules to rewrite."""

    bodies: tuple["Analysis", ...]
    rules: RuleContext | None


class Opaque(NamedTuple):
    """A call that may hold matmuls and that cannot be rewritten, such as a Pallas kernel."""

    eqn: Eqn
    location: Location


@dataclasses.dataclass
class Analysis:
    """The matmuls and calls of one jaxpr.

    Attributes:
        constants: Which of its inputs have values that are known while tracing.
        is_logged: Whether a value reaches none of the function's main results.
        is_parameter: Whether a value is a copy of inputs, as a parameter is.
        found: The matmuls and calls, by the index of their equations.
    """

    jaxpr: Jaxpr
    constants: Constants
    is_logged: Callable[[Value], bool]
    is_parameter: Callable[[Value], bool]
    found: dict[int, Matmul | CallSite | Opaque] = dataclasses.field(default_factory=dict)

    def bodies(self) -> Iterator["Analysis"]:
        """Yields this analysis, and those of the bodies in it at any depth."""
        yield self
        for item in self.found.values():
            if isinstance(item, CallSite):
                yield from (inner for body in item.bodies for inner in body.bodies())

    @functools.cached_property
    def matmuls(self) -> list[Matmul]:
        """The matmuls at any depth, in program order."""
        found = (x for body in self.bodies() for x in body.found.values() if isinstance(x, Matmul))
        return sorted(found, key=lambda matmul: matmul.number)

    @property
    def opaque(self) -> list[Opaque]:
        return [x for body in self.bodies() for x in body.found.values() if isinstance(x, Opaque)]


def analyze(
    frame: Frame, inputs: Sequence[Provenance], outputs: Sequence[Use], location: Location
) -> Analysis:
    """Analyzes a function or a derivative rule.

    Args:
        frame: The function.
        inputs: The provenance of its inputs, or of its constants and inputs.
        outputs: The uses of its outputs. One that is only logged has `Use.NONE`.
        location: What surrounds it.
    """
    return _Analyzer(frame, inputs, outputs).describe(frame, location)


class _Analyzer:
    def __init__(self, frame: Frame, inputs: Sequence[Provenance], outputs: Sequence[Use]) -> None:
        self.provenance = find_provenance(frame, inputs)
        self.weights = {
            call: weight_operands(call.node, *self.operands_of(call)[:2])
            for call in frame.primitives()
            if matmuls.is_matmul(call.node.eqn)
        }
        self.attention = find_attention(frame, self.weights, self.provenance)
        self.loop_controls = find_loop_controls(frame)
        sure = {call: each[0] for call, each in self.weights.items() if len(each) == 1}
        weight_of = {call: self.operands_of(call)[i].ancestors for call, i in sure.items()}
        self.recurrences = find_recurrences(frame, weight_of)
        self.uses = [find_uses(frame, outputs, self.weights)]
        if not all(outputs):  # For the matmuls that feed nothing but logged values.
            self.uses.append(find_uses(frame, [Use.OUTPUT] * len(outputs), self.weights))
        main = (x for x, use in zip(frame.graph.outputs, outputs, strict=True) if use)
        self.is_loss = [x.shape for x in main] == [()]
        self.matmuls: list[Matmul] = []
        self.uses_by_form: dict[Hashable, Use] = {}  # In the latest `custom_vjp` function.

    def operands_of(self, call: Call) -> tuple[Provenance, ...]:
        return tuple(self.provenance.of(call.frame, call.node.inputs))

    def uses_of(self, call: Call) -> Use:
        each = (uses.joined(call.frame, call.node.outputs) for uses in self.uses)
        return next(filter(None, each), Use.NONE)

    def describe(self, frame: Frame, location: Location) -> Analysis:
        result = Analysis(
            frame.jaxpr,
            frame.constants,
            lambda value: not self.uses[0].of(frame, [value])[0],
            lambda value: self.provenance.of(frame, [value])[0].kind == Kind.COPY,
        )
        for node in frame.graph.nodes:
            call, eqn = Call(frame, node), node.eqn
            if node.inside:  # The graph inlines only calls that have nothing to downcast.
                continue
            if call in self.weights:
                matmul = self._matmul(call, location.enter(eqn))
                self.matmuls.append(matmul)
                result.found[node.index] = matmul
            elif node in frame.bodies or node.op == Op.CUSTOM_VJP_TANGENT:
                result.found[node.index] = self._call(call, location.enter(eqn))
            elif matmuls.may_hold_matmul(eqn):
                result.found[node.index] = Opaque(eqn, location.enter(eqn))
        return result

    def _matmul(self, call: Call, location: Location) -> Matmul:
        weights, uses = self.weights[call], self.uses_of(call)
        form = _form(call.node.eqn) if location.in_custom_vjp and not location.backward else None
        known = location.primal_matmuls or ()
        if repeated := tuple(x for x in known if x.original and x.original.form == form):
            location = location._replace(primal_matmuls=repeated)
        is_long = location.in_while_loop or rough_size([location.repeats]) > MOST_HARMLESS_STEPS
        is_in_loop = location.in_while_loop or location.repeats != 1
        operands = self.operands_of(call)[:2]
        if call in self.recurrences.unrolled or (call in self.recurrences.looped and is_long):
            role = Role.RECURRENCE
        elif is_in_loop and any(self.loop_controls.of(call.frame, call.node.outputs)):
            role = Role.LOOP_CONTROL
        elif location.backward:
            role = self._role_in_backward_pass(call.node.eqn)
        else:
            role = role_of(call, weights, uses, self.attention)
            is_layer = role in (Role.WEIGHT, Role.HEAD, Role.PROJECTION, Role.ROUTER)
            pairs = zip(call.node.inputs, operands, strict=False)
            if is_layer and any(is_operator(*pair, call.frame.constants) for pair in pairs):
                role = Role.FIXED_OPERATOR
        uses |= self.uses_by_form.get(form, Use.NONE)
        if repeated and (original := repeated[0].original):
            _, weights, uses = original
        known_facts = location, role, operands, weights, uses
        matmul = Matmul(call.node.eqn, len(self.matmuls), *known_facts, form=form)
        reaches_loss = self.is_loss and any(self.uses[0].of(call.frame, call.node.outputs))
        matmul = dataclasses.replace(
            matmul,
            has_experts=has_experts(matmul, self.matmuls),
            is_inner_gradient=location.backward and reaches_loss and not location.in_backward_rule,
        )
        if location.primal_matmuls and not role.is_attention:
            return dataclasses.replace(matmul, role=_role_in_derivative_rule(matmul))
        return matmul

    def _role_in_backward_pass(self, eqn: Eqn) -> Role:
        """A gradient stays as written if the forward matmul with its sizes and its line does."""
        sizes = frozenset(matmuls.sizes(eqn))
        alike = [x for x in self.matmuls if frozenset(x.sizes) == sizes and not x.location.backward]
        if any(x.role.is_unsafe for x in alike):
            line = sources.source_line(eqn)
            users_own = (x for x in alike if not sources.is_linear_algebra(x.eqn))
            roles = {x.role for x in users_own if sources.source_line(x.eqn) == line}
            return next((role for role in Role if role.is_unsafe and role in roles), Role.GRADIENT)
        return Role.GRADIENT

    def _call(self, call: Call, location: Location) -> CallSite:
        frame, node = call
        is_differentiated = location.is_differentiated and node.op not in (*CUSTOM_RULES, Op.WHILE)
        if node.op == Op.CUSTOM_VJP and not location.in_custom_vjp:
            self.uses_by_form = collections.defaultdict(lambda: Use.NONE)
            for inner in (x for body in frame.bodies[node] for x in body.primitives()):
                if inner in self.weights:
                    self.uses_by_form[_form(inner.node.eqn)] |= self.uses_of(inner)
        location = location._replace(
            in_custom_vjp=location.in_custom_vjp or node.op == Op.CUSTOM_VJP,
            repeats=location.repeats * calls.repeats(node.eqn),
            in_while_loop=location.in_while_loop or node.op == Op.WHILE,
            in_jvp_rule=location.in_jvp_rule or node.op == Op.CUSTOM_JVP,
            is_differentiated=is_differentiated,
        )
        first = len(self.matmuls)
        bodies = tuple(self.describe(body, location) for body in frame.bodies.get(node, ()))
        # A user's rule may hold matmuls even if the function has none.
        if not calls.has_user_rule(node.eqn) or location.in_inner_autocast:
            return CallSite(bodies, None)
        primals = dict.fromkeys(x for matmul in self.matmuls[first:] for x in matmul.identities)
        location = location._replace(primal_matmuls=tuple(primals))
        return CallSite(bodies, RuleContext(location, self.operands_of(call), self.uses_of(call)))


def _form(matmul: Eqn) -> Hashable:
    shapes = tuple(v.aval.shape for v in matmul.invars)
    return sources.source_line(matmul), matmuls.Product.of(matmul), shapes


def _role_in_derivative_rule(matmul: Matmul) -> Role:
    """Returns the role of the forward matmul that a rule's matmul belongs to.

    The candidates are those with the same weight and the same dimensions, if there are any. Of
    several roles, the one that needs the most care wins.
    """
    found = list(matmul.location.primal_matmuls or ())
    found = [x for x in found if matmul.paths and matmul.paths[0] in x.names] or found
    found = [x for x in found if x.sizes == frozenset(matmul.sizes)] or found
    return min((x.role for x in found), key=list(Role).index)
