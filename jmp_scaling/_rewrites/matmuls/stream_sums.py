"""Lets a dense layer's matmul add its result to a float32 residual stream, on a GPU.

    x = x + (h @ w + bias)

Conditions: nothing else reads the layer's result. On one card it is then not rounded to 16 bits.

Gain: cuBLASLt writes the float32 sum itself, and with Triton the next norm's kernel does. The sum
is saved, and one kernel writes its cotangent in both precisions. cuBLASLt adds in place, so XLA
copies a stream that is saved. A barrier would prevent the copy, but also Triton's fusion.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array, lax

from jmp_scaling._base.axes import is_partitioned
from jmp_scaling._base.blame import with_derivative
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.residual_stream import is_float32_sum, residual_adds
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.linear import linear
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul


def find(context: Context) -> Iterator[Match]:
    if not context.rewrites or context.options.recompute:  # That option saves fewer sums.
        return
    if not context.on_gpu:
        return
    for node in sorted(residual_adds(context.graph), key=lambda node: node.position):
        if not is_float32_sum(node) or len(node.outputs[0].shape) < 2:
            continue
        for operand in (1, 0):
            dot = _dense_layer(node.inputs[operand])
            rewrite = context.rewrites.get(dot.index) if dot else None
            if dot and isinstance(rewrite, DowncastMatmul) and rewrite.can_add_to_stream:
                if not is_partitioned(context.graph.mesh):  # Devices might exchange the result.
                    yield Match((dot.index,), dataclasses.replace(rewrite, adds_to_stream=True))
                yield Match((node.index,), StreamSum(operand, rewrite.recipe.result))
                break


def _dense_layer(value: Value) -> Node | None:
    """Returns the dot that makes `value`, perhaps with a bias, if nothing else reads its result."""
    while value.only_user and (node := value.maker):
        if node.inside or value.aval.dtype != FLOAT32:
            break
        if node.op == Op.DOT:
            columns = len(node.inputs[1].shape) - len(matmuls.dimension_numbers(node.eqn)[0][1])
            return node if columns == 1 and not matmuls.has_batch_axes(node.eqn) else None
        if node.op != Op.ADD or node.inputs[1].size != value.shape[-1]:
            break
        value = node.inputs[0]
    return None


class StreamSum(Rewrite):
    """An addition that is saved, and whose cotangent is rounded once for the matmul.

    Attributes:
        operand: The index of the operand that is the matmul's result.
        dtype: What the matmul's backward pass rounds its cotangent to.
    """

    operand: int
    dtype: np.dtype

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        def backward(cotangent: Array) -> list[Array]:
            # One kernel writes both, so that neither is computed again by each of its readers.
            narrow, wide = lax.optimization_barrier((cotangent.astype(self.dtype), cotangent))
            return [narrow.astype(FLOAT32), wide]

        def derivative(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            total = add(*args)
            return mark(total, SAVED), linear(
                lambda ts: ts[0] + ts[1], backward, tangents, [], total
            )

        add = with_derivative(
            lambda branch, stream: branch + stream, derivative, symbolic_zeros=False
        )
        return [add(args[self.operand], args[1 - self.operand])]
