"""Choosing the smallest arrays that say exactly what an attention's masks and biases do."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._autocast.patterns.fixed_masks import fixed_mask, is_fixed_matrix
from jmp_scaling._autocast.patterns.layout import Layout
from jmp_scaling._autocast.patterns.masks import Term
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._base.axes import vary
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jaxpr.blocks import Block, Window, varying_axes
from jmp_scaling._jaxpr.constants import Constants
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.graph import Graph, Value
from jmp_scaling._ops import attention_masks
from jmp_scaling._ops.attention import FusedAttention
from jmp_scaling._ops.attention_form import CAUSAL, Band, Form

_LOWEST = float(np.finfo(np.float32).min)


class Source(NamedTuple):
    """An attention in a graph, with the arrays that its region is given."""

    graph: Graph
    attention: Attention
    layout: Layout
    known: Mapping[Value, Array]

    def in_kernel_layout(
        self, value: Value, places: Mapping[Cut, Cut], row: int | None = None
    ) -> Array:
        """A value that differs only along `places`, computed as if all the scores were 0.

        With `row`, it is that query's part alone.
        """
        scores, axes = self.attention.scores, {cut.axis for cut in places.values()}
        windows: dict[Any, Window] = {
            Cut(a): Window(0, 1) for a, n in enumerate(value.shape) if n > 1 and a not in axes
        }
        if row is not None and (cut := places.get(self.attention.rows)):
            windows[cut] = Window(row, 1)
            places = {axis: other for axis, other in places.items() if other != cut}

        def zeros(shape: Sequence[int]) -> Array:
            return vary(jnp.zeros(shape, scores.aval.dtype), scores.aval.manual_axis_type.varying)

        x = Block({**self.known, scores: zeros}, windows).get(value, {cut: cut for cut in windows})
        return self.layout.scores_to_kernel(x, places)


@dataclasses.dataclass(frozen=True)
class Masking(abc.ABC):
    """How an attention's masks and biases reach `FusedAttention`, beyond its form's band."""

    @abc.abstractmethod
    def arrays(self, source: Source) -> list[Array]:
        """Each has the axes batch, heads, queries and keys, any of which may be 1."""

    @abc.abstractmethod
    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        """The model's result, from `q`, `k`, `v` and `arrays`, or from shards of them."""


@dataclasses.dataclass(frozen=True)
class BandAlone(Masking):
    def arrays(self, source: Source) -> list[Array]:
        return []

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        return attention(*arrays)


class _Mask(NamedTuple):
    """A `Term` by its node's position, as a step must hold no part of a graph."""

    position: int
    operand: int
    places: tuple[tuple[Cut, Cut], ...]
    visible: bool

    def array(self, source: Source) -> Array:
        value = source.graph.nodes[self.position].inputs[self.operand]
        return source.in_kernel_layout(value, dict(self.places)).astype(bool) == self.visible


@dataclasses.dataclass(frozen=True)
class OneFill(Masking):
    """Masks that all give a masked score the same value, so that they can be applied apart."""

    of_queries: tuple[_Mask, ...]
    of_keys: tuple[_Mask, ...]
    fill: float

    def arrays(self, source: Source) -> list[Array]:
        def combined(masks: Sequence[_Mask]) -> Array:
            each = (mask.array(source) for mask in masks)
            return functools.reduce(operator.and_, each, jnp.ones((1, 1, 1, 1), bool))

        return [combined(self.of_queries), *([combined(self.of_keys)] if self.of_keys else [])]

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        return attention_masks.with_one_fill(attention, attention.form.band, self.fill, *arrays)


@dataclasses.dataclass(frozen=True)
class Summed(Masking):
    """All masks and biases as one bias: what the model's own code makes of scores of 0.

    Attributes:
        axes: The axes of the scores that the bias differs along.
        rows: The queries whose rows say all of it, or None if it is needed whole. If it differs
            between queries only by a causal mask, those are the last and the first.
    """

    axes: frozenset[Cut]
    rows: tuple[int, ...] | None

    def arrays(self, source: Source) -> list[Array]:
        places = {axis: cut for axis, cut in source.layout.scores.items() if axis in self.axes}
        scores, keys = source.attention.softmax().scores, source.attention.lengths[1]
        found = (source.in_kernel_layout(scores, places, row) for row in self.rows or [None])
        return [jnp.broadcast_to(x.astype(FLOAT32), (*x.shape[:3], keys)) for x in found]

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        is_causal = attention.form.band == CAUSAL
        run = attention_masks.with_causal_bias if is_causal else attention_masks.with_bias
        return run(attention, attention.form.extra_is_mask, *arrays)


def choose_masking(
    form: Form,
    attention: Attention,
    layout: Layout,
    terms: Sequence[Term],
    constants: Constants,
) -> tuple[Form, Masking]:
    """The form with its band and its extra array, and how to make that array.

    Args:
        form: The form as if there were no mask and no bias.
        attention: The attention.
        layout: Its layout.
        terms: Its masks and biases, split into their parts.
        constants: What is known of the jaxpr's inputs.
    """
    band, bands, others = _find_band(attention, terms, constants)
    if not others:
        return dataclasses.replace(form, band=band), BandAlone()
    varying = [term.varying(constants) for term in others]
    are_masks = all(term.visible is not None for term in others)

    def with_extra(band: Band, axes: set[Cut]) -> Form:
        extra = layout.broadcast_shape({*axes, attention.keys})
        return dataclasses.replace(form, band=band, extra=extra, extra_is_mask=are_masks)

    if are_masks and (fill := _common_fill([*bands, *others])) is not None:
        of_queries, of_keys, axes = list[_Mask](), list[_Mask](), set[Cut]()
        for term, places in zip(others, varying, strict=True):
            mask = _Mask(term.node.position, term.operand, (*places.items(),), bool(term.visible))
            (of_keys if attention.keys in places else of_queries).append(mask)
            axes.update(places if attention.keys in places else ())
        masked = with_extra(band, axes) if of_keys else dataclasses.replace(form, band=band)
        return masked, OneFill(tuple(of_queries), tuple(of_keys), fill)

    scores = attention.softmax().scores
    differing = varying_axes(scores, constants.aliases, constant=attention.scores)
    axes = {axis for axis, cut in layout.scores.items() if cut.axis in differing}
    is_by_key = not any(attention.rows in places for places in varying)
    is_causal = band == CAUSAL and len(bands) == 1 and not math.isnan(bands[0].amount)
    if is_by_key and (not bands or (is_causal and form.queries[1] == form.keys[1])):
        rows = (form.queries[1] - 1, 0) if is_causal else (0,)
        return with_extra(band, axes - {attention.rows}), Summed(frozenset(axes), rows)
    return with_extra(Band(), axes), Summed(frozenset(axes), None)


def _find_band(
    attention: Attention, terms: Sequence[Term], constants: Constants
) -> tuple[Band, list[Term], list[Term]]:
    """The band, the terms that make it, and the others. NaN is the amount of an uneven fill."""
    band, bands, others = Band(), [], []
    for term in terms:
        is_fixed = is_fixed_matrix(term, attention, constants)
        mask = fixed_mask(attention, [term], constants) if is_fixed else None
        if mask is None or mask.band is None:
            others.append(term)
        elif mask.band != Band():
            band = band.intersection(mask.band)
            bands.append(term._replace(amount=mask.fill if mask.has_one_fill else math.nan))
    return band, bands, others


def _common_fill(masks: Sequence[Term]) -> float | None:
    """The score of every masked key, whichever of the masks hide it, if that is one number."""
    fills = {-math.inf if mask.amount < _LOWEST else mask.amount for mask in masks}
    if len(fills) != 1 or math.isnan(fill := fills.pop()):
        return None
    return fill if fill == -math.inf or len({mask.summand for mask in masks}) == 1 else None
