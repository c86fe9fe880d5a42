"""Passes an attention's masks and biases to a fused kernel, in the smallest arrays that are exact.

    jnp.where(causal & padding[:, None, None, :], scores, -1e9)

A kernel takes a band, here `causal`, and at most one extra array, here `padding` with one row for
all queries. `choose_masking` picks these while planning, and the `Masking` that it returns computes
the array. That also corrects the *empty rows*, the queries whose keys are all masked, for which a
kernel's result differs from the model's.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jmp_scaling._base.axes import vary
from jmp_scaling._base.by_value import ByValue
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph import indexing
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Value, upstream
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import BlockEvaluator, Known, Window, slice_of, varying_axes
from jmp_scaling._jax import cache, traits
from jmp_scaling._jax.types import Shape
from jmp_scaling._rewrites.attention import empty_rows
from jmp_scaling._rewrites.attention.attention_spec import (
    MASKED,
    AttentionSpec,
    Band,
    has_keys,
    visible,
)
from jmp_scaling._rewrites.attention.fixed_masks import fixed_mask, is_fixed_matrix
from jmp_scaling._rewrites.attention.layout import Layout
from jmp_scaling._rewrites.attention.operation import FusedAttention
from jmp_scaling._rewrites.attention.recognition import Attention
from jmp_scaling._rewrites.attention.score_mods import AxisMap, Term

_LOWEST = float(np.finfo(np.float32).min)


class MaskSource(NamedTuple):
    """Computes masks and biases with the model's code, from the `known` inputs of the subgraph."""

    attention: Attention
    layout: Layout
    known: Mapping[Value, Array]

    def in_kernel_layout(self, value: Value, axis_map: AxisMap) -> Array:
        """Returns a value that varies only along `axis_map`, computed as if the scores were 0."""
        varying = {sub.axis for sub in axis_map.values()}
        uniform = [a for a, n in enumerate(value.shape) if n > 1 and a not in varying]
        known: dict[Value, Known] = {**self.known, self.attention.scores: self._zeros}
        x = slice_of(value, {SubAxis(axis): Window(0, 1) for axis in uniform}, known)
        return self.layout.scores_to_kernel(x, axis_map)

    def _zeros(self, shape: Shape) -> Array:
        aval = self.attention.scores.aval
        return vary(jnp.zeros(shape, aval.dtype), aval.manual_axis_type.varying)

    def summed(self, axes: frozenset[SubAxis]) -> Array:
        """Returns all masks and biases as one bias, which must vary only along `axes`."""
        axis_map = {axis: sub for axis, sub in self.layout.scores.items() if axis in axes}
        return self.in_kernel_layout(self.attention.softmax().scores, axis_map).astype(FLOAT32)

    def mask(self, term: Term) -> Array:
        return self.in_kernel_layout(term.value, term.axis_map).astype(bool) == bool(term.visible)

    def bias(self, term: Term) -> Array:
        if term.visible is not None:
            return jnp.where(self.mask(term), 0, jnp.float32(max(term.amount, _LOWEST)))
        return self.in_kernel_layout(term.value, term.axis_map).astype(FLOAT32) * term.amount

    def score_mod(self, size: int) -> tuple[core.ClosedJaxpr, list[Array]]:
        """Traces all that the model does between the first dot and the softmax, for `size` rows.

        Returns the jaxpr of `(first_row, raw_scores, *arrays) -> scores`, and the arrays.
        """
        attention, result = self.attention, self.attention.softmax().scores
        rows, sources = attention.rows, self._sources_of(result)
        layout = dataclasses.replace(self.layout, sizes={**self.layout.sizes, rows: size})

        def modify(start: Array, raw_scores: Array, *arrays: Array) -> Array:
            known: dict[Value, Known] = dict(zip(sources, arrays, strict=True))
            scores = raw_scores.astype(attention.scores.aval.dtype)
            known[attention.scores] = lambda shape: layout.scores_from_kernel(scores, shape)
            block = BlockEvaluator(known, {rows: Window(start, size)}, {rows: attention.axes[rows]})
            return layout.scores_to_kernel(block.get(result), layout.scores).astype(FLOAT32)

        arrays = [self.known[value] for value in sources]
        raw_scores = self._zeros(layout.broadcast_shape(layout.sizes)).astype(FLOAT32)
        jaxpr = jax.make_jaxpr(modify)(jnp.int32(0), raw_scores, *arrays)
        # Equal layers get the same jaxpr object, so that JAX's caches recognize it.
        return cache.rewritten(jaxpr, "score_mod", lambda: jaxpr), arrays

    def _sources_of(self, value: Value) -> list[Value]:
        """Returns the subgraph's inputs that a value depends on, other than through the scores."""
        found = upstream([value], stop={*self.known, self.attention.scores})
        return [x for x in found if x in self.known]


class Masking(ByValue):
    """How masks and biases reach `FusedAttention`. This base class is for a band or no mask."""

    def arrays(self, source: MaskSource, spec: AttentionSpec) -> list[Array]:
        """Returns the arrays that follow `q`, `k` and `v`. Each broadcasts to a kernel's scores."""
        return []

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        """Runs the kernel on `q`, `k`, `v` and the result of `arrays`, or on shards of them."""
        return attention(*arrays)

    def finish(self, source: MaskSource, out: Array, *arrays: Array) -> Array:
        """Returns the model's result, given the result and the arguments of `attend`."""
        return out


class AddedKeyMask(Masking):
    """For padding alone, applied by adding a huge negative number to the scores, as in BERT.

    Attributes:
        axes: The axes of the scores along which the sum of the masks varies.
    """

    axes: frozenset[SubAxis]

    def arrays(self, source: MaskSource, spec: AttentionSpec) -> list[Array]:
        return [_for_each_key(source.summed(self.axes), spec)]

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        return empty_rows.with_added_key_mask(attention, *arrays)


class GeneralMasking(Masking):
    """For any masks and biases. The rows that they leave empty are computed after the kernel.

    Attributes:
        row_masks: The masks that hide either all of a query's keys or none.
        masks: The other masks.
        biases: The biases, if they are the same for all queries, and any masks added to them.
        key: Stands for those three in comparisons. Unlike them, it is equal for equal jaxprs.
        summed: Set instead of the fields above if a bias varies between queries. All terms
            are then summed into one bias, which varies along these axes.
        fill: The score that every masked key gets, if all masks agree on it. An empty row then has
            uniform weights, or NaN for -inf, so its scores need not be computed.
        are_added: Whether all masks are added. A NaN then reaches the gradients of `q` and `k`,
            which a `where` would keep it from.
    """

    row_masks: Sequence[Term] = dataclasses.field(default=(), compare=False)
    masks: Sequence[Term] = dataclasses.field(default=(), compare=False)
    biases: Sequence[Term] = dataclasses.field(default=(), compare=False)
    key: Hashable = None
    summed: frozenset[SubAxis] | None = None
    fill: float | None = None
    are_added: bool = False

    def arrays(self, source: MaskSource, spec: AttentionSpec) -> list[Array]:
        """Returns which rows are empty, and then the kernel's extra array if it has one."""

        def combined(masks: Sequence[Term]) -> Array:
            each = map(source.mask, masks)
            return functools.reduce(operator.and_, each, jnp.ones((1, 1, 1, 1), bool))

        is_empty = ~combined(self.row_masks)
        if spec.extra is None:
            return [is_empty]
        extra = _for_each_key(combined(self.masks), spec)
        if not spec.extra_is_mask:
            biases = map(source.bias, self.biases)
            bias = sum(biases) if self.summed is None else source.summed(self.summed)
            extra = _normalised(jnp.where(extra, bias, -jnp.inf))
        return [is_empty | ~has_keys(spec.band, visible(extra), spec.queries[1]), extra]

    def attend(self, attention: FusedAttention, *arrays: Array) -> Array:
        q, k, v, _is_empty, *extra = arrays
        return attention(q, k, v, *extra)

    def finish(self, source: MaskSource, out: Array, *arrays: Array) -> Array:
        q, k, v, is_empty = arrays[:4]
        if self.fill is not None:
            spoiled = (q, k) if self.are_added else ()
            return empty_rows.mean_in_empty_rows(out, v, is_empty, self.fill, spoiled)
        modify, sources = source.score_mod(empty_rows.block_size(q.shape, k.shape[1]))
        return empty_rows.with_empty_rows(modify, out, is_empty, q, k, v, *sources)


def _for_each_key(x: Array, spec: AttentionSpec) -> Array:
    return jnp.broadcast_to(x, (*x.shape[:3], spec.keys[1]))


def _normalised(bias: Array) -> Array:
    """Returns a bias as `AttentionSpec` requires it: at most 0, and -inf where it masks.

    Shifting a row's largest entry to 0 changes no weight, and 16 bits are most precise near 0.
    """
    largest = lax.stop_gradient(jnp.maximum(bias.max(3, keepdims=True), MASKED))
    return jnp.where(bias <= MASKED, -jnp.inf, bias - largest)


def choose_masking(
    spec: AttentionSpec,
    attention: Attention,
    layout: Layout,
    terms: Sequence[Term],
    is_clamped: bool,
    constants: Constants,
) -> tuple[AttentionSpec, Masking]:
    """Returns `spec` with the band and the extra array for `terms`, and how to compute that array.

    `terms` must already be split. `is_clamped` is as in `ScoreMods`.
    """
    bands, others = _find_bands(attention, terms, constants)
    varying = [term.varying(constants) for term in others]
    are_masks = all(term.visible is not None for term in others)

    def choice(
        masking: Masking, axes: set[SubAxis] | None, used: Sequence[tuple[Term, Band]] = bands
    ) -> tuple[AttentionSpec, Masking]:
        """Completes the spec. The extra array varies along `axes`, or is absent for None."""
        band = functools.reduce(Band.intersection, (band for _, band in used), Band())
        extra = None if axes is None else layout.broadcast_shape({*axes, attention.keys})
        return dataclasses.replace(spec, band=band, extra=extra, extra_is_mask=are_masks), masking

    if not others:
        return choice(Masking(), None)
    scores = attention.softmax().scores
    differing = varying_axes(scores, constants.aliases, constant=attention.scores)
    axes = {axis for axis, sub in layout.scores.items() if sub.axis in differing}
    per_query = [term for term, at in zip(others, varying, strict=True) if attention.rows in at]
    if any(term.visible is None for term in per_query):
        # A bias for each query could cancel an added mask, as in a prefix language model. So
        # only the masks that replace the scores can become the band.
        replacing = [(term, band) for term, band in bands if not term.is_added]
        return choice(GeneralMasking(summed=frozenset(axes)), axes, replacing)
    are_unclamped_masks = are_masks and not is_clamped
    # Whether adding each mask rounds a score away completely, as float32's minimum does.
    absorb = all(term.is_added and term.amount <= empty_rows.ABSORBING for term in others)
    has_query_axis = not layout.scores[layout.rows].is_merged  # Not shared with any heads.
    is_plain = has_query_axis and not spec.soft_cap
    if are_unclamped_masks and absorb and not bands and not per_query and is_plain:
        axes.discard(attention.rows)
        return choice(AddedKeyMask(frozenset(axes)), axes)

    row_masks, masks, biases = list[Term](), list[Term](), list[Term]()
    for term, at in zip(others, varying, strict=True):
        part = term._replace(axis_map=at)
        if term.visible is not None and attention.keys not in at:
            row_masks.append(part)
        else:  # A bias could cancel a mask that is added, so they are summed.
            (biases if term.is_added and not are_masks else masks).append(part)
    all_terms = [*(term for term, _ in bands), *others]
    fill = _common_fill(all_terms) if are_unclamped_masks else None
    are_added = all(term.is_added for term in all_terms)
    key = tuple(
        tuple((x.node.position, x.operand, *x.axis_map.items(), x.visible, x.amount) for x in group)
        for group in (row_masks, masks, biases)
    )
    masking = GeneralMasking(row_masks, masks, biases, key, None, fill, are_added)
    axes = {axis for part in (*masks, *biases) for axis in part.axis_map}
    if masks and not biases and all(_is_right_padding(x, attention) for x in masks):
        spec = dataclasses.replace(spec, is_right_padding=True)
    return choice(masking, axes if masks or biases else None)


def _is_right_padding(mask: Term, attention: Attention) -> bool:
    """Whether a mask is `arange(keys) < lengths`, which hides only the last keys."""
    value, axis = mask.value, mask.axis_map.get(attention.keys)
    while axis and (node := value.maker) and (found := indexing.backward(node.eqn, axis)):
        if node.op in traits.INEQUALITIES and found.count(None) == 1 and not axis.is_merged:
            position = int(found[0] is None)
            is_less = node.op in (("gt", "ge") if position else ("lt", "le"))
            return is_less == mask.visible and _counts_up(node.inputs[position], found[position])
        if node.op not in traits.LAYOUT:
            break
        value, axis = node.inputs[0], found[0]
    return False


def _counts_up(value: Value, axis: SubAxis | None) -> bool:
    while axis and (node := value.made_by(*traits.LAYOUT)):
        value, axis = node.inputs[0], (indexing.backward(node.eqn, axis) or [None])[0]
    if not axis or axis.is_merged or not value.maker or value.aval.dtype != jnp.int32:
        return False
    return indexing.iota_axis(value.maker.eqn) == axis.axis


def _find_bands(
    attention: Attention, terms: Sequence[Term], constants: Constants
) -> tuple[list[tuple[Term, Band]], list[Term]]:
    """Returns the terms that are bands, and the other terms. Drops bands that hide nothing."""
    bands, others = [], []
    for term in terms:
        is_fixed = is_fixed_matrix(term, attention, constants)
        mask = fixed_mask(attention, [term], constants) if is_fixed else None
        if mask is None or mask.band is None:
            others.append(term)
        elif mask.band != Band():
            bands.append((term._replace(amount=mask.fill), mask.band))
    return bands, others


def _common_fill(masks: Sequence[Term]) -> float | None:
    """Returns the score of every masked key, if the masks all set the same one or add -inf."""
    fills = {-math.inf if mask.amount < _LOWEST else mask.amount for mask in masks}
    replace = not any(mask.is_added for mask in masks)
    return fills.pop() if fills == {-math.inf} or (replace and len(fills) == 1) else None
