"""Running a function on one block of rows at a time, saving nothing for the backward pass.

Blockwise attention and blockwise logits use this to avoid holding their large intermediate arrays.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window

ATTENTION_BLOCK = 128
# Blocks that need different numbers of keys are separate loops, each of which must be compiled.
_MAX_LOOPS = 4

Arrays: TypeAlias = list[jax.Array]
Spans: TypeAlias = Sequence[tuple[int, int]]  # For each block, the range of keys that it needs.


def map_rows(
    fn: Callable[[Window, Window | None], Sequence[jax.Array]],
    rows: range,
    size: int,
    row_axes: Sequence[SubAxis | None],
    spans: Spans | None = None,
    totals: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """Calls `fn(rows, keys)` on the windows of each block, and joins the results.

    Args:
        fn: The gradient of an array that it closes over is summed over blocks in the array's dtype.
        rows: All the rows.
        size: The number of rows in a block. The last block may be shorter.
        row_axes: For each result, the axis that holds the rows, or None to sum over the blocks.
        spans: The keys that each block needs, which `keys` then covers. Otherwise `keys` is None.
        totals: Zeros for any further results, which are too large to stack and are summed in place.
    """
    starts = list(rows[::size])
    count = len(rows) // size
    groups = [(group, size) for group in _loops(count, spans)]
    if len(rows) % size:
        groups.append((range(count, count + 1), len(rows) % size))

    def loop(sums: Arrays, group: range, size: int) -> tuple[Arrays, Arrays]:
        width, firsts = 0, [0] * len(group)
        if spans:
            width = max(spans[i][1] - spans[i][0] for i in group)
            firsts = [max(spans[i][1] - width, 0) for i in group]

        def body(sums: Arrays, i: jax.Array) -> tuple[Arrays, Arrays]:
            # Indexing an array of `firsts` would add a constant, which a checkpoint's body forbids.
            first = lax.select_n(i, *map(np.int32, firsts)) if len(set(firsts)) > 1 else firsts[0]
            window = Window(starts[group[0]] + i * size, size)
            results = list(fn(window, Window(first, width) if spans else None))
            return list(map(lax.add, sums, results[len(row_axes) :])), results[: len(row_axes)]

        # XLA unrolls a loop of one block, and would then merge its recomputation with the original.
        body = jax.checkpoint(body, prevent_cse=len(group) == 1)
        return lax.scan(body, sums, lax.iota(np.int32, len(group)))

    sums, stacks = list(totals), []
    for group in groups:
        sums, stack = loop(sums, *group)
        stacks.append(stack)
    return [*map(_joined, zip(*stacks, strict=True), row_axes), *sums]


def _loops(count: int, spans: Spans | None) -> list[range]:
    """Groups the blocks into loops: several if their spans differ much in width, or else one."""
    widths = [end - start for start, end in (spans or ())[:count]]
    is_uneven = bool(widths) and sum(widths) < 0.85 * max(widths) * count
    each = max(math.ceil(count / _MAX_LOOPS) if is_uneven else count, 1)
    return [range(first, min(first + each, count)) for first in range(0, count, each)]


def _joined(stacks: Sequence[jax.Array], row_axis: SubAxis | None) -> jax.Array:
    """Joins the stacked results of the loops along their rows, or sums them if they have none."""
    if row_axis is None:
        return jnp.concatenate(stacks).sum(0, dtype=stacks[0].dtype)
    parts = []
    for stack in stacks:
        shape = row_axis.unmerged(stack.shape[1:])
        moved = jnp.moveaxis(stack.reshape(-1, *shape), 0, row_axis.axis + 1)
        parts.append(lax.collapse(moved, row_axis.axis + 1, row_axis.axis + 3))
    return lax.collapse(jnp.concatenate(parts, row_axis.axis + 1), row_axis.axis, row_axis.axis + 3)
