"""Checks the tail of a loss, which is the formula that combines its sums over the batch.

Slices can be differentiated one by one if the tail is affine in the sums that need the model. That
holds for `errors.sum() / count + decay`, and not for `sqrt(errors.mean())`.
"""

from collections.abc import Collection

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.two_sizes import (
    UNKNOWN,
    Degree,
    TwoSizes,
    join_degrees,
)


def is_affine(node: Node, operands: list[int]) -> bool:
    """Whether a node is affine in these operands together. A call's body is checked apart."""
    if calls.bodies(node.eqn):
        is_opaque = calls.has_user_rule(node.eqn) or calls.plain_rule_name(node.eqn)
        return not (is_opaque or node.op == Op.WHILE or (node.op == Op.COND and 0 in operands))
    if node.op == "sqrt":  # As in `jnp.linalg.norm(x) ** 2`.
        (root,) = node.outputs
        return not root.is_output and all(map(_is_squared_root, root.users))
    return _is_squared_root(node) or traits.is_linear(node.eqn, operands)


def _is_squared_root(node: Node) -> bool:
    if not node.inputs or not node.inputs[0].made_by("sqrt"):
        return False
    if node.op == Op.POWER:
        return Constants().number(node.inputs[1]) == 2
    return len(set(node.inputs)) == 1 and sum(traits.operand_powers(node.eqn) or ()) == 2


def degree_of_loss(traces: TwoSizes, terms: Collection[Call]) -> Degree:
    """Returns the degree of an affine tail that has no counts: 0 for a mean, and 1 for a sum."""

    def transfer(frame: Frame, node: Node, operands: list[Degree]) -> list[Degree]:
        if Call(frame, node) in terms:
            return [1]
        if node.op == "dim_as_value":  # Its degree is among the constants'.
            return [None]
        return [_degree_of_result(node, operands)] * len(node.outputs)

    whole, flow = traces.whole, Flow[Degree](None, transfer, join_degrees, through_conditions=True)
    degrees = dataflow.forward(flow, whole, [0] * len(whole.inputs), traces.constants)
    return degrees.of(whole, whole.graph.outputs[:1])[0]


def _degree_of_result(node: Node, operands: list[Degree]) -> Degree:
    if node.op in (Op.MULTIPLY, Op.DIVIDE, Op.DOT):
        a, b = operands
        if a is None or b is None:
            return None
        return UNKNOWN if UNKNOWN in (a, b) else a - b if node.op == Op.DIVIDE else a + b
    linear = range(len(operands))[traits.SELECTIONS.get(node.op, slice(None))]
    if any(x for i, x in enumerate(operands) if i not in linear):
        return UNKNOWN
    degree = None
    for position in linear:
        degree = join_degrees(degree, operands[position])
    if node.op in traits.ADDITIVE or node.op in traits.SELECTIONS:
        return degree
    return UNKNOWN if degree else 0
