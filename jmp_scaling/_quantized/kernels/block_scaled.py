"""The block-scaled matmul of MXFP8 and NVFP4: `lax.scaled_dot`, on Blackwell and newer GPUs."""

import math
from typing import Self

import jax
from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, BLOCK_LENGTHS
from jmp_scaling._jax.markers import QUANTIZED_SCOPE
from jmp_scaling._jax.shards import on_shards
from jmp_scaling._jax.target import Target
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._quantized.dot_axes import Axes
from jmp_scaling._quantized.kernels.dot_kernel import DotKernel, DotSpec, narrow_dot
from jmp_scaling._quantized.quantize import times_block_scales


class BlockScaledKernel(DotKernel):
    """Multiplies operands that have a scale for each short block along the contraction.

    It takes `a, b, a_scales, b_scales`.
    """

    name = "scaled dot"

    def on(self, target: Target) -> Self | None:
        can_partition = target.devices == 1 or target.mesh is not None  # See `run`.
        return self if target.capability >= (10, 0) and can_partition else None

    def why_unsupported(self, spec: DotSpec) -> str | None:
        if math.prod(spec.shapes[0]) != math.prod(spec.shapes[2]) * BLOCK_LENGTHS[spec.dtypes[2]]:
            return "an incomplete last block"
        return "explicit sharding" if spec.axes.is_sharded else None

    def reference(self, spec: DotSpec, *arrays: Array) -> list[Array]:
        a, b = (times_block_scales(arrays[i], arrays[i + 2], BFLOAT16) for i in (0, 1))
        return [narrow_dot(spec.axes, a, b)]

    def run(self, spec: DotSpec, target: Target, *arrays: Array) -> list[Array]:
        # The kernel takes matrices, or stacks of matrices, with their blocks along the last axis.
        (lhs, rhs, out), (batch, summed) = spec.axes, spec.axes.batch_and_summed()
        sizes = dict(zip(lhs.labels + rhs.labels, spec.shapes[0] + spec.shapes[1], strict=True))
        # The axis that has the blocks, and so fewer scales than elements, goes last.
        summed.sort(key=lambda label: spec.shapes[2][lhs.labels.index(label)] != sizes[label])
        rows, columns = ([i for i in x.labels if i not in batch + summed] for x in (lhs, rhs))

        def as_matrices(x: Array, axes: Axes, free: list[int]) -> Array:
            x = x.transpose([axes.labels.index(label) for label in batch + free + summed])
            leading = (math.prod(sizes[i] for i in group) for group in (batch, free) if group)
            return x.reshape(*leading, -1)

        matrices = list(map(as_matrices, arrays, (lhs, rhs) * 2, (rows, columns) * 2))
        kernel: FlatFunction = _scaled_dot
        if target.devices > 1:
            # XLA fails to compile this operation for several devices, even within `shard_map`,
            # unless it first sees the operation after it has partitioned the program.
            x, w, y = ("b" + term if batch else term for term in ("mk", "nk", "mn"))
            counts = dict(zip(x + w, matrices[2].shape + matrices[3].shape, strict=True))
            inputs = [" ".join(term) for term in (x, w, x, w)]
            kernel = on_shards(kernel, inputs, [" ".join(y)], counts, target)
        labels = batch + rows + columns
        product = kernel(*matrices)[0].reshape([sizes[label] for label in labels])
        return [product.transpose([labels.index(label) for label in out.labels])]


def _scaled_dot(a: Array, b: Array, a_scales: Array, b_scales: Array) -> list[Array]:
    dims = ((a.ndim - 1,),) * 2, (tuple(range(a.ndim - 2)),) * 2
    with jax.named_scope(QUANTIZED_SCOPE):
        return [
            lax.scaled_dot(a, b, lhs_scale=a_scales, rhs_scale=b_scales, dimension_numbers=dims)
        ]
