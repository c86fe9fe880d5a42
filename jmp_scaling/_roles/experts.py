"""Telling the products of a stack of experts from other batched dots.

h = einsum("ecd,edf->ecf", tokens, up)  # Each expert multiplies its tokens by its own weight.
"""

from collections.abc import Sequence

from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import matmuls
from jmp_scaling._roles.matmul import Matmul


def has_experts(matmul: Matmul, earlier: Sequence[Matmul]) -> bool:
    """Whether a matmul is a batched dot by a stack of weights, or a gradient of an earlier one."""
    if not matmuls.has_batch_axes(matmul.eqn):
        return False
    if matmul.location.backward:
        sizes = sorted(map(str, matmul.sizes))
        forward = (x for x in earlier if not x.location.backward)
        if alike := [x for x in forward if sorted(map(str, x.sizes)) == sizes]:
            return all(x.has_experts for x in alike)
    (summed, _), (batch, _) = matmuls.dimension_numbers(matmul.eqn)
    if any(aval.ndim == len(summed) + len(batch) for aval in matmul.operands):
        return False  # A weight that is gathered for each token multiplies only a vector.
    if not matmul.weights or matmul.role.is_attention:
        return False
    if len(matmul.weights) == 2:  # Both are inputs, as in linear attention's `q @ (k.T @ v)`.
        return Use.NO_WEIGHT not in matmul.uses
    # If the parameters are known, another argument is data, such as a graph for each example.
    weight, other = (matmul.provenance[i] for i in (matmul.weights[0], 1 - matmul.weights[0]))
    is_argument = any(x.path for x in weight.inputs)
    return bool(weight.parameters) or not (other.parameters and is_argument)
