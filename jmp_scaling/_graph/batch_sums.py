"""Finds the sums over the batch that a loss is made of.

Most losses are a short formula, here called the tail, of a few sums over rows:

    (errors * mask).sum() / maximum(mask.sum(), 1) + 0.1 * penalty(params)

`mask.sum()` is a *count*: it can be computed for the whole batch without running the model. The
other sum is a *term*. If the tail is affine in the terms, slices can be differentiated one by one.
`loss_tail.py` checks that, and finds the parts of the tail that are not.
"""

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.loss_tail import Reads, added_terms
from jmp_scaling._graph.taps import Operand, Tap, find_needed, within_reach
from jmp_scaling._graph.two_sizes import UNKNOWN, Degree, TwoSizes, UnclearGraphError
from jmp_scaling._jax import matmuls


class BatchSums(NamedTuple):
    """The sums of a loss, as nodes of the whole batch's trace.

    Attributes:
        counts: The sums that do not need the model.
        terms: The other sums that the tail reads, and its unclear terms.
        shared: The counts that each slice needs for its terms, as in `(e * (w / w.sum())).sum()`.
        factors: For each count and term, the whole batch's value over the total of the slices'.
        reduction: "mean" or "sum" if that of the slices' own losses is right, and otherwise None.
    """

    counts: list[Call]
    terms: list[Tap]
    shared: list[Call]
    factors: dict[Tap, float]
    reduction: str | None


def find_sums(traces: TwoSizes, is_model: Sequence[bool]) -> BatchSums:
    """Splits the first output into sums and a tail, or raises `UnclearGraphError`.

    Args:
        traces: The loss function.
        is_model: For each input, whether a count must not depend on it.
    """
    cheap, frames = _cheap_sums(traces, is_model, set(traces.sums)), within_reach(traces.whole)
    hidden = {call for call in traces.sums if call.frame not in frames}
    inner = set(_sums_read(traces, _sums_read(traces, loss=True, stops=traces.sums)))
    # Sharing a count must not change what a slice returns beside its loss, or the model's own
    # statistics. It is all or none, so that a mean and a variance come from the same rows.
    shareable = inner & _cheap_sums(traces, is_model, ())
    if not cheap.difference(hidden, _sums_read(traces, inner - shareable, aux=True)) >= shareable:
        shareable = set()
    sums = _split(traces, cheap, shareable, ())
    if sums.reduction or hidden.isdisjoint(sums.factors):
        return sums
    return _split(traces, cheap, shareable, hidden)


def _split(
    traces: TwoSizes, cheap: set[Call], shareable: set[Call], hidden: Collection[Call]
) -> BatchSums:
    """Does the work of `find_sums`. A term that reads one of the `hidden` sums is unclear."""
    assumed: dict[Call, Degree] = dict.fromkeys(shareable, 0)
    degrees = traces.degrees(assumed)
    summands = {c: [d or 0 for d in degrees.of(c.frame, c.node.inputs)] for c in traces.sums}
    unknown = {call for call in traces.sums if UNKNOWN in summands[call]}
    kinds = {call: Reads.COUNTS if call in cheap else Reads.TERMS for call in traces.sums}
    added = added_terms(traces, kinds | dict.fromkeys([*unknown, *hidden], Reads.OTHER), degrees)
    unclear = [term for term, reads in added.items() if Reads.OTHER in reads]
    # An unclear term must see its slice alone.
    if unshared := shareable & unknown.union(_sums_read(traces, unclear)):
        return _split(traces, cheap, shareable - unshared, hidden)

    outer = _sums_read(traces, loss=True, stops=[*traces.sums, *unclear])
    if not outer:
        raise UnclearGraphError
    shared = [call for call in _sums_read(traces, outer) if call in shareable]
    counts = list(dict.fromkeys([call for call in outer if call in cheap] + shared))
    terms = [call for call in outer if call not in cheap]
    factors: dict[Tap, float] = {c: traces.count ** sum(summands[c]) for c in counts + terms}
    if unclear:
        summed = _summed_terms(traces, added, unknown)
        factors |= {term: 1 if term in summed else 1 / traces.count for term in unclear}
    degree = degrees.of(traces.whole, traces.whole.graph.outputs)[0]
    is_plain = not counts and not unclear and degree in (0, 1)
    reduction = ("sum" if degree else "mean") if is_plain else None
    return BatchSums(counts, [*terms, *unclear], shared, factors, reduction)


def _summed_terms(
    traces: TwoSizes, added: dict[Operand, Reads], unknown: set[Call]
) -> set[Operand]:
    """Returns the terms that grow with the number of rows, if an exact term is among them.

    An unclear term is otherwise a mean over the slices. But the two halves of a contrastive
    `unclear.sum() - e.sum()` balance each other, so both must be summed.
    """
    outer = unknown.intersection(_sums_read(traces, loss=True, stops=traces.sums))
    degrees = traces.degrees(dict.fromkeys(outer, 1))
    summed = {t for t in added if degrees.of(t.call.frame, t.call.node.inputs)[t.position] == 1}
    return summed if any(added[t] == Reads.TERMS for t in summed) else set()


def _sums_read(
    traces: TwoSizes,
    readers: Collection[Tap] = (),
    *,
    loss: bool = False,
    aux: bool = False,
    stops: Collection[Tap] = (),
) -> list[Call]:
    """Returns the sums that `readers`, the loss or the other outputs read, not through `stops`."""
    outputs = [loss] + [aux] * (len(traces.whole.graph.outputs) - 1)
    needed = find_needed(traces.whole, outputs, stops, readers)
    return [call for call in traces.sums if needed.of(call.frame, call.node.outputs)[0]]


def _cheap_sums(traces: TwoSizes, is_model: Sequence[bool], others: Collection[Call]) -> set[Call]:
    """Returns the sums that need no model, no product of matrices and none of the `others`."""

    def transfer(frame: Frame, node: Node, costly: list[bool]) -> list[bool]:
        is_layer = matmuls.is_matmul_like(node.eqn) and all(len(x.shape) > 1 for x in node.inputs)
        is_costly = any(costly) or is_layer or Call(frame, node) in others
        return [is_costly] * len(node.outputs)

    costly = dataflow.forward(Flow(False, operator.or_, transfer), traces.whole, is_model)
    return {call for call in traces.sums if not any(costly.of(call.frame, call.node.inputs))}
