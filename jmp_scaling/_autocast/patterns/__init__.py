"""Patterns: regions of a jaxpr that are worth running in another way than as written."""

from jmp_scaling._autocast.patterns import attention, logits, residual, softmax
from jmp_scaling._autocast.patterns.pattern import Context, Pattern
from jmp_scaling._autocast.rewrites import Match, Plan

# Where two find the same equation, the earlier one gets it.
PATTERNS: tuple[Pattern, ...] = (attention.find, logits.find, softmax.find, residual.find)


def apply(context: Context) -> Plan:
    """The patterns' steps, and those of the matmuls and calls that no pattern has taken over."""
    plan: list[Match] = []
    taken: set[int] = set()
    single = (Match((index,), step) for index, step in context.steps.items())
    for placed in (*(found for find in PATTERNS for found in find(context)), *single):
        if taken.isdisjoint(placed.indices):
            plan.append(placed)
            taken.update(placed.indices)
    return tuple(sorted(plan, key=lambda placed: placed.indices))
