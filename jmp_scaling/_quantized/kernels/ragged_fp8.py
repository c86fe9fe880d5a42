"""The ragged FP8 matmul of a mixture of experts, for TPUs and for GPUs with FP8 arithmetic."""

import dataclasses
import functools
from typing import Self

from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._quantized.dot_axes import DotAxes
from jmp_scaling._quantized.kernels.dot_kernel import DotKernel, DotSpec, narrow_dot
from jmp_scaling._quantized.kernels.fp8 import MIN_CAPABILITY


@dataclasses.dataclass(frozen=True)
class RaggedFp8Kernel(DotKernel):
    """Runs `lax.ragged_dot_general` on FP8 operands and group sizes, and returns float32.

    Attributes:
        exact: Whether to accumulate at full precision, as gradients need.
    """

    name = "ragged FP8"

    exact: bool

    def __call__(self, axes: DotAxes, *arrays: Array) -> Array:
        spec = DotSpec.of(axes, *arrays)

        def choose(target: Target) -> FlatFunction | None:
            # None keeps the traced dot, which already has FP8 operands.
            return None if self.select(spec, target) else functools.partial(self.reference, spec)

        return by_target(functools.partial(self._dot, axes), choose, *arrays)[0].astype(FLOAT32)

    def on(self, target: Target) -> Self | None:
        return self if target.capability >= MIN_CAPABILITY or target.platform == "tpu" else None

    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        return self._dot(spec.axes, *arrays)

    def _dot(self, axes: DotAxes, *arrays: Array) -> list[Array]:
        precision = lax.Precision.HIGHEST if self.exact else lax.Precision.DEFAULT
        return [narrow_dot(axes, *arrays, precision=precision)]
