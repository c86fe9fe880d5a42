"""Walking a jaxpr to find its matmuls, and what surrounds each."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jmp_scaling._autocast.scopes import Scope
from jmp_scaling._autocast.sites import Origin, Place, Site
from jmp_scaling._jaxpr import calls, matmuls, traits
from jmp_scaling._jaxpr.names import CUSTOM_RULES, MATMULS, Eqn, Jaxpr, Op, op, opened


class RuleSite(NamedTuple):
    """What it takes to survey a custom derivative rule, which JAX traces only when it needs it."""

    place: Place
    origins: tuple[Origin, ...]


class CallSite(NamedTuple):
    """An equation with bodies or derivative rules."""

    bodies: tuple["Survey", ...]
    rules: RuleSite | None


class Opaque(NamedTuple):
    """A call that may hold matmuls and that we cannot look into."""

    eqn: Eqn
    scope: Scope


@dataclasses.dataclass
class Survey:
    """What one jaxpr holds.

    Attributes:
        jaxpr: The jaxpr.
        place: Where it stands.
        found: Its matmuls and calls, by the index of their equations.
        results: The origins of its outputs.
    """

    jaxpr: Jaxpr
    place: Place
    found: dict[int, Site | CallSite | Opaque] = dataclasses.field(default_factory=dict)
    results: list[Origin] = dataclasses.field(default_factory=list)

    def _leaves(self) -> Iterator[Site | Opaque]:
        for item in self.found.values():
            if isinstance(item, CallSite):
                yield from (leaf for body in item.bodies for leaf in body._leaves())
            else:
                yield item

    @property
    def sites(self) -> list[Site]:
        """Its matmuls at any depth, in order."""
        return [item for item in self._leaves() if isinstance(item, Site)]

    @property
    def opaque(self) -> list[Opaque]:
        return [item for item in self._leaves() if isinstance(item, Opaque)]


def survey(jaxpr: Jaxpr, origins: Sequence[Origin], place: Place | None = None) -> Survey:
    """Surveys a jaxpr, given the origins of its inputs, or of its constants and inputs."""
    return _Walk().body(jaxpr, origins, place or Place())


class _Walk:
    def __init__(self) -> None:
        self.sites: list[Site] = []

    def body(self, jaxpr: Jaxpr, given: Sequence[Origin], place: Place) -> Survey:
        body, result = opened(jaxpr), Survey(jaxpr, place)
        known = dict(zip([*body.constvars, *body.invars][::-1], given[::-1], strict=False))
        for index, eqn in enumerate(body.eqns):
            item, origins = self._visit(eqn, known, place)
            known.update(zip(eqn.outvars, origins, strict=True))
            if item is not None:
                result.found[index] = item
        result.results = _read(known, body.outvars)
        return result

    def _visit(
        self, eqn: Eqn, known: dict[Any, Origin], place: Place
    ) -> tuple[Site | CallSite | Opaque | None, list[Origin]]:
        origins, unknown = _read(known, eqn.invars), [None] * len(eqn.outvars)
        if op(eqn) in MATMULS:
            self.sites.append(Site(eqn, place.enter(eqn), tuple(origins[:2]), len(self.sites)))
            return self.sites[-1], [None]
        if calls.bodies(eqn) or op(eqn) == Op.CUSTOM_VJP_TANGENT:
            call = self._call(eqn, known, place.enter(eqn))
            return call, call.bodies[-1].results if call.bodies else list(unknown)
        if matmuls.may_hold_matmul(eqn):
            return Opaque(eqn, place.enter(eqn).scope), list(unknown)
        return None, [origin_of(eqn, origins)] * len(eqn.outvars)

    def _call(self, eqn: Eqn, known: dict[Any, Origin], place: Place) -> CallSite:
        place = place._replace(
            repeats=place.repeats * calls.repeats(eqn),
            in_jvp_rule=place.in_jvp_rule or op(eqn) == Op.CUSTOM_JVP,
        )
        first, bodies = len(self.sites), []
        for body in calls.bodies(eqn):
            given = _read(known, body.operands)
            if (
                op(eqn) == Op.SCAN
            ):  # A carry that starts as a constant is an activation all the same.
                consts, carry = calls.scan_layout(eqn)
                given[consts : consts + carry] = [o or None for o in given[consts : consts + carry]]
            bodies.append(self.body(body.jaxpr, given, place))
        # A user's rule may hold matmuls even if the function has none.
        if op(eqn) not in CUSTOM_RULES or calls.plain_rule_name(eqn) or place.scope.settled:
            return CallSite(tuple(bodies), None)
        inside = dict.fromkeys(i for site in self.sites[first:] for i in site.identities)
        place = place._replace(owner_matmuls=tuple(inside))
        return CallSite(tuple(bodies), RuleSite(place, tuple(_read(known, eqn.invars))))


def _read(known: dict[Any, Origin], atoms: Sequence[Any]) -> list[Origin]:
    return [() if isinstance(v, core.Literal) else known.get(v, ()) for v in atoms]


def origin_of(eqn: Eqn, origins: list[Origin]) -> Origin:
    """The origin of an ordinary operation's results."""
    main = traits.main_operands(eqn)
    if main is None or any(origins[i] is None for i in main):
        return None
    return tuple(dict.fromkeys(path for i in main for path in origins[i] or ()))
