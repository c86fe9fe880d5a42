"""Running a function on one block of rows at a time, saving nothing for the backward pass.

Blockwise attention and blockwise logits use this to avoid holding their large intermediate arrays.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jmp_scaling._base.axes import vary
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window
from jmp_scaling._jax.types import Shape

ATTENTION_BLOCK = 128
# Blocks that need different numbers of keys are separate loops, each of which must be compiled.
_MAX_LOOPS = 4

Results: TypeAlias = dict[int, jax.Array]
Spans: TypeAlias = Sequence[tuple[int, int]]  # For each block, the range of keys that it needs.


def map_rows(
    fn: Callable[[Window, Window | None], Sequence[jax.Array]],
    rows: range,
    size: int,
    row_axes: Sequence[SubAxis | None],
    spans: Spans | None = None,
    buffers: Mapping[int, jax.Array] = {},
) -> list[jax.Array]:
    """Calls `fn(rows, keys)` on the windows of each block, and joins the results.

    Args:
        fn: The gradient of an array that it closes over is summed over blocks in the array's dtype.
        rows: All the rows.
        size: The number of rows in a block. The last block may be shorter.
        row_axes: For each result, the axis that holds the rows, or None to sum over the blocks.
        spans: The keys that each block needs, which `keys` then covers. Otherwise `keys` is None.
        buffers: By index, the arrays in which the results that are too large to stack are collected
            in place: zeros for a sum, and otherwise any array with all the rows.
    """
    starts = list(rows[::size])
    count = len(rows) // size
    groups = [(group, size) for group in _loops(count, spans)]
    if len(rows) % size:
        groups.append((range(count, count + 1), len(rows) % size))

    def collect(index: int, buffer: jax.Array, block: jax.Array, first: jax.Array) -> jax.Array:
        if (sub := row_axes[index]) is None:
            return buffer + block
        whole, part = (x.reshape(sub.unmerged(x.shape)) for x in (buffer, block))
        updated = lax.dynamic_update_slice_in_dim(whole, part, first - rows.start, sub.axis + 1)
        return updated.reshape(buffer.shape)

    def loop(large: Results, group: range, size: int) -> tuple[Results, Results]:
        width, firsts = 0, [0] * len(group)
        if spans:
            width = max(spans[i][1] - spans[i][0] for i in group)
            firsts = [max(spans[i][1] - width, 0) for i in group]

        def body(large: Results, i: jax.Array) -> tuple[Results, Results]:
            # Indexing an array of `firsts` would add a constant, which a checkpoint's body forbids.
            first = lax.select_n(i, *map(np.int32, firsts)) if len(set(firsts)) > 1 else firsts[0]
            start = starts[group[0]] + i * size
            results = dict(
                enumerate(fn(Window(start, size), Window(first, width) if spans else None))
            )
            return {n: collect(n, x, results.pop(n), start) for n, x in large.items()}, results

        # XLA unrolls a loop of one block, and would then merge its recomputation with the original.
        body = jax.checkpoint(body, prevent_cse=len(group) == 1)
        return lax.scan(body, large, lax.iota(np.int32, len(group)))

    large, stacks = dict(buffers), []
    for group in groups:
        large, stack = loop(large, *group)
        stacks.append(stack)
    return [
        large[n] if n in large else _joined([stack[n] for stack in stacks], axis)
        for n, axis in enumerate(row_axes)
    ]


def buffer_like(aval: ShapedArray, shape: Shape, dtype: np.dtype) -> jax.Array:
    """Returns an array for `map_rows` to fill, which varies over devices as `aval` does."""
    return vary(lax.empty(shape, dtype), aval.manual_axis_type.varying)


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
