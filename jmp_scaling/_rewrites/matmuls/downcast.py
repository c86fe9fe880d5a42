"""The rewrites that replace one matmul or convolution by a version in a narrower format."""

import dataclasses
from collections.abc import Sequence

from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._formats.recipe import Recipe
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.markers import recomputed_cast
from jmp_scaling._jax.types import Shape
from jmp_scaling._quantized.block_dot import BlockDot
from jmp_scaling._quantized.dot_axes import DotAxes, label_axes
from jmp_scaling._quantized.fp8_dot import Fp8Dot, GpuFp8Dot
from jmp_scaling._rewrites.interface import Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.half_dot import HalfDot


class DowncastMatmul(Rewrite):
    """A matmul that runs in a recipe.

    Attributes:
        recipe: The formats that the policy asks for. `effective_recipe` is what runs.
        weights: The operands that may be the weight: (0,) or (1,) if that is known, (0, 1) if both
            are inputs and the graph cannot tell, and () if neither is a weight.
        wide_gradients: The operands whose gradients are written in float32. The block formats
            ignore this.
        wide_result: Whether the product is written in float32, without rounding to 16 bits.
        rounded_on_gpu: The weights whose gradients a GPU keeps in bfloat16.
        adds_to_stream: Whether the result is written in float32, so that the same kernel can add
            it to a residual stream.
    """

    recipe: Recipe
    weights: tuple[int, ...]
    wide_gradients: tuple[int, ...]
    _: dataclasses.KW_ONLY
    wide_result: bool = False
    rounded_on_gpu: tuple[int, ...] = ()
    adds_to_stream: bool = False

    @property
    def can_add_to_stream(self) -> bool:
        """Whether its kernel can also add. cuBLAS can, with at most one scale for each operand."""
        format = self.recipe.forward.lhs
        return self.weights == (1,) and format.block_scale is None and format.block != "row"

    @property
    def includes(self) -> tuple[str, ...]:
        return ("bfloat16_gradients",) if self.rounded_on_gpu else ()

    @property
    def writes_float32(self) -> bool:
        return self.wide_result or self.adds_to_stream

    @property
    def effective_recipe(self) -> Recipe:
        """The policy's recipe if the weight is known, or else a variant safe for either operand."""
        return self.recipe if len(self.weights) == 1 else self.recipe.for_either_operand()

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        # If both passes share the narrow copy of a sharded weight, it is gathered only once. A
        # weight stored in another narrow dtype is cast again instead, or it would be in memory
        # twice. This only affects speed, so in doubt assume that the weight is on the right.
        weights = (subgraph.invars[operand].aval for operand in self.weights[-1:])
        return [x.shape for x in weights if x.dtype in (FLOAT32, self.recipe.result)]


class HalfMatmul(DowncastMatmul):
    """Casts the operands to 16 bits, and the result back to the dtype that the model expects.

    Attributes:
        in_jvp_rule: Whether it is in a `custom_jvp` function, where an operand may be a tangent.
        recomputed: The operands whose 16-bit copies the backward pass computes again. Saving a
            dequantized weight, for example, would keep a 16-bit copy of every layer.
        barriers: As in `HalfDot`, to keep it separate from matmuls that share an operand.
        is_grouped: Whether the rewrite "grouped_matmul" applies.
    """

    in_jvp_rule: bool
    recomputed: tuple[int, ...]
    barriers: int = 0
    is_grouped: bool = False

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        is_shared = set(self.weights).isdisjoint(self.recomputed)
        return super().shapes_shared_with_backward(subgraph) if is_shared else []

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        dtype = self.recipe.result
        args = [
            recomputed_cast(x, dtype) if i in self.recomputed else x for i, x in enumerate(args)
        ]
        product = matmuls.Product.of(subgraph.eqn)
        dot = HalfDot(
            product,
            dtype,
            self.writes_float32,
            self.wide_gradients,
            self.rounded_on_gpu,
            self.barriers,
            self.is_grouped,
        )
        if traits.has_partial_sums(subgraph.eqn):
            result = dot.plain(*args)
        else:
            result = dot.transposable(*args) if self.in_jvp_rule else dot(*args)
        return [lax.convert_element_type(result, subgraph.outvars[0].aval.dtype)]


class ScaledMatmul(DowncastMatmul):
    """Quantizes the operands to FP8, MXFP8, NVFP4 or int8, and scales the result back.

    Attributes:
        backward: Whether JAX made the matmul in a backward pass, where it puts the cotangent on
            the left.
        accumulates: Whether the weights' gradients are summed over micro-batches. FP8 only.
        computed: The operands that are computed activations, rather than arrays in memory.
        has_bias: Whether a bias is added to the result.
        in_gpu_form: Whether to quantize in the form for which a GPU moves the fewest bytes.
    """

    backward: bool
    accumulates: bool
    computed: tuple[int, ...]
    has_bias: bool = False
    in_gpu_form: bool = False

    @property
    def includes(self) -> tuple[str, ...]:
        return (*super().includes, *(["fused_quantization"] if self.in_gpu_form else []))

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        # In the other recipes, the two passes quantize a weight along different axes.
        return super().shapes_shared_with_backward(subgraph) if self.recipe.is_fp8 else []

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        eqn, recipe = subgraph.eqn, self.effective_recipe
        lhs, rhs = (lax.convert_element_type(x, FLOAT32) for x in args[:2])
        numbers = matmuls.ragged_numbers(eqn) or matmuls.dimension_numbers(eqn)
        sharding, out = matmuls.out_sharding(eqn), subgraph.outvars[0].aval
        if recipe.is_fp8:
            axes = label_axes(lhs, rhs, numbers, sharding)
            result = self._fp8_dot(axes, args)(lhs, rhs, *args[2:])
            return [lax.convert_element_type(result, out.dtype)]
        # A backward product puts blocks along an operand's free axes, so give a vector one.
        (contracted, _), (batch, _) = matmuls.dimension_numbers(eqn)
        is_vector = [x.ndim == len(contracted) + len(batch) for x in (lhs, rhs)]
        lhs, rhs = (x[..., None] if v else x for x, v in zip((lhs, rhs), is_vector, strict=True))
        axes = label_axes(lhs, rhs, numbers, None if any(is_vector) else sharding)
        is_swapped = self.weights == (0,) and not self.backward
        if is_swapped:  # `BlockDot` takes the weight second.
            lhs, rhs, axes = rhs, lhs, axes.swapped()
        # A trained weight has a gradient and optimizer state, next to which the copy is small.
        saves_weight = self.in_gpu_form and (0 if is_swapped else 1) in self.rounded_on_gpu
        computed = tuple(1 - i if is_swapped else i for i in self.computed)
        shapes = lhs.shape, rhs.shape
        dot = BlockDot(
            recipe, axes, self.backward, shapes, computed, self.in_gpu_form, saves_weight
        )
        result = dot(lhs, rhs)
        if any(is_vector):
            result = lax.reshape(result, out.shape, out_sharding=sharding)
        return [lax.convert_element_type(result, out.dtype)]

    def _fp8_dot(self, axes: DotAxes, args: Sequence[Array]) -> Fp8Dot:
        settings = self.recipe, axes, self.backward, self.weights if self.accumulates else ()
        is_plain = self.recipe.forward.lhs.block == "tensor" and not axes.is_ragged
        if not is_plain or any(x.size == 0 for x in args) or not self.in_gpu_form:
            return Fp8Dot(*settings, self.wide_gradients)
        rounded = {*self.rounded_on_gpu, *(i for i in (0, 1) if args[i].dtype == BFLOAT16)}
        wide = tuple(i for i in self.wide_gradients if i not in rounded)
        return GpuFp8Dot(*settings, wide, self.computed, self.writes_float32, self.has_bias)
