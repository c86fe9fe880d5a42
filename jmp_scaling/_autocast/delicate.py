"""What rounding would spoil or would not pay for: results, gradients, and small matmuls."""

import collections
from collections.abc import Sequence

import numpy as np

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.traits import rough_size
from jmp_scaling._roles.matmul import Matmul

SMALL_SHARE = 0.02
_FLOPS_PER_VALUE = 64  # Reading or writing a value takes about as long as this many.
_REASONS = {
    Use.EXPONENTIAL: "feeds a softmax or exp",
    Use.ORDERING: "feeds a sort or argmax",
    Use.PERIODIC: "feeds sin, cos or a rounding",
}


def why_wide_result(site: Matmul) -> str | None:
    """Why a 16-bit matmul's result must stay in float32, if it must."""
    if site.eqn.outvars[0].aval.dtype != FLOAT32:
        return None
    for use, reason in _REASONS.items():
        if use in site.uses:
            return reason
    # On a GPU such a convolution runs wholly in float32, and BatchNorm's statistics would make an
    # output of every one.
    is_inner_convolution = op(site.eqn) == Op.CONVOLUTION and Use.MATMUL in site.uses
    if Use.OUTPUT in site.uses and not is_inner_convolution:
        return "last before an output"
    if site.sizes.rows * site.sizes.columns == 1:  # As in a norm's variance.
        return "an inner product"
    if not (site.has_weight or site.averages):
        return "neither operand is a weight"
    return None


def wide_gradients(site: Matmul, dtype: np.dtype) -> tuple[int, ...]:
    """The operands that are not of `dtype`, and whose gradients may be sums over a whole batch."""
    # A weight that the model computes, such as one with an adapter merged in, has no origin.
    may_be_computed = site.origins == (None, None) and site.sizes.batch == 1
    return tuple(
        side
        for side, (aval, origin) in enumerate(zip(site.operands, site.origins, strict=True))
        if aval.dtype != dtype and (origin or may_be_computed)
    )


def small_matmuls(sites: Sequence[Matmul]) -> frozenset[int]:
    """The numbers of the cheapest matmuls that together cost under `SMALL_SHARE` of all.

    Those of one shape decide together, so that a deep stack of layers is never split.
    """
    groups = collections.defaultdict(list)
    for site in sites:
        groups[site.sizes].append(site)
    costs = {shape: sum(map(cost, group)) for shape, group in groups.items()}
    budget, small = SMALL_SHARE * sum(costs.values()), []
    for shape in sorted(costs, key=costs.__getitem__):
        budget -= costs[shape]
        if budget <= 0:
            break
        small += [site.number for site in groups[shape] if not _may_be_attention(site)]
    return frozenset(small)


def _may_be_attention(site: Matmul) -> bool:
    """Attention is lowered at any size: a fused kernel needs that, and saves all its scores."""
    is_first = Use.EXPONENTIAL | Use.MATMUL in site.uses and not site.has_weight
    return site.sizes.batch != 1 and (site.averages or is_first)


def cost(site: Matmul) -> int:
    """A matmul's time, in the FLOPs that would take as long."""
    values = sum(rough_size(v.aval.shape) for v in (*site.eqn.invars[:2], *site.eqn.outvars))
    return (2 * rough_size(site.sizes) + _FLOPS_PER_VALUE * values) * rough_size(
        [site.place.repeats]
    )
