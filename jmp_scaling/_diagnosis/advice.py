"""Finding the fewest matmuls to keep in float32, and rules that name them."""

from collections.abc import Callable, Collection, Sequence

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._diagnosis.faults import Fault
from jmp_scaling._measure.rule_patterns import patterns_for
from jmp_scaling._roles.matmul import Matmul


def fewest_wide(
    needed: set[int], candidates: Sequence[int], fault_with: Callable[[set[int]], Fault | None]
) -> set[int] | None:
    """Matmuls whose widening removes every fault, none of them spare. None if there are none.

    Args:
        needed: Those whose float32 values are already known not to fit.
        candidates: All that a rule could widen.
        fault_with: Runs a pass with some widened.
    """
    wide = set(needed)
    while fault := fault_with(wide):
        if fault.matmul is None or fault.matmul not in set(candidates) - wide:
            # Rounding, not range, is the cause, as when a divisor underflows. Search by halves.
            rest = [number for number in candidates if number not in wide]
            return None if fault_with(set(candidates)) else wide | _search(wide, rest, fault_with)
        wide.add(fault.matmul)
    return wide


def _search(base: set[int], rest: list[int], fault_with: Callable[..., Fault | None]) -> set[int]:
    """The part of `rest` that is needed, given that all of it with `base` is enough."""
    if not fault_with(base):
        return set()
    if len(rest) == 1:
        return set(rest)
    first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    late = _search(base | set(first), second, fault_with)
    return late | _search(base | late, first, fault_with)


def open_to_rules(matmuls: Sequence[tuple[Matmul, Choice]]) -> list[int]:
    """The numbers of the lowered matmuls that a rule could widen."""
    return [site.number for site, choice in matmuls if choice.step and not site.place.scope.policy]


def widening_rules(wide: Collection[int], call: AnalyzedCall) -> dict[str, str]:
    """Rules that keep these matmuls in float32, followed by those that the call was given."""
    new = dict.fromkeys(patterns_for(wide, call.survey.sites), "float32")
    given = call.planner.options.rules
    return new | {p.pattern: str(policy) for p, policy in given if p.pattern not in new}
