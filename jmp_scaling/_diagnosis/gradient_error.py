"""Finding why a finite gradient is far from float32's, by running the pass with each remedy.

The causes are tried in order: a backward rule that depends on the loss scale, underflow, and last
the rounding of particular matmuls.
"""

import bisect
import math
from collections.abc import Sequence

import jax

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._diagnosis.advice import widenable, widening_rules
from jmp_scaling._diagnosis.report import Cause
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._measure.sensitivity import squared_errors
from jmp_scaling._roles.matmul import Matmul

# By the operands' bits. For 16 this is about three times the gradient error of pretrained language
# models, and for the narrower formats about twice their error.
_ERROR_LIMITS = {16: 0.1, 8: 0.6, 4: 1.6}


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
