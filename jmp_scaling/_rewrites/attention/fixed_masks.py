"""Evaluates the attention masks that depend on no argument, to recognize causal masks and windows.

    mask = jnp.arange(n)[:, None] >= jnp.arange(n)  # Or `jnp.tril`, or a NumPy array.

The mask is computed while planning, so its spelling does not matter. If it is a band around the
diagonal, a kernel needs no array for it. Otherwise blocks of queries may still skip some keys.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window, varying_axes
from jmp_scaling._rewrites.attention.attention_spec import MASKED, Band
from jmp_scaling._rewrites.attention.recognition import Attention
from jmp_scaling._rewrites.attention.score_mods import Term
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK


class FixedMask(NamedTuple):
    """The keys that some constant masks let each query see.

    Attributes:
        first: For each query, the first key that it sees.
        end: For each query, one past the last key that it sees.
        fill: The highest score that a masked key gets.
        band: The equivalent band, or None if the masks are not exactly a band.
    """

    first: np.ndarray
    end: np.ndarray
    fill: float
    band: Band | None


def is_fixed_matrix(term: Term, attention: Attention, constants: Constants) -> bool:
    """Whether a term depends on no argument, and is the same for every example and head."""
    axes = [sub for axis, sub in term.axis_map.items() if axis in (attention.rows, attention.keys)]
    if any(sub.is_merged for sub in axes) or not constants.is_fixed(term.value):
        return False
    return varying_axes(term.value, constants.aliases) <= {sub.axis for sub in axes}


def fixed_mask(
    attention: Attention, terms: Sequence[Term], constants: Constants
) -> FixedMask | None:
    """Evaluates terms for which `is_fixed_matrix` holds, a block of queries at a time.

    Returns None if they hide all keys from some query, or add a bias that could cancel a mask.
    """
    rows, keys = attention.lengths
    size = min(rows, ATTENTION_BLOCK)

    def summary(start: Array) -> Array:
        """Returns six numbers for each query of the block. See `columns`."""
        windows = {attention.rows: Window(start, size), attention.keys: Window(0, keys)}
        seen, adds_no_bias = jnp.ones((size, keys), bool), jnp.array(True)
        highest, cancels = jnp.float32(-jnp.inf), jnp.array(False)
        for term in terms:
            x = _as_matrix(term, windows, constants)
            if term.visible is None:
                fill = x.astype(jnp.float32) * term.amount
                visible = ~(fill <= MASKED)
                adds_no_bias &= jnp.all((fill == 0) | ~visible)
            else:
                visible, fill = (x != 0) == term.visible, jnp.float32(term.amount)
            highest = jnp.maximum(highest, jnp.where(visible, -jnp.inf, fill).max())
            cancels |= jnp.any(fill >= -MASKED)
            seen &= visible
        span = seen.argmax(1), keys - seen[:, ::-1].argmax(1)
        columns = [*span, seen.sum(1), adds_no_bias, highest, cancels]
        return jnp.stack([jnp.broadcast_to(x, size).astype(jnp.float32) for x in columns], 1)

    starts = np.minimum(np.arange(0, rows, size), rows - size)  # The last two may overlap.
    table = np.empty((rows, 6))
    table[(starts[:, None] + np.arange(size)).ravel()] = constants.compute(
        lambda: lax.map(summary, jnp.asarray(starts, jnp.int32))
    ).reshape(-1, 6)
    first, end, count, adds_no_bias = table[:, :4].T.astype(int)
    highest, cancels = table[:, 4:].T
    if not count.all() or cancels.any():
        return None
    may_be_band = adds_no_bias.all() and (count == end - first).all()
    band = _as_band(first, end, keys) if may_be_band else None
    return FixedMask(first, end, float(highest.max()), band)


def _as_band(first: np.ndarray, end: np.ndarray, keys: int) -> Band | None:
    """Returns the band in which query `i` sees just the keys `first[i]:end[i]`, if one exists."""
    rows = np.arange(len(first))
    left = int((rows - first).max()) if first.any() else None
    right = int((end - 1 - rows).max()) if (end < keys).any() else None
    band = Band(left, right)
    expected = np.array([band.span(range(i, i + 1), keys) for i in rows]).T
    is_band = np.array_equal(expected, [first, end]) and min(left or 0, right or 0) >= 0
    return band if is_band else None


def _as_matrix(term: Term, windows: Mapping[SubAxis, Window], constants: Constants) -> Array:
    """Returns a term's slice as queries by keys. An axis that the term lacks has length 1."""
    slices = {
        term.axis_map[axis]: window for axis, window in windows.items() if axis in term.axis_map
    }
    order = [sub.axis for sub in slices]
    others = [axis for axis in range(len(term.value.shape)) if axis not in order]
    slices |= {SubAxis(axis): Window(0, 1) for axis in others if term.value.shape[axis] > 1}
    x = jnp.transpose(constants.slice_of(term.value, slices), order + others)
    return x.reshape([w.size if axis in term.axis_map else 1 for axis, w in windows.items()])
