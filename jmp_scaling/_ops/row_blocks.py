"""Running a function on a block of rows at a time, with nothing kept for the backward pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window

ATTENTION_BLOCK = 128
# Blocks that need different numbers of keys are separate loops, each of which must be compiled.
_MOST_LOOPS = 4

Spans: TypeAlias = Sequence[tuple[int, int]]  # For each block, the range of keys that it needs.


def map_rows(
    fn: Callable[[Window, Window | None], Sequence[Any]],
    rows: range,
    size: int,
    cuts: Sequence[SubAxis | None],
    spans: Spans | None = None,
) -> list[jax.Array]:
    """The results of `fn(rows, keys)` on each block, put together.

    Args:
        fn: What it closes over gets its gradient summed over the blocks, in its own dtype.
        rows: All the rows.
        size: How many are in a block. The last block may be shorter.
        cuts: For each result, where the rows lie in it, or None to add the blocks' results up.
        spans: If given, `keys` holds at least these keys. Otherwise it is None.
    """
    starts = list(rows[::size])
    count = len(rows) // size
    groups = [(group, size) for group in _loops(count, spans)]
    if len(rows) % size:
        groups.append((range(count, count + 1), len(rows) % size))

    def loop(group: range, size: int) -> list[Any]:
        width, firsts = 0, [0] * len(group)
        if spans:
            width = max(spans[i][1] - spans[i][0] for i in group)
            firsts = [max(spans[i][1] - width, 0) for i in group]

        def body(_: None, i: Any) -> tuple[None, list[Any]]:
            # Not an array of them, as the body of a checkpoint cannot be given new constants.
            first = lax.select_n(i, *map(np.int32, firsts)) if len(set(firsts)) > 1 else firsts[0]
            own = Window(starts[group[0]] + i * size, size)
            return None, list(fn(own, Window(first, width) if spans else None))

        # XLA unrolls a loop of one block, and would then merge its recomputation with the original.
        body = jax.checkpoint(body, prevent_cse=len(group) == 1)
        return lax.scan(body, None, lax.iota(np.int32, len(group)))[1]

    stacks = zip(*(loop(*group) for group in groups), strict=True)
    return [_joined(parts, cut) for parts, cut in zip(stacks, cuts, strict=True)]


def _loops(count: int, spans: Spans | None) -> list[range]:
    widths = [end - start for start, end in (spans or ())[:count]]
    is_uneven = bool(widths) and sum(widths) < 0.85 * max(widths) * count
    each = max(math.ceil(count / _MOST_LOOPS) if is_uneven else count, 1)
    return [range(first, min(first + each, count)) for first in range(0, count, each)]


def _joined(stacks: Sequence[jax.Array], cut: SubAxis | None) -> jax.Array:
    if cut is None:
        return jnp.concatenate(stacks).sum(0, dtype=stacks[0].dtype)
    parts = []
    for stack in stacks:
        shape = cut.unmerged(stack.shape[1:])
        moved = jnp.moveaxis(stack.reshape(-1, *shape), 0, cut.axis + 1)
        parts.append(lax.collapse(moved, cut.axis + 1, cut.axis + 3))
    return lax.collapse(jnp.concatenate(parts, cut.axis + 1), cut.axis, cut.axis + 3)
