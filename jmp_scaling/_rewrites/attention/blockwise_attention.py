"""Runs an attention that has no kernel a block of queries at a time, if the option asks for it.

    out = dropout(softmax(jnp.where(causal, 30 * jnp.tanh(q @ k.mT / 30), -1e9))) @ v

Conditions: `attention="blockwise"`. The model's code runs unchanged on each block, so it may do
anything that keeps the queries independent.

Gain: memory is linear in the length. The backward pass recomputes each block.
"""

import contextlib
import functools
from collections.abc import Iterator

from jmp_scaling._base.blame import blaming
from jmp_scaling._rewrites.attention import key_skipping
from jmp_scaling._rewrites.attention.recognition import Attention, Outcome, try_each
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK
from jmp_scaling._rewrites.blocks.row_loop import Blockwise, RowLoop
from jmp_scaling._rewrites.interface import Context, Match, Unsupported


def find(context: Context) -> Iterator[Match]:
    return (outcome.match for outcome in outcomes(context) if outcome.match)


def outcomes(context: Context) -> Iterator[Outcome]:
    """Yields the outcome for each attention. A kernel, if there is one, takes precedence."""
    if context.options.attention == "blockwise":
        yield from try_each(context, functools.partial(_match, context))


class BlockwiseAttention(Blockwise):
    def describe(self) -> str:
        return f"an attention runs in blocks of {self.size} rows"


def _match(context: Context, attention: Attention) -> Match:
    """Returns the match that runs an attention in blocks, or raises `Unsupported`."""
    if (rows := attention.lengths[0]) <= ATTENTION_BLOCK:
        raise Unsupported("it fits in one block")
    loop, skipping = RowLoop.of(attention.downstream, attention.rows), None
    loop.check_results_are_small()
    if loop.rows == range(rows) and list(loop.results) == attention.second.outputs:
        if context.is_on("key_skipping"):
            with blaming("key_skipping"), contextlib.suppress(Unsupported):
                skipping = key_skipping.match(attention, context.analysis.constants)
    matmuls = context.rewrites_of(attention.downstream.indices)
    rewrite = BlockwiseAttention(loop, attention.rows, ATTENTION_BLOCK, matmuls, skipping=skipping)
    return rewrite.as_match(context.graph)
