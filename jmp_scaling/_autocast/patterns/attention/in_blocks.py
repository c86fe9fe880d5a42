"""Runs an attention that no kernel supports a block of queries at a time.

    out = dropout(softmax(jnp.where(causal, 30 * jnp.tanh(q @ k.mT / 30), -1e9))) @ v

The model's code runs unchanged on each block, so it may do anything that keeps the queries
independent. Under a constant mask, such as `causal`, each block also skips the keys it cannot see.
"""

import contextlib
import math

from jmp_scaling._autocast.patterns.attention.fixed_masks import fixed_mask, is_fixed_matrix
from jmp_scaling._autocast.patterns.attention.recognition import Attention
from jmp_scaling._autocast.patterns.attention.score_mods import LAYOUT, ScoreMods, Splitter, Term
from jmp_scaling._autocast.patterns.blockwise import Blockwise, KeySkipping, RowLoop
from jmp_scaling._autocast.patterns.downstream import Unsupported
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._ops.row_blocks import ATTENTION_BLOCK


class BlockwiseAttention(Blockwise):
    def describe(self) -> str:
        return f"an attention runs in blocks of {self.size} rows"


def match(context: Context, attention: Attention) -> Match:
    """Returns the match that runs an attention in blocks, or raises `Unsupported`."""
    if (rows := attention.lengths[0]) <= ATTENTION_BLOCK:
        raise Unsupported("it fits in one block")
    loop, skipping = RowLoop.of(attention.downstream, attention.rows), None
    if loop.rows == range(rows) and list(loop.results) == attention.second.outputs:
        with contextlib.suppress(Unsupported):
            skipping = _key_skipping(attention, context.analysis.constants)
    matmuls = context.rewrites_of(attention.downstream.indices)
    rewrite = BlockwiseAttention(loop, attention.rows, ATTENTION_BLOCK, matmuls, skipping)
    return rewrite.as_match(context.graph)


def _key_skipping(attention: Attention, constants: Constants) -> KeySkipping | None:
    """Returns the keys that each block needs, or None if no block can safely skip any.

    A key can be skipped if its weight is 0 and it has no effect on the other keys' weights.
    """
    softmax, nodes = attention.softmax(), attention.downstream.nodes
    key_axes, (rows, keys) = attention.axes[attention.keys], attention.lengths
    for node in nodes[1:]:
        if node in softmax.nodes or node is attention.second:
            continue
        if any(x not in key_axes or key_axes[x].shift for x in node.outputs):
            return None
        is_after_softmax = node.position > softmax.nodes[0].position
        if is_after_softmax and not _preserves_zero(node, attention, constants):
            return None
    mods = ScoreMods.of(attention, constants)
    if mods.is_clamped:
        return None
    splitter = Splitter(attention, constants, follows_aliases=True)
    parts = [splitter.split([term]) for term in mods.terms]
    fixed = _fixed_terms(parts, attention, constants)
    if not fixed or (mask := fixed_mask(attention, fixed, constants)) is None:
        return None
    blocks = [slice(i, i + ATTENTION_BLOCK) for i in range(0, rows, ATTENTION_BLOCK)]
    spans = tuple((int(mask.first[block].min()), int(mask.end[block].max())) for block in blocks)
    if set(spans) == {(0, keys)}:
        return None
    is_only_a_band = mask.band is not None and len(fixed) == sum(map(len, parts))
    unparsed = nodes[: nodes.index(mods.stop) + 1] if mods.stop else ()
    may_hide_a_mask = any(node.op in (Op.SELECT, Op.ADD, Op.SUBTRACT) for node in unparsed)
    may_be_empty = (not is_only_a_band or may_hide_a_mask) and mask.fill > -math.inf
    return KeySkipping(spans, mask.fill, may_be_empty, softmax.scores, key_axes)


def _fixed_terms(parts: list[list[Term]], attention: Attention, constants: Constants) -> list[Term]:
    """Returns the constant terms that no bias can cancel, given each term's parts, last first."""
    fixed: list[Term] = []
    for terms in parts:
        new = [term for term in terms if is_fixed_matrix(term, attention, constants)]
        biases = (term for term in terms if term.visible is None and term not in new)
        if any(attention.rows in bias.varying(constants) for bias in biases):
            # A bias for each query could cancel any added mask, and any mask applied before it.
            return [term for term in fixed if not term.is_added]
        fixed += new
    return fixed


def _preserves_zero(node: Node, attention: Attention, constants: Constants) -> bool:
    """Whether a node after the softmax leaves a weight of 0 at 0, as dropout does."""
    is_weights = [x in attention.dependents for x in node.inputs]
    if node.op == Op.SELECT:
        branches = (x for x in node.inputs[1:] if x not in attention.dependents)
        return not is_weights[0] and all(constants.number(x) == 0 for x in branches)
    return node.op in LAYOUT or (
        node.op in traits.WEIGHT_PRESERVING
        and is_weights.count(True) == 1
        and (is_weights[0] or node.op == Op.MULTIPLY)
    )
