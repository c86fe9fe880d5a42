"""How each attention and each output layer will run."""

import dataclasses
from collections.abc import Iterator

from jmp_scaling._autocast.patterns import attention, logits
from jmp_scaling._autocast.patterns.fused import Fused
from jmp_scaling._autocast.transform import SurveyedCall
from jmp_scaling._jaxpr import sources
from jmp_scaling._jaxpr.target import Target
from jmp_scaling._ops import attention_kernels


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


def attentions_in(call: SurveyedCall) -> Iterator[AttentionInfo]:
    for body in call.survey.bodies():
        for site, found, placed, reason in attention.outcomes(
            call.planner.context(body), attention_kernels.KERNELS
        ):
            names: tuple[str, ...] = ()
            way, form = "blockwise" if placed else "plain", ""
            if placed and isinstance(placed.step, Fused):
                way, reason = _way(placed.step, Target.default(found.scores.aval.sharding.mesh))
                names, form = (
                    tuple(k.name for k in placed.step.attention.kernels),
                    _form(placed.step),
                )
            yield AttentionInfo(
                site.number, sources.source_line(site.eqn), found.lengths, way, reason, names, form
            )


def _way(step: Fused, target: Target) -> tuple[str, str]:
    fused = step.attention
    if (kernel := fused.kernel_for(target)) and kernel.is_installed():
        return kernel.name, ""
    own = [k for k in attention_kernels.KERNELS if k.platform == target.platform]
    if not own:
        reason = f"no kernel for {target.platform}"
    elif why := own[0].why_not(fused.form):
        reason = f"for {own[0].name}, {why}"
    else:
        reason = f"{own[0].name} does not run on this device or this mesh"
    return "blockwise" if fused.blockwise else "plain", reason


def _form(step: Fused) -> str:
    form = step.attention.form
    mask = ("a mask" if form.extra_is_mask else "a bias") if form.extra else str(form.band)
    return f"scale {form.scale:.4g}, {mask}, {form.queries[2]} heads on {form.keys[2]}"


def whole_logits_in(call: SurveyedCall) -> Iterator[str]:
    """Each output layer that was asked to run in blocks and cannot, with the reason."""
    for body in call.survey.bodies():
        for site, placed, objection in logits.outcomes(call.planner.context(body)):
            if not placed:
                yield f"#{site.number} at {sources.source_line(site.eqn)}: {objection}"
