"""A dot or a ragged dot in FP8 with float32 scales, forward and backward.

Both backward products reuse the FP8 operands of the forward product, so only those are saved.
`GpuFp8Dot` is the same dot with one scale for each tensor, arranged for a GPU's compiler.
"""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats.format import BFLOAT16, FLOAT32, Format
from jmp_scaling._formats.rounding import via_bfloat16
from jmp_scaling._quantized.dot_axes import ROWS, Axes, DotAxes, align, contract, split_contraction
from jmp_scaling._quantized.gpu_quantize import laid_out, quantize_tensor
from jmp_scaling._quantized.kernels.fp8 import Fp8Kernel, RaggedFp8Kernel
from jmp_scaling._quantized.quantize import round_with_scale, scale_for, to_format
from jmp_scaling._quantized.scaled_dot import ScaledDot

_Saved: TypeAlias = tuple[Array, ...]  # The other operand's values and scale, and any group sizes.


class Fp8Dot(ScaledDot[_Saved]):
    """Treats both operands alike, so either may be the weight.

    Attributes:
        accumulated: The operands whose gradients are summed over micro-batches.
        wide_gradients: The operands whose gradients are stored in float32.
    """

    accumulated: tuple[int, ...]
    wide_gradients: tuple[int, ...]

    def _forward(self, lhs: Array, rhs: Array, *sizes: Array) -> tuple[Array, list[Quantized]]:
        return super()._forward(_zero_unused_rows(lhs, self.axes.lhs, *sizes), rhs, *sizes)

    def _multiply(self, axes: DotAxes, a: Quantized, b: Quantized, *sizes: Array) -> Array:
        scale = align(a.scale, axes.lhs, axes.out) * align(b.scale, axes.rhs, axes.out)
        kernel = (RaggedFp8Kernel if sizes else Fp8Kernel)(exact=self.lhs_is_gradient)
        return kernel(axes, a.values, b.values, *sizes) * scale

    def _residuals(
        self, operand: int, args: Sequence[Array], quantized: Sequence[Quantized]
    ) -> _Saved:
        # `jax.checkpoint` applies `reduce_precision` to a residual that the forward pass also uses,
        # which on jax 0.10 turns E4M3 values above 240 into NaN. A named copy avoids that.
        values, scale = quantized[1 - operand]
        return checkpoint_name(values, "fp8_operand"), scale, *args[2:]

    def _tangent(self, operand: int, tangent: Array, saved: _Saved) -> Array:
        (values, scale, *sizes), axes = saved, self.axes.swapped() if operand else self.axes
        product = contract(axes, tangent.astype(BFLOAT16), values.astype(BFLOAT16), *sizes)
        return product.astype(FLOAT32) * align(scale, axes.rhs, axes.out)

    def _gradient(self, operand: int, cotangent: Array, saved: _Saved) -> Array:
        (values, scale, *sizes), format = saved, self.recipe.input_gradient.lhs
        this, other, out = self.axes.swapped() if operand else self.axes
        cotangent = _zero_unused_rows(cotangent, out, *sizes)
        if format.block == "row":
            # The saved operand's scales now run along the contraction, so the cotangent takes them.
            scaled = via_bfloat16(cotangent) * align(scale, other, out)
            g = to_format(scaled, format, out.missing_from(this))
            scale = align(g.scale, out, this)
        else:
            g = self._quantize_cotangent(cotangent, format.dtype)
            scale *= g.scale
        axes = DotAxes(out, other, this)
        if sizes:
            return RaggedFp8Kernel(exact=True)(axes, g.values, values, *sizes) * scale
        if operand in self.accumulated:
            return _scale_then_sum_over_devices(axes, g.values, values, scale)
        # A kernel can fuse one scale for the whole tensor, but not a scale for each row.
        is_wide = operand in self.wide_gradients and format.block == "tensor"
        kernel = Fp8Kernel(exact=True, result=FLOAT32 if is_wide else BFLOAT16)
        return kernel(axes, g.values, values) * scale

    def _quantize_cotangent(self, cotangent: Array, dtype: np.dtype) -> Quantized:
        return round_with_scale(via_bfloat16(cotangent), scale_for(cotangent, dtype, None), dtype)


class GpuFp8Dot(Fp8Dot):
    """A dot that is not ragged, with one scale for each tensor.

    Attributes:
        computed: The operands that are not in memory yet. They are rounded to bfloat16 first.
        wide_result: Whether the product is written in float32.
        has_bias: Whether a bias is added to the product.
    """

    computed: tuple[int, ...]
    wide_result: bool
    has_bias: bool

    def _quantize(self, operand: int, x: Array, format: Format) -> Quantized:
        return quantize_tensor(x, format.dtype, is_computed=operand in self.computed)

    def _quantize_cotangent(self, cotangent: Array, dtype: np.dtype) -> Quantized:
        return quantize_tensor(cotangent, dtype, is_computed=True, by_columns=self.has_bias)

    def _multiply(self, axes: DotAxes, a: Quantized, b: Quantized, *sizes: Array) -> Array:
        kernel = Fp8Kernel(self.lhs_is_gradient, FLOAT32 if self.wide_result else BFLOAT16)
        return kernel(axes, a.values, b.values) * (a.scale * b.scale)

    def _residuals(
        self, operand: int, args: Sequence[Array], quantized: Sequence[Quantized]
    ) -> _Saved:
        values, scale = quantized[1 - operand]
        axes = self.axes.swapped() if operand else self.axes
        saved = Quantized(laid_out(values, axes.rhs.missing_from(axes.lhs)), scale)
        return super()._residuals(operand, args, [saved, saved])


def _zero_unused_rows(x: Array, axes: Axes, sizes: Array | None = None) -> Array:
    """Zeroes the rows that are in no group of a ragged dot, so that they cannot affect a scale."""
    if sizes is None:
        return x
    axis = axes.labels.index(ROWS)
    is_used = jnp.arange(x.shape[axis]) < sizes.sum()
    return jnp.where(jnp.expand_dims(is_used, 1 - axis), x, 0)


def _scale_then_sum_over_devices(axes: DotAxes, g: Array, x: Array, scale: Array) -> Array:
    """Returns a weight's gradient, scaling each device's partial sum before the sums are added.

    XLA moves the sum over devices out of the loop over micro-batches only if nothing but a cast
    stands between the two sums.
    """
    (lhs, rhs, out), kernel = axes, Fp8Kernel(exact=True)
    axis, sharding = min(lhs.missing_from(out), default=0), jax.typeof(g).sharding
    if lhs.sharding is not None or rhs.sharding is not None:
        count = g.shape[axis] // sharding.shard_shape(g.shape)[axis]
    else:  # The types do not show the sharding. Assume that the first mesh axis shards the batch.
        count = next((n for n in map(sharding.mesh.shape.get, sharding.mesh.auto_axes) if n > 1), 1)
    if count == 1 or lhs.labels[axis] in out.labels or g.shape[axis] % count:
        return kernel(axes, g, x) * scale
    stacked = out.sharding and out.sharding.update(
        spec=jax.P(sharding.spec[axis], *(None,) * len(out.labels))
    )
    parts = kernel(*split_contraction(axes, g, x, lhs.labels[axis], count, stacked))
    parts *= scale[None] if scale.ndim else scale
    return lax.reduce_sum(parts.astype(BFLOAT16), [0], out_sharding=out.sharding).astype(FLOAT32)
