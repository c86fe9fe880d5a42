"""Finding the fewest matmuls to keep in float32 so that a pass is finite, and rules for them.

Matmuls are given by their numbers. To widen a matmul is to keep it in float32.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._diagnosis.faults import Fault
from jmp_scaling._measure.rule_patterns import patterns_for
from jmp_scaling._roles.matmul import Matmul

FaultWith: TypeAlias = Callable[[set[int]], Fault | None]


def fewest_to_widen(needed: set[int], candidates: Sequence[int], fault_with: FaultWith) -> set[int]:
    """Returns a minimal set of matmuls whose widening removes every fault, or an empty set.

    Args:
        needed: The matmuls with values that are already known not to fit their narrow dtype.
        candidates: All the matmuls that a rule could widen.
        fault_with: Runs a pass with the given matmuls widened, and returns its fault.
    """
    wide = set(needed)
    while fault := fault_with(wide):
        if fault.matmul is None or fault.matmul not in set(candidates) - wide:
            # Rounding, not range, is the cause, as when a divisor underflows. The fault then does
            # not say which matmul to widen.
            rest = [number for number in candidates if number not in wide]
            return set() if fault_with(set(candidates)) else wide | _bisect(wide, rest, fault_with)
        wide.add(fault.matmul)
    return wide


def _bisect(base: set[int], rest: list[int], fault_with: FaultWith) -> set[int]:
    """Returns the part of `rest` to widen along with `base`, given that all of `rest` is enough."""
    if not fault_with(base):
        return set()
    if len(rest) == 1:
        return set(rest)
    first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    of_second = _bisect(base | set(first), second, fault_with)
    return of_second | _bisect(base | of_second, first, fault_with)


def widenable(choices: Sequence[tuple[Matmul, Choice]]) -> list[int]:
    """Returns the downcast matmuls that a rule could widen: those outside a `precision_scope`."""
    return [m.number for m, choice in choices if choice.rewrite and not m.location.policy]


def widening_rules(wide: Collection[int], call: AnalyzedCall) -> dict[str, str]:
    """Returns rules that keep the `wide` matmuls in float32, followed by the user's rules."""
    new = dict.fromkeys(patterns_for(wide, call.analysis.matmuls), "float32")
    given = call.planner.options.rules
    return new | {p.pattern: str(policy) for p, policy in given if p.pattern not in new}
