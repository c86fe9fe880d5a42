"""Walking a jaxpr to find its matmuls and to plan what becomes of each."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend import core

from jmp_scaling._autocast import jaxprs
from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.jaxprs import Eqn, Jaxpr
from jmp_scaling._autocast.scopes import Scope
from jmp_scaling._autocast.sites import Origin, Place, Site

# The equations to change, by index. A step is a matmul's action or a Call. Plans hold no names, so
# a jitted layer that is called forty times is rewritten once.
Plan: TypeAlias = tuple[tuple[int, Any], ...]


class RuleContext(NamedTuple):
    """What it takes to plan a custom derivative rule, which JAX traces only when it needs it."""

    choose: Callable[[Site], Choice]
    place: Place
    origins: tuple[Origin, ...]


class Call(NamedTuple):
    """The step for an equation with bodies: a plan for each."""

    plans: tuple[Plan, ...]
    rules: RuleContext | None


@dataclasses.dataclass
class Survey:
    """Plans jaxprs, and keeps a record of what it met in them.

    Attributes:
        choose: Decides each matmul.
        matmuls: Each matmul, and what was decided.
        closed: Calls that it does not look into, with their scopes.
    """

    choose: Callable[[Site], Choice]
    matmuls: list[tuple[Site, Choice]] = dataclasses.field(default_factory=list)
    closed: list[tuple[Eqn, Scope]] = dataclasses.field(default_factory=list)

    def plan(self, jaxpr: Jaxpr, origins: Sequence[Origin], place: Place | None = None) -> Plan:
        """The plan for a jaxpr, given the origins of its inputs, or of its constants and inputs."""
        return self._walk(jaxprs.opened(jaxpr), origins, place or Place())[0]

    def _walk(self, jaxpr: Any, given: Sequence[Origin], place: Place) -> tuple[Plan, list[Origin]]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], given[::-1], strict=False))

        def read(atoms: Sequence[Any]) -> list[Origin]:
            return [() if isinstance(v, core.Literal) else known.get(v, ()) for v in atoms]

        steps = []
        for index, eqn in enumerate(jaxpr.eqns):
            step, results = self._visit(eqn, read, place)
            known.update(zip(eqn.outvars, results, strict=True))
            if step is not None:
                steps.append((index, step))
        return tuple(steps), read(jaxpr.outvars)

    def _visit(
        self, eqn: Eqn, read: Callable[[Sequence[Any]], list[Origin]], place: Place
    ) -> tuple[Any, list[Origin]]:
        name, origins, bodies = jaxprs.kind(eqn), read(eqn.invars), jaxprs.bodies(eqn)
        if not (bodies or name == "custom_lin" or jaxprs.may_hold_matmul(eqn)):
            return None, [origin_of(eqn, origins)] * len(eqn.outvars)

        place, first = place.enter(eqn), len(self.matmuls)
        if name in jaxprs.MATMULS:
            site = Site(eqn, place, tuple(origins[:2]), first)
            self.matmuls.append((site, choice := self.choose(site)))
            return choice.action, [None]
        if not bodies and name != "custom_lin":
            self.closed.append((eqn, place.scope))
            return None, [None] * len(eqn.outvars)

        place = place._replace(
            repeats=place.repeats * (eqn.params["length"] if name == "scan" else 1),
            in_jvp_rule=place.in_jvp_rule or name == "custom_jvp_call",
        )
        plans: list[Plan] = []
        results: list[Origin] = [None] * len(eqn.outvars)
        for body in bodies:
            given = read(body.operands)
            if name == "scan":  # A carry that starts as a constant is an activation all the same.
                consts, carry = jaxprs.scan_layout(eqn)
                given[consts : consts + carry] = [o or None for o in given[consts : consts + carry]]
            plan, results = self._walk(jaxprs.opened(body.jaxpr), given, place)
            plans.append(plan)
        # A user's rule may hold matmuls even if the function has none.
        if name in jaxprs.CUSTOM_RULES and not (jaxprs.activation_name(eqn) or place.scope.settled):
            inside = (i for site, _ in self.matmuls[first:] for i in site.identities)
            place = place._replace(stands_for=tuple(dict.fromkeys(inside)))
            return Call(tuple(plans), RuleContext(self.choose, place, tuple(origins))), results
        return (Call(tuple(plans), None) if any(plans) else None), results


def origin_of(eqn: Eqn, origins: list[Origin]) -> Origin:
    """The origin of an ordinary operation's results."""
    name = eqn.primitive.name
    if name == "gather":  # Picking whole matrices keeps a weight. Picking rows is an embedding.
        return origins[0] if sum(size != 1 for size in eqn.params["slice_sizes"]) > 1 else None
    if name == "dynamic_slice":
        return origins[0]
    pairs = list(zip(origins, (v.aval for v in eqn.invars), strict=True))
    if name != "concatenate":  # A gain, a bias or a mask does not change whose values these are.
        pairs = [p for p in pairs if getattr(p[1], "dtype", None) != jnp.bool_] or pairs
        sizes = [_size(aval) for _, aval in pairs]
        pairs = [pair for pair, size in zip(pairs, sizes, strict=True) if size == max(sizes)]
    if any(origin is None for origin, _ in pairs):
        return None
    return tuple(dict.fromkeys(path for origin, _ in pairs for path in origin or ()))


def _size(aval: Any) -> int:
    # A symbolic dimension is a batch or a length, and cannot be compared. It counts as large.
    return math.prod(d if isinstance(d, int) else 2**20 for d in getattr(aval, "shape", ()))
