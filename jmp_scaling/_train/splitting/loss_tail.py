"""Checks the tail of a loss, which is the formula that combines its sums over the batch.

Slices can be differentiated one by one if the tail is affine in the sums that need the model. That
holds for `errors.sum() / count + decay`, and not for `sqrt(errors.mean())`.
"""

from collections.abc import Collection

import jax.numpy as jnp

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.two_sizes import LAYOUT, UNKNOWN, Degree, TwoSizes, join_degrees

# These are linear in all their operands together.
_LINEAR = LAYOUT | frozenset(
    """
    add add_any concatenate convert_element_type cumsum name neg pad psum psum_invariant reduce_sum
    split stack stop_gradient sub unstack
    """.split()
)
# These are linear in the operands given here. Their other operands are indices or predicates.
_SELECTIONS: dict[str, slice] = {
    Op.SELECT: slice(1, None),
    Op.GATHER: slice(1),
    Op.DYNAMIC_SLICE: slice(1),
    Op.DYNAMIC_UPDATE_SLICE: slice(2),
    Op.SCATTER: slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}


def is_affine(node: Node, operands: list[int]) -> bool:
    """Whether a node is affine in these operands together. A call's body is checked apart."""
    if calls.bodies(node.eqn):
        is_opaque = calls.has_user_rule(node.eqn) or calls.plain_rule_name(node.eqn)
        return not (is_opaque or node.op == Op.WHILE or (node.op == Op.COND and 0 in operands))
    if node.op in (Op.CONVERT, Op.DIVIDE):
        return operands == [0] and jnp.issubdtype(node.outputs[0].aval.dtype, jnp.inexact)
    if node.op in (Op.MULTIPLY, Op.DOT) and not _is_squared_root(node):
        return len(operands) == 1
    if node.op in _SELECTIONS:
        return set(operands) <= set(range(len(node.inputs))[_SELECTIONS[node.op]])
    if node.op == "sqrt":  # As in `jnp.linalg.norm(x) ** 2`.
        (root,) = node.outputs
        return not root.is_output and all(map(_is_squared_root, root.users))
    return node.op in _LINEAR or _is_squared_root(node)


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

    whole, flow = traces.whole, Flow[Degree](None, join_degrees, transfer, through_conditions=True)
    degrees = dataflow.forward(flow, whole, [0] * len(whole.inputs), traces.constants)
    return degrees.of(whole, whole.graph.outputs[:1])[0]


def _degree_of_result(node: Node, operands: list[Degree]) -> Degree:
    if node.op in (Op.MULTIPLY, Op.DIVIDE, Op.DOT):
        a, b = operands
        if a is None or b is None:
            return None
        return UNKNOWN if UNKNOWN in (a, b) else a - b if node.op == Op.DIVIDE else a + b
    linear = range(len(operands))[_SELECTIONS.get(node.op, slice(None))]
    if any(x for i, x in enumerate(operands) if i not in linear):
        return UNKNOWN
    degree = None
    for position in linear:
        degree = join_degrees(degree, operands[position])
    if node.op in _LINEAR or node.op in _SELECTIONS:
        return degree
    return UNKNOWN if degree else 0
