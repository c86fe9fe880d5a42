"""The dot `y = x @ w` in MXFP8, NVFP4 or int8, forward and backward.

The scales of these formats run along the contracted axis, and the forward product and the two
backward products each contract a different axis. So each product quantizes its operands afresh.
"""

from collections.abc import Sequence

import jax
from jax import Array

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats.format import BFLOAT16, FLOAT32, Format
from jmp_scaling._formats.rounding import via_bfloat16
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._jax.types import Shape
from jmp_scaling._quantized import blocks
from jmp_scaling._quantized.dot_axes import DotAxes, align, contract
from jmp_scaling._quantized.gpu_quantize import in_bfloat16, laid_out
from jmp_scaling._quantized.kernels.block_scaled import BlockScaledKernel
from jmp_scaling._quantized.kernels.int8 import Int8Kernel
from jmp_scaling._quantized.quantize import block_axis, dequantize, split_scales
from jmp_scaling._quantized.scaled_dot import ScaledDot, quantize_lhs, sorted_axes


class BlockDot(ScaledDot[Array | Quantized]):
    """Takes the activations `x` on the left and the weight `w` on the right.

    It saves `x` quantized for the gradient of `w`.

    Attributes:
        shapes: The shapes of `x` and `w`, before any padding to whole blocks.
        computed: The operands that are not in memory yet.
        on_gpu: Whether to quantize in the form for which a GPU moves the fewest bytes.
        saves_weight: Whether the forward pass quantizes `w` for the backward pass too. That takes
            fewer passes over `w`, and a byte or less of memory for each value.
    """

    shapes: tuple[Shape, Shape]
    computed: tuple[int, ...]
    on_gpu: bool
    saves_weight: bool

    def _multiply(self, axes: DotAxes, a: Quantized, b: Quantized, *sizes: Array) -> Array:
        (a_blocks, a_scale), (b_blocks, b_scale) = split_scales(a), split_scales(b)
        if a_blocks is None or b_blocks is None:
            product = Int8Kernel()(axes, a.values, b.values)
        else:
            product = BlockScaledKernel()(axes, a.values, b.values, a_blocks, b_blocks)
        for scale, operand in [(a_scale, axes.lhs), (b_scale, axes.rhs)]:
            product = product if scale is None else product * align(scale, operand, axes.out)
        return product

    def _quantize(self, operand: int, x: Array, format: Format) -> Quantized:
        return super()._quantize(operand, self._rounded(operand, x), format)

    def _rounded(self, operand: int, x: Array) -> Array:
        """Rounds a computed operand to bfloat16, since a GPU reads it for maxima and for values."""
        return in_bfloat16(x) if self.on_gpu and operand in self.computed else x

    def _residuals(
        self, operand: int, args: Sequence[Array], quantized: Sequence[Quantized]
    ) -> Array | Quantized:
        if operand == 0 and not self.saves_weight:
            return args[1]  # The weight is in memory anyway, so the backward pass quantizes it.
        saved = self._for_gradient(operand, args[1 - operand])
        return jax.tree.map(lambda leaf: mark(leaf, SAVED), saved)

    def _for_gradient(self, operand: int, other: Array) -> Quantized:
        """Quantizes the other operand for the product that gives this operand's gradient."""
        axes, format = self._other(operand)
        q = quantize_lhs(self._rounded(1 - operand, other), format, axes)
        if not self.on_gpu or format.block_scale is not None:
            return q
        # The kernel that writes int8 also transposes it, as the matmul needs.
        return Quantized(laid_out(laid_out(q.values, ()), axes.lhs.missing_from(axes.out)), q.scale)

    def _other(self, operand: int) -> tuple[DotAxes, Format]:
        """Returns that product's axes with the other operand first, and the other's format."""
        this, other, y = self.axes.swapped() if operand else self.axes
        formats = self.recipe.weight_gradient if operand else self.recipe.input_gradient
        return DotAxes(other, y, this), formats.rhs

    def _tangent(self, operand: int, tangent: Array, saved: Array | Quantized) -> Array:
        if isinstance(saved, Quantized):
            (axes, format), shape = self._other(operand), self.shapes[1 - operand]
            saved = dequantize(saved)
            if format.rotated:
                axis = block_axis(shape, format, sorted_axes(axes.lhs, axes.out))
                saved = blocks.unrotated(saved, axis, shape[axis])
        x, w = (saved, tangent) if operand else (tangent, saved)
        return contract(self.axes, x.astype(BFLOAT16), w.astype(BFLOAT16)).astype(FLOAT32)

    def _gradient(self, operand: int, cotangent: Array, saved: Array | Quantized) -> Array:
        x, w, y = self.axes
        cotangent = in_bfloat16(cotangent) if self.on_gpu else via_bfloat16(cotangent)
        saved = saved if isinstance(saved, Quantized) else self._for_gradient(operand, saved)
        if operand:
            g = quantize_lhs(cotangent, self.recipe.weight_gradient.lhs, DotAxes(y, x, w))
            return self._multiply(DotAxes(x, y, w), saved, g)
        axes = DotAxes(y, w, x)
        g = quantize_lhs(cotangent, self.recipe.input_gradient.lhs, axes)
        return self._multiply(axes, g, saved)
