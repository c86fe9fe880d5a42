"""Walking a jaxpr to find its matmuls, and what surrounds each."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jmp_scaling._autocast.scopes import Scope
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Value, graph_of
from jmp_scaling._graph.uses import Use, of_body_outputs, uses_in
from jmp_scaling._jax import calls, matmuls, traits, versions
from jmp_scaling._jax.names import CUSTOM_RULES, MATMULS, Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened
from jmp_scaling._roles.matmul import Enclosure, Matmul, Origin


class RuleSite(NamedTuple):
    """What it takes to survey a custom derivative rule, which JAX traces only when it needs it."""

    place: Enclosure
    origins: tuple[Origin, ...]
    uses: Use  # Of all the call's results together.


class CallSite(NamedTuple):
    """An equation with bodies or derivative rules."""

    bodies: tuple["Analysis", ...]
    rules: RuleSite | None


class Opaque(NamedTuple):
    """A call that may hold matmuls and that we cannot look into."""

    eqn: Eqn
    scope: Scope


@dataclasses.dataclass
class Analysis:
    """What one jaxpr holds.

    Attributes:
        jaxpr: The jaxpr.
        place: Where it stands.
        constants: What is known of its inputs.
        found: Its matmuls and calls, by the index of their equations.
        results: The origins of its outputs.
    """

    jaxpr: Jaxpr
    place: Enclosure
    constants: Constants
    found: dict[int, Matmul | CallSite | Opaque] = dataclasses.field(default_factory=dict)
    results: list[Origin] = dataclasses.field(default_factory=list)

    def _leaves(self) -> Iterator[Matmul | Opaque]:
        for item in self.found.values():
            if isinstance(item, CallSite):
                yield from (leaf for body in item.bodies for leaf in body._leaves())
            else:
                yield item

    def bodies(self) -> Iterator["Analysis"]:
        """Itself, and the surveys of the bodies in it at any depth."""
        yield self
        for item in self.found.values():
            if isinstance(item, CallSite):
                yield from (inner for body in item.bodies for inner in body.bodies())

    @property
    def sites(self) -> list[Matmul]:
        """Its matmuls at any depth, in order."""
        return [item for item in self._leaves() if isinstance(item, Matmul)]

    @property
    def opaque(self) -> list[Opaque]:
        return [item for item in self._leaves() if isinstance(item, Opaque)]


def survey(
    jaxpr: Jaxpr, origins: Sequence[Origin], place: Enclosure | None = None, use: Use = Use.OUTPUT
) -> Analysis:
    """Surveys a jaxpr.

    Args:
        jaxpr: The jaxpr.
        origins: Those of its inputs, or of its constants and inputs.
        place: Where it stands.
        use: What becomes of its outputs.
    """
    return _Walk().body(
        jaxpr, origins, place or Enclosure(), [use] * len(opened(jaxpr).outvars), Constants()
    )


class _Walk:
    def __init__(self) -> None:
        self.sites: list[Matmul] = []

    def body(
        self,
        jaxpr: Jaxpr,
        given: Sequence[Origin],
        place: Enclosure,
        outputs: list[Use],
        constants: Constants,
    ) -> Analysis:
        body, result = opened(jaxpr), Analysis(jaxpr, place, constants.with_closure_of(jaxpr))
        graph, uses = graph_of(jaxpr), uses_in(jaxpr, outputs)
        known = dict(zip([*body.constvars, *body.invars][::-1], given[::-1], strict=False))
        for index, eqn in enumerate(body.eqns):
            origins = _read(known, eqn.invars)
            results: Sequence[Origin] = [None] * len(eqn.outvars)
            after = [uses.get(x, Use.NONE) for x in graph.values(eqn.outvars)]
            if op(eqn) in MATMULS:
                averages = any(map(_is_from_exponential, graph.values(eqn.invars[:2])))
                site = Matmul(
                    eqn, place.enter(eqn), tuple(origins[:2]), len(self.sites), after[0], averages
                )
                result.found[index] = site
                self.sites.append(site)
            elif calls.bodies(eqn) or op(eqn) == Op.CUSTOM_VJP_TANGENT:
                result.found[index] = call = self._call(eqn, origins, after, result)
                results = call.bodies[-1].results if call.bodies else results
            elif matmuls.may_hold_matmul(eqn):
                result.found[index] = Opaque(eqn, place.enter(eqn).scope)
            else:
                results = [origin_of(eqn, origins)] * len(eqn.outvars)
            known.update(zip(eqn.outvars, results, strict=True))
        result.results = _read(known, body.outvars)
        return result

    def _call(
        self, eqn: Eqn, origins: list[Origin], after: list[Use], around: Analysis
    ) -> CallSite:
        place = around.place.enter(eqn)
        place = place._replace(
            repeats=place.repeats * calls.repeats(eqn),
            in_jvp_rule=place.in_jvp_rule or op(eqn) == Op.CUSTOM_JVP,
            is_differentiated=place.is_differentiated and op(eqn) not in (*CUSTOM_RULES, Op.WHILE),
        )
        first, bodies = len(self.sites), []
        for body, outputs in zip(calls.bodies(eqn), of_body_outputs(eqn, after), strict=True):
            given = [origins[i] for i in body.positions]
            if op(eqn) == Op.SCAN:  # A carry that starts as a constant is an activation too.
                consts, carry = versions.scan_layout(eqn)
                given[consts : consts + carry] = [o or None for o in given[consts : consts + carry]]
            constants = around.constants.inside(graph_of(around.jaxpr), eqn, body)
            bodies.append(self.body(body.jaxpr, given, place, outputs, constants))
        # A user's rule may hold matmuls even if the function has none.
        if op(eqn) not in CUSTOM_RULES or calls.plain_rule_name(eqn) or place.scope.settled:
            return CallSite(tuple(bodies), None)
        inside = dict.fromkeys(i for site in self.sites[first:] for i in site.identities)
        place = place._replace(owner_matmuls=tuple(inside))
        uses = functools.reduce(operator.or_, after, Use.NONE)
        return CallSite(tuple(bodies), RuleSite(place, tuple(origins), uses))


def _is_from_exponential(value: Value) -> bool:
    """Whether a value is an `exp`, perhaps normalised, rearranged or with dropout."""
    for _ in range(8):
        if value.maker is None or value.maker.op == Op.EXP:
            return value.maker is not None
        if value.maker.op not in traits.WEIGHT_PRESERVING:
            return False
        value = value.maker.inputs[-1 if value.maker.op == Op.SELECT else 0]
    return False


def _read(known: dict[Any, Origin], atoms: Sequence[Any]) -> list[Origin]:
    return [() if isinstance(v, core.Literal) else known.get(v, ()) for v in atoms]


def origin_of(eqn: Eqn, origins: list[Origin]) -> Origin:
    """The origin of an ordinary operation's results."""
    main = traits.main_operands(eqn)
    if main is None or any(origins[i] is None for i in main):
        return None
    return tuple(dict.fromkeys(path for i in main for path in origins[i] or ()))
