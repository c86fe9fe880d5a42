"""Checking the program that really trains: compiled as a whole, and with every rewrite.

The other passes of `diagnose` run one operation at a time, and leave out the rewrites that would
hide a matmul from them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jmp_scaling._autocast.options import Options
from jmp_scaling._diagnosis.advice import fewest
from jmp_scaling._measure.passes import Passes, error_and_norm, relative_errors

_NOISE = 1e-6  # A leaf that is this small a part of the gradient is float32's noise.
_WORSE = 4  # A rewrite is at fault if it makes a leaf's error this many times larger.


class RewriteCheck(NamedTuple):
    """The compiled gradient's errors against float32, and the rewrites that spoil some leaf."""

    errors: list[float]
    total_error: float
    at_fault: tuple[str, ...]


def check_rewrites(
    trace: Callable[[Options], Passes],
    passes: Passes,
    exact: Sequence[jax.Array],
    scale: float,
    limit: float,
) -> RewriteCheck:
    """Compares each leaf of the real gradient with float32's, and searches for the cause of a gap.

    Args:
        trace: Traces the loss again with other options.
        passes: The loss, traced with the user's options.
        exact: The float32 gradients of `passes`.
        scale: The loss scale.
        limit: A leaf's error up to this size is never blamed on a rewrite.
    """
    # Without a rewrite, the matmuls may get other numbers than the rules use.
    options = dataclasses.replace(passes.call.planner.options, strict_rules=False)
    if passes.call.fired_in_tracing:  # Then `exact` has those rewrites in it too.
        exact = trace(options.without(options.rewrites)).gradients(None, 1)

    def leaf_errors(grads: Sequence[jax.Array]) -> np.ndarray:
        pairs = zip(grads, exact, strict=True)
        differences, sizes = np.array([error_and_norm(*x, 1 / scale) for x in pairs], float).T
        with np.errstate(all="ignore"):
            errors = differences / (sizes + _NOISE * np.linalg.norm(sizes))
        return np.where(differences == 0, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))

    @functools.cache
    def errors_without(names: frozenset[str]) -> np.ndarray:
        return leaf_errors(trace(options.without(names)).compiled_gradients(scale))

    def is_sound(errors: np.ndarray) -> bool:
        cast_only = errors_without(options.rewrites)
        is_spoiled = (cast_only < limit) & (errors > np.maximum(limit, _WORSE * cast_only))
        # If the casts alone overflow, a rewrite may spread that to other leaves and be right.
        return not is_spoiled.any() or np.inf in cast_only

    grads = passes.compiled_gradients(scale)
    errors, reported = leaf_errors(grads), relative_errors(grads, exact, scale)
    del grads
    if errors.max() <= limit or is_sound(errors):
        return RewriteCheck(*reported, ())
    # A rewrite that others need comes first, so that it is not blamed for a fault in one of them.
    names = lambda passes: passes.call.fired(passes.plan)
    fired = sorted(names(passes), key=lambda name: len(names(trace(options.without([name])))))
    cures = lambda off: bool(off) and is_sound(errors_without(frozenset(off)))
    at_fault = fewest(fired[::-1], cures, set[str]())
    return RewriteCheck(*reported, tuple(name for name in fired if name in at_fault))
