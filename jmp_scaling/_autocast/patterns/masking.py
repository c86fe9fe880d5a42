"""Choosing the smallest arrays that say exactly what an attention's masks and biases do."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._autocast.patterns.fixed_masks import fixed_mask, is_fixed_matrix
from jmp_scaling._autocast.patterns.layout import Layout
from jmp_scaling._autocast.patterns.mask_source import MaskSource
from jmp_scaling._autocast.patterns.masks import ScoreMods, Splitter, Term
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import varying_axes
from jmp_scaling._ops import attention_masks, empty_rows
from jmp_scaling._ops.attention_spec import AttentionSpec, Band, has_keys, visible
from jmp_scaling._ops.fused_attention import FusedAttention

_LOWEST = float(np.finfo(np.float32).min)


@dataclasses.dataclass(frozen=True)
class Masking:
    """How an attention's masks and biases reach `FusedAttention`. Here there is only a band."""

    def arrays(self, source: MaskSource, form: AttentionSpec) -> list[Array]:
        """Each has the axes batch, heads, queries and keys, any of which may be 1."""
        return []

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        """The kernel's result, from `q`, `k`, `v` and `arrays`, or from shards of them."""
        return attention(*arrays)

    def finish(self, source: MaskSource, out: Array, *arrays: Array) -> Array:
        """The model's result, from that of `attend` and from its arguments."""
        return out


@dataclasses.dataclass(frozen=True)
class AddedToKeys(Masking):
    """No band, and only padding that adds float32's minimum or the like, as in BERT.

    Attributes:
        axes: The axes of the scores that their sum differs along.
    """

    axes: frozenset[SubAxis]

    def arrays(self, source: MaskSource, form: AttentionSpec) -> list[Array]:
        return [_for_each_key(source.summed(self.axes), form)]

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        return attention_masks.with_added_key_mask(attention, *arrays)


class _Part(NamedTuple):
    """A `Term` by its node's position, as a step must hold no part of a graph."""

    position: int
    operand: int
    places: tuple[tuple[SubAxis, SubAxis], ...]
    visible: bool | None
    amount: float

    def _array(self, source: MaskSource) -> Array:
        value = source.graph.nodes[self.position].inputs[self.operand]
        return source.in_kernel_layout(value, dict(self.places))

    def as_mask(self, source: MaskSource) -> Array:
        return self._array(source).astype(bool) == bool(self.visible)

    def as_bias(self, source: MaskSource) -> Array:
        if self.visible is None:
            return self._array(source).astype(FLOAT32) * self.amount
        return jnp.where(self.as_mask(source), 0, jnp.float32(max(self.amount, _LOWEST)))


@dataclasses.dataclass(frozen=True)
class InParts(Masking):
    """Any masks and biases. The rows that they leave empty are computed after the kernel.

    Attributes:
        row_masks: The masks that hide all of a query's keys or none.
        masks: The other masks.
        biases: The biases, which are the same for all queries, and any added masks beside them.
        summed: If a bias differs between queries: the axes that the sum of all terms differs
            along. That sum then stands for the three above.
        fill: The score that replaces every masked score, if there is only one.
    """

    row_masks: tuple[_Part, ...] = ()
    masks: tuple[_Part, ...] = ()
    biases: tuple[_Part, ...] = ()
    summed: frozenset[SubAxis] | None = None
    fill: float | None = None

    def arrays(self, source: MaskSource, form: AttentionSpec) -> list[Array]:
        """Which rows are empty, and then the form's extra array."""

        def combined(masks: Sequence[_Part]) -> Array:
            each = (mask.as_mask(source) for mask in masks)
            return functools.reduce(operator.and_, each, jnp.ones((1, 1, 1, 1), bool))

        is_empty = ~combined(self.row_masks)
        if form.extra is None:
            return [is_empty]
        extra = _for_each_key(combined(self.masks), form)
        if not form.extra_is_mask:
            biases = [part.as_bias(source) for part in self.biases]
            bias = sum(biases) if self.summed is None else source.summed(self.summed)
            extra = attention_masks.normalised(jnp.where(extra, bias, -jnp.inf))
        return [is_empty | ~has_keys(form.band, visible(extra), form.queries[1]), extra]

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        return attention(*arrays[:3], *arrays[4:])

    def finish(self, source: MaskSource, out: Array, *arrays: Array) -> Array:
        q, k, v, is_empty = arrays[:4]
        if self.fill is not None:
            return attention_masks.mean_in_empty_rows(out, v, is_empty, self.fill)
        treat, sources = source.treatment(empty_rows.block_size(q.shape, k.shape[1]))
        return empty_rows.with_empty_rows(treat, out, is_empty, q, k, v, *sources)


def _for_each_key(x: Array, form: AttentionSpec) -> Array:
    return jnp.broadcast_to(x, (*x.shape[:3], form.keys[1]))


class Choice(NamedTuple):
    """A form with its band and its extra array, how to make that array, and the terms it reads."""

    form: AttentionSpec
    masking: Masking
    terms: list[Term]


def choose_masking(
    form: AttentionSpec,
    attention: Attention,
    layout: Layout,
    treatment: ScoreMods,
    constants: Constants,
) -> Choice:
    """For a `form` that is as if there were no mask and no bias."""
    terms = Splitter(attention, constants).parts(treatment.terms)
    bands, others = _find_bands(attention, terms, constants)
    varying = [term.varying(constants) for term in others]
    are_masks = all(term.visible is not None for term in others)

    def choice(
        masking: Masking, axes: set[SubAxis] | None, used: Sequence[_Band] = bands
    ) -> Choice:
        band = functools.reduce(Band.intersection, (each.band for each in used), Band())
        extra = None if axes is None else layout.broadcast_shape({*axes, attention.keys})
        whole = dataclasses.replace(form, band=band, extra=extra, extra_is_mask=are_masks)
        return Choice(whole, masking, terms)

    if not others:
        return choice(Masking(), None)
    scores = attention.softmax().scores
    differing = varying_axes(scores, constants.aliases, constant=attention.scores)
    axes = {axis for axis, cut in layout.scores.items() if cut.axis in differing}
    by_query = [term for term, at in zip(others, varying, strict=True) if attention.rows in at]
    if any(term.visible is None for term in by_query):
        # Such a bias could cancel a mask that is added, as in a prefix language model.
        replacing = [each for each in bands if not each.term.is_added]
        return choice(InParts(summed=frozenset(axes)), axes, replacing)
    are_bare_masks = are_masks and not treatment.is_clamped
    absorb = all(term.is_added and term.amount <= attention_masks.ABSORBING for term in others)
    if are_bare_masks and absorb and not bands and not by_query and _has_own_axis(layout):
        axes.discard(attention.rows)
        return choice(AddedToKeys(frozenset(axes)), axes)

    row_masks, masks, biases = list[_Part](), list[_Part](), list[_Part]()
    for term, at in zip(others, varying, strict=True):
        part = _Part(term.node.position, term.operand, (*at.items(),), term.visible, term.amount)
        if term.visible is not None and attention.keys not in at:
            row_masks.append(part)
        else:  # A bias could cancel a mask that is added, so they are summed.
            (biases if term.is_added and not are_masks else masks).append(part)
    fill = _common_fill([*(each.term for each in bands), *others]) if are_bare_masks else None
    masking = InParts(tuple(row_masks), tuple(masks), tuple(biases), None, fill)
    axes = {axis for part in (*masks, *biases) for axis, _ in part.places}
    return choice(masking, axes if masks or biases else None)


def _has_own_axis(layout: Layout) -> bool:
    """Whether the queries share their axis of the softmax's operand with no heads."""
    rows = layout.scores[layout.rows]
    return rows.outer == rows.inner == 1


class _Band(NamedTuple):
    term: Term  # Its amount is the highest score that it gives.
    band: Band


def _find_bands(
    attention: Attention, terms: Sequence[Term], constants: Constants
) -> tuple[list[_Band], list[Term]]:
    """The terms that are bands, and the others. Those that hide nothing are left out."""
    bands, others = [], []
    for term in terms:
        is_fixed = is_fixed_matrix(term, attention, constants)
        mask = fixed_mask(attention, [term], constants) if is_fixed else None
        if mask is None or mask.band is None:
            others.append(term)
        elif mask.band != Band():
            bands.append(_Band(term._replace(amount=mask.fill), mask.band))
    return bands, others


def _common_fill(masks: Sequence[Term]) -> float | None:
    """The number that every masked score becomes, if there is one. Adding -inf gives one too."""
    fills = {-math.inf if mask.amount < _LOWEST else mask.amount for mask in masks}
    replace = not any(mask.is_added for mask in masks)
    return fills.pop() if fills == {-math.inf} or (replace and len(fills) == 1) else None
