"""Choosing how each attention runs: in a fused kernel, in blocks, or as written."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._autocast.patterns import fused, masks, softmax
from jmp_scaling._autocast.patterns.blockwise import Blockwise, Rows, Skipping, Unsupported
from jmp_scaling._autocast.patterns.fixed_masks import fixed_mask, is_fixed_matrix
from jmp_scaling._autocast.patterns.masking import choose_masking
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.patterns.recognition import Attention, attentions
from jmp_scaling._autocast.rewrites import Match, Rewrite
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import sources, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._ops import attention_kernels
from jmp_scaling._ops.attention_kernels import Kernel
from jmp_scaling._ops.attention_spec import AttentionSpec
from jmp_scaling._ops.fused_attention import FusedAttention, cannot_fuse
from jmp_scaling._ops.row_blocks import ATTENTION_BLOCK
from jmp_scaling._roles.matmul import Matmul

_IN_BLOCKS = "an attention runs"


class Outcome(NamedTuple):
    """What becomes of an attention.

    Attributes:
        site: Its first dot.
        attention: It in the graph.
        placed: None leaves it as written.
        objection: Why no kernel takes it, or why it cannot run in blocks.
    """

    site: Matmul
    attention: Attention
    placed: Match | None
    objection: str


def is_attention(step: Rewrite) -> bool:
    return isinstance(step, fused.Fused) or (
        isinstance(step, Blockwise) and step.name == _IN_BLOCKS
    )


def find(context: Context) -> Iterator[Match]:
    if context.options.attention == "plain":
        return
    kernels = [kernel for kernel in attention_kernels.KERNELS if kernel.is_installed()]
    for site, attention, placed, objection in outcomes(context, kernels):
        if placed:
            yield placed
        elif context.options.attention == "fused" and _is_surely_attention(site, attention):
            missing = [k.name for k in attention_kernels.KERNELS if k not in kernels]
            reason = "; ".join([objection, *(f"{name} is not installed" for name in missing)])
            raise cannot_fuse(reason, sources.source_line(site.eqn))


def _is_surely_attention(site: Matmul, attention: Attention) -> bool:
    """An MLP whose activation is written with `exp` has neither a softmax nor a batch."""
    return site.sizes.batch != 1 or any(map(softmax.match, attention.reach.nodes))


def outcomes(context: Context, kernels: list[Kernel]) -> Iterator[Outcome]:
    """One for each attention. A dot that makes a mask or a bias looks like a first dot too."""
    by_second_dot = collections.defaultdict(list)
    for outcome in _candidates(context, kernels):
        by_second_dot[outcome.attention.second].append(outcome)
    for found in by_second_dot.values():
        yield max(found, key=lambda outcome: (outcome.placed is not None, outcome.site.flops))


def _candidates(context: Context, kernels: list[Kernel]) -> Iterator[Outcome]:
    for site, attention in attentions(context):
        placed, objection = None, "attention='plain'"
        if context.options.attention != "plain":
            try:
                placed, objection = _fused(context, attention, kernels), ""
            except Unsupported as why:
                objection = str(why)
        if placed is None and context.options.attention == "blockwise":
            try:
                placed = _in_blocks(context, attention)
            except Unsupported as why:
                objection = f"{objection}, and {why}"
        yield Outcome(site, attention, placed, objection)


def _fused(context: Context, attention: Attention, kernels: list[Kernel]) -> Match:
    constants, way = context.survey.constants, context.options.attention
    steps = [context.chosen[node.index] for node in (attention.first, attention.second)]
    dtypes = {step.recipe.result if isinstance(step, HalfMatmul) else None for step in steps}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) is None:
        raise Unsupported("its two products are not lowered to one 16-bit type")
    shape = fused.shape_of(attention, constants)
    sharding = attention.scores.aval.sharding
    if sharding.mesh.explicit_axes and shape.layout.is_split_within_a_head(sharding.spec):
        raise Unsupported("it is split over devices along more than its batch and its heads")

    form = fused.form_of(shape, dtype)
    _willing(kernels, form, way)  # Computing a mask takes time, so first see whether it matters.
    form, masking, terms = choose_masking(form, attention, shape.layout, shape.treatment, constants)
    if way == "blockwise" and form.is_dense:
        raise Unsupported("a kernel would need its mask or its bias whole")
    operation = FusedAttention(
        form,
        _willing(kernels, form, way),
        blockwise=way == "blockwise" and form.queries[1] > ATTENTION_BLOCK,
        required_at=sources.source_line(attention.first.eqn) if way == "fused" else None,
    )
    step = fused.Fused(operation, attention.first.index, shape.repeats, masking)
    reach, (rows, keys) = attention.reach, attention.lengths
    borrowed = {node.index for term in terms for node in term.path}
    borrowed.update(reach.borrowed(context.graph, rows * keys))
    return Match(reach.indices, step, tuple(sorted(borrowed.difference(reach.indices))))


def _willing(kernels: list[Kernel], form: AttentionSpec, way: str) -> tuple[Kernel, ...]:
    """The kernels that take a form and, unless one is insisted on, pay at its length."""
    length, objections = min(form.queries[1], form.keys[1]), {}
    for kernel in kernels:
        is_short = way != "fused" and length < kernel.least_length
        objections[kernel] = (
            f"shorter than {kernel.least_length}" if is_short else kernel.objection(form)
        )
    if all(objections.values()):
        reasons = "; ".join(f"for {kernel.name}, {why}" for kernel, why in objections.items())
        raise Unsupported(reasons or "no kernel is installed")
    return tuple(kernel for kernel, why in objections.items() if not why)


def _in_blocks(context: Context, attention: Attention) -> Match:
    (rows, keys), cut = attention.lengths, attention.rows
    if rows <= ATTENTION_BLOCK:
        raise Unsupported("it fits in one block")
    divided, skipping = Rows.of(attention.reach, cut), None
    if divided.rows == range(rows) and list(divided.exits) == attention.second.outputs:
        with contextlib.suppress(Unsupported):
            skipping = _skipping(context, attention)
    steps = context.steps_of(attention.reach.indices)
    step = Blockwise(_IN_BLOCKS, attention.first.index, keys, cut, ATTENTION_BLOCK, steps, skipping)
    return step.placed(context.graph, attention.reach)


def _skipping(context: Context, attention: Attention) -> Skipping | None:
    """Which keys each block can leave out, as their weights are 0 and they affect no other's."""
    own, constants = attention.softmax(), context.survey.constants
    keys = attention.cuts[attention.keys]
    for node in attention.reach.nodes[1:]:
        is_after = node.position > own.nodes[0].position and node is not attention.second
        if node in own.nodes or node is attention.second:
            continue
        if not all(x in keys and not keys[x].shift for x in node.outputs) or (
            is_after and not _keeps_zero(node, attention, context)
        ):
            return None
    found = masks.treatment(attention, own.scores, constants)
    if found.is_clamped:
        return None
    splitter = masks.Splitter(attention, constants, leaves_jaxpr=True)
    terms, fixed = splitter.parts(found.terms), list[masks.Term]()
    for parts in (splitter.parts([term]) for term in found.terms):  # Last first.
        new = [part for part in parts if is_fixed_matrix(part, attention, constants)]
        biases = (part for part in parts if part.visible is None and part not in new)
        if any(attention.rows in bias.varying(constants) for bias in biases):
            # It could cancel any mask that is added, or that comes before it.
            fixed = [part for part in fixed if not part.is_added]
            break
        fixed += new
    if not fixed or (mask := fixed_mask(attention, fixed, constants)) is None:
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
    is_only_a_band = mask.band is not None and len(fixed) == len(terms)
    has_other_masks = not is_only_a_band or any(
        n.op in (Op.SELECT, Op.ADD, Op.SUBTRACT) for n in before
    )
    may_be_empty = has_other_masks and mask.fill > -float("inf")
    position = own.scores.maker.position if may_be_empty and own.scores.maker else None
    return Skipping(attention.keys, spans, position, mask.fill)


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
