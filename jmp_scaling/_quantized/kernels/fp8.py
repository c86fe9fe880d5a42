"""The FP8 matmuls, which XLA runs in cuBLASLt or Triton on a GPU with FP8 arithmetic."""

from typing import Self

import numpy as np
from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax import versions
from jmp_scaling._jax.target import Target
from jmp_scaling._quantized.dot_axes import DotAxes
from jmp_scaling._quantized.kernels.dot_kernel import DotKernel, DotSpec, narrow_dot

MIN_CAPABILITY = (8, 9)  # The first NVIDIA GPUs with FP8 arithmetic.


class Fp8Kernel(DotKernel):
    """Multiplies two FP8 operands, and returns float32.

    Attributes:
        exact: Whether to accumulate at full precision, as gradients need since they sum over whole
            batches. On FP8 hardware the default precision selects a faster, coarser accumulator.
        result: The dtype that the product is rounded to. Ask for float32 if the result will be
            stored in float32. XLA then fuses the caller's scale into the kernel, saving a pass.
    """

    name = "FP8"

    exact: bool
    result: np.dtype = BFLOAT16

    def __call__(self, axes: DotAxes, *arrays: Array) -> Array:
        if not self.exact:  # XLA needs no options to choose its kernel for this dot.
            return self.reference(DotSpec.of(axes, *arrays), *arrays)[0].astype(FLOAT32)
        return super().__call__(axes, *arrays)

    def on(self, target: Target) -> Self | None:
        return self if target.capability >= MIN_CAPABILITY else None

    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        # Devices add their partial sums in the dot's dtype, and bfloat16 halves that traffic.
        dtype = BFLOAT16 if target.partitioned else self.result
        precision = versions.exact_fp8_precision() if self.exact else lax.Precision.DEFAULT
        return [
            narrow_dot(spec.axes, *arrays, dtype=dtype, result=self.result, precision=precision)
        ]

    def reference(self, spec: DotSpec, *arrays: Array) -> list[Array]:
        # XLA itself widens FP8 operands on a device without FP8 arithmetic.
        precision = lax.Precision.HIGHEST if self.exact else lax.Precision.DEFAULT
        dtype = BFLOAT16 if self.exact else self.result
        return [
            narrow_dot(spec.axes, *arrays, dtype=dtype, result=self.result, precision=precision)
        ]

    def check(self, spec: DotSpec, target: Target) -> None:
        """Checks nothing: `run` and `reference` are the same XLA operation with other options."""


class RaggedFp8Kernel(DotKernel):
    """Runs `lax.ragged_dot_general` on FP8 operands, on a TPU too. `exact` is as in `Fp8Kernel`."""

    name, runs_anywhere = "ragged FP8", True
    exact: bool

    def on(self, target: Target) -> Self | None:
        return self if target.capability >= MIN_CAPABILITY or target.platform == "tpu" else None

    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        precision = lax.Precision.HIGHEST if self.exact else lax.Precision.DEFAULT
        return [narrow_dot(spec.axes, *arrays, precision=precision)]
