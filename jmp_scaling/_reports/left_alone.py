"""The verdict's list of what `autocast` leaves alone, each with a change that would fix it."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from jmp_scaling._autocast.choice import Choice, choose, request_for
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._jax import matmuls, sources
from jmp_scaling._reports.regions import AttentionInfo, whole_logits_in
from jmp_scaling._reports.table import short_source
from jmp_scaling._rewrites.attention import blockwise_attention
from jmp_scaling._rewrites.attention.kernels.cudnn import Cudnn
from jmp_scaling._rewrites.interface import Match
from jmp_scaling._rewrites.logits import blockwise_logits
from jmp_scaling._rewrites.logits.search import LEAST_LOGITS
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role

_LEAST_SHARE = 0.001


class LeftAlone(NamedTuple):
    """Code that gains less than the policy offers. Repeats of it count as one.

    Attributes:
        what: What it is, with its name and its source line.
        repeats: How often it is repeated.
        share: Its share of all matmuls' FLOPs.
        reason: Why it is left alone.
        fix: A change that would help. Empty if none would.
    """

    what: str
    repeats: int
    share: float
    reason: str
    fix: str

    def __str__(self) -> str:
        fix = f" Fix: {self.fix}." if self.fix else ""
        return f"{self.repeats} x {self.what}, {self.share:.1%} of the FLOPs: {self.reason}.{fix}"


class _Place(NamedTuple):
    matmul: Matmul
    kind: str
    flops: int
    reason: str
    fix: str


def left_alone(call: AnalyzedCall, attentions: Sequence[AttentionInfo]) -> tuple[LeftAlone, ...]:
    """Returns what a call leaves alone, with the most FLOPs first."""
    groups = collections.defaultdict(list)
    for place in (*_matmuls(call), *_attentions(call, attentions), *_logits(call)):
        name = re.sub(r"\d+", "*", next(filter(None, place.matmul.names), ""))
        source = short_source(sources.source_line(place.matmul.eqn))
        what = f"{place.kind} ({name}, {source})" if name else f"{place.kind} ({source})"
        groups[what, place.reason, place.fix].append(place.flops)
    total = sum(matmul.flops for matmul, _ in call.choices) or 1
    found = [
        LeftAlone(what, len(flops), sum(flops) / total, reason, fix)
        for (what, reason, fix), flops in groups.items()
    ]
    found.sort(key=lambda item: -item.share)
    return tuple(item for item in found if item.share >= _LEAST_SHARE)


def _matmuls(call: AnalyzedCall) -> Iterator[_Place]:
    """Yields the matmuls that get more bits than the policy's, unless the user chose that."""
    options = call.planner.options
    insisting = dataclasses.replace(options, rules=((re.compile(""), options.policy),))
    for matmul, choice in call.choices:
        if not request_for(matmul, options).by_default:
            continue
        fix = ""
        if dtype_name(matmul, choose(matmul, insisting, ())) != dtype_name(matmul, choice):
            fix = "name it in `rules`, and check the accuracy"
        elif choice.impossible and matmuls.requested_precision(matmul.eqn):
            fix = "leave `precision` at its default"
        elif not choice.impossible:
            continue
        yield _Place(
            matmul, f"{dtype_name(matmul, choice)} matmul", matmul.flops, choice.reason, fix
        )


def dtype_name(matmul: Matmul, choice: Choice) -> str:
    """Returns the name of the dtype or format that a matmul's operands get."""
    return choice.rewrite.recipe.name if choice.rewrite else matmul.written_dtype.name


def _attentions(call: AnalyzedCall, attentions: Sequence[AttentionInfo]) -> Iterator[_Place]:
    by_number = {matmul.number: matmul for matmul, _ in call.choices}
    in_blocks = _would_run_in_blocks(call, blockwise_attention, "attention")
    for attention in attentions:
        scores = by_number[attention.matmul]
        if attention.way != "plain" or scores.role != Role.SCORES:
            continue
        if not attention.kernels and min(attention.lengths) < Cudnn.least_length:
            continue  # Too short to gain anything.
        fixes = ['pass attention="blockwise"'] if attention.matmul in in_blocks else []
        if attention.kernels:
            fixes.insert(0, f"run it on a device with {' or '.join(attention.kernels)}")
        else:
            fixes.append("leave only masks, biases, a scale and a soft cap around its softmax")
        kind = "attention that stores its scores"  # Its second matmul costs about as much.
        yield _Place(scores, kind, 2 * scores.flops, attention.reason, ", or ".join(fixes))


def _logits(call: AnalyzedCall) -> Iterator[_Place]:
    in_blocks = _would_run_in_blocks(call, blockwise_logits, "logits")
    for matmul, reason in whole_logits_in(call):
        fix = 'pass logits="blockwise"'
        if matmul.number not in in_blocks:
            fix = "reduce each token's logits to a few numbers before anything else reads them"
        if isinstance(size := matmul.eqn.outvars[0].aval.size, int) and size >= LEAST_LOGITS:
            yield _Place(matmul, "output layer that stores its logits", matmul.flops, reason, fix)


def _would_run_in_blocks(call: AnalyzedCall, rewrite: ModuleType, option: str) -> set[int]:
    """Returns the numbers of the matmuls that a rewrite would take if `option` were "blockwise"."""
    changes: dict[str, Any] = {option: "blockwise"}
    asking = call.with_options(dataclasses.replace(call.planner.options, **changes))
    found = ((context, x) for context in asking.contexts for x in rewrite.find(context))
    return {context.matmuls[x.indices[0]].number for context, x in found if isinstance(x, Match)}
