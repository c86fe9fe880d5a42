"""The parts of `explain` about whole subgraphs: how each attention and output layer will run.

The rewrites decide that. This file only words their outcomes.
"""

import dataclasses
from collections.abc import Iterator

from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._jax import sources
from jmp_scaling._jax.target import Target
from jmp_scaling._reports.table import short_source
from jmp_scaling._rewrites import matching
from jmp_scaling._rewrites.attention import attention_kernels, blockwise_attention, fused_attention
from jmp_scaling._rewrites.attention.fused_attention import Fused
from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel
from jmp_scaling._rewrites.attention.recognition import Outcome
from jmp_scaling._rewrites.interface import Context, Declined
from jmp_scaling._rewrites.logits import blockwise_logits, fused_loss
from jmp_scaling._roles.matmul import Matmul


@dataclasses.dataclass(frozen=True)
class AttentionInfo:
    """An attention, and how it runs on the default device.

    Attributes:
        matmul: The number of its first matmul.
        source: That matmul's `file:line`.
        lengths: How many queries and keys it has.
        way: The implementation: "cuDNN", "tokamax", "splash", "blockwise" or "plain".
        reason: Why no fused kernel runs it on this device. Empty if a kernel does.
        kernels: The kernels that can express it, on any device.
        form: Its scale, mask and grouping of heads, if a kernel can express it.
    """

    matmul: int
    source: str
    lengths: tuple[int, int]
    way: str
    reason: str
    kernels: tuple[str, ...]
    form: str


def attentions_in(call: AnalyzedCall) -> Iterator[AttentionInfo]:
    """Yields a description of each attention in a call, at any depth."""
    for context in call.contexts:
        for matmul, found, match, reason in _outcomes(context):
            names: tuple[str, ...] = ()
            way, form = "blockwise" if match else "plain", ""
            if match and isinstance(match.rewrite, Fused):
                target = Target.default(found.scores.aval.sharding.mesh)
                way, reason = _implementation(match.rewrite, target)
                names = tuple(kernel.name for kernel in match.rewrite.attention.kernels)
                form = str(match.rewrite.attention.spec)
            source = sources.source_line(matmul.eqn)
            yield AttentionInfo(matmul.number, source, found.lengths, way, reason, names, form)


def _outcomes(context: Context) -> Iterator[Outcome]:
    """Yields each attention's outcome with a kernel, or else in blocks if that is asked for."""
    in_blocks = {x.attention.second: x for x in blockwise_attention.outcomes(context)}
    for fused in fused_attention.outcomes(context, attention_kernels.KERNELS):
        if fused.match or not (other := in_blocks.get(fused.attention.second)):
            yield fused
        else:
            yield other._replace(reason=", and ".join(filter(None, [fused.reason, other.reason])))


def _implementation(rewrite: Fused, target: Target) -> tuple[str, str]:
    """Returns what runs an attention on `target`, and why that is not a kernel, if it is not."""
    fused = rewrite.attention
    installed = tuple(kernel for kernel in fused.kernels if kernel.is_installed())
    found = dataclasses.replace(fused, kernels=installed).kernel_for(target)
    if isinstance(found, AttentionKernel):
        return found.name, ""
    reasons = [found.reason] if any(kernel.on(target) for kernel in installed) else []
    for kernel in (k for k in attention_kernels.KERNELS if k.on(target) and k not in installed):
        if kernel in fused.kernels:
            reasons.append(kernel.why_not_installed)
        else:
            why = kernel.why_unsupported(fused.spec) or "too short to be faster"
            reasons.append(f"for {kernel.name}, {why}")
    return "blockwise" if fused.blockwise else "plain", "; ".join(reasons) or found.reason


def whole_logits_in(call: AnalyzedCall) -> Iterator[tuple[Matmul, str]]:
    """Yields each output layer that was asked to run in blocks and cannot, with the reason."""
    rewrite = blockwise_logits if call.planner.options.logits == "blockwise" else fused_loss
    for context in call.contexts:
        declined = (x for x in rewrite.find(context) if isinstance(x, Declined))
        yield from ((context.matmuls[node.index], reason) for node, reason in declined)


def declined_in(call: AnalyzedCall) -> Iterator[str]:
    """Yields each other place that a pattern recognizes and leaves as written, with the reason."""
    for name, found in (pair for context in call.contexts for pair in matching.search(context)):
        if isinstance(found, Declined) and name not in ("fused_loss", "blockwise_logits"):
            source = sources.source_line(found.node.eqn, *reversed(found.node.inside))
            yield f"{name} at {short_source(source)}: {found.reason}"
