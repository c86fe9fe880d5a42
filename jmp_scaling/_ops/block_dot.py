"""The dot `y = x @ w` in MXFP8, NVFP4 or int8, forward and backward.

The scales of these formats run along the contracted axis, and the forward product and the two
backward products each contract a different axis. So each product quantizes its operands afresh.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats import blocks
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._formats.quantize import block_axis, dequantize, split_scales
from jmp_scaling._formats.rounding import via_bfloat16
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._jax.types import Shape
from jmp_scaling._ops.dot_axes import DotAxes, align, contract
from jmp_scaling._ops.kernels.block_scaled import BlockScaledKernel
from jmp_scaling._ops.kernels.int8 import Int8Kernel
from jmp_scaling._ops.scaled_dot import ScaledDot, quantize_lhs, sorted_axes


@dataclasses.dataclass(frozen=True)
class BlockDot(ScaledDot[Array | Quantized]):
    """Takes the activations `x` on the left and the weight `w` on the right.

    It saves `w` as an array for the gradient of `x`, and `x` quantized for the gradient of `w`.

    Attributes:
        x_shape: The shape of `x`, before any padding to whole blocks.
    """

    x_shape: Shape

    def _multiply(self, axes: DotAxes, a: Quantized, b: Quantized, *sizes: Array) -> Array:
        (a_blocks, a_scale), (b_blocks, b_scale) = split_scales(a), split_scales(b)
        if a_blocks is None or b_blocks is None:
            product = Int8Kernel()(axes, a.values, b.values)
        else:
            product = BlockScaledKernel()(axes, a.values, b.values, a_blocks, b_blocks)
        for scale, operand in [(a_scale, axes.lhs), (b_scale, axes.rhs)]:
            product = product if scale is None else product * align(scale, operand, axes.out)
        return product

    def _residuals(
        self, operand: int, args: Sequence[Array], quantized: Sequence[Quantized]
    ) -> Array | Quantized:
        if operand == 0:
            return args[1]  # The weight is in memory anyway, so the backward pass quantizes it.
        x, w, y = self.axes
        saved = quantize_lhs(args[0], self.recipe.weight_gradient.rhs, DotAxes(x, y, w))
        return jax.tree.map(lambda leaf: mark(leaf, SAVED), saved)

    def _tangent(self, operand: int, tangent: Array, saved: Array | Quantized) -> Array:
        if isinstance(saved, Quantized):
            x, w, format = dequantize(saved), tangent, self.recipe.weight_gradient.rhs
            if format.rotated:
                axis = block_axis(self.x_shape, format, sorted_axes(self.axes.lhs, self.axes.rhs))
                x = blocks.unrotated(x, axis, self.x_shape[axis])
        else:
            x, w = tangent, saved
        return contract(self.axes, x.astype(BFLOAT16), w.astype(BFLOAT16)).astype(FLOAT32)

    def _gradient(self, operand: int, cotangent: Array, saved: Array | Quantized) -> Array:
        (x, w, y), cotangent = self.axes, via_bfloat16(cotangent)
        if isinstance(saved, Quantized):
            g = quantize_lhs(cotangent, self.recipe.weight_gradient.lhs, DotAxes(y, x, w))
            return self._multiply(DotAxes(x, y, w), saved, g)
        formats, axes = self.recipe.input_gradient, DotAxes(y, w, x)
        g = quantize_lhs(cotangent, formats.lhs, axes)
        return self._multiply(axes, g, quantize_lhs(saved, formats.rhs, axes.swapped()))
