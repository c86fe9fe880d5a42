"""Finds the sums over the batch that a loss is made of.

Most losses are a short formula, here called the tail, of a few sums over rows:

    (errors * mask).sum() / maximum(mask.sum(), 1) + 0.1 * penalty(params)

`mask.sum()` is a *count*: it can be computed for the whole batch without running the model. The
other sum is a *term*. If the tail is affine in the terms, slices can be differentiated one by one.
"""

import enum
import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.taps import find_needed
from jmp_scaling._graph.two_sizes import LINEAR, SELECTIONS, UNKNOWN, TwoSizes, UnclearGraphError
from jmp_scaling._jax import calls, matmuls
from jmp_scaling._jax.names import Op


class BatchSums(NamedTuple):
    """The sums of a loss, as nodes of the whole batch's trace.

    Attributes:
        counts: The sums that do not need the model.
        terms: The other sums that the tail reads.
        shared: The counts that each slice needs for its terms, as in `(e * (w / w.sum())).sum()`.
        factors: For each count and term, the whole batch's value over the total of the slices'.
        degree: The degree of the loss in the number of rows: 0 for a mean, and 1 for a sum.
    """

    counts: list[Call]
    terms: list[Call]
    shared: list[Call]
    factors: dict[Call, float]
    degree: float | None


class _Reads(enum.Flag):
    """How a value depends on the batch."""

    NOTHING = 0  # Or only on counts.
    TERMS = enum.auto()  # It is affine in the terms.
    OTHER = enum.auto()


def find_sums(traces: TwoSizes, is_model: Sequence[bool]) -> BatchSums:
    """Splits the first output into sums and a tail, or raises `UnclearGraphError`.

    Args:
        traces: The loss function.
        is_model: For each input, whether a count must not depend on it.
    """
    whole, sums = traces.whole, set(traces.sums)
    is_loss = [i == 0 for i in range(len(whole.graph.outputs))]

    def reaching(outputs: list[bool], stops: Collection[Call], taps: list[Call]) -> list[Call]:
        needed = find_needed(whole, outputs, stops, taps)
        return [c for c in traces.sums if needed.of(c.frame, c.node.outputs)[0]]

    outer = reaching(is_loss, sums, [])
    inner = reaching([False] * len(is_loss), (), outer)
    cheap = _cheap_sums(traces, is_model)
    terms = [call for call in outer if call not in cheap]
    if not outer or not set(terms).isdisjoint(inner):
        raise UnclearGraphError
    _check_tail(traces, terms, is_loss)

    # Sharing a count must not change what a slice returns beside its loss.
    returned = reaching([not x for x in is_loss], (), [])
    shared = inner if cheap.difference(returned).issuperset(inner) else []
    counts = list(dict.fromkeys([call for call in outer if call in cheap] + shared))
    degrees, factors = traces.degrees(shared), {}
    for call in counts + terms:
        summands = [degree or 0 for degree in degrees.of(call.frame, call.node.inputs)]
        if UNKNOWN in summands:
            raise UnclearGraphError
        factors[call] = traces.count ** sum(summands)
    return BatchSums(counts, terms, shared, factors, degrees.of(whole, whole.graph.outputs)[0])


def _cheap_sums(traces: TwoSizes, is_model: Sequence[bool]) -> set[Call]:
    """Returns the sums that need no model, no product of matrices and no other sum."""
    sums = set(traces.sums)

    def transfer(frame: Frame, node: Node, costly: list[bool]) -> list[bool]:
        is_layer = matmuls.is_matmul_like(node.eqn) and all(len(x.shape) > 1 for x in node.inputs)
        is_costly = any(costly) or is_layer or Call(frame, node) in sums
        return [is_costly] * len(node.outputs)

    costly = dataflow.forward(Flow(False, operator.or_, transfer), traces.whole, is_model)
    return {call for call in sums if not any(costly.of(call.frame, call.node.inputs))}


def _check_tail(traces: TwoSizes, terms: list[Call], is_loss: list[bool]) -> None:
    """Raises unless the loss reads the batch only through sums, and is affine in the terms."""
    whole, sums = traces.whole, set(traces.sums)

    def transfer(frame: Frame, node: Node, operands: list[_Reads]) -> list[_Reads]:
        if (call := Call(frame, node)) in sums:
            return [_Reads.TERMS if call in terms else _Reads.NOTHING]
        reads = functools.reduce(operator.or_, operands, _Reads.NOTHING)
        if reads and not _is_affine(node, [i for i, x in enumerate(operands) if x]):
            reads = _Reads.OTHER
        return [reads] * len(node.outputs)

    inputs = [_Reads.OTHER if rows else _Reads.NOTHING for rows in traces.has_rows]
    reads = dataflow.forward(Flow(_Reads.NOTHING, operator.or_, transfer), whole, inputs)
    if _Reads.OTHER in reads.of(whole, whole.graph.outputs)[0]:
        raise UnclearGraphError
    # The flow above follows data, and so misses predicates and custom derivative rules.
    needed = find_needed(whole, is_loss, sums, ())
    for frame, node in traces.in_part:
        operands = reads.of(frame, node.inputs)
        is_unclear = (
            (node.op == Op.COND and operands[0])
            or (node.op == Op.WHILE and any(operands))
            or (calls.has_user_rule(node.eqn) and _Reads.TERMS in operands)
        )
        if is_unclear and any(needed.of(frame, node.outputs)):
            raise UnclearGraphError


def _is_affine(node: Node, operands: list[int]) -> bool:
    """Whether a node is affine in these operands together."""
    if node.op in (Op.CONVERT, Op.DIVIDE):
        return operands == [0] and jnp.issubdtype(node.outputs[0].aval.dtype, jnp.inexact)
    if node.op in (Op.MULTIPLY, Op.DOT):
        return len(operands) == 1
    if node.op in SELECTIONS:
        return set(operands) <= set(range(len(node.inputs))[SELECTIONS[node.op]])
    return node.op in LINEAR
