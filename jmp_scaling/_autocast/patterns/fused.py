"""Bringing an attention into the form that kernels take, where that is provably the same."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._autocast.patterns import masks
from jmp_scaling._autocast.patterns.layout import Layout, repeats_along
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._autocast.patterns.rows import Unfit
from jmp_scaling._autocast.steps import Region, Step
from jmp_scaling._jaxpr.blocks import Block, Window, varying_axes, without_explicit_axes
from jmp_scaling._jaxpr.constants import Constants
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.graph import Value
from jmp_scaling._ops.attention import FusedAttention
from jmp_scaling._ops.attention_form import Band, Form

_FAR_BELOW = -30000.0  # float16 holds it, and its `exp` is 0.


class Shape(NamedTuple):
    """What is known of an attention that some kernel may take, before its masks are computed."""

    layout: Layout
    treatment: masks.Treatment
    scores: Value  # The softmax's operand.
    repeats: int  # How often the model has repeated each head of the keys and the values.


def shape_of(attention: Attention, constants: Constants) -> Shape:
    """Raises `Unfit` unless it is scales, masks and biases, a softmax, and nothing else."""
    softmax, second = attention.softmax(), attention.second
    treatment = masks.treatment(attention, softmax.scores, constants)
    if treatment.stop:
        raise Unfit(f"its scores go through {treatment.stop.op}")
    value, own = second.inputs[attention.weights_side], {second, *softmax.nodes}
    while value is not softmax.result and (node := value.maker):
        if node.op not in masks.LAYOUT or node.inputs[0].size != value.size:
            raise Unfit(f"its weights go through {node.op}, as with dropout")
        own.add(node)
        value = node.inputs[0]
    value = softmax.scores
    while (node := value.maker) and node not in own:
        own.add(node)
        value = next((x for x in node.inputs if x in attention.dependents), value)
    if own != set(attention.reach.nodes) or any(x.is_output for x in attention.reach.large):
        raise Unfit("its scores or weights are also returned or used elsewhere")
    layout = Layout.of(attention, softmax.scores)
    k, v = attention.first.inputs[attention.key_side], second.inputs[1 - attention.weights_side]
    repeats = 1
    if layout.heads and not layout.groups and not attention.scores.aval.sharding.mesh.explicit_axes:
        last = layout.heads[-1]
        repeats = math.gcd(
            *(repeats_along(x, at.get(last)) for x, at in [(k, layout.k), (v, layout.v)])
        )
    return Shape(layout, treatment, softmax.scores, repeats)


def form_of(attention: Attention, shape: Shape, dtype: np.dtype) -> Form:
    """Its form, as if it had no mask and no bias."""
    queries = (*shape.layout.lengths(shape.layout.query_groups), shape.layout.features)
    batch, keys, heads = shape.layout.lengths(shape.layout.key_groups)
    return Form(
        queries, (batch, keys, heads // shape.repeats, queries[3]), dtype, shape.treatment.scale
    )


def with_dense_terms(
    form: Form, attention: Attention, shape: Shape, constants: Constants
) -> tuple[Form, tuple[int, ...]]:
    """The form with all masks and biases as one array, and the axes that it differs along."""
    varying = varying_axes(shape.scores, constants.aliases, constant=attention.scores)
    own = [axis for axis, cut in shape.layout.scores.items() if cut.axis in varying]
    lengths = shape.layout.lengths(shape.layout.score_groups)
    extra = tuple(
        n if set(group) & set(own) else 1
        for n, group in zip(lengths, shape.layout.score_groups, strict=True)
    )
    is_mask = all(term.visible is not None for term in shape.treatment.terms)
    return dataclasses.replace(form, band=Band(), extra=extra, extra_is_mask=is_mask), tuple(
        sorted(varying)
    )


@dataclasses.dataclass(frozen=True)
class Fused(Step):
    """Runs an attention through `FusedAttention`.

    Attributes:
        attention: The operation.
        first: The index of the first dot's equation.
        repeats: As in `Shape`.
        varying: The axes of the softmax's operand that its masks and biases differ along.
    """

    attention: FusedAttention
    first: int
    repeats: int
    varying: tuple[int, ...]

    def apply(self, region: Region, args: Sequence[Any]) -> Sequence[Any]:
        graph, form = region.graph, self.attention.form
        found = Attention.at(graph, graph.nodes_at(self.first)[0])
        assert found is not None
        scores, result = found.softmax().scores, found.second.outputs[0]
        layout = Layout.of(found, scores)

        def operands(*args: Any) -> list[Any]:
            known = dict(zip(graph.values(region.invars), args, strict=True))
            values = [found.first.inputs[1 - found.key_side], found.first.inputs[found.key_side]]
            values.append(found.second.inputs[1 - found.weights_side])
            q, k, v = layout.to_kernel(*map(Block(known, {}).get, values))
            # Taking the first of each head's copies sends it all of their gradient.
            k, v = (x.reshape(*form.keys[:3], self.repeats, -1)[:, :, :, 0] for x in (k, v))
            extra = []
            if form.extra:
                is_empty, dense = self._terms(known, found, scores, layout)
                q, extra = jnp.where(is_empty, jnp.zeros_like(q), q), [dense]
            return [*(lax.convert_element_type(x, form.dtype) for x in (q, k, v)), *extra]

        def back(out: Any) -> list[Any]:
            return [layout.from_kernel(out.astype(result.aval.dtype), result.shape)]

        mesh = found.scores.aval.sharding.mesh
        if not mesh.explicit_axes:
            return back(self.attention(*operands(*args)))
        specs = layout.specs(found.scores.aval.sharding.spec, form.extra)
        arrays = without_explicit_axes(operands, [jax.NamedSharding(mesh, s) for s in specs])(*args)
        local = jax.shard_map(self._on_shards, mesh=mesh, in_specs=tuple(specs), out_specs=specs[0])
        return without_explicit_axes(back, [result.aval.sharding])(local(*arrays))

    def _on_shards(self, *arrays: Any) -> jax.Array:
        form = self.attention.form.for_arrays(*arrays)
        return dataclasses.replace(self.attention, form=form)(*arrays)

    def _terms(
        self, known: Mapping[Value, Any], found: Attention, scores: Value, layout: Layout
    ) -> Any:
        """All masks and biases as one array: what the code makes of scores of 0.

        In a row that is all masked, the scores are replaced or lost in rounding, and that array
        alone decides the weights. A kernel gives the same if the row's query is 0.
        """
        form = self.attention.form
        fixed: Any = {
            a: Cut(a) for a, n in enumerate(scores.shape) if n > 1 and a not in self.varying
        }
        zeros = lambda shape: jnp.zeros(shape, found.scores.aval.dtype)
        block = Block({**known, found.scores: zeros}, dict.fromkeys(fixed, Window(0, 1)))
        dense = layout.scores_to_kernel(block.get(scores, fixed), form.extra or ()).astype(
            jnp.float32
        )
        # The shift changes no weight, and puts the bias's best entries where 16 bits are finest.
        largest = lax.stop_gradient(
            jnp.maximum(dense.max(-1, keepdims=True), jnp.finfo(jnp.float32).min)
        )
        dense = jnp.maximum(dense - largest, _FAR_BELOW)
        if form.extra_is_mask:
            dense = dense == dense.max(-1, keepdims=True)
        dense = dense if form.extra_is_mask else lax.convert_element_type(dense, form.dtype)
        return (largest <= masks.MASKED).swapaxes(1, 2), dense

    def shared_shapes(self, region: Region) -> list[tuple[int, ...]]:
        # Then XLA merges the backward pass's call of the forward kernel with the first.
        form = self.attention.form
        return [form.queries, form.keys, *filter(None, [form.extra])]
