"""The ways in which each matmul could run, and the policy and rules for a selection of them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jmp_scaling._autocast import delicate
from jmp_scaling._autocast.choice import choose, request_for
from jmp_scaling._autocast.matmul_rewrites import LoweredMatmul
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._formats.format import FLOAT16
from jmp_scaling._measure.rule_patterns import patterns_for
from jmp_scaling._policy import Policy, get_policy, recipe_of
from jmp_scaling._roles.matmul import Matmul


class Way(NamedTuple):
    """One way to run a matmul, and the policy that a rule would name for it."""

    step: LoweredMatmul | None
    policy: str


class Setting(NamedTuple):
    policy: str
    rules: dict[str, str]

    def applied_to(self, options: Options) -> Options:
        return dataclasses.replace(options.with_rules(self.rules), policy=get_policy(self.policy))


def cost_of(site: Matmul, step: LoweredMatmul | None) -> float:
    """Its time, if half the bits take half as long, as they do on hardware that has the format."""
    written = site.written_dtype.itemsize * 8
    return delicate.cost(site) * (step.recipe.forward.lhs.bits if step else written) / 32


@dataclasses.dataclass(frozen=True)
class Menu:
    """The ways that are open to each matmul of a call.

    Attributes:
        call: The call, with the user's own rules among its options.
        candidates: The policies, by the names that the user gave.
    """

    call: AnalyzedCall
    candidates: Mapping[str, Policy]

    def ways(self, site: Matmul) -> list[Way]:
        """What each candidate would make of it. A matmul that the user has pinned has one way."""
        found: dict[LoweredMatmul | None, str] = {}
        groups = self.call.planner.groups
        for name, policy in self.candidates.items():
            options = dataclasses.replace(self.call.planner.options, policy=policy)
            choice = choose(site, options, groups)
            if choice.cautious:  # Its error is measured here, so the policy's fear does not count.
                forced = dataclasses.replace(options, rules=((re.compile(""), policy),))
                found[choose(site, forced, groups).step] = name
            if choice.step and choice.step.recipe != recipe_of(policy):
                found.setdefault(choice.step, "mixed_bfloat16")
            else:
                found[choice.step] = name if choice.step else "float32"
        return [Way(*item) for item in found.items()]

    def setting(self, selection: Sequence[Way]) -> Setting:
        """The candidate that needs the fewest rules to give each matmul its way, with them."""
        names = list(self.candidates)
        if any(way.step and way.step.recipe.forward.lhs.dtype == FLOAT16 for way in selection):
            # `mixed_precision` takes its loss scale from the policy alone.
            names = [n for n in names if self.candidates[n].compute_dtype == FLOAT16] or names
        settings = (self._with_policy(name, selection) for name in names)
        return min(settings, key=lambda s: (len(s.rules), sum(map(len, s.rules))))

    def _with_policy(self, name: str, selection: Sequence[Way]) -> Setting:
        sites, planner = self.call.survey.sites, self.call.planner
        options = dataclasses.replace(planner.options, policy=self.candidates[name])
        rules = {pattern.pattern: str(policy) for pattern, policy in options.rules}
        pinned = {site.number for site in sites if not request_for(site, options).by_default}
        differs = [
            site.number
            for site, way in zip(sites, selection, strict=True)
            if choose(site, options, planner.groups).step != way.step
        ]
        for policy in dict.fromkeys(selection[i].policy for i in differs):
            alike = {i for i, way in enumerate(selection) if way.policy == policy}
            patterns = patterns_for(alike.intersection(differs), sites, alike | pinned)
            rules |= {pattern: policy for pattern in patterns if pattern not in rules}
        return Setting(name, rules)
