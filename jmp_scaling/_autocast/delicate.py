"""What stays in float32 by default: some matmuls, some results, and the weights' gradients."""

import collections
from collections.abc import Collection, Sequence

import numpy as np

from jmp_scaling._formats.format import FLOAT16, FLOAT32
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.traits import rough_size
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.provenance import Kind
from jmp_scaling._roles.role import WHY_AS_WRITTEN, Role

_SMALL_SHARE = 0.02
_FLOPS_PER_VALUE = 64  # Reading or writing one value takes about as long as this many FLOPs.
_DELICATE_USES = {
    Use.EXPONENTIAL: "feeds a softmax or exp",
    Use.ORDERING: "feeds a sort or argmax",
    Use.PERIODIC: "feeds sin, cos or a rounding",
}


def why_as_written(matmul: Matmul, small: Collection[int]) -> str | None:
    """Returns why the policy alone does not downcast a matmul. A rule or a scope still can."""
    # An input times itself is rounded no more than an input times a weight.
    if matmul.role == Role.ACTIVATIONS and any(x.kind != Kind.COPY for x in matmul.provenance):
        return "neither operand is a weight"
    if matmul.role in WHY_AS_WRITTEN:
        return WHY_AS_WRITTEN[matmul.role]
    if all(identity.role == Role.WEIGHT_FACTORS for identity in matmul.identities):
        return "computes a weight"  # Its cost does not grow with the batch.
    if all(identity.number in small for identity in matmul.identities):
        return f"under {_SMALL_SHARE:.0%} of the work"
    return None


def why_wide_result(matmul: Matmul, dtype: np.dtype) -> str | None:
    """Returns why the result of a matmul with operands of a 16-bit dtype must stay in float32."""
    if matmul.eqn.outvars[0].aval.dtype != FLOAT32:
        return None
    for use, reason in _DELICATE_USES.items():
        if use in matmul.uses:
            return reason
    if dtype == FLOAT16 and Use.RESIDUAL in matmul.uses:  # Pretrained models exceed 65504 there.
        return "added to a residual stream"
    # A GPU runs a convolution with a float32 result wholly in float32. And a function that returns
    # BatchNorm's statistics makes every convolution reach an output.
    is_inner_convolution = op(matmul.eqn) == Op.CONVOLUTION and Use.MATMUL in matmul.uses
    if Use.OUTPUT in matmul.uses and not is_inner_convolution:
        return "last before an output"
    if matmul.sizes.rows * matmul.sizes.columns == 1:  # As in a norm's variance.
        return "an inner product"
    if not matmul.weights and matmul.role != Role.AVERAGE:
        return "neither operand is a weight"
    if len(matmul.weights) == 2 and matmul.sizes.batch != 1:  # As in linear attention's `k.T @ v`.
        return "both operands may be activations"
    return None


def wide_gradients(matmul: Matmul, dtype: np.dtype) -> tuple[int, ...]:
    """Returns the operands whose gradients may be sums over the batch, and so need float32.

    An operand that is already of the compute `dtype` gets a gradient of that dtype.
    """
    # With two computed operands, either could be a weight that the model computes.
    is_computed = [operand.kind != Kind.COPY for operand in matmul.provenance]
    either = all(is_computed) and matmul.sizes.batch == 1
    return tuple(
        i
        for i, (aval, operand) in enumerate(zip(matmul.operands, matmul.provenance, strict=True))
        if aval.dtype != dtype and (operand.copy_of or either or matmul.weights == (i,))
    )


def small_matmuls(matmuls: Sequence[Matmul]) -> frozenset[int]:
    """Returns the numbers of the cheapest matmuls that together cost under 2% of all.

    Matmuls of one shape decide together, so that a deep stack of layers is never split. Only costs
    that are proportional to the number of rows count, so that the batch size does not matter.
    Attention is downcast at any size, because a fused kernel needs that. So are its projections,
    whose results it rounds anyway.
    """
    by_shape = collections.defaultdict(list)
    for matmul in matmuls:
        is_exempt = matmul.role.is_attention or matmul.role in (
            Role.WEIGHT_FACTORS,
            Role.PROJECTION,
        )
        if matmul.uses and not is_exempt:
            by_shape[matmul.sizes].append(matmul)
    costs = {shape: sum(cost(x, x.weights) for x in group) for shape, group in by_shape.items()}
    budget, small = _SMALL_SHARE * sum(costs.values()), []
    for shape in sorted(costs, key=costs.__getitem__):
        budget -= costs[shape]
        if budget <= 0:
            break
        small += [matmul.number for matmul in by_shape[shape]]
    return frozenset(small)


def cost(matmul: Matmul, uncounted: Collection[int] = ()) -> int:
    """Returns a matmul's time in FLOPs, without the traffic of the `uncounted` operands."""
    operands = (aval for i, aval in enumerate(matmul.operands) if i not in uncounted)
    values = sum(rough_size(aval.shape) for aval in (*operands, matmul.eqn.outvars[0].aval))
    repeats = rough_size([matmul.location.repeats])
    return (2 * rough_size(matmul.sizes) + _FLOPS_PER_VALUE * values) * repeats
