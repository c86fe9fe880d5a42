"""Takes a softmax's maximum and its sum in one pass over a block of logits, on a GPU.

    largest = z.max(-1)
    total = exp(z - largest[..., None]).sum(-1)

Conditions: it is in the fused loss, the logits are float32, and the maximum has no gradient.

Gain: as written, the sum must wait for the maximum, so the logits are read twice. One reduction
over pairs of a running maximum and a running sum reads them once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._base.blame import blaming
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.windows import BlockEvaluator, Known, as_known
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.derivatives import with_tangent_of
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.blocks.row_loop import RowLoop

_LOWEST = np.finfo(np.float32).min


class SoftmaxSum(NamedTuple):
    """`total = exp(logits - shift).sum(axes)`, beside `largest = logits.max(axes)`."""

    logits: Value
    shift: Value
    exp: Value
    largest: Value
    total: Value
    axes: tuple[int, ...]

    @classmethod
    def at(cls, node: Node) -> "SoftmaxSum | None":
        exp = node.inputs[0].made_by(Op.EXP) if node.op == Op.REDUCE_SUM else None
        if not exp or not (subtract := exp.inputs[0].made_by(Op.SUBTRACT)):
            return None
        (logits, shift), axes = subtract.inputs, traits.reduced_axes(node.eqn)
        keepdims = tuple(1 if axis in axes else n for axis, n in enumerate(logits.shape))
        is_by_row = len(axes) == 1 and shift.shape == keepdims and logits.aval.dtype == FLOAT32
        for user in logits.users if is_by_row else ():
            if user.op == Op.REDUCE_MAX and traits.reduced_axes(user.eqn) == axes:
                return cls(logits, shift, exp.outputs[0], user.outputs[0], node.outputs[0], axes)
        return None


def softmax_sums(loop: RowLoop) -> tuple[int, ...]:
    """Returns the positions among a loop's nodes of the first sum that goes with each maximum."""
    first: dict[Value, int] = {}
    for position, node in enumerate(loop.downstream.nodes):
        found = SoftmaxSum.at(node)
        # A shift that does not come from the logits, such as a baseline, is no softmax's.
        is_softmax = found and found.shift in loop.row_axes and found.total in loop.row_axes
        if found and is_softmax and _is_constant_shift(found.largest):
            first.setdefault(found.largest, position)
    return tuple(first.values())


@blaming("online_softmax")
def evaluate_softmax_sum(node: Node, block: BlockEvaluator[str], known: dict[Value, Known]) -> None:
    """Adds a block's maximum, and the sum that `node` takes, to `known`, which `block` reads."""
    found = SoftmaxSum.at(node)
    assert found is not None
    largest, total = _in_one_pass(found.axes, lax.stop_gradient(block.get(found.logits)))
    known[found.largest] = as_known(largest)
    # The model's shift may differ from the maximum, as it does in a row that is all -inf.
    shift = lax.stop_gradient(block.get(found.shift)).squeeze(found.axes)
    shifted, as_written = total * jnp.exp(largest - shift), block.get(found.exp).sum(found.axes)
    known[found.total] = as_known(with_tangent_of(shifted, as_written))


def _is_constant_shift(largest: Value) -> bool:
    """Whether a maximum has no gradient. JAX's own softmax rules give it none."""
    inside = largest.maker.inside if largest.maker else ()
    return any(map(calls.plain_rule_name, inside)) or _has_no_gradient(largest)


def _has_no_gradient(value: Value, depth: int = 6) -> bool:
    """Whether every use of a value goes through `stop_gradient` within a few operations."""
    return (
        bool(value.users)
        and all(
            user.op in (Op.STOP_GRADIENT, "is_finite")
            or (depth and all(_has_no_gradient(x, depth - 1) for x in user.outputs))
            for user in value.users
        )
        and not value.is_output
    )


def _in_one_pass(axes: tuple[int, ...], logits: Array) -> list[Array]:
    def combine(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        largest = lax.max(a[0], b[0])
        shift = lax.max(largest, _LOWEST)  # Or two values of -inf would give NaN.
        return largest, a[1] * lax.exp(a[0] - shift) + b[1] * lax.exp(b[0] - shift)

    start = np.float32(-np.inf), np.float32(0)
    return list(lax.reduce((logits, jnp.ones_like(logits)), start, combine, axes))
