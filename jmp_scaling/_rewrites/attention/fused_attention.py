"""Runs an attention in a fused kernel: cuDNN's or tokamax's on a GPU, and splash on a TPU.

    out = softmax(jnp.where(mask, q @ k.mT * scale + bias, -1e9)) @ v

Conditions: any layout matches, with any number of scales, masks and biases, and a soft cap before
them. Nothing else may happen between the two dots, or read the scores or the weights.

Gain: the scores are never in memory. A device with no kernel recomputes them in the backward pass.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
from jax import Array, lax

from jmp_scaling._base.axes import varying_alike
from jmp_scaling._graph.windows import BlockEvaluator, without_explicit_axes
from jmp_scaling._jax import sources, traits
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._jax.types import Shape
from jmp_scaling._rewrites.attention import attention_kernels
from jmp_scaling._rewrites.attention.attention_spec import AttentionSpec
from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel
from jmp_scaling._rewrites.attention.layout import Layout, repeats_along
from jmp_scaling._rewrites.attention.masking import Masking, MaskSource, choose_masking
from jmp_scaling._rewrites.attention.operation import FusedAttention, cannot_fuse
from jmp_scaling._rewrites.attention.recognition import Attention, Outcome, try_each
from jmp_scaling._rewrites.attention.score_mods import ScoreMods, Splitter
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph, Unsupported
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul
from jmp_scaling._roles.role import Role


def find(context: Context) -> Iterator[Match]:
    if context.options.attention == "plain":
        return
    kernels = [kernel for kernel in attention_kernels.KERNELS if kernel.is_installed()]
    for matmul, _, match, reason in outcomes(context, kernels):
        is_certain = matmul.role == Role.SCORES or matmul.sizes.batch != 1
        if match:
            yield match
        elif context.options.attention == "fused" and is_certain:
            missing = (k.why_not_installed for k in attention_kernels.KERNELS if k not in kernels)
            reason = "; ".join([reason, *missing])
            raise cannot_fuse(reason, sources.source_line(matmul.eqn))


def outcomes(context: Context, kernels: list[AttentionKernel]) -> Iterator[Outcome]:
    """Yields the outcome for each attention, if these are the available kernels."""
    return try_each(context, lambda attention: _match(context, attention, kernels))


def _match(context: Context, attention: Attention, kernels: list[AttentionKernel]) -> Match:
    """Returns the match that runs an attention in one of `kernels`, or raises `Unsupported`."""
    constants, mode = context.analysis.constants, context.options.attention
    if mode == "plain":
        raise Unsupported("attention='plain'")
    if not context.is_on("fused_attention"):
        raise Unsupported("the rewrite 'fused_attention' is off")
    dots = [context.chosen[node.index] for node in (attention.first, attention.second)]
    dtypes = {dot.recipe.result if isinstance(dot, HalfMatmul) else None for dot in dots}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) is None:
        raise Unsupported("its two products do not run in one 16-bit type")
    mods = ScoreMods.of(attention, constants)
    if mods.stop:
        raise Unsupported(f"its scores go through {mods.stop.op}")
    _check_nothing_else_happens(attention)
    layout, sharding = Layout.of(attention), attention.scores.aval.sharding
    if sharding.mesh.explicit_axes and layout.is_split_within_a_head(sharding.spec):
        raise Unsupported("it is split over devices along more than its batch and its heads")

    repeats, (features, value_features) = _head_repeats(attention, layout), layout.features
    batch, length, heads = layout.lengths(layout.key_groups)
    queries = *layout.lengths(layout.query_groups), features
    keys = batch, length, heads // repeats, features
    spec = AttentionSpec(queries, keys, value_features, dtype, mods.scale, soft_cap=mods.soft_cap)
    # A match for the TPU's sake would cost a GPU the recomputation of the scores.
    if context.on_gpu:
        kernels = [kernel for kernel in kernels if kernel.platform == "cuda"]
    _usable(kernels, spec, mode)  # Evaluating the masks takes time, so fail early if possible.
    terms = Splitter(attention, constants).split(mods.terms)
    spec, masking = choose_masking(spec, attention, layout, terms, mods.is_clamped, constants)
    if mode == "blockwise" and spec.is_dense:
        raise Unsupported("a kernel would need its mask or its bias whole")
    operation = FusedAttention(
        spec,
        _usable(kernels, spec, mode),
        blockwise=mode == "blockwise" and spec.queries[1] > ATTENTION_BLOCK,
        required_at=sources.source_line(attention.first.eqn) if mode == "fused" else None,
    )
    recomputed = {node.index for term in terms for node in term.path}
    recomputed.update(attention.downstream.expansions(context.graph, math.prod(attention.lengths)))
    rewrite = Fused(operation, repeats, masking, attention, layout)
    indices = attention.downstream.indices
    return Match(indices, rewrite, tuple(sorted(recomputed.difference(indices))))


def _check_nothing_else_happens(attention: Attention) -> None:
    """Raises `Unsupported` if the weights are modified, or they or the scores have other uses."""
    softmax, downstream = attention.softmax(), attention.downstream
    chain = {attention.second, *softmax.nodes}
    value = attention.second.inputs[attention.weights_operand]
    while value is not softmax.result and (node := value.maker):
        if node.op not in traits.LAYOUT_OR_CAST or node.inputs[0].size != value.size:
            raise Unsupported(f"its weights go through {node.op}, as with dropout")
        chain.add(node)
        value = node.inputs[0]
    value = softmax.scores
    while (node := value.maker) and node not in chain:
        chain.add(node)
        value = next((x for x in node.inputs if x in attention.dependents), value)
    if chain != set(downstream.nodes) or any(x.is_output for x in downstream.large):
        raise Unsupported("its scores or weights are also returned or used elsewhere")


def _head_repeats(attention: Attention, layout: Layout) -> int:
    """Returns how often the model repeats each key and value head, for grouped-query attention."""
    if not layout.heads or layout.groups or attention.scores.aval.sharding.mesh.explicit_axes:
        return 1
    (_, k, v), heads = attention.operands, layout.heads[-1]
    return math.gcd(repeats_along(k, layout.k.get(heads)), repeats_along(v, layout.v.get(heads)))


def _usable(
    kernels: list[AttentionKernel], spec: AttentionSpec, mode: str
) -> tuple[AttentionKernel, ...]:
    """Returns the kernels that support `spec`, or raises `Unsupported` if there are none.

    Unless the mode is "fused", a kernel must also be worth using at this sequence length.
    """
    length, reasons = min(spec.queries[1], spec.keys[1]), {}
    for kernel in kernels:
        is_short = mode != "fused" and length < kernel.least_length
        reasons[kernel] = (
            f"shorter than {kernel.least_length}" if is_short else kernel.why_unsupported(spec)
        )
    if all(reasons.values()):
        message = "; ".join(f"for {kernel.name}, {why}" for kernel, why in reasons.items())
        raise Unsupported(message or "no kernel is installed")
    return tuple(kernel for kernel, why in reasons.items() if not why)


class Fused(Rewrite):
    """Converts an attention's arrays to a kernel's layout, runs the kernel, and converts back.

    Attributes:
        attention: The operation that calls a kernel, or a fallback on a device that has none.
        repeats: How often the model repeats each key and value head. The kernel needs one copy.
        masking: How the masks and biases are passed to the operation.
        found: What the pattern matched. It follows from the equations that are replaced, so it is
            left out of comparisons, and equal jaxprs get equal plans.
        layout: How the model's axes map to the kernel's. It follows from `found`.
    """

    attention: FusedAttention
    repeats: int
    masking: Masking
    found: Attention = dataclasses.field(compare=False)
    layout: Layout = dataclasses.field(compare=False)

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        spec, found, layout = self.attention.spec, self.found, self.layout
        inputs, result = subgraph.inputs, found.second.outputs[0]

        def source_for(args: Sequence[Array]) -> MaskSource:
            return MaskSource(found, layout, dict(zip(inputs, args, strict=True)))

        def prepare(*args: Array) -> list[Array]:
            source = source_for(args)
            q, k, v = layout.to_kernel(
                *map(BlockEvaluator[str](source.known, {}).get, found.operands)
            )
            # The first copy of each head gets the gradient of all copies, which has the same sum.
            k, v = (x.reshape(*spec.keys[:3], self.repeats, -1)[:, :, :, 0] for x in (k, v))
            narrow = [lax.convert_element_type(x, spec.dtype) for x in (q, k, v)]
            masks = self.masking.arrays(source, spec)
            if spec.extra_is_mask and spec.extra and not spec.is_dense:
                masks[-1] = mark(masks[-1], SAVED)  # See `shapes_shared_with_backward`.
            return [*narrow, *masks]

        def finish(out: Array, arrays: Sequence[Array], args: Sequence[Array]) -> list[Array]:
            out = self.masking.finish(source_for(args), out, *arrays)
            return [layout.from_kernel(out.astype(result.aval.dtype), result.shape)]

        mesh = found.scores.aval.sharding.mesh
        if not mesh.explicit_axes:
            arrays = prepare(*args)
            return finish(self._attend(*arrays), arrays, args)
        # On an Explicit mesh, each device runs the kernel on its shard of the batch and the heads.
        qkv = layout.partition_spec(found.scores.aval.sharding.spec)
        replicated = jax.NamedSharding(mesh, jax.P())
        masks = jax.eval_shape(without_explicit_axes(prepare, replicated), *args)[3:]
        specs = [qkv] * 3 + [
            jax.P(qkv[0] if x.shape[0] > 1 else None, qkv[2] if x.shape[1] > 1 else None)
            for x in masks
        ]
        arrays = without_explicit_axes(prepare, [jax.NamedSharding(mesh, s) for s in specs])(*args)
        attend = jax.shard_map(self._attend, mesh=mesh, in_specs=tuple(specs), out_specs=qkv)
        return without_explicit_axes(finish, [result.aval.sharding])(attend(*arrays), arrays, args)

    def _attend(self, *arrays: Array) -> Array:
        # In `shard_map`, a derivative rule needs its arguments to vary along the same mesh axes.
        return self.masking.attend(self.attention, *varying_alike(*arrays))

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        # This lets XLA merge the kernel call that the backward pass repeats with the original.
        spec = self.attention.spec
        return [x.shape for x in (*spec.arguments[: 3 if spec.is_dense else 4], spec.result)]
