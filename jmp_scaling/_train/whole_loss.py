"""Rewrites a loss function so that its mean over the slices is the loss of the whole batch.

With `n` slices, `(errors * mask).sum() / mask.sum() + decay` becomes

    n * (errors * mask).sum() / kept_in_the_whole_batch + decay

A short pass over the slices finds such counts first. `_graph/batch_sums.py` has the analysis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._autocast.quantized import dequantized
from jmp_scaling._base.tree import PyTree, split
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.batch_sums import BatchSums, find_sums
from jmp_scaling._graph.taps import Operand, Tap, find_needed, run_tapped
from jmp_scaling._graph.two_sizes import TwoSizes, UnclearGraphError
from jmp_scaling._jax.trace import Traced, is_input
from jmp_scaling._train.batch import Call, Slices
from jmp_scaling._train.model_state import always_advances


class SliceLoss(NamedTuple):
    """A loss function for slices, and how to combine its values.

    Attributes:
        fn: Takes and returns what the user's function does.
        reduction: "mean" or "sum".
        is_empty: For each slice, whether one of its counts is zero. None if there are no counts.
    """

    fn: Callable[..., PyTree]
    reduction: str = "mean"
    is_empty: jax.Array | None = None


class Model(NamedTuple):
    """The arguments of a loss function that come before the batch.

    Attributes:
        args: The parameters, and the model state if there is one.
        trained: The arrays among them that are differentiated.
    """

    args: tuple[PyTree, ...]
    trained: Sequence[jax.Array]


def slice_loss(
    loss_fn: Callable[..., PyTree],
    tracer: Callable[..., Traced],
    model: Model,
    call: Call,
    slices: Slices,
) -> SliceLoss:
    """Returns the loss for slices. If the graph does not show it, that is the mean of `loss_fn`.

    `tracer(loss_fn, args, kwargs)` traces as the step will.
    """
    try:
        return _rewrite(loss_fn, tracer, model, call, slices)
    except Exception:
        # Besides an `UnclearGraphError`, this may be any error of a function that accepts only a
        # slice's size. An error that has another cause comes again when the step traces `loss_fn`.
        return SliceLoss(loss_fn)


def _rewrite(
    loss_fn: Callable[..., PyTree],
    tracer: Callable[..., Traced],
    model: Model,
    call: Call,
    slices: Slices,
) -> SliceLoss:
    def trace(fn: Callable[..., PyTree], call: Call) -> Traced:
        args, kwargs = dequantized(call)
        return tracer(fn, (*model.args, *args), kwargs)

    count, first = len(slices.arrays[0]), slices.rebuild([x[0] for x in slices.arrays])
    part, whole = trace(loss_fn, first), trace(loss_fn, call)
    traces = TwoSizes(dataflow.Frame(whole.jaxpr), dataflow.Frame(part.jaxpr), count)
    _check_returns_loss(part, traces.part)
    is_model = _is_model(model, traces.part)
    streams = _random_streams(model, part, traces.part, is_model)
    sums = find_sums(traces, [flag and i not in streams for i, flag in enumerate(is_model)])
    if sums.reduction:  # A plain mean or sum needs no rewriting.
        return SliceLoss(loss_fn, sums.reduction)
    totals, is_empty = _count(traces, sums, model, slices, streams)

    @functools.wraps(loss_fn, updated=())
    def rewritten(*args: PyTree, **kwargs: PyTree) -> PyTree:
        inputs, _ = split((args, kwargs), is_input)
        shared = {_in_part(traces, node): totals[node] for node in sums.shared}
        taps = [_in_part(traces, term) for term in sums.terms]
        outputs, terms = run_tapped(traces.part, inputs, shared, taps)
        given = totals | {
            node: _times(x, count * sums.factors[node])
            for node, x in zip(sums.terms, terms, strict=True)
        }
        is_loss = [i == 0 for i in range(len(outputs))]
        others = [None if rows else x for x, rows in zip(inputs, traces.has_rows, strict=True)]
        (loss, *_), _ = run_tapped(traces.whole, others, given, [], is_loss)
        return part.rebuild([loss, *outputs[1:]])

    trace(rewritten, first)  # Any error must come here, where there is a fallback.
    return SliceLoss(rewritten, "mean", is_empty)


def _in_part(traces: TwoSizes, tap: Tap) -> Tap:
    if isinstance(tap, Operand):
        return Operand(traces.in_part[tap.call], tap.position)
    return traces.in_part[tap]


def _check_returns_loss(traced: Traced, frame: dataflow.Frame) -> None:
    """Raises unless the first output is the loss, which it is not if the loss is a constant."""
    result = traced.rebuild(frame.graph.outputs)
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not frame.graph.outputs or loss is not frame.graph.outputs[0] or loss.shape:
        raise UnclearGraphError


def _is_model(model: Model, frame: dataflow.Frame) -> list[bool]:
    """Returns, for each input, whether it is trained or is state that changes between slices."""
    params, state = (split(x, is_input)[0] for x in (model.args[:1], model.args[1:]))
    trained = set(map(id, model.trained))
    flags = [id(x) in trained for x in params]
    flags += [not x.is_output for x in frame.inputs[len(params) :][: len(state)]]
    return flags + [False] * (len(frame.inputs) - len(flags))


def _random_streams(
    model: Model, traced: Traced, frame: dataflow.Frame, is_model: list[bool]
) -> dict[int, int]:
    """Maps the inputs that are random state to the outputs that hold their next values.

    A mask may be drawn from such state, so the pass that counts must advance it as the step will.
    Returns nothing if advancing it needs the model.
    """
    if len(model.args) == 1:
        return {}
    marked = jax.tree.map(
        lambda x: jax.tree.map(lambda _: always_advances(x), x),
        model.args[1],
        is_leaf=always_advances,
    )
    outputs = frame.graph.outputs
    # The new state comes right after the loss, and any aux after that.
    leaves = map(jax.tree.leaves, (model.args[1], marked, traced.rebuild(outputs)[1]))
    state = [(flag, new) for old, flag, new in zip(*leaves, strict=False) if is_input(old)]
    start = len(split(model.args[0], is_input)[0])
    streams = {start + i: outputs.index(new) for i, (flag, new) in enumerate(state) if flag}
    needed = find_needed(frame, [i in streams.values() for i in range(len(outputs))], (), ())
    reads = (i for i, flag in enumerate(needed.of(frame, frame.inputs)) if flag)
    return {} if any(is_model[i] and i not in streams for i in reads) else streams


def _count(
    traces: TwoSizes, sums: BatchSums, model: Model, slices: Slices, streams: dict[int, int]
) -> tuple[dict[Tap, jax.Array], jax.Array | None]:
    """Returns the whole batch's counts, and which slices have a count of zero."""
    if not sums.counts:
        return {}, None

    taps = [traces.in_part[node] for node in sums.counts]
    is_stream = [i in streams.values() for i in range(len(traces.part.graph.outputs))]

    def of_slice(carry: dict[int, jax.Array], arrays: list[jax.Array]) -> PyTree:
        args, kwargs = dequantized(slices.rebuild(arrays))
        inputs, _ = split(((*model.args, *args), kwargs), is_input)
        inputs = [carry.get(i, x) for i, x in enumerate(inputs)]
        outputs, counts = run_tapped(traces.part, inputs, {}, taps, is_stream)
        return {i: outputs[position] for i, position in streams.items()}, counts

    before, _ = split(model.args, is_input)
    _, counts = lax.scan(of_slice, {i: before[i] for i in streams}, slices.arrays)
    totals: dict[Tap, jax.Array] = {
        node: _times(x.sum(0).astype(x.dtype), sums.factors[node])
        for node, x in zip(sums.counts, counts, strict=True)
    }
    zeros = [jnp.any(x == 0, axis=tuple(range(1, x.ndim))) for x in counts]
    return totals, functools.reduce(jnp.logical_or, zeros)


def _times(x: jax.Array, factor: float) -> jax.Array:
    return x if math.isclose(factor, 1) else x * jnp.asarray(factor, x.dtype)
