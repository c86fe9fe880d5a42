"""The int8 matmul with int32 sums, for GPUs and TPUs."""

import dataclasses
import functools
import math
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._quantized.dot_axes import DotAxes, split_contraction
from jmp_scaling._quantized.kernels.dot_kernel import DotKernel, DotSpec, narrow_dot

_MAX_TERMS = 2**31 // 127**2  # A longer sum could overflow int32.


@dataclasses.dataclass(frozen=True)
class Int8Kernel(DotKernel):
    """Multiplies two int8 operands, and returns float32."""

    name = "int8"
    platforms: ClassVar[tuple[str, ...]] = "cuda", "rocm", "tpu"  # CPUs have no fast int8 matmul.

    def __call__(self, axes: DotAxes, a: Array, b: Array) -> Array:
        spec = DotSpec.of(axes, a, b)
        reference = functools.partial(self.reference, spec)
        traced = functools.partial(_in_one_sum, axes) if _fits_int32(spec) else reference
        (product,) = by_target(traced, lambda target: self.select(spec, target) or reference, a, b)
        return product.astype(FLOAT32)

    def on(self, target: Target) -> Self | None:
        return self if target.platform in self.platforms else None

    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        if _fits_int32(spec):
            return _in_one_sum(spec.axes, *arrays)
        # Split a contracted axis evenly into a few shorter sums, and add those up in float32.
        (a, b), (lhs, _, out) = arrays, spec.axes
        fewest, summed = -(-_terms(spec) // _MAX_TERMS), lhs.missing_from(out)
        splits = ((i, n) for n in range(fewest, 4 * fewest) for i in summed if a.shape[i] % n == 0)
        axis, count = next(splits, (0, 0))
        if not count or spec.axes.is_sharded:
            return self.reference(spec, a, b)
        axes, a, b = split_contraction(spec.axes, a, b, lhs.labels[axis], count)
        return [narrow_dot(axes, a, b, dtype=jnp.int32, result=FLOAT32).sum(0).astype(BFLOAT16)]


def _in_one_sum(axes: DotAxes, *operands: Array) -> list[Array]:
    return [narrow_dot(axes, *operands, dtype=jnp.int32)]


def _terms(spec: DotSpec) -> int:
    """Returns the length of the sum behind each element of the result. It may be symbolic."""
    return math.prod(spec.shapes[0][axis] for axis in spec.axes.lhs.missing_from(spec.axes.out))


def _fits_int32(spec: DotSpec) -> bool:
    return isinstance(terms := _terms(spec), int) and terms <= _MAX_TERMS
