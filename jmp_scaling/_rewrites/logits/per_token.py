"""The fused loss for any function of per-token losses, as in DPO and GRPO.

    loss = f(cross_entropy(x @ w, labels))      # As written.

    for block in blocks(x):                     # As run.
        losses[block], g[block] = value_and_grad(cross_entropy)(block @ w)
    dx, dw = c * (g @ w.T), (c * x).T @ g       # Backward, where `c` is the losses' cotangent.

So `g`, which is the softmax minus the one-hot labels, is kept in 16 bits. If `w` is frozen, only
`g @ w.T` is kept.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, widen
from jmp_scaling._formats.format import FLOAT16
from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import (
    Window,
    as_known,
    slice_of,
)
from jmp_scaling._jax.derivatives import (
    differentiated_as,
    nonzero,
    partial_gradients,
    tangent_with_gradients,
)
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.blocks.downstream import Downstream, free_axes
from jmp_scaling._rewrites.blocks.row_blocks import buffer_like, map_rows
from jmp_scaling._rewrites.blocks.row_loop import RowLoop
from jmp_scaling._rewrites.interface import Context, Subgraph, Unsupported
from jmp_scaling._rewrites.logits.loss_in_blocks import LossInBlocks
from jmp_scaling._rewrites.logits.loss_total import (
    find_bottleneck,
    inputs_with_gradient,
)
from jmp_scaling._rewrites.logits.output_layer import Cotangent, OutputLayer


class TokenLosses(NamedTuple):
    """A loop whose gradient flows through one value, which has an element for each row of logits.

    Attributes:
        loop: The loop, which ends at `losses`.
        losses: That value.
        axes: Where each axis of the logits, other than the vocabulary, lies in `losses`.
        differentiable: As in `WeightedSum`.
    """

    loop: RowLoop
    losses: Value
    axes: dict[SubAxis, SubAxis]
    differentiable: frozenset[Value]

    @classmethod
    def of(cls, context: Context, start: Downstream, axis: SubAxis) -> "TokenLosses":
        """Extends `start` to the per-token losses, or raises `Unsupported`."""
        dot, shape = start.dot, start.dot.outputs[0].shape
        rows = math.prod(shape) // start.row_size
        losses, differentiable = find_bottleneck(context, dot, rows)
        assert losses.maker is not None
        downstream = Downstream.of(context.graph, dot, start.row_size, losses.maker.index)
        loop = RowLoop.of(downstream, axis, last=losses)
        # The losses must be independent along the axes that the loop does not cut too.
        weight = 0 if axis.axis in free_axes(dot, 1) else 1
        others = [i for i, n in enumerate(shape) if n > 1 and i not in free_axes(dot, weight)]
        subs = [SubAxis(i) for i in others if i != axis.axis]
        subs += [SubAxis(axis.axis, inner=axis.length(shape))] if axis.outer > 1 else []
        loops = {axis: loop} | {sub: RowLoop.of(downstream, sub, last=losses) for sub in subs}
        is_whole = all(loops[sub].rows == range(sub.length(shape)) for sub in subs)
        is_by_token = losses.size == rows // axis.length(shape) * len(loop.rows)
        if not (is_whole and is_by_token and all(x.results.get(losses) for x in loops.values())):
            raise Unsupported("its loss is no function of one number for each token")
        axes = {sub: each.row_axes[losses] for sub, each in loops.items()}
        return cls(loop, losses, axes, differentiable)

    @property
    def bias(self) -> Value | None:
        """A row that is added to the dot's result, and is read nowhere else."""
        (logits,) = self.loop.downstream.dot.outputs
        if (
            not (add := logits.only_user)
            or add.op != Op.ADD
            or add.outputs[0].shape != logits.shape
        ):
            return None
        bias = add.inputs[add.inputs[0] is logits]
        is_row = bias.shape and all(bias.shape[sub.axis] == 1 for sub in self.axes)
        return bias if is_row and bias.only_user and not add.inside else None

    def like_logits(self, x: Array) -> Array:
        """Lays an array like `losses` out as the loop's logits are, with a vocabulary of 1."""
        shape = self.loop.downstream.dot.outputs[0].shape
        lengths = {sub: at.length(x.shape) for sub, at in self.axes.items()}
        own = sorted(self.axes, key=lambda sub: self.axes[sub][:2])
        wanted = sorted(self.axes, key=lambda sub: sub[:2])
        moved = x.reshape([lengths[sub] for sub in own]).transpose(list(map(own.index, wanted)))
        sizes = [
            math.prod(n for sub, n in lengths.items() if sub.axis == i) for i in range(len(shape))
        ]
        return moved.reshape(sizes)


class FusedTokenLosses(LossInBlocks, kw_only=True):
    """`found` has the loop and its losses. Like `loop`, it follows from the other fields."""

    found: TokenLosses = dataclasses.field(compare=False)

    def describe(self) -> str:
        return f"an output layer keeps only its tokens' gradients, in blocks of {self.size} rows"

    def _run(self, subgraph: Subgraph, args: Sequence[Array]) -> dict[Value, Array]:
        primal = functools.partial(self._results, subgraph)
        results = with_derivative(primal, functools.partial(self._derivative, subgraph))(*args)
        return dict(zip(self.loop.results, results, strict=True))

    def _derivative(
        self, subgraph: Subgraph, args: Sequence[Array], tangents: Sequence[Array]
    ) -> PyTree:
        dot, losses = self.loop.downstream.dot, self.found.losses
        active = nonzero(tangents)
        # An input that is read after the logits, such as a temperature, needs the loop again.
        read_later = inputs_with_gradient([losses], [*subgraph.inputs, *dot.outputs])
        read_later.discard(self.found.bias)
        operands = inputs_with_gradient([losses], subgraph.inputs) - read_later
        quick = {i: t for i, t in active.items() if subgraph.inputs[i] in operands}
        slow = {i: t for i, t in active.items() if subgraph.inputs[i] in read_later}
        found = self._results_and_kept(subgraph, list(quick), *args)
        results, kept = found[: len(self.loop.results)], found[len(self.loop.results) :]

        def tangent(index: int, value: Value) -> Array:
            terms, others = [], slow if value is losses else active
            if value is losses and quick:
                terms.append(self._tangent(subgraph, index, results[index], kept, args, quick))
            if others and value in self.found.differentiable:
                terms.append(
                    self._tangent_by_recomputing(subgraph, index, results[index], args, others)
                )
            if not terms:
                return zero_from_primal(results[index], symbolic_zeros=True)
            return functools.reduce(jnp.add, terms)

        return results, [tangent(*pair) for pair in enumerate(self.loop.results)]

    def _results_and_kept(self, subgraph: Subgraph, active: list[int], *args: Array) -> list[Array]:
        """Returns the loop's results, and then what the backward pass reads."""
        if not active:
            return self._results(subgraph, *args)
        inputs = [subgraph.inputs[i] for i in active]

        def forward(*args: Array) -> list[Array]:
            return self._in_blocks(lambda own, known: own._forward(known, inputs), subgraph, args)

        # What is kept needs no derivative: see `_tangent`.
        return list(differentiated_as(functools.partial(self._results, subgraph), forward)(*args))

    def _forward(self, known: Mapping[Value, Array], active: list[Value]) -> list[Array]:
        loop = self.loop
        logits = loop.downstream.dot.outputs[0]
        head = OutputLayer(loop.downstream.dot, self.axis, self.dtype, known)
        is_trained = active != [head.x]

        def block(rows: Window, _: Window | None) -> list[Array]:
            def losses_and_results(padded: Array) -> PyTree:
                given = {**known, logits: as_known(head.without_padding(padded))}
                values = self.block_evaluator(given, rows)
                return values.get(self.found.losses), list(map(values.get, loop.results))

            x = head.rows_of_x(rows)
            losses, pullback, results = jax.vjp(losses_and_results, head.logits(rows), has_aux=True)
            gradient = head.downcast(*pullback(jnp.ones_like(losses)))
            if not is_trained:
                return [*results, head.gradient_of_x(x, gradient)]
            return [*results, *(array for array in gradient if array is not None)]

        row_axes, buffers = list(loop.results.values()), {}
        if is_trained:
            shape = head.padded_shape(len(loop.rows))
            buffers[len(row_axes)] = buffer_like(logits.aval, shape, self.dtype)
            row_axes += [self.axis] * (2 if self.dtype == FLOAT16 else 1)
        else:
            row_axes.append(head.x_rows)
        return map_rows(block, loop.rows, self.size, row_axes, buffers=buffers)

    def _tangent(
        self,
        subgraph: Subgraph,
        index: int,
        losses: Array,
        kept: Sequence[Array],
        args: Sequence[Array],
        tangents: Mapping[int, Array],
    ) -> Array:
        """Returns the losses' tangent by the dot's operands. Its transpose reads `kept`."""
        fn, active, count = self._result(subgraph, index), list(tangents), len(args)

        def from_kept(cotangent: Array, *fixed: Array) -> list[Array]:
            known = dict(zip(subgraph.inputs, fixed, strict=False))
            inputs = [subgraph.inputs[i] for i in active]
            return self._gradients(known, inputs, cotangent, *fixed[count:])

        def by_recomputing(cotangent: Array, *fixed: Array) -> list[Array]:
            return partial_gradients(fn, active, cotangent, *fixed[:count])

        gradients = differentiated_as(by_recomputing, from_kept)
        return tangent_with_gradients(fn, gradients, args, tangents, losses, kept)

    def _gradients(
        self, known: Mapping[Value, Array], active: list[Value], cotangent: Array, *kept: Array
    ) -> list[Array]:
        rows = self.loop.rows
        head = OutputLayer(self.loop.downstream.dot, self.axis, self.dtype, known)
        by_row = widen(self.found.like_logits(cotangent))
        factors, gradients = head.like_x(by_row), {}
        if active != [head.x]:
            x = slice_of(head.x, {head.x_rows: Window(rows.start, len(rows))}, known)
            dlogits = Cotangent(*kept)
            kept = (head.gradient_of_x(x, dlogits),)
        if head.w in active:
            gradients[head.w] = head.summed(
                head.partial_gradients(x * factors, dlogits, self.shards)
            )
        if (bias := self.found.bias) and bias in active:
            scaled = (
                widen(dlogits.values) * by_row * (1 if dlogits.scale is None else dlogits.scale)
            )
            total = scaled.sum(tuple({sub.axis for sub in self.found.axes}), keepdims=True)
            gradients[bias] = head.without_padding(total)
        gradients[head.x] = head.with_all_rows(kept[0] * factors, rows)
        return [gradients[value].astype(known[value].dtype) for value in active]
