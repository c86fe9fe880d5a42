"""A dot in MXFP8, NVFP4 or int8, forward and backward.

Their scales lie along the contraction, and each of the three products of `y = x @ w` contracts
another axis. So each rounds its own two operands.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats import blocks
from jmp_scaling._formats.format import BFLOAT16, FLOAT32, Format
from jmp_scaling._formats.quantize import block_axis, dequantize, split_scales, to_format
from jmp_scaling._formats.recipe import Operands, Recipe
from jmp_scaling._formats.rounding import via_bfloat16
from jmp_scaling._jax.linear import linear
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._ops.narrow_kernels import Sides, block_product, int8_product
from jmp_scaling._ops.sides import Side, align, contract, label


def block_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    dimension_numbers: Any,
    recipe: Recipe,
    lhs_is_weight: bool = False,
    lhs_is_gradient: bool = False,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general` with a float32 result. Forward mode multiplies in bfloat16."""
    operands = [lax.convert_element_type(x, FLOAT32) for x in (lhs, rhs)]
    left, right, out = label(operands[0], operands[1], dimension_numbers, out_sharding)
    forward = recipe.input_gradient if lhs_is_gradient else recipe.forward
    if lhs_is_weight and not lhs_is_gradient:
        return _Dot(recipe, forward, right, left, out)(*operands[::-1])
    return _Dot(recipe, forward, left, right, out)(*operands)


@dataclasses.dataclass(frozen=True)
class _Dot:
    recipe: Recipe
    forward: Operands
    x: Side
    w: Side
    y: Side

    def __call__(self, x: jax.Array, w: jax.Array) -> jax.Array:
        with_rule = jax.custom_jvp(self._result)
        with_rule.defjvp(self._derivative, symbolic_zeros=True)
        return with_rule(x, w)

    def _result(self, x: jax.Array, w: jax.Array) -> jax.Array:
        a = _rounded(x, self.forward.lhs, self.x, self.w, self.y)
        b = _rounded(w, self.forward.rhs, self.w, self.x, self.y)
        return _product(a, b, (self.x, self.w, self.y))

    def _derivative(self, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (x, w), result, terms = primals, self._result(*primals), []
        if not isinstance(tangents[0], SymbolicZero):
            # The weight is in memory anyway, so the backward pass rounds it when it needs it.
            terms.append(linear(self._x_tangent, self._x_gradient, tangents[:1], [w], like=result))
        if not isinstance(tangents[1], SymbolicZero):
            saved = _rounded(x, self.recipe.weight_gradient.rhs, self.x, self.y, self.w)
            leaves, treedef = jax.tree.flatten(saved)
            tangent = functools.partial(self._w_tangent, treedef, x.shape)
            gradient = functools.partial(self._w_gradient, treedef)
            kept = [mark(leaf, SAVED) for leaf in leaves]
            terms.append(linear(tangent, gradient, tangents[1:], kept, like=result))
        return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    def _x_gradient(self, cotangent: jax.Array, w: jax.Array) -> list[jax.Array]:
        formats = self.recipe.input_gradient
        g = _rounded(via_bfloat16(cotangent), formats.lhs, self.y, self.w, self.x)
        b = _rounded(w, formats.rhs, self.w, self.y, self.x)
        return [_product(g, b, (self.y, self.w, self.x))]

    def _w_gradient(self, treedef: Any, cotangent: jax.Array, *saved: Any) -> list[jax.Array]:
        format = self.recipe.weight_gradient.lhs
        g = _rounded(via_bfloat16(cotangent), format, self.y, self.x, self.w)
        return [_product(treedef.unflatten(saved), g, (self.x, self.y, self.w))]

    def _x_tangent(self, tangents: list[Any], w: jax.Array) -> jax.Array:
        return self._in_bfloat16(tangents[0], w)

    def _w_tangent(self, treedef: Any, shape: Any, tangents: list[Any], *saved: Any) -> jax.Array:
        x, format = dequantize(treedef.unflatten(saved)), self.recipe.weight_gradient.rhs
        if format.rotated:
            axis = block_axis(shape, format, _summed(self.x, self.w))
            x = blocks.unrotated(x, axis, shape[axis])
        return self._in_bfloat16(x, tangents[0])

    def _in_bfloat16(self, x: jax.Array, w: jax.Array) -> jax.Array:
        sides = self.x, self.w, self.y
        return contract(x.astype(BFLOAT16), w.astype(BFLOAT16), sides=sides).astype(FLOAT32)


def _rounded(x: jax.Array, format: Format, own: Side, other: Side, out: Side) -> Quantized:
    return to_format(x, format, _summed(own, out), _summed(own, other))


def _summed(own: Side, out: Side) -> tuple[int, ...]:
    """The axes that a product sums over, in an order that makes both operands choose alike."""
    return tuple(sorted(own.missing_from(out), key=own.labels.__getitem__))


def _product(a: Quantized, b: Quantized, sides: Sides) -> jax.Array:
    (a_blocks, a_scale), (b_blocks, b_scale) = split_scales(a), split_scales(b)
    if a_blocks is None:
        product = int8_product(a.values, b.values, sides)
    else:
        product = block_product(a.values, b.values, a_blocks, b_blocks, sides)
    for scale, side in [(a_scale, sides[0]), (b_scale, sides[1])]:
        product = product if scale is None else product * align(scale, side, sides[2])
    return product
