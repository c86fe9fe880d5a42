"""Bringing an attention into the form that kernels take, where that is provably the same."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jmp_scaling._autocast.patterns import masks
from jmp_scaling._autocast.patterns.blockwise import Unsupported
from jmp_scaling._autocast.patterns.layout import Layout, repeats_along
from jmp_scaling._autocast.patterns.mask_source import MaskSource
from jmp_scaling._autocast.patterns.masking import Masking
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._autocast.rewrites import Rewrite, Subgraph
from jmp_scaling._base.axes import varying_alike
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.windows import Block, without_explicit_axes
from jmp_scaling._ops.attention_spec import AttentionSpec
from jmp_scaling._ops.fused_attention import FusedAttention


class Shape(NamedTuple):
    """What is known of an attention that some kernel may take, before its masks are computed."""

    layout: Layout
    treatment: masks.ScoreMods
    repeats: int  # How often the model has repeated each head of the keys and the values.


def shape_of(attention: Attention, constants: Constants) -> Shape:
    """Raises `Unsupported` unless it is scales, masks and biases, a softmax, and nothing else."""
    softmax, second = attention.softmax(), attention.second
    treatment = masks.treatment(attention, softmax.scores, constants)
    if treatment.stop:
        raise Unsupported(f"its scores go through {treatment.stop.op}")
    value, own = second.inputs[attention.weights_side], {second, *softmax.nodes}
    while value is not softmax.result and (node := value.maker):
        if node.op not in masks.LAYOUT or node.inputs[0].size != value.size:
            raise Unsupported(f"its weights go through {node.op}, as with dropout")
        own.add(node)
        value = node.inputs[0]
    value = softmax.scores
    while (node := value.maker) and node not in own:
        own.add(node)
        value = next((x for x in node.inputs if x in attention.dependents), value)
    if own != set(attention.reach.nodes) or any(x.is_output for x in attention.reach.large):
        raise Unsupported("its scores or weights are also returned or used elsewhere")
    layout = Layout.of(attention, softmax.scores)
    (_, k, v), repeats = attention.operands, 1
    if layout.heads and not layout.groups and not attention.scores.aval.sharding.mesh.explicit_axes:
        last = layout.heads[-1]
        repeats = math.gcd(
            *(repeats_along(x, at.get(last)) for x, at in [(k, layout.k), (v, layout.v)])
        )
    return Shape(layout, treatment, repeats)


def form_of(shape: Shape, dtype: np.dtype) -> AttentionSpec:
    """Its form, as if it had no mask and no bias."""
    layout, (features, value_features) = shape.layout, shape.layout.features
    batch, length, heads = layout.lengths(layout.key_groups)
    queries = (*layout.lengths(layout.query_groups), features)
    keys = batch, length, heads // shape.repeats, features
    return AttentionSpec(queries, keys, value_features, dtype, shape.treatment.scale)


@dataclasses.dataclass(frozen=True)
class Fused(Rewrite):
    """Runs an attention through `FusedAttention`.

    Attributes:
        attention: The operation.
        first: The index of the first dot's equation.
        repeats: As in `Shape`.
        masking: How its masks and biases reach the operation.
    """

    attention: FusedAttention
    first: int
    repeats: int
    masking: Masking

    def apply(self, region: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        graph, form = region.graph, self.attention.form
        found = Attention.at(graph, graph.nodes_at(self.first)[0])
        assert found is not None
        layout, result = Layout.of(found, found.softmax().scores), found.second.outputs[0]

        def source(args: Sequence[Array]) -> MaskSource:
            known = dict(zip(graph.values(region.invars), args, strict=True))
            return MaskSource(graph, found, layout, known)

        def operands(*args: Array) -> list[Array]:
            own = source(args)
            q, k, v = layout.to_kernel(*map(Block(own.known, {}).get, found.operands))
            # Taking the first of each head's copies sends it all of their gradient.
            k, v = (x.reshape(*form.keys[:3], self.repeats, -1)[:, :, :, 0] for x in (k, v))
            narrow = [lax.convert_element_type(x, form.dtype) for x in (q, k, v)]
            return [*narrow, *self.masking.arrays(own, form)]

        def back(out: Array, arrays: Sequence[Array], args: Sequence[Array]) -> list[Array]:
            out = self.masking.finish(source(args), out, *arrays)
            return [layout.from_kernel(out.astype(result.aval.dtype), result.shape)]

        mesh = found.scores.aval.sharding.mesh
        if not mesh.explicit_axes:
            arrays = operands(*args)
            return back(self._attend(*arrays), arrays, args)
        spec, whole = layout.spec(found.scores.aval.sharding.spec), jax.NamedSharding(mesh, jax.P())
        kinds = jax.eval_shape(without_explicit_axes(operands, whole), *args)
        specs = [spec] * 3 + [
            jax.P(spec[0] if x.shape[0] > 1 else None, spec[2] if x.shape[1] > 1 else None)
            for x in kinds[3:]
        ]
        arrays = without_explicit_axes(operands, [jax.NamedSharding(mesh, s) for s in specs])(*args)
        local = jax.shard_map(self._attend, mesh=mesh, in_specs=tuple(specs), out_specs=spec)
        return without_explicit_axes(back, [result.aval.sharding])(local(*arrays), arrays, args)

    def _attend(self, *arrays: Array) -> Array:
        # In `shard_map`, a derivative rule needs its arguments to vary along the same mesh axes.
        return self.masking.attend(self.attention, *varying_alike(*arrays))

    def shared_shapes(self, region: Subgraph) -> list[tuple[int, ...]]:
        # Then XLA merges what the backward pass repeats of the forward pass with the original.
        form = self.attention.form
        return [x.shape for x in (*form.arguments[:3], form.result)]
