"""Patterns: groups of equations that run faster, or in less memory, if rewritten together."""

import dataclasses
from collections.abc import Iterable

from jmp_scaling._autocast import residuals
from jmp_scaling._autocast.patterns import (
    attention,
    biases,
    convnets,
    joint_projection,
    logits,
    shared_casts,
    softmax,
    stream_sums,
)
from jmp_scaling._autocast.patterns.pattern import Context, Pattern
from jmp_scaling._autocast.rewrites import Match, Plan


def _gated_products(context: Context) -> Iterable[Match]:
    applies = context.saves_memory and context.on_gpu
    return residuals.gated_products(context.graph, context.rewrites) if applies else ()


def _expanded_weights(context: Context) -> Iterable[Match]:
    matmuls = context.matmuls if context.saves_memory else {}
    return residuals.expanded_weights(context.graph, matmuls, context.rewrites)


def _saved_sums(context: Context) -> Iterable[Match]:
    applies = context.saves_memory and not context.options.recompute
    return residuals.saved_sums(context.graph, context.rewrites) if applies else ()


# If two match the same equation, the earlier one gets it.
PATTERNS: tuple[Pattern, ...] = (
    attention.find,
    logits.find,
    softmax.find,
    convnets.find,
    joint_projection.find,
    stream_sums.find,
    shared_casts.find,
    biases.find,
    _gated_products,
    _saved_sums,
    _expanded_weights,
)


def apply(context: Context) -> Plan:
    """Returns the patterns' matches, and one for each matmul and call that no pattern took."""
    rewrites = {**context.rewrites, **biases.scaled_dots_with_a_bias(context)}
    context = dataclasses.replace(context, rewrites=rewrites)
    plan: list[Match] = []
    taken: set[int] = set()
    single = (Match((index,), rewrite) for index, rewrite in context.rewrites.items())
    for match in (*(found for find in PATTERNS for found in find(context)), *single):
        if taken.isdisjoint(match.indices):
            plan.append(match)
            taken.update(match.indices)
    return tuple(sorted(plan, key=lambda match: match.indices))
