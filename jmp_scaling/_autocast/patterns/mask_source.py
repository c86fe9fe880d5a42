"""Computing an attention's masks and biases in a kernel's layout, with the model's own code."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jmp_scaling._autocast.patterns.layout import Layout
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._base.axes import vary
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Graph, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Block, Window
from jmp_scaling._jax import cache


class MaskSource(NamedTuple):
    """An attention in a graph, with the arrays that its region is given."""

    graph: Graph
    attention: Attention
    layout: Layout
    known: Mapping[Value, Array]

    def in_kernel_layout(self, value: Value, places: Mapping[SubAxis, SubAxis]) -> Array:
        """A value that differs only along `places`, computed as if all the scores were 0."""
        scores, axes = self.attention.scores, {cut.axis for cut in places.values()}
        windows: dict[Any, Window] = {
            SubAxis(a): Window(0, 1) for a, n in enumerate(value.shape) if n > 1 and a not in axes
        }
        block = Block({**self.known, scores: self._zeros}, windows)
        return self.layout.scores_to_kernel(block.get(value, {cut: cut for cut in windows}), places)

    def _zeros(self, shape: Sequence[int]) -> Array:
        aval = self.attention.scores.aval
        return vary(jnp.zeros(shape, aval.dtype), aval.manual_axis_type.varying)

    def summed(self, axes: frozenset[SubAxis]) -> Array:
        """All masks and biases as one bias, which differs only along `axes`."""
        places = {axis: cut for axis, cut in self.layout.scores.items() if axis in axes}
        return self.in_kernel_layout(self.attention.softmax().scores, places).astype(FLOAT32)

    def treatment(self, size: int) -> tuple[core.ClosedJaxpr, list[Array]]:
        """All that the model does between the first matmul and the softmax, for `size` rows.

        Returns a jaxpr of the first row's index, the products and some arrays, and those arrays.
        """
        attention, result = self.attention, self.attention.softmax().scores
        rows, sources = attention.rows, self._sources_of(result)
        layout = dataclasses.replace(self.layout, sizes={**self.layout.sizes, rows: size})

        def treat(start: Array, products: Array, *arrays: Array) -> Array:
            known: dict[Value, Array | Callable[..., Array]] = dict(
                zip(sources, arrays, strict=True)
            )
            own = products.astype(attention.scores.aval.dtype)
            known[attention.scores] = lambda shape: layout.scores_from_kernel(own, shape)
            block = Block(known, {rows: Window(start, size)}, {rows: attention.cuts[rows]})
            return layout.scores_to_kernel(block.get(result), layout.scores).astype(FLOAT32)

        arrays = [self.known[value] for value in sources]
        products = self._zeros(layout.broadcast_shape(layout.sizes)).astype(FLOAT32)
        jaxpr = jax.make_jaxpr(treat)(jnp.int32(0), products, *arrays)
        return cache.rewritten(jaxpr, "one for equal layers", lambda: jaxpr), arrays

    def _sources_of(self, value: Value) -> list[Value]:
        """The region's inputs that a value is made from, other than through the scores."""
        found, pending = {self.attention.scores: None}, [value]
        while pending:
            if (value := pending.pop()) not in found:
                found[value] = None
                pending += value.maker.inputs if value.maker and value not in self.known else ()
        return [value for value in found if value in self.known]
