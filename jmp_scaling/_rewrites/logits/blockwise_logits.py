"""Runs an output layer and its loss as a loop over blocks of rows, if the option asks for it.

    loss = f(x @ w).sum()                               # As written.
    loss = sum(f(block @ w).sum() for block in blocks)  # As run, with `x` split into blocks.

Conditions: `logits="blockwise"`, and `f` treats each row independently and gives a small result.

Gain: the logits never exist whole. The backward pass recomputes each block, which takes one more
matmul.
"""

from collections.abc import Iterator

from jmp_scaling._rewrites.blocks import label_comparison
from jmp_scaling._rewrites.blocks.row_loop import Blockwise
from jmp_scaling._rewrites.interface import Context, Declined, Match
from jmp_scaling._rewrites.logits.search import Blocks, try_each


def find(context: Context) -> Iterator[Match | Declined]:
    if context.options.logits == "blockwise":
        yield from try_each(context, _match)


def _match(context: Context, blocks: Blocks) -> Match:
    _, loop, axis, size = blocks
    loop.check_results_are_small()
    matmuls = context.rewrites_of(loop.downstream.indices)
    compares = label_comparison.applies(context, loop.downstream)
    return BlockwiseLogits(loop, axis, size, matmuls, compares).as_match(context.graph)


class BlockwiseLogits(Blockwise):
    def describe(self) -> str:
        return f"an output layer runs in blocks of {self.size} rows"
