"""Lets each block of an attention's queries skip the keys that a constant mask hides from it.

    jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)

Conditions: only the softmax reduces across keys, no bias can cancel the mask, and a weight of 0 is
still 0 at the second dot.

Gain: nearly half of the arithmetic under a causal mask, and more under a window.
"""

import math

from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.attention.fixed_masks import fixed_mask, is_fixed_matrix
from jmp_scaling._rewrites.attention.recognition import Attention
from jmp_scaling._rewrites.attention.score_mods import ScoreMods, Splitter, Term
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK
from jmp_scaling._rewrites.blocks.row_loop import KeySkipping


def match(attention: Attention, constants: Constants) -> KeySkipping | None:
    """Returns the keys that each block needs, or None if the conditions do not hold."""
    softmax, (rows, keys) = attention.softmax(), attention.lengths
    mods = ScoreMods.of(attention, constants)
    if mods.is_clamped or not _masked_keys_have_no_effect(attention, constants):
        return None

    # Evaluate the masks that are known while tracing.
    splitter = Splitter(attention, constants, follows_aliases=True)
    parts = [splitter.split([term]) for term in mods.terms]
    fixed = _fixed_terms(parts, attention, constants)
    if not fixed or (mask := fixed_mask(attention, fixed, constants)) is None:
        return None
    blocks = [slice(i, i + ATTENTION_BLOCK) for i in range(0, rows, ATTENTION_BLOCK)]
    spans = tuple((int(mask.first[block].min()), int(mask.end[block].max())) for block in blocks)
    if set(spans) == {(0, keys)}:
        return None

    # Another mask, such as padding, may hide all the keys that a query has left. With a finite fill
    # value that query averages over every key, so the block must check for it at run time.
    nodes = attention.downstream.nodes
    unparsed = nodes[: nodes.index(mods.stop) + 1] if mods.stop else ()
    has_other_masks = (
        mask.band is None
        or len(fixed) < sum(map(len, parts))
        or any(node.op in (Op.SELECT, Op.ADD, Op.SUBTRACT) for node in unparsed)
    )
    row_may_be_fully_masked = has_other_masks and mask.fill > -math.inf
    key_axes = attention.axes[attention.keys]
    return KeySkipping(spans, mask.fill, row_may_be_fully_masked, softmax.scores, key_axes)


def _masked_keys_have_no_effect(attention: Attention, constants: Constants) -> bool:
    """Whether only the softmax mixes keys, and a weight of 0 is still 0 at the second dot."""
    softmax, key_axes = attention.softmax(), attention.axes[attention.keys]
    for node in attention.downstream.nodes[1:]:
        if node in softmax.nodes or node is attention.second:
            continue
        # The node loses the key axis, or slices it so that the keys' indices shift.
        if any(x not in key_axes or key_axes[x].shift for x in node.outputs):
            return False
        is_after_softmax = node.position > softmax.nodes[0].position
        if is_after_softmax and not _preserves_zero(node, attention, constants):
            return False
    return True


def _fixed_terms(parts: list[list[Term]], attention: Attention, constants: Constants) -> list[Term]:
    """Returns the constant terms that no bias can cancel, given each term's parts, last first."""
    fixed: list[Term] = []
    for terms in parts:
        new = [term for term in terms if is_fixed_matrix(term, attention, constants)]
        biases = (term for term in terms if term.visible is None and term not in new)
        if any(attention.rows in bias.varying(constants) for bias in biases):
            # A bias of +1e9 would cancel an added mask, or any mask that is applied before it.
            return [term for term in fixed if not term.is_added]
        fixed += new
    return fixed


def _preserves_zero(node: Node, attention: Attention, constants: Constants) -> bool:
    """Whether a node after the softmax leaves a weight of 0 at 0, as dropout does."""
    is_weights = [x in attention.dependents for x in node.inputs]
    if node.op == Op.SELECT:
        branches = (x for x in node.inputs[1:] if x not in attention.dependents)
        return not is_weights[0] and all(constants.number(x) == 0 for x in branches)
    return node.op in traits.LAYOUT_OR_CAST or (
        node.op in traits.WEIGHT_PRESERVING
        and is_weights.count(True) == 1
        and (is_weights[0] or node.op == Op.MULTIPLY)
    )
