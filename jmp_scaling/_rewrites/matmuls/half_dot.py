"""A matmul of 16-bit operands whose result, or whose operands' gradients, stay in float32.

JAX's own derivative gives neither. It rounds each gradient to its operand's dtype, and it turns a
matmul with a float32 result into two backward matmuls in float32.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.axes import may_be_split
from jmp_scaling._base.blame import with_derivative
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax import old_cpu
from jmp_scaling._jax.linear import bilinear, linear
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._jax.target import by_target, hinted_on_gpu, on_gpu
from jmp_scaling._rewrites.matmuls.grouped_kernel import grouped_matmul


@dataclasses.dataclass(frozen=True)
class HalfDot:
    """A 16-bit matmul. Call it with two floating operands, and a ragged dot's group sizes.

    Attributes:
        product: The matmul.
        dtype: What the operands are cast to, also in the backward products.
        wide_result: Whether the result is float32 rather than `dtype`.
        wide_gradients: The operands whose gradients are written in float32, without rounding.
        rounded_on_gpu: Those among them whose gradients are rounded to `dtype` after all.
        barriers: How many optimization barriers a GPU puts on the left operand. XLA merges
            matmuls that share an operand, and copies their other operands and results to do so.
            Matmuls with different numbers of barriers stay separate.
        is_grouped: Whether a ragged dot and its gradients run in a kernel where there is one.
    """

    product: Product
    dtype: np.dtype
    wide_result: bool
    wide_gradients: tuple[int, ...] = ()
    rounded_on_gpu: tuple[int, ...] = ()
    barriers: int = 0
    is_grouped: bool = False

    def __call__(self, *args: Array) -> Array:
        if not (self.wide_result or self.wide_gradients or self.is_grouped):
            return self.plain(*args)
        return with_derivative(self.plain, self._derivative)(*args)

    def _narrow(self, x: Array) -> Array:
        return lax.convert_element_type(x, self.dtype)

    def plain(self, lhs: Array, rhs: Array, *rest: Array) -> Array:
        """Returns the product, with JAX's default derivative."""
        args = _behind_barriers(self._narrow(lhs), self.barriers), self._narrow(rhs), *rest
        multiply = grouped_matmul if self.is_grouped else old_cpu.multiply
        return multiply(self.product, *args, dtype=FLOAT32 if self.wide_result else self.dtype)

    def _derivative(
        self, primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Array, Array]:
        operands = [*map(self._narrow, primals[:2]), *primals[2:]]
        result = self._with_rule_attached(*operands) if self.wide_result else self.plain(*operands)
        return result, self._tangent(operands, tangents, result)

    def _with_rule_attached(self, *operands: Array) -> Array:
        """Returns the product of 16-bit operands, with our derivative rule for second derivatives.

        The rule is attached to the finished product. Calling `self` would put the matmul inside
        a `custom_jvp` call, where a checkpoint policy that saves dots cannot see it.
        """
        attach = jax.custom_jvp(lambda result, *operands: result)
        attach.defjvp(
            lambda xs, ts: (attach(*xs), self._tangent(xs[1:], ts[1:], xs[0])), symbolic_zeros=True
        )
        return attach(self.plain(*operands), *operands)

    def transposable(self, *args: Array) -> Array:
        """Returns the product inside a `custom_jvp` rule, where an operand may be a tangent.

        JAX then transposes the product without differentiating it, which would bypass our
        derivative rule. So this product has a transpose rule as well.
        """
        avals = [jax.typeof(x) for x in args[:2]]

        def transpose(operand: int, cotangent: Array, other: Array, *rest: Array) -> Array:
            aval = avals[operand].update(dtype=self.dtype, weak_type=False)
            wide = operand in self.wide_gradients
            (grad,) = self._backward(operand, aval, wide, cotangent, self._narrow(other), *rest)
            return grad.astype(avals[operand].dtype)

        return bilinear(self, transpose, *args)

    def _tangent(
        self, operands: Sequence[Array], tangents: Sequence[Array], result: Array
    ) -> Array:
        """Returns the result's tangent, as terms that transpose to `_backward`."""
        terms = []
        for operand, tangent in enumerate(tangents[:2]):
            if isinstance(tangent, SymbolicZero):
                continue
            wide = operand in self.wide_gradients and tangent.dtype != self.dtype
            backward = functools.partial(
                self._backward, operand, jax.typeof(operands[operand]), wide
            )
            forward = functools.partial(self._tangent_term, operand)
            cast = lax.convert_element_type(tangent, FLOAT32 if wide else self.dtype)
            fixed = [operands[1 - operand], *operands[2:]]
            terms.append(linear(forward, backward, [cast], fixed, like=result, is_matmul=True))
        return functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    def _tangent_term(
        self, operand: int, tangents: list[Array], other: Array, *rest: Array
    ) -> Array:
        with_rule = dataclasses.replace(self, wide_gradients=(), barriers=0)
        return with_rule(*((other, *tangents) if operand else (*tangents, other)), *rest)

    def _backward(
        self, operand: int, aval: ShapedArray, wide: bool, cotangent: Array, *fixed: Array
    ) -> list[Array]:
        other = _behind_barriers(fixed[0], self.barriers if operand else 0)
        args = self._narrow(cotangent), other, *fixed[1:]
        is_exact = wide and operand not in self.rounded_on_gpu
        via = self._wide_gradient if is_exact else self._narrow_gradient
        gradient = self.product.transpose(operand, aval, *args, via=via)
        # The cast comes last, so that XLA folds any transpose into the matmul.
        return [gradient.astype(FLOAT32) if wide else gradient]

    def _narrow_gradient(self, product: Product, *args: Array) -> Array:
        return HalfDot(product, self.dtype, False, is_grouped=self.is_grouped).plain(*args)

    def _wide_gradient(self, product: Product, *args: Array) -> Array:
        """Runs a backward product and returns float32, unrounded unless that would be slow."""

        def wide(*args: Array) -> list[Array]:
            dot = HalfDot(product, self.dtype, True, is_grouped=self.is_grouped)
            return [dot._with_rule_attached(*args)]

        def rounded(*args: Array) -> list[Array]:
            return [product(*args, dtype=self.dtype).astype(FLOAT32)]

        # Devices add their partial sums in the product's dtype. bfloat16 halves that traffic, and
        # unlike float16 it cannot overflow.
        if self.dtype == BFLOAT16 and any(map(may_be_split, args)):
            return rounded(*args)[0]
        # cuDNN has no 16-bit convolution with a float32 result, so XLA would widen the operands.
        if product.is_convolution:
            return by_target(wide, on_gpu(rounded), *args)[0]
        return wide(*args)[0]


def _behind_barriers(x: Array, count: int) -> Array:
    for _ in range(count):
        x = hinted_on_gpu(lax.optimization_barrier, x)
    return x
