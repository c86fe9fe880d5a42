"""How each attention and each output layer will run."""

import dataclasses
from collections.abc import Iterator

from jmp_scaling._autocast.patterns import attention, logits
from jmp_scaling._autocast.patterns.attention.fused import Fused
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._jax import sources
from jmp_scaling._jax.target import Target
from jmp_scaling._ops import attention_kernels
from jmp_scaling._ops.attention_kernels import Kernel


@dataclasses.dataclass(frozen=True)
class AttentionInfo:
    """An attention, and how it runs on the default device.

    Attributes:
        matmul: The number of its first matmul.
        source: That one's `file:line`.
        lengths: How many queries and keys it has.
        way: "cuDNN", "splash", "blockwise" or "plain".
        reason: Why no kernel runs it here. Empty if one does.
        kernels: The kernels that can express it, on any device.
        form: Its scale, mask and grouping, if a kernel can express it.
    """

    matmul: int
    source: str
    lengths: tuple[int, int]
    way: str
    reason: str
    kernels: tuple[str, ...]
    form: str


def attentions_in(call: AnalyzedCall) -> Iterator[AttentionInfo]:
    for body in call.survey.bodies():
        for site, found, placed, reason in attention.outcomes(
            call.planner.context(body), attention_kernels.KERNELS
        ):
            names: tuple[str, ...] = ()
            way, form = "blockwise" if placed else "plain", ""
            if placed and isinstance(placed.step, Fused):
                way, reason = _way(placed.step, Target.default(found.scores.aval.sharding.mesh))
                names = tuple(kernel.name for kernel in placed.step.attention.kernels)
                form = str(placed.step.attention.form)
            yield AttentionInfo(
                site.number, sources.source_line(site.eqn), found.lengths, way, reason, names, form
            )


def _way(step: Fused, target: Target) -> tuple[str, str]:
    fused = step.attention
    own = [k for k in attention_kernels.KERNELS if k.on(target)]
    if own and not own[0].is_installed():
        reason = f"{own[0].name} is not installed"
    elif own and own[0] not in fused.kernels:
        reason = f"for {own[0].name}, {own[0].objection(fused.form) or 'too short to pay'}"
    elif isinstance(found := fused.kernel_for(target), Kernel):
        return found.name, ""
    else:
        reason = found.reason
    return "blockwise" if fused.blockwise else "plain", reason


def whole_logits_in(call: AnalyzedCall) -> Iterator[str]:
    """Each output layer that was asked to run in blocks and cannot, with the reason."""
    for body in call.survey.bodies():
        for site, placed, objection in logits.outcomes(call.planner.context(body)):
            if not placed:
                yield f"#{site.number} at {sources.source_line(site.eqn)}: {objection}"
