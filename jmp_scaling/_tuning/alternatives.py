"""The precisions that `tune` can choose from for each matmul, and how to ask for a selection.

The search picks one `Alternative` for each matmul. `autocast` takes only a policy and rules, so
`Alternatives.setting` turns that selection into the shortest policy and rules that reproduce it.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jmp_scaling._autocast.choice import choose, request_for
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._formats.format import FLOAT16
from jmp_scaling._measure.rule_patterns import patterns_for
from jmp_scaling._policy import Policy, get_policy, recipe_of
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul
from jmp_scaling._roles.matmul import Matmul


class Alternative(NamedTuple):
    """How a matmul could run (None is as written), and the policy that a rule names to get that."""

    rewrite: DowncastMatmul | None
    policy: str

    @property
    def bits(self) -> int:
        """The width of the operands. As written counts as the widest."""
        return self.rewrite.recipe.forward.lhs.bits if self.rewrite else 32


class Setting(NamedTuple):
    """A policy and rules, as the user would pass them to `autocast`."""

    policy: str
    rules: dict[str, str]

    def applied_to(self, options: Options) -> Options:
        return dataclasses.replace(options.with_rules(self.rules), policy=get_policy(self.policy))


@dataclasses.dataclass(frozen=True)
class Alternatives:
    """The alternatives for each matmul of a call.

    Attributes:
        call: The traced call, with the user's rules among its options.
        candidates: The candidate policies, by the names that the user gave.
    """

    call: AnalyzedCall
    candidates: Mapping[str, Policy]

    def of(self, matmul: Matmul) -> list[Alternative]:
        """Returns how each candidate would run a matmul, without duplicates.

        A matmul that a user's rule or scope covers has only one alternative.
        """
        found: dict[DowncastMatmul | None, str] = {}
        small = self.call.planner.small
        for name, policy in self.candidates.items():
            options = dataclasses.replace(self.call.planner.options, policy=policy)
            choice = choose(matmul, options, small)
            if choice.cautious:
                # An accuracy heuristic kept it in 16 bits. Here the error is measured, so also
                # try the narrow format, which a rule can force.
                forced = dataclasses.replace(options, rules=((re.compile(""), policy),))
                found[choose(matmul, forced, small).rewrite] = name
            if choice.rewrite and choice.rewrite.recipe != recipe_of(policy):
                found.setdefault(choice.rewrite, "mixed_bfloat16")  # It fell back to 16 bits.
            else:
                found[choice.rewrite] = name if choice.rewrite else "float32"
        return [Alternative(*item) for item in found.items()]

    def setting(self, selection: Sequence[Alternative]) -> Setting:
        """Returns the setting with the fewest rules that gives matmul `i` its `selection[i]`."""
        names = list(self.candidates)
        if any(x.rewrite and x.rewrite.recipe.forward.lhs.dtype == FLOAT16 for x in selection):
            # Prefer a float16 policy: `mixed_precision` takes its loss scale from the policy alone.
            names = [n for n in names if self.candidates[n].compute_dtype == FLOAT16] or names
        settings = (self._with_policy(name, selection) for name in names)
        return min(settings, key=lambda s: (len(s.rules), sum(map(len, s.rules))))

    def _with_policy(self, name: str, selection: Sequence[Alternative]) -> Setting:
        """Returns the candidate `name`, with rules for the matmuls that it would run otherwise."""
        matmuls, planner = self.call.analysis.matmuls, self.call.planner
        options = dataclasses.replace(planner.options, policy=self.candidates[name])
        rules = {pattern.pattern: str(policy) for pattern, policy in options.rules}
        # The user's rules and scopes take precedence, so a new rule may match their matmuls too.
        pinned = {m.number for m in matmuls if not request_for(m, options).by_default}
        differs = [
            matmul.number
            for matmul, selected in zip(matmuls, selection, strict=True)
            if choose(matmul, options, planner.small).rewrite != selected.rewrite
        ]
        for policy in dict.fromkeys(selection[i].policy for i in differs):
            alike = {i for i, selected in enumerate(selection) if selected.policy == policy}
            patterns = patterns_for(alike.intersection(differs), matmuls, alike | pinned)
            rules |= {pattern: policy for pattern in patterns if pattern not in rules}
        return Setting(name, rules)
