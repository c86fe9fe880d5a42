"""Finding the fewest matmuls to keep in float32 so that a pass is finite or accurate.

Matmuls are given by their numbers. To widen a matmul is to keep it in float32. For a finite
gradient that is far from float32's, the pass is run with each remedy. The causes are tried in
order: a backward rule that depends on the loss scale, underflow, and last the matmuls' rounding.
"""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import jax

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._base.tree import T
from jmp_scaling._diagnosis.faults import Fault
from jmp_scaling._diagnosis.report import Cause
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._measure.rule_patterns import patterns_for
from jmp_scaling._measure.sensitivity import squared_errors
from jmp_scaling._roles.matmul import Matmul

# By the operands' bits. For 16 this is about three times the gradient error of pretrained language
# models, and for the narrower formats about twice their error.
_ERROR_LIMITS = {16: 0.1, 8: 0.6, 4: 1.6}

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
            is_enough = lambda numbers: not fault_with(numbers)
            return wide | fewest(rest, is_enough, wide) if is_enough(set(candidates)) else set()
        wide.add(fault.matmul)
    return wide


def fewest(rest: Sequence[T], is_enough: Callable[[set[T]], bool], base: set[T]) -> set[T]:
    """Returns a minimal part of `rest` that is enough with `base`, given that all of `rest` is."""
    if is_enough(base):
        return set()
    if len(rest) <= 1:
        return set(rest)
    first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    of_second = fewest(second, is_enough, base | set(first))
    return of_second | fewest(first, is_enough, base | of_second)


def widenable(choices: Sequence[tuple[Matmul, Choice]]) -> list[int]:
    """Returns the downcast matmuls that a rule could widen: those outside a `precision_scope`."""
    return [m.number for m, choice in choices if choice.rewrite and not m.location.policy]


def widening_rules(wide: Collection[int], call: AnalyzedCall) -> dict[str, str]:
    """Returns rules that keep the `wide` matmuls in float32, followed by the user's rules."""
    new = dict.fromkeys(patterns_for(wide, call.analysis.matmuls), "float32")
    given = call.planner.options.rules
    return new | {p.pattern: str(policy) for p, policy in given if p.pattern not in new}


def error_limit(choices: Sequence[tuple[Matmul, Choice]]) -> float:
    """Returns the gradient error above which something is wrong, for the narrowest format used."""
    bits = (choice.rewrite.recipe.forward.lhs.bits for _, choice in choices if choice.rewrite)
    return _ERROR_LIMITS[min(bits, default=16)]


def explain_error(
    passes: Passes, exact: Sequence[jax.Array], scale: float, least_safe: float, limit: float
) -> tuple[Cause, list[int]]:
    """Returns the cause of an error above `limit`, and the matmuls to keep in float32, worst first.

    `exact` holds the float32 gradients, and `least_safe` is the lowest safe loss scale.
    """
    options = passes.call.planner.options

    def is_accurate(wide: Sequence[int], scale: float) -> bool:
        grads = passes.gradients(options.with_rules(widening_rules(wide, passes.call)), scale)
        return relative_errors(grads, exact, scale)[1] <= limit

    # In float32 the scale divides out again, unless a custom backward rule is not linear.
    if scale != 1 and relative_errors(passes.gradients(None, scale), exact, scale)[1] > limit / 10:
        return "backward_rule", []
    if scale < least_safe and is_accurate([], least_safe):
        return "underflow", []
    choices = passes.call.choices
    rewrites = {n: [rewrite] for n in widenable(choices) if (rewrite := choices[n][1].rewrite)}
    errors = squared_errors(passes, rewrites, scale)
    # Matmuls with no estimate come first. The last loop drops up to 8 of them if it can.
    ranked = sorted(rewrites, key=lambda n: -errors[n][0] if n in errors else -math.inf)
    if not is_accurate(ranked, scale):
        return "rounding", []
    lengths = range(1, len(ranked))  # Find the shortest prefix that is enough.
    count = bisect.bisect(lengths, False, key=lambda n: is_accurate(ranked[:n], scale))
    wide = ranked[: count + 1]
    for number in [n for n in wide if n not in errors][:8]:
        if is_accurate(rest := [n for n in wide if n != number], scale):
            wide = rest
    return "rounding", wide
