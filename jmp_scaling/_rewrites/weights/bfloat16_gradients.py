"""Keeps a weight's gradient in bfloat16 on a GPU, as PyTorch's autocast does.

    y = x @ w  # And nothing else reads `w`.

Conditions: one matmul is the weight's only reader and there are no micro-batches, so nothing is
added to that gradient. Rounding it once costs less accuracy than rounding the operands did.

Gain: half the gradient's memory and traffic, because XLA widens it inside the optimizer's kernels.
"""

from collections.abc import Container
from typing import NamedTuple

from jmp_scaling._graph.graph import Value, graph_of
from jmp_scaling._jax import calls, traits, versions
from jmp_scaling._jax.names import Op
from jmp_scaling._roles.analysis import Analysis, CallSite
from jmp_scaling._roles.matmul import Matmul

_KEEP_GRADIENT = (Op.RESHAPE, Op.TRANSPOSE, Op.SQUEEZE, "sharding_constraint", "reshard")


class Reader(NamedTuple):
    """A matmul, and the index of one of its operands."""

    matmul: Matmul
    operand: int


def sole_readers(analysis: Analysis, frozen: Container[int]) -> frozenset[tuple[int, int]]:
    """Returns the matmul's number and the operand for each weight that only one matmul reads.

    `frozen` has the numbers of the inputs that get no gradient, which are left out.
    """
    inputs = enumerate(graph_of(analysis.jaxpr).inputs)
    readers = (sole_reader(analysis, x) for number, x in inputs if number not in frozen)
    return frozenset((x.matmul.number, x.operand) for x in readers if x)


def sole_reader(analysis: Analysis, value: Value) -> Reader | None:
    """Returns the matmul that has `value` as its weight, if nothing else reads any of it."""
    node = value.only_user
    if not node or node.inputs.count(value) != 1 or traits.has_partial_sums(node.eqn):
        return None
    position, found = node.inputs.index(value), analysis.found.get(node.index)
    if node.op in _KEEP_GRADIENT and not node.inside:
        return sole_reader(analysis, node.outputs[0])
    if node.op == Op.DOT and isinstance(found, Matmul):
        return Reader(found, position) if position in found.weights else None
    is_stack = node.op == Op.SCAN and position >= sum(versions.scan_layout(node.eqn))
    if isinstance(found, CallSite) and (is_stack or node.op in (Op.JIT, Op.CHECKPOINT)):
        return sole_reader_of_operand(found, position) if calls.bodies(node.eqn) else None
    return None


def sole_reader_of_operand(call: CallSite, position: int) -> Reader | None:
    """Like `sole_reader`, for an operand of a call or a scan."""
    (body,) = call.bodies
    (value,) = graph_of(body.jaxpr).values([versions.opened(body.jaxpr).invars[position]])
    return sole_reader(body, value)
