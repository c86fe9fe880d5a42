"""Checks the tail of a loss, which is the formula that combines its sums over the batch.

Slices can be differentiated one by one if the tail is affine in the sums that need the model. In

    errors.sum() + 0.1 * sqrt((logits**2).mean())

it is not, but only because of the second operand of `+`. That operand is an *unclear term*. Each
slice supplies its own value for it, and the rest of the loss stays exact.
"""

import enum
import functools
import operator
from collections.abc import Mapping

import jax.numpy as jnp

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.taps import Operand, find_needed, within_reach
from jmp_scaling._graph.two_sizes import LINEAR, SELECTIONS, Degree, TwoSizes, UnclearGraphError
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op


class Reads(enum.Flag):
    """How a value depends on the batch."""

    NOTHING = 0
    COUNTS = enum.auto()
    TERMS = enum.auto()  # It is affine in the terms.
    UNCLEAR_TERMS = enum.auto()  # It adds unclear terms, with weights that no slice changes.
    OTHER = enum.auto()


def added_terms(
    traces: TwoSizes, sums: Mapping[Call, Reads], degrees: Facts[Degree]
) -> dict[Operand, Reads]:
    """Returns the operands of the tail's additions. Those with `Reads.OTHER` are unclear terms.

    Raises `UnclearGraphError` if the first output is unclear as a whole.
    """
    whole, frames = traces.whole, within_reach(traces.whole)
    additions = {
        a
        for a, b in traces.in_part.items()
        if a.node.op in LINEAR and len(a.node.inputs) > 1 and a.frame in frames
        if [x.shape for x in a.node.inputs] == [x.shape for x in b.node.inputs]  # It adds no rows.
    }
    under_root: dict[tuple[Frame, Value], Reads] = {}

    def transfer(frame: Frame, node: Node, operands: list[Reads]) -> list[Reads]:
        if (call := Call(frame, node)) in sums:
            return [sums[call]]
        if call in additions:
            operands = [Reads.UNCLEAR_TERMS if Reads.OTHER in x else x for x in operands]
        if node.op == "sqrt":
            under_root[frame, node.outputs[0]] = operands[0]
        if node.inputs and (frame, node.inputs[0]) in under_root and _is_square(node):
            return [under_root[frame, node.inputs[0]]]  # As in `jnp.linalg.norm(x) ** 2`.
        reads = functools.reduce(operator.or_, operands, Reads.NOTHING)
        varying = [i for i, x in enumerate(operands) if x & ~Reads.COUNTS]
        if varying and not _is_affine(node, varying):
            reads = Reads.OTHER
        elif Reads.UNCLEAR_TERMS in reads and node.op not in LINEAR:
            # In `(a + unclear) / len(x)`, the unclear term must keep the slice's own divisor.
            weights = zip(operands, degrees.of(frame, node.inputs), strict=True)
            if any(x or degree for i, (x, degree) in enumerate(weights) if i not in varying):
                reads = Reads.OTHER
        return [reads] * len(node.outputs)

    inputs = [Reads.OTHER if rows else Reads.NOTHING for rows in traces.has_rows]
    flow, hidden = Flow(Reads.NOTHING, operator.or_, transfer), None
    found: dict[tuple[Frame, Value], Reads] = {}
    while hidden != found:
        hidden = found
        reads = dataflow.forward(flow, whole, inputs, hidden)
        found = hidden | {
            (frame, value): Reads.OTHER
            for frame, node in traces.in_part
            if _hides_a_dependence(node, reads.of(frame, node.inputs))
            for value in node.outputs
        }
    if Reads.OTHER in reads.of(whole, whole.graph.outputs)[0]:
        raise UnclearGraphError

    terms = {
        Operand(call, i): x
        for call in filter(additions.__contains__, traces.in_part)
        for i, x in enumerate(reads.of(call.frame, call.node.inputs))
    }
    is_loss = [i == 0 for i in range(len(whole.graph.outputs))]
    unclear = [term for term, x in terms.items() if Reads.OTHER in x]
    needed = find_needed(whole, is_loss, [*sums, *unclear], ())
    return {t: x for t, x in terms.items() if any(needed.of(t.call.frame, t.call.node.outputs))}


def _hides_a_dependence(node: Node, operands: list[Reads]) -> bool:
    """Whether the batch reaches a predicate or a derivative rule, which dataflow misses."""
    varies = [bool(x & ~Reads.COUNTS) for x in operands]
    has_terms = any(x & (Reads.TERMS | Reads.UNCLEAR_TERMS) for x in operands)
    return (
        (node.op == Op.COND and varies[0])
        or (node.op == Op.WHILE and any(varies))
        or (has_terms and calls.has_user_rule(node.eqn))
    )


def _is_square(node: Node) -> bool:
    if node.op == "pow":
        return Constants().number(node.inputs[1]) == 2
    return len(set(node.inputs)) == 1 and sum(traits.operand_powers(node.eqn) or ()) == 2


def _is_affine(node: Node, operands: list[int]) -> bool:
    """Whether a node is affine in these operands together."""
    if node.op in (Op.CONVERT, Op.DIVIDE):
        return operands == [0] and jnp.issubdtype(node.outputs[0].aval.dtype, jnp.inexact)
    if node.op in (Op.MULTIPLY, Op.DOT):
        return len(operands) == 1
    if node.op in SELECTIONS:
        return set(operands) <= set(range(len(node.inputs))[SELECTIONS[node.op]])
    return node.op in LINEAR
