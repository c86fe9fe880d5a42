"""A matmul of 16-bit operands whose result, or whose operands' gradients, stay in float32.

JAX's own derivative gives neither. It rounds each gradient to its operand's dtype, and it turns a
matmul with a float32 result into two backward matmuls in float32.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.axes import may_be_split
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax import old_cpu
from jmp_scaling._jax.linear import bilinear, linear
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._jax.target import by_target


@dataclasses.dataclass(frozen=True)
class HalfDot:
    """Call it with two operands of any floating dtype, and a ragged dot's group sizes.

    Attributes:
        product: The matmul.
        dtype: What the operands are cast to, also in the backward products.
        wide_result: Whether the result is float32 rather than `dtype`.
        wide_gradients: The operands whose gradients leave their products in float32.
    """

    product: Product
    dtype: np.dtype
    wide_result: bool
    wide_gradients: tuple[int, ...] = ()

    def __call__(self, *args: Any) -> jax.Array:
        if not (self.wide_result or self.wide_gradients):
            return self.plain(*args)
        with_rule = jax.custom_jvp(self.plain)
        with_rule.defjvp(self._derivative, symbolic_zeros=True)
        return with_rule(*args)

    def _narrow(self, x: Any) -> jax.Array:
        return lax.convert_element_type(x, self.dtype)

    def plain(self, lhs: Any, rhs: Any, *rest: Any) -> jax.Array:
        """The product, with JAX's own derivative."""
        args = self._narrow(lhs), self._narrow(rhs), *rest
        if self.wide_result:
            return old_cpu.wide_dot(lambda *xs: self.product(*xs, dtype=FLOAT32), *args)
        return self.product(*args, dtype=self.dtype)

    def _derivative(self, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        operands = [*map(self._narrow, primals[:2]), *primals[2:]]
        result = self._with_rule_attached(*operands) if self.wide_result else self.plain(*operands)
        return result, self._tangent(operands, tangents, result)

    def _with_rule_attached(self, *operands: Any) -> jax.Array:
        """The product of narrow operands, with this rule for a second derivative.

        Calling `self` would hide the matmul inside a call, from a checkpoint policy that saves
        dots.
        """
        attach = jax.custom_jvp(lambda result, *operands: result)
        attach.defjvp(
            lambda xs, ts: (attach(*xs), self._tangent(xs[1:], ts[1:], xs[0])), symbolic_zeros=True
        )
        return attach(self.plain(*operands), *operands)

    def transposable(self, *args: Any) -> jax.Array:
        """The same, for a `custom_jvp` rule, where an operand may be a tangent.

        JAX then transposes the product without differentiating it, and so without our rule.
        """

        avals = [jax.typeof(x) for x in args[:2]]

        def transpose(side: int, cotangent: Any, other: Any, *rest: Any) -> Any:
            aval = avals[side].update(dtype=self.dtype, weak_type=False)
            wide = side in self.wide_gradients
            (grad,) = self._backward(side, aval, wide, cotangent, self._narrow(other), *rest)
            return grad.astype(avals[side].dtype)

        return bilinear(self, transpose, *args)

    def _tangent(self, operands: Sequence[Any], tangents: Sequence[Any], result: Any) -> jax.Array:
        terms = []
        for side, tangent in enumerate(tangents[:2]):
            if isinstance(tangent, SymbolicZero):
                continue
            wide = side in self.wide_gradients and tangent.dtype != self.dtype
            backward = functools.partial(self._backward, side, jax.typeof(operands[side]), wide)
            forward = functools.partial(self._forward, side)
            moved = lax.convert_element_type(tangent, FLOAT32 if wide else self.dtype)
            fixed = [operands[1 - side], *operands[2:]]
            terms.append(linear(forward, backward, [moved], fixed, like=result))
        return functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    def _forward(self, side: int, tangents: list[Any], other: Any, *rest: Any) -> jax.Array:
        with_rule = dataclasses.replace(self, wide_gradients=())
        return with_rule(*((other, *tangents) if side else (*tangents, other)), *rest)

    def _backward(self, side: int, aval: Any, wide: bool, cotangent: Any, *fixed: Any) -> list[Any]:
        via = self._wide_gradient if wide else lambda product, *xs: product(*xs, dtype=self.dtype)
        return [self.product.transpose(side, aval, self._narrow(cotangent), *fixed, via=via)]

    def _wide_gradient(self, product: Product, *args: Any) -> jax.Array:
        def wide(*args: Any) -> list[Any]:
            return [HalfDot(product, self.dtype, wide_result=True)._with_rule_attached(*args)]

        def rounded(*args: Any) -> list[Any]:
            return [product(*args, dtype=self.dtype).astype(FLOAT32)]

        # Devices add up their parts in the product's dtype. In bfloat16 that halves the bytes, and
        # it cannot overflow as it would in float16.
        if self.dtype == BFLOAT16 and any(map(may_be_split, args)):
            return rounded(*args)[0]
        if product.is_convolution:  # cuDNN has none, so XLA would run all of it in float32.
            return by_target(wide, lambda to: rounded if to.platform == "cuda" else None, *args)[0]
        return wide(*args)[0]
