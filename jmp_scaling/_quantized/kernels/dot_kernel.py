"""The base class of the kernels that multiply 8-bit or 4-bit operands.

The reference multiplies in bfloat16, which holds such operands exactly, so a kernel and its
reference multiply the same numbers. Neither applies the operands' float32 scales.

Products are rounded to bfloat16, unless rounding would cost an extra pass over memory. Callers
cast to float32 only after `by_target`, because a backward pass saves the result of `by_target`.
"""

import abc
import functools
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jmp_scaling._formats.format import BFLOAT16, BLOCK_LENGTHS, FLOAT32
from jmp_scaling._jax.kernel import Kernel, NoKernel, select_kernel
from jmp_scaling._jax.kernel_check import disagreement, find_problem
from jmp_scaling._jax.markers import QUANTIZED_SCOPE
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.types import FlatFunction, Shape
from jmp_scaling._quantized.dot_axes import GROUPS, Axes, DotAxes, contract

_MATRICES = DotAxes(Axes((0, 2)), Axes((1, 2)), Axes((0, 1)))  # `a @ b.T`


class DotSpec(NamedTuple):
    """One product. Its arrays are the two operands, then any block scales or group sizes."""

    axes: DotAxes
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, axes: DotAxes, *arrays: Array | np.ndarray) -> "DotSpec":
        return cls(axes, tuple(x.shape for x in arrays), tuple(x.dtype for x in arrays))


class DotKernel(Kernel[DotSpec]):
    """A matmul of narrow operands, which returns float32. `ScaledDot` provides its derivative."""

    # Whether `run` is right on any device. Eager calls and `vmap` then get it, and not `reference`.
    runs_anywhere: ClassVar[bool] = False

    def __call__(self, axes: DotAxes, *arrays: Array) -> Array:
        spec = DotSpec.of(axes, *arrays)
        traced = reference = functools.partial(self.reference, spec)
        if self.runs_anywhere:
            traced = functools.partial(self.run, spec, Target("", None))

        def choose(target: Target) -> FlatFunction | None:
            if isinstance(select_kernel([self], spec, target), NoKernel):
                return reference if self.runs_anywhere else None
            return None if self.runs_anywhere else functools.partial(self.run, spec, target)

        return by_target(traced, choose, *arrays)[0].astype(FLOAT32)

    @abc.abstractmethod
    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        """Returns the product, computed from the narrow operands as they are."""

    def reference(self, spec: DotSpec, *arrays: Array) -> list[Array]:
        """Computes the same product in plain JAX, which runs on any device."""
        a, b, *sizes = arrays
        return [narrow_dot(spec.axes, a.astype(BFLOAT16), b.astype(BFLOAT16), *sizes)]

    def check(self, spec: DotSpec, target: Target) -> str | None:
        # A ragged dot's three products are different operations. Other dots are alike.
        axes = DotAxes(*(Axes(x.labels) for x in spec.axes)) if spec.axes.is_ragged else _MATRICES

        def trial() -> str | None:
            arrays = _random_arrays(axes, spec.dtypes)
            small, one_device = DotSpec.of(axes, *arrays), Target(target.platform, target.device)
            return disagreement(
                jax.jit(functools.partial(self.run, small, one_device))(*arrays),
                jax.jit(functools.partial(self.reference, small))(*arrays),
            )

        return find_problem(self.name, (self, axes, spec.dtypes), trial) if target.is_live else None


def narrow_dot(
    axes: DotAxes,
    *arrays: Array,
    dtype: DTypeLike = BFLOAT16,
    result: DTypeLike = BFLOAT16,
    precision: lax.PrecisionLike = lax.Precision.DEFAULT,
) -> Array:
    """Runs a dot that writes `dtype`, in the scope that `fp8_kernels` reads. Returns `result`."""
    with jax.named_scope(QUANTIZED_SCOPE):
        return contract(axes, *arrays, precision=precision, dtype=dtype).astype(result)


def _random_arrays(axes: DotAxes, dtypes: tuple[np.dtype, ...]) -> list[np.ndarray]:
    """Returns small operands that every format holds exactly, and their sizes or block scales."""
    rng = np.random.default_rng(0)
    shapes = ([4 if label == GROUPS else 128 for label in x.labels] for x in axes[:2])
    operands = [rng.integers(-4, 5, s).astype(d) for s, d in zip(shapes, dtypes, strict=False)]
    if axes.is_ragged:
        return [*operands, np.array([40, 0, 70, 18], np.int32)]
    return operands + [
        (2.0 ** rng.integers(-2, 3, (128, 128 // BLOCK_LENGTHS[d]))).astype(d) for d in dtypes[2:]
    ]
