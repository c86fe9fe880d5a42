"""Computing the masks that depend on no argument, to find a causal mask or a window."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._autocast.patterns.masks import Term
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window, varying_axes
from jmp_scaling._ops.attention_spec import MASKED, Band
from jmp_scaling._ops.row_blocks import ATTENTION_BLOCK


class FixedMask(NamedTuple):
    """What some fixed terms rule out.

    Attributes:
        first: For each query, the first key that it sees.
        end: One past the last key that it sees.
        fill: The highest score that a masked key gets.
        band: The band that the terms amount to, if they do nothing else.
    """

    first: np.ndarray
    end: np.ndarray
    fill: float
    band: Band | None


def is_fixed_matrix(term: Term, attention: Attention, constants: Constants) -> bool:
    """Whether a term is fixed, and is the same for every example and head."""
    own = [term.places[axis] for axis in (attention.rows, attention.keys) if axis in term.places]
    if any(cut.outer * cut.inner > 1 for cut in own) or not constants.is_fixed(term.value):
        return False
    return varying_axes(term.value, constants.aliases) <= {cut.axis for cut in own}


def fixed_mask(
    attention: Attention, terms: Sequence[Term], constants: Constants
) -> FixedMask | None:
    """For terms that are fixed matrices. None if they leave a row empty, or may cancel a mask."""
    rows, keys = attention.lengths
    size = min(rows, ATTENTION_BLOCK)

    def summary(start: Array) -> Array:
        windows = {attention.rows: Window(start, size), attention.keys: Window(0, keys)}
        seen, is_bare = jnp.ones((size, keys), bool), jnp.array(True)
        highest, cancels = jnp.float32(-jnp.inf), jnp.array(False)
        for term in terms:
            x = _as_matrix(term, windows, constants)
            if term.visible is None:
                fill = x.astype(jnp.float32) * term.amount
                own = ~(fill <= MASKED)
                is_bare &= jnp.all((fill == 0) | ~own)
            else:
                own, fill = (x != 0) == term.visible, jnp.float32(term.amount)
            highest = jnp.maximum(highest, jnp.where(own, -jnp.inf, fill).max())
            cancels |= jnp.any(fill >= -MASKED)
            seen &= own
        span = seen.argmax(1), keys - seen[:, ::-1].argmax(1)
        columns = [*span, seen.sum(1), is_bare, highest, cancels]
        return jnp.stack([jnp.broadcast_to(x, size).astype(jnp.float32) for x in columns], 1)

    starts = np.minimum(np.arange(0, rows, size), rows - size)  # The last may overlap.
    table = np.empty((rows, 6))
    table[(starts[:, None] + np.arange(size)).ravel()] = constants.compute(
        lambda: lax.map(summary, jnp.asarray(starts, jnp.int32))
    ).reshape(-1, 6)
    first, end, count, is_bare = table[:, :4].T.astype(int)
    if not count.all() or table[:, 5].any():
        return None
    fill = float(table[:, 4].max())
    band = _as_band(first, end, keys) if is_bare.all() and (count == end - first).all() else None
    return FixedMask(first, end, fill, band)


def _as_band(first: np.ndarray, end: np.ndarray, keys: int) -> Band | None:
    rows = np.arange(len(first))
    left = int((rows - first).max()) if first.any() else None
    right = int((end - 1 - rows).max()) if (end < keys).any() else None
    band = Band(left, right)
    expected = np.array([band.span(range(i, i + 1), keys) for i in rows]).T
    is_band = np.array_equal(expected, [first, end]) and min(left or 0, right or 0) >= 0
    return band if is_band else None


def _as_matrix(term: Term, windows: Mapping[SubAxis, Window], constants: Constants) -> Array:
    """A term in the windows of the queries and the keys. Either axis may have length 1."""
    own = {term.places[axis]: window for axis, window in windows.items() if axis in term.places}
    order = [cut.axis for cut in own]
    others = [axis for axis in range(len(term.value.shape)) if axis not in order]
    own |= {SubAxis(axis): Window(0, 1) for axis in others if term.value.shape[axis] > 1}
    x = jnp.transpose(
        constants.block(own).get(term.value, {cut: cut for cut in own}), order + others
    )
    return x.reshape([w.size if axis in term.places else 1 for axis, w in windows.items()])
