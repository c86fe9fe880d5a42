"""Chooses how each attention runs: in a fused kernel, in blocks of queries, or as written.

A kernel is tried first, unless the option is `attention="plain"`. If no kernel supports the
attention, "blockwise" runs it in blocks, "fused" raises an error and "auto" leaves it as written.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scaling._autocast.patterns.attention import fused, in_blocks
from jmp_scaling._autocast.patterns.attention.recognition import Attention, attentions
from jmp_scaling._autocast.patterns.downstream import Unsupported
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match
from jmp_scaling._jax import sources
from jmp_scaling._ops import attention_kernels
from jmp_scaling._ops.fused_attention import cannot_fuse
from jmp_scaling._ops.kernels.attention_kernel import AttentionKernel
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role


class Outcome(NamedTuple):
    """How one attention will run.

    Attributes:
        matmul: Its first dot.
        attention: Its nodes in the graph.
        match: Its rewrite, or None if it runs as written.
        reason: Why no kernel supports it, and why it cannot run in blocks if that was tried.
    """

    matmul: Matmul
    attention: Attention
    match: Match | None
    reason: str


def find_fused(context: Context) -> Iterator[Match]:
    return (match for match in _matches(context) if isinstance(match.rewrite, fused.Fused))


def find_blockwise(context: Context) -> Iterator[Match]:
    matches = _matches(context) if context.options.attention == "blockwise" else ()
    return (match for match in matches if not isinstance(match.rewrite, fused.Fused))


def _matches(context: Context) -> Iterator[Match]:
    if context.options.attention == "plain":
        return
    kernels = [kernel for kernel in attention_kernels.KERNELS if kernel.is_installed()]
    for matmul, _, match, reason in outcomes(context, kernels):
        is_certain = matmul.role == Role.SCORES or matmul.sizes.batch != 1
        if match:
            yield match
        elif context.options.attention == "fused" and is_certain:
            missing = [k.name for k in attention_kernels.KERNELS if k not in kernels]
            reason = "; ".join([reason, *(f"{name} is not installed" for name in missing)])
            raise cannot_fuse(reason, sources.source_line(matmul.eqn))


def outcomes(context: Context, kernels: list[AttentionKernel]) -> Iterator[Outcome]:
    """Yields the outcome for each attention, if these are the available kernels."""
    # A dot that computes a mask or a bias looks like a first dot too, with the same second dot.
    by_second_dot = collections.defaultdict(list)
    for matmul, attention in attentions(context):
        outcome = Outcome(matmul, attention, *_choose(context, attention, kernels))
        by_second_dot[attention.second].append(outcome)
    for found in by_second_dot.values():
        yield max(found, key=lambda outcome: (outcome.match is not None, outcome.matmul.flops))


def _choose(
    context: Context, attention: Attention, kernels: list[AttentionKernel]
) -> tuple[Match | None, str]:
    """Returns the `match` and the `reason` of an `Outcome`."""
    if context.options.attention == "plain":
        return None, "attention='plain'"
    try:
        if not context.is_on("fused_attention"):
            raise Unsupported("the rewrite 'fused_attention' is off")
        return fused.match(context, attention, kernels), ""
    except Unsupported as why:
        reason = str(why)
    if context.options.attention != "blockwise":
        return None, reason
    try:
        return in_blocks.match(context, attention), reason
    except Unsupported as why:
        return None, f"{reason}, and {why}"
