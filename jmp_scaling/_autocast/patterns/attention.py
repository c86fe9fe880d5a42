"""Choosing how each attention runs: in a fused kernel, in blocks, or as written."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scaling._autocast.lowering import HalfMatmul
from jmp_scaling._autocast.patterns import fused, masks
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.patterns.recognition import Attention, attentions
from jmp_scaling._autocast.patterns.rows import Blockwise, Rows, Skipping, Unfit
from jmp_scaling._autocast.sites import Site
from jmp_scaling._autocast.steps import Placed
from jmp_scaling._jaxpr import traits
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.graph import Node
from jmp_scaling._jaxpr.names import Op
from jmp_scaling._ops import attention_kernels
from jmp_scaling._ops.attention import FusedAttention
from jmp_scaling._ops.attention_form import Form
from jmp_scaling._ops.attention_kernels import Kernel
from jmp_scaling._ops.rows import ATTENTION_BLOCK


class Outcome(NamedTuple):
    """What becomes of an attention.

    Attributes:
        site: Its first dot.
        attention: It in the graph.
        placed: None leaves it as written.
        objection: Why no kernel takes it, or why it cannot run in blocks.
    """

    site: Site
    attention: Attention
    placed: Placed | None
    objection: str


def find(context: Context) -> Iterator[Placed]:
    if context.options.attention != "plain":
        kernels = [kernel for kernel in attention_kernels.KERNELS if kernel.is_installed()]
        yield from (outcome.placed for outcome in outcomes(context, kernels) if outcome.placed)


def outcomes(context: Context, kernels: list[Kernel]) -> Iterator[Outcome]:
    for site, attention in attentions(context):
        placed, objection = None, "attention='plain'"
        if context.options.attention != "plain":
            try:
                placed, objection = _fused(context, attention, kernels), ""
            except Unfit as why:
                objection = str(why)
        if placed is None and context.options.attention == "blockwise":
            try:
                placed = _in_blocks(context, attention)
            except Unfit as why:
                objection = f"{objection}, and {why}"
        yield Outcome(site, attention, placed, objection)


def _fused(context: Context, attention: Attention, kernels: list[Kernel]) -> Placed:
    constants, blockwise = context.survey.constants, context.options.attention == "blockwise"
    steps = [context.chosen[node.index] for node in (attention.first, attention.second)]
    dtypes = {step.recipe.result if isinstance(step, HalfMatmul) else None for step in steps}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) is None:
        raise Unfit("its two products are not lowered to one 16-bit type")
    shape = fused.shape_of(attention, constants)
    sharding = attention.scores.aval.sharding
    if sharding.mesh.explicit_axes and shape.layout.is_split_within_a_head(sharding.spec):
        raise Unfit("it is split over devices along more than its batch and its heads")
    form = fused.form_of(attention, shape, dtype)
    _willing(kernels, form)  # Computing a mask takes time, so first see whether it could matter.
    mask = masks.fixed_mask(attention, shape.treatment.terms, constants)
    varying: tuple[int, ...] = ()
    banded = dataclasses.replace(form, band=mask.band) if mask and mask.band is not None else None
    if banded and any(kernel.why_not(banded) is None for kernel in kernels):
        form = banded
    elif blockwise:
        raise Unfit("a kernel would need its mask or its bias whole")
    else:
        form, varying = fused.with_dense_terms(form, attention, shape, constants)
    in_blocks = blockwise and form.queries[1] > ATTENTION_BLOCK
    step = fused.Fused(
        FusedAttention(form, _willing(kernels, form), in_blocks),
        attention.first.index,
        shape.repeats,
        varying,
    )
    rows, keys = attention.lengths
    return Placed(
        attention.reach.indices, step, attention.reach.borrowed(context.graph, rows * keys)
    )


def _willing(kernels: list[Kernel], form: Form) -> tuple[Kernel, ...]:
    objections = {kernel: kernel.why_not(form) for kernel in kernels}
    if all(objections.values()):
        raise Unfit(
            "; ".join(f"for {k.name}, {why}" for k, why in objections.items())
            or "no kernel is installed"
        )
    return tuple(kernel for kernel, why in objections.items() if not why)


def _in_blocks(context: Context, attention: Attention) -> Placed:
    (rows, keys), cut = attention.lengths, Cut(attention.query_axis)
    if rows <= ATTENTION_BLOCK:
        raise Unfit("it fits in one block")
    divided, skipping = Rows.of(attention.reach, cut), None
    if divided.rows == range(rows) and list(divided.exits) == attention.second.outputs:
        with contextlib.suppress(Unfit):
            skipping = _skipping(context, attention)
    steps = context.steps_of(attention.reach.indices)
    step = Blockwise(
        "an attention runs", attention.first.index, keys, cut, ATTENTION_BLOCK, steps, skipping
    )
    return step.placed(context.graph, attention.reach)


def _skipping(context: Context, attention: Attention) -> Skipping | None:
    """Which keys each block can leave out, as their weights are 0 and they affect no other's."""
    softmax, constants = attention.softmax(), context.survey.constants
    keys = attention.cuts[attention.key_axis]
    for node in attention.reach.nodes[1:]:
        is_after = node.position > softmax.nodes[0].position and node is not attention.second
        if node in softmax.nodes or node is attention.second:
            continue
        if not all(x in keys and not keys[x].shift for x in node.outputs) or (
            is_after and not _keeps_zero(node, attention, context)
        ):
            return None
    found = masks.treatment(attention, softmax.scores, constants)
    if (mask := masks.fixed_mask(attention, found.terms, constants)) is None:
        return None
    starts = range(0, attention.lengths[0], ATTENTION_BLOCK)
    spans = tuple(
        (
            int(mask.first[i : i + ATTENTION_BLOCK].min()),
            int(mask.end[i : i + ATTENTION_BLOCK].max()),
        )
        for i in starts
    )
    if set(spans) == {(0, attention.lengths[1])}:
        return None
    before = (
        attention.reach.nodes[: attention.reach.nodes.index(found.stop) + 1] if found.stop else ()
    )
    has_other_masks = mask.band is None or any(
        n.op in (Op.SELECT, Op.ADD, Op.SUBTRACT) for n in before
    )
    may_be_empty = has_other_masks and mask.fill > -float("inf")
    position = softmax.scores.maker.position if may_be_empty and softmax.scores.maker else None
    return Skipping(Cut(attention.key_axis), spans, position, mask.fill)


def _keeps_zero(node: Node, attention: Attention, context: Context) -> bool:
    """Whether a node after the softmax leaves a weight of 0 at 0, as dropout does."""
    own = [x in attention.dependents for x in node.inputs]
    if node.op == Op.SELECT:
        pairs = zip(node.inputs[1:], own[1:], strict=True)
        return not own[0] and all(
            mine or context.survey.constants.number(x) == 0 for x, mine in pairs
        )
    return node.op in masks.LAYOUT or (
        node.op in traits.WEIGHT_PRESERVING
        and own.count(True) == 1
        and (own[0] or node.op == Op.MULTIPLY)
    )
