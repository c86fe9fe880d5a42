"""Rewrites a loss function so that its mean over slices and devices is the loss of the whole batch.

With `n` slices on all devices together, `(errors * mask).sum() / mask.sum() + decay` becomes

    n * (errors * mask).sum() / kept_in_the_whole_batch + decay

A short pass over the slices finds such counts first. The proof that this is exact is in `_graph`:

1. `two_sizes.py` compares a trace on the whole batch with one on a slice.
2. `rows.py` follows each slice's rows through the first, up to the sums over rows.
3. `batch_sums.py` checks what the loss does with those sums.

An operation that stands in the way raises `JoinsRows`, which becomes the user's error here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.dtypes import prng_key
from jax.typing import ArrayLike

from jmp_scaling._autocast.quantized import dequantized
from jmp_scaling._base.axes import Axes, vary
from jmp_scaling._base.tree import PyTree, are_within, split
from jmp_scaling._graph import dataflow
from jmp_scaling._jax.markers import typed_like
from jmp_scaling._jax.trace import Traced, is_input
from jmp_scaling._train.model_state import always_advances
from jmp_scaling._train.splitting.batch import Call, Slices
from jmp_scaling._train.splitting.batch_sums import BatchSums, find_sums
from jmp_scaling._train.splitting.collectives import axes_with_own_collectives
from jmp_scaling._train.splitting.row_draws import shared_draws
from jmp_scaling._train.splitting.row_rules import combiner
from jmp_scaling._train.splitting.taps import (
    Operand,
    Salt,
    Tap,
    call_of,
    can_tap,
    find_needed,
    run_tapped,
    scan_lengths,
)
from jmp_scaling._train.splitting.two_sizes import JoinsRows, TwoSizes


class SliceLoss(NamedTuple):
    """A loss function for slices, and how to combine its values.

    Attributes:
        for_slice: Given a slice's index, returns a function like the user's.
        share: The factor by which a slice's loss enters its device's. Devices are averaged.
        is_empty: For each slice, whether one of its counts is zero. None if there are no counts.
    """

    for_slice: Callable[[ArrayLike], Callable[..., PyTree]]
    share: float = 1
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
    loss_fn: Callable[..., PyTree], tracer: Callable[..., Traced], model: Model, slices: Slices
) -> SliceLoss:
    """Returns the loss for slices, or raises if they cannot give the whole batch's.

    `tracer(loss_fn, args, kwargs)` traces as the step will.
    """

    def trace(call: Call) -> Traced:
        args, kwargs = dequantized(call)
        return tracer(loss_fn, (*model.args, *args), kwargs)

    part = trace(slices.first())
    frame, averaged = dataflow.Frame(part.jaxpr), SliceLoss(lambda _: loss_fn, 1 / slices.count)
    if not _returns_loss(part, frame):
        return averaged
    is_batch = [i >= len(split(model.args, is_input)[0]) for i in range(len(frame.inputs))]
    own = axes_with_own_collectives(frame, is_batch) if slices.axes else ()
    axes = tuple(axis for axis in slices.axes if axis not in own)
    devices = math.prod(map(lax.axis_size, axes))
    if slices.count * devices == 1:
        return averaged
    refusal = functools.partial(_refusal, slices.count, axes)
    try:
        whole = trace(slices.whole(devices))
    except Exception as error:
        cause = f"the loss function accepts a slice, but raises for all the rows ({error!r:.200})"
        raise refusal(cause) from error
    try:
        traces = TwoSizes(dataflow.Frame(whole.jaxpr), frame, slices.count * devices)
        is_model = _is_model(model, frame)
        streams = _random_streams(model, part, frame, is_model)
        sums = find_sums(traces, [flag and i not in streams for i, flag in enumerate(is_model)])
        is_fresh = _may_hold_new_keys(model, frame, is_model) if slices.count > 1 else None
        whole_loss = _WholeLoss(traces, sums, axes, shared_draws(traces, is_fresh, axes))
        totals, is_empty = whole_loss.count(model, slices, streams)
    except JoinsRows as error:
        raise refusal(str(error)) from None
    share = devices if sums.degree else averaged.share
    if sums.degree is not None and not whole_loss.draws:  # A plain mean or sum needs no rewriting.
        return averaged._replace(share=share)

    def for_slice(index: ArrayLike) -> Callable[..., PyTree]:
        @functools.wraps(loss_fn, updated=())
        def rewritten(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return part.rebuild(whole_loss.run(split((args, kwargs), is_input)[0], totals, index))

        return rewritten

    return SliceLoss(for_slice, share, is_empty)


def _may_hold_new_keys(model: Model, frame: dataflow.Frame, is_model: list[bool]) -> list[bool]:
    """Returns, for each input, whether it is changing state, or a key that the step splits."""
    params, start = (len(split(x, is_input)[0]) for x in (model.args[:1], model.args))
    is_key = (
        x.aval.dtype == jnp.uint32 or jnp.issubdtype(x.aval.dtype, prng_key)
        for x in frame.inputs[start:]
    )
    return [*[False] * params, *is_model[params:start], *is_key]


def _refusal(count: int, axes: Axes, cause: str) -> ValueError:
    parts, exact = [], []
    if count > 1:
        parts.append(f"microbatches={count}")
        exact.append(
            "leave out `microbatches`, and wrap the part of the model that treats each row on its "
            f"own in jmp_scaling.microbatched(fn, {count})"
        )
    if axes:
        parts.append(f"the devices along {', '.join(map(repr, axes))}")
        exact.append("collect the rows with lax.all_gather or lax.psum in the loss function")
    return ValueError(
        f"The step cannot split this loss over {' and '.join(parts)}, because {cause}.\n"
        f"- For the whole batch's loss, {', and '.join(exact)}.\n"
        "- To give each part of the batch its own loss and combine those, pass "
        "microbatch_reduction='mean' or 'sum', or microbatch_weight.\n"
        "- If an array among the arguments is not part of the batch, pass batch_argnums."
    )


def _returns_loss(traced: Traced, frame: dataflow.Frame) -> bool:
    """Whether the first output is a scalar loss. If not, it is a constant or an error."""
    result, outputs = traced.rebuild(frame.graph.outputs), frame.graph.outputs
    loss = result[0] if isinstance(result, tuple | list) and result else result
    return bool(outputs) and loss is outputs[0] and not loss.shape


@dataclasses.dataclass(frozen=True)
class _WholeLoss:
    """Runs a slice's trace for the rows, and the whole batch's trace for the rest."""

    traces: TwoSizes
    sums: BatchSums
    axes: Axes
    draws: list[dataflow.Call]

    def run(
        self, inputs: list[jax.Array], totals: Mapping[Tap, jax.Array], index: ArrayLike
    ) -> list[jax.Array]:
        """Returns the whole loss as this slice estimates it, and the slice's own other outputs."""
        traces, terms, handed = self.traces, self.sums.terms, self._handed(inputs, totals)
        salts = self._salts(index)
        if self.sums.degree is not None:
            return list(run_tapped(traces.part, inputs, salts, [])[0])
        is_affected, shared = _affected_outputs(traces, handed)
        taps = [*map(traces.tap_in_part, terms), *shared]
        outputs, tapped = run_tapped(traces.part, inputs, handed | salts, taps)
        if any(is_affected):
            given = dict(zip(shared, tapped[len(terms) :], strict=True))
            own, _ = run_tapped(traces.part, inputs, given | salts, [], is_affected)
            outputs = [
                a if flag else b for flag, a, b in zip(is_affected, own, outputs, strict=True)
            ]
        given = {
            term: _off_zero(term, x * traces.count) for term, x in zip(terms, tapped, strict=False)
        }
        shared_inputs = self._without_rows(inputs)
        (loss, *_), _ = run_tapped(traces.whole, shared_inputs, {**totals, **given}, [], [True])
        return [loss, *outputs[1:]]

    def _salts(self, index: ArrayLike) -> dict[Tap, jax.Array]:
        """Returns this slice's number among those of all devices, for each shared random draw."""
        if not self.draws:
            return {}
        salt = jnp.asarray(index, jnp.int32)
        if self.axes:  # The trace has the types of a replicated key.
            salt = typed_like(salt * lax.axis_size(self.axes) + lax.axis_index(self.axes), salt)
        return {Salt(x): jnp.broadcast_to(salt, scan_lengths(x)) for x in self.draws}

    def _without_rows(self, inputs: list[jax.Array]) -> list[jax.Array | None]:
        pairs = zip(inputs, self.traces.whole.inputs, strict=True)
        return [x if x.shape == whole.shape else None for x, whole in pairs]

    def _handed(
        self, inputs: list[jax.Array], totals: Mapping[Tap, jax.Array]
    ) -> dict[Tap, jax.Array]:
        """Returns the whole batch's values for a slice, as far as `totals` has their counts."""
        taps = [tap for tap, counts in self.sums.handed.items() if counts <= totals.keys()]
        if not taps:
            return {}
        whole, computed = self.traces.whole, [tap for tap in taps if tap not in totals]
        _, values = run_tapped(whole, self._without_rows(inputs), totals, computed, [])
        known = {**totals, **dict(zip(computed, values, strict=True))}
        return {self.traces.tap_in_part(tap): known[tap] for tap in taps}

    def count(
        self, model: Model, slices: Slices, streams: dict[int, int]
    ) -> tuple[dict[Tap, jax.Array], jax.Array | None]:
        """Returns the whole batch's counts, and which slices have a count of zero.

        A count that reads another, as a variance reads a mean, takes a further pass.
        """
        totals: dict[Tap, jax.Array] = {}
        zeros = []
        while pending := [x for x in self.sums.counts if x not in totals]:
            ready = _first_counts(self.traces.whole, pending)
            found = self._of_slices(ready, totals, model, slices, streams)
            for call, parts in zip(ready, found, strict=True):
                totals[call] = self._combined(call, parts)
                zeros.append(jnp.any(parts == 0, axis=tuple(range(1, parts.ndim))))
        return totals, functools.reduce(jnp.logical_or, zeros) if zeros else None

    def _of_slices(
        self,
        counts: list[dataflow.Call],
        totals: Mapping[Tap, jax.Array],
        model: Model,
        slices: Slices,
        streams: dict[int, int],
    ) -> list[jax.Array]:
        """Returns each slice's own value for some counts."""
        part, taps = self.traces.part, list(map(self.traces.tap_in_part, counts))
        is_stream = [i in streams.values() for i in range(len(part.graph.outputs))]

        def of_slice(carry: dict[int, jax.Array], xs: PyTree) -> PyTree:
            index, arrays = xs
            args, kwargs = dequantized(slices.rebuild(arrays))
            inputs, _ = split(((*model.args, *args), kwargs), is_input)
            inputs = [carry.get(i, x) for i, x in enumerate(inputs)]
            given = self._handed(inputs, totals) | self._salts(index)
            outputs, found = run_tapped(part, inputs, given, taps, is_stream)
            return {i: outputs[position] for i, position in streams.items()}, found

        before, _ = split(model.args, is_input)
        start = {i: before[i] for i in streams}
        return lax.scan(of_slice, start, (jnp.arange(slices.count), slices.arrays))[1]

    def _combined(self, count: dataflow.Call, parts: jax.Array) -> jax.Array:
        """Combines the slices' values, and then the devices', as the count combines its rows."""
        name, aval = combiner(count.node), count.node.outputs[0].aval
        combine = getattr(jnp, str(name))
        total = combine(parts, 0)
        if self.axes:
            across = {"sum": lax.psum, "max": lax.pmax, "any": lax.pmax}.get(str(name), lax.pmin)
            total = across(vary(total.astype(jnp.result_type(total, 0)), self.axes), self.axes)
        return vary(total.astype(aval.dtype), aval.manual_axis_type.varying)


def _off_zero(term: dataflow.Call, x: jax.Array) -> jax.Array:
    """In `norm(e) ** 2`, keeps the root of a slice that is all masked from a NaN gradient."""
    is_under_root = any(user.op == "sqrt" for user in term.node.outputs[0].users)
    return x + jnp.finfo(x.dtype).tiny if is_under_root else x


def _first_counts(whole: dataflow.Frame, counts: list[dataflow.Call]) -> list[dataflow.Call]:
    """Returns the counts that read none of the others."""
    if len(counts) == 1 and counts[0].frame is whole:
        return counts
    later = dataflow.reached(whole, [], [(x.frame, x.node.outputs[0]) for x in counts])
    if ready := [x for x in counts if not any(later.of(x.frame, x.node.inputs))]:
        return ready
    raise JoinsRows(counts[0], "reads its own result from an earlier iteration")


def _affected_outputs(
    traces: TwoSizes, handed: Mapping[Tap, object]
) -> tuple[list[bool], list[Tap]]:
    """Finds the outputs beside the loss that read a handed value, and so are computed again.

    Also returns the operands on the way to them that read none, which the two runs share.
    """
    part, outputs = traces.part, traces.part.graph.outputs
    if not handed:
        return [], []
    results = [(call.frame, x) for call in map(call_of, handed) for x in call.node.outputs]
    affected = dataflow.reached(part, [], results)
    flags = [False, *affected.of(part, outputs[1:])]
    needed = find_needed(part, flags)
    shared: list[Tap] = []
    for call in part.primitives():
        frame, node = call
        is_repeated = any(affected.of(frame, node.outputs)) and any(needed.of(frame, node.outputs))
        if is_repeated and can_tap(call) and not scan_lengths(call) and call not in handed:
            for position, x in enumerate(node.inputs):
                if x.maker and not affected.of(frame, [x])[0]:
                    shared.append(Operand(call, position))
    return flags, shared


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
    marked, outputs = are_within(model.args[1], always_advances), frame.graph.outputs
    # The new state comes right after the loss, and any aux after that.
    leaves = map(jax.tree.leaves, (model.args[1], marked, traced.rebuild(outputs)[1]))
    state = [(flag, new) for old, flag, new in zip(*leaves, strict=False) if is_input(old)]
    start = len(split(model.args[0], is_input)[0])
    streams = {start + i: outputs.index(new) for i, (flag, new) in enumerate(state) if flag}
    needed = find_needed(frame, [i in streams.values() for i in range(len(outputs))])
    reads = (i for i, flag in enumerate(needed.of(frame, frame.inputs)) if flag)
    return {} if any(is_model[i] and i not in streams for i in reads) else streams
