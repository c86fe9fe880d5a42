"""The int8 matmul with int32 sums, for GPUs and TPUs."""

import math
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax.target import Target
from jmp_scaling._quantized.dot_axes import split_contraction
from jmp_scaling._quantized.kernels.dot_kernel import DotKernel, DotSpec, narrow_dot

_MAX_TERMS = 2**31 // 127**2  # A longer sum could overflow int32.


class Int8Kernel(DotKernel):
    """Multiplies two int8 operands."""

    name, runs_anywhere = "int8", True
    platforms: ClassVar[tuple[str, ...]] = "cuda", "rocm", "tpu"  # CPUs have no fast int8 matmul.

    def on(self, target: Target) -> Self | None:
        return self if target.platform in self.platforms else None

    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        (a, b), (lhs, _, out) = arrays, spec.axes
        summed = lhs.missing_from(out)
        if not isinstance(terms := math.prod(a.shape[i] for i in summed), int):  # Symbolic.
            return self.reference(spec, a, b)
        if (fewest := -(-terms // _MAX_TERMS)) <= 1:
            return [narrow_dot(spec.axes, a, b, dtype=jnp.int32)]
        # Split a contracted axis evenly into a few shorter sums, and add those up in float32.
        splits = ((i, n) for n in range(fewest, 4 * fewest) for i in summed if a.shape[i] % n == 0)
        axis, count = next(splits, (0, 0))
        if not count or spec.axes.is_sharded:
            return self.reference(spec, a, b)
        axes, a, b = split_contraction(spec.axes, a, b, lhs.labels[axis], count)
        return [narrow_dot(axes, a, b, dtype=jnp.int32, result=FLOAT32).sum(0).astype(BFLOAT16)]
