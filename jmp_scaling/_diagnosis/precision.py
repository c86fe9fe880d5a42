"""Why a finite pass is far from float32."""

import bisect
import math
from collections.abc import Sequence

import jax

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._diagnosis.advice import open_to_rules, widening_rules
from jmp_scaling._diagnosis.report import Cause
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._measure.sensitivity import squared_errors
from jmp_scaling._roles.matmul import Matmul

# By the operands' bits: about three times the gradient error of pretrained language models in
# bfloat16, and twice that in the narrower formats.
_USUAL_ERRORS = {16: 0.1, 8: 0.6, 4: 1.6}


def usual_error(matmuls: Sequence[tuple[Matmul, Choice]]) -> float:
    """The gradient error above which something is wrong, for the narrowest format in use."""
    bits = (choice.step.recipe.forward.lhs.bits for _, choice in matmuls if choice.step)
    return _USUAL_ERRORS[min(bits, default=16)]


def explain_error(
    passes: Passes, exact: Sequence[jax.Array], scale: float, least_safe: float, limit: float
) -> tuple[Cause, list[int]]:
    """The cause of an error above `limit`, and the matmuls to keep in float32, worst first."""
    options = passes.call.planner.options

    def is_cured(wide: Sequence[int], scale: float) -> bool:
        grads = passes.gradients(options.with_rules(widening_rules(wide, passes.call)), scale)
        return relative_errors(grads, exact, scale)[1] <= limit

    # In float32 the scale divides out again, unless a rule does something that is not linear.
    if scale != 1 and relative_errors(passes.gradients(None, scale), exact, scale)[1] > limit / 10:
        return "backward_rule", []
    if scale < least_safe and is_cured([], least_safe):
        return "underflow", []
    choices = passes.call.choices
    steps = {n: [step] for n in open_to_rules(choices) if (step := choices[n][1].step)}
    errors = squared_errors(passes, steps, scale)
    # A matmul that could not be priced comes first, as the search below then clears it.
    ranked = sorted(steps, key=lambda n: -errors[n][0] if n in errors else -math.inf)
    if not is_cured(ranked, scale):
        return "rounding", []
    count = bisect.bisect(range(1, len(ranked)), False, key=lambda n: is_cured(ranked[:n], scale))
    wide = ranked[: count + 1]
    for number in [n for n in wide if n not in errors][:8]:
        if is_cured(rest := [n for n in wide if n != number], scale):
            wide = rest
    return "rounding", wide
