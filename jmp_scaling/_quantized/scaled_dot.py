"""The forward pass and the derivative rule of every dot whose operands are scaled to 8 or 4 bits.

The two subclasses differ in their backward pass. `Fp8Dot` reuses the operands that the forward
pass quantized. `BlockDot` cannot, because its scales run along the contracted axis, and each
backward product contracts a different axis.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.by_value import ByValue
from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats.format import Format
from jmp_scaling._formats.recipe import Recipe
from jmp_scaling._jax.linear import linear
from jmp_scaling._quantized.dot_axes import Axes, DotAxes
from jmp_scaling._quantized.quantize import to_format

Residuals = TypeVar("Residuals")  # The pytree that is saved to compute one operand's gradient.


class ScaledDot(ByValue, abc.ABC, Generic[Residuals]):
    """A dot of two float32 operands that runs in a scaled recipe and returns float32.

    Call it with the operands, and a ragged dot's group sizes. Forward mode multiplies in bfloat16.
    In the methods, `operand` is 0 or 1: the operand that is being differentiated.

    Attributes:
        recipe: The formats of the dot and of its two backward products.
        axes: The labels of its axes.
        lhs_is_gradient: Whether the left operand is a cotangent, and so gets a cotangent's format.
    """

    recipe: Recipe
    axes: DotAxes
    lhs_is_gradient: bool

    def __call__(self, *args: Array) -> Array:
        with_rule = jax.custom_jvp(lambda *args: self._forward(*args)[0])
        with_rule.defjvp(self._jvp, symbolic_zeros=True)
        return with_rule(*args)

    def _forward(self, lhs: Array, rhs: Array, *sizes: Array) -> tuple[Array, list[Quantized]]:
        formats = self.recipe.input_gradient if self.lhs_is_gradient else self.recipe.forward
        a, b = self._quantize(0, lhs, formats.lhs), self._quantize(1, rhs, formats.rhs)
        return self._multiply(self.axes, a, b, *sizes), [a, b]

    def _quantize(self, operand: int, x: Array, format: Format) -> Quantized:
        """Quantizes an operand of the forward product."""
        return quantize_lhs(x, format, self.axes.swapped() if operand else self.axes)

    def _jvp(self, args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        result, quantized = self._forward(*args)

        def term(operand: int) -> Array:
            leaves, tree = jax.tree.flatten(self._residuals(operand, args, quantized))
            forward = lambda ts, *xs: self._tangent(operand, ts[0], jax.tree.unflatten(tree, xs))
            backward = lambda ct, *xs: [self._gradient(operand, ct, jax.tree.unflatten(tree, xs))]
            return linear(forward, backward, [tangents[operand]], leaves, like=result)

        terms = [term(i) for i in (0, 1) if not isinstance(tangents[i], SymbolicZero)]
        return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    @abc.abstractmethod
    def _multiply(self, axes: DotAxes, a: Quantized, b: Quantized, *sizes: Array) -> Array:
        """Returns the product of two quantized operands, with their scales applied."""

    @abc.abstractmethod
    def _residuals(
        self, operand: int, args: Sequence[Array], quantized: Sequence[Quantized]
    ) -> Residuals:
        """Returns what to save of the other operand, given both as passed and as quantized."""

    @abc.abstractmethod
    def _tangent(self, operand: int, tangent: Array, saved: Residuals) -> Array:
        """Returns one operand's contribution to the tangent of the result."""

    @abc.abstractmethod
    def _gradient(self, operand: int, cotangent: Array, saved: Residuals) -> Array:
        """Returns one operand's gradient."""


def quantize_lhs(x: Array, format: Format, axes: DotAxes) -> Quantized:
    """Quantizes the left operand of a dot. For the right operand, pass `axes.swapped()`."""
    return to_format(x, format, sorted_axes(axes.lhs, axes.out), sorted_axes(axes.lhs, axes.rhs))


def sorted_axes(array: Axes, missing_from: Axes) -> tuple[int, ...]:
    """Returns `array.missing_from(...)` by label, so that two operands pick the same block axis."""
    return tuple(sorted(array.missing_from(missing_from), key=array.labels.__getitem__))
