"""The fused loss for a weighted sum over rows, which has its gradients at the end of the loop.

    loss = (cross_entropy(x @ w, labels) * mask).sum() / mask.sum()  # As written.

    for block in blocks(x):                                          # As run.
        loss, dlogits = value_and_grad(f)(block @ w)
        dx[block], dw = dlogits @ w.T, dw + block.T @ dlogits

The backward pass only multiplies `dx` and `dw` by the gradient of the loss, which is one number.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from itertools import repeat

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jmp_scaling._base.axes import vary
from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, replaced, widen
from jmp_scaling._graph.graph import Value, upstream
from jmp_scaling._graph.windows import (
    BlockEvaluator,
    Known,
    Window,
    as_known,
    slice_of,
)
from jmp_scaling._jax.derivatives import differentiated_as, nonzero, of_arguments
from jmp_scaling._jax.markers import UNROUNDED, mark
from jmp_scaling._rewrites.blocks.row_blocks import map_rows
from jmp_scaling._rewrites.blocks.row_loop import Blockwise
from jmp_scaling._rewrites.interface import Subgraph
from jmp_scaling._rewrites.logits.loss_in_blocks import LossInBlocks
from jmp_scaling._rewrites.logits.loss_total import WeightedSum, inputs_with_gradient
from jmp_scaling._rewrites.logits.output_layer import OutputLayer

_Known = Mapping[Value, Array]


class FusedWeightedSum(LossInBlocks, kw_only=True):
    """`found` has the loop and its weighted sum. Like `loop`, it follows from the other fields."""

    found: WeightedSum = dataclasses.field(compare=False)

    def describe(self) -> str:
        return f"an output layer and its gradients run in one pass, in blocks of {self.size} rows"

    def _run(self, subgraph: Subgraph, args: Sequence[Array]) -> dict[Value, Array]:
        def results_and_total(*args: Array) -> tuple[list[Array], Array]:
            results = self._results(subgraph, *args)
            return results, self._total(dict(zip(subgraph.inputs, args, strict=True)), results)

        derivative = functools.partial(self._derivative, subgraph)
        results, total = with_derivative(results_and_total, derivative)(*args)
        return dict(zip(self.loop.results, results, strict=True)) | {self.found.total: total}

    def _total(self, known: Mapping[Value, Known], results: Sequence[Array]) -> Array:
        known = {**known, **dict(zip(self.loop.results, results, strict=True))}
        return BlockEvaluator[str](known, {}).get(self.found.total)

    def _derivative(
        self, subgraph: Subgraph, args: Sequence[Array], tangents: Sequence[Array]
    ) -> PyTree:
        active = nonzero(tangents)
        # Any other input gets no gradient from the loop, not even a zero that a NaN could spoil.
        read = inputs_with_gradient(self.found.terms, subgraph.inputs)
        in_loop = [i for i in active if subgraph.inputs[i] in read]
        *found, is_reached = self._results_and_gradients(subgraph, in_loop, args)
        results, gradients = found[: len(self.loop.results)], found[len(self.loop.results) :]
        # The total may depend on inputs outside the loop too, such as its terms' weights.
        of_inputs = lambda *xs: self._total(dict(zip(subgraph.inputs, xs, strict=True)), results)
        total, total_tangent = jax.jvp(*of_arguments(of_inputs, active, args), [*active.values()])
        for n, (i, gradient) in enumerate(zip(in_loop, gradients, strict=True)):
            change = jnp.sum(widen(mark(gradient, UNROUNDED)) * widen(tangents[i]))
            if self.found.before_masks is not None:
                change = jnp.where(is_reached[n] > 0, change, 0)
            total_tangent += change.astype(total.dtype)

        result_tangents = [
            self._tangent_by_recomputing(subgraph, index, results[index], args, active)
            if value in self.found.differentiable and value is not self.found.total and active
            else zero_from_primal(results[index], symbolic_zeros=True)
            for index, value in enumerate(self.loop.results)
        ]
        return (results, total), (result_tangents, total_tangent)

    def _results_and_gradients(
        self, subgraph: Subgraph, active: list[int], args: Sequence[Array]
    ) -> list[Array]:
        """Returns the loop's results, the total's gradient by each `active` argument, and flags.

        The flags are in one array, with an element for each gradient. See `_reached`.
        """
        inputs = [subgraph.inputs[i] for i in active]

        def in_one_pass(*args: Array) -> list[Array]:
            return self._in_blocks(lambda own, known: own._one_pass(known, inputs), subgraph, args)

        def by_recomputing(*args: Array) -> list[Array]:
            def total(primals: list[Array]) -> PyTree:
                results = self._results(subgraph, *replaced(args, active, primals))
                fixed = dict(zip(subgraph.inputs, args, strict=True))
                return self._total(fixed, results).sum(), results

            gradients, results = jax.grad(total, has_aux=True)([args[i] for i in active])
            return [*results, *gradients]

        # Tangents would not survive the scaling that the one pass gives to float16.
        return list(differentiated_as(by_recomputing, in_one_pass)(*args))

    def _term_weights(self, known: Mapping[Value, Known], cotangent: float) -> dict[Value, Array]:
        """Returns each term's cotangent, given the total's. It does not depend on the terms."""
        zeros = {
            x: vary(jnp.zeros(x.shape, x.aval.dtype), x.aval.manual_axis_type.varying)
            for x in self.loop.results
        }

        def total(terms: list[Array]) -> Array:
            results = zeros | dict(zip(self.found.terms, terms, strict=True))
            return self._total(known, list(results.values())).sum() * cotangent

        weights = jax.grad(total)([zeros[x] for x in self.found.terms])
        return dict(zip(self.found.terms, weights, strict=True))

    def _reached(
        self, known: Mapping[Value, Known], rows: Window, unmasked: _Known, inputs: list[Value]
    ) -> Array:
        """Returns 1 for each of `inputs` that a NaN in the total's cotangent would reach, else 0.

        `where(mask.any(), mean, 0)` gives a sum the cotangent 0 / 0 if the mask is empty. In JAX, a
        `where` on the rows stops that NaN, and a product with a float mask does not. Both give a
        gradient of zero, so the gradient cannot tell whether to multiply it by the cotangent.

        This sends a NaN back as far as the block's `unmasked` values, which are usually small.
        """
        nans = self._term_weights(known, np.nan)

        def terms(blocks: list[Array], arrays: list[Known]) -> list[Array]:
            given = {**known, **dict(zip(inputs, arrays, strict=True))}
            given |= zip(unmasked, map(as_known, blocks), strict=True)
            return list(map(Blockwise.block_evaluator(self, given, rows).get, nans))

        _, pullback = jax.vjp(terms, list(unmasked.values()), [known[x] for x in inputs])
        of_blocks, of_inputs = pullback(self._in_block(nans, rows))
        has_nan = {x: jnp.isnan(g).any() for x, g in zip(inputs, of_inputs, strict=True)}
        for value, cotangent in zip(unmasked, of_blocks, strict=True):
            for x in upstream([value], stop=has_nan):
                if x in has_nan:
                    has_nan[x] |= jnp.isnan(cotangent).any()
        return jnp.array(list(has_nan.values()), jnp.float32)

    def _in_block(self, weights: _Known, rows: Window) -> list[Array]:
        """Returns the terms' weights for one block."""
        windows = ({axis: rows} if (axis := self.loop.results[term]) else {} for term in weights)
        return list(map(slice_of, weights, windows, repeat(weights)))

    def _one_pass(self, known: Mapping[Value, Array], active: list[Value]) -> list[Array]:
        loop, weights, dot = self.loop, self._term_weights(known, 1.0), self.loop.downstream.dot
        head, before_masks = OutputLayer(dot, self.axis, self.dtype, known), self.found.before_masks
        # The inputs that are read after the logits, as a bias or a temperature is.
        read = set(upstream(loop.results, stop={*known, *dot.outputs}))
        others = [x for x in active if x in read]
        needs_dx, needs_dw = head.x in active, head.w in active

        def block(rows: Window, _: Window | None) -> list[Array]:
            def with_inputs(logits: Array, arrays: list[Array]) -> dict[Value, Known]:
                given: dict[Value, Known] = {**known, **dict(zip(others, arrays, strict=True))}
                return given | {dot.outputs[0]: as_known(head.without_padding(logits))}

            def terms_and_results(logits: Array, arrays: list[Array]) -> PyTree:
                values = self.block_evaluator(with_inputs(logits, arrays), rows)
                wanted = weights, loop.results, before_masks or ()
                terms, results, unmasked = (list(map(values.get, each)) for each in wanted)
                return terms, (results, unmasked)

            x, arrays = head.rows_of_x(rows), [known[value] for value in others]
            logits = head.logits(rows)
            _, pullback, (results, unmasked) = jax.vjp(
                terms_and_results, logits, arrays, has_aux=True
            )
            dlogits, of_others = pullback(self._in_block(weights, rows))
            is_reached = jnp.ones(len(active))
            if before_masks is not None:
                sources = dict(zip(before_masks, unmasked, strict=True))
                is_reached = self._reached(with_inputs(logits, arrays), rows, sources, active)
            cotangent = head.downcast(dlogits)
            gradients = [head.gradient_of_x(x, cotangent)] if needs_dx else []
            gradients += [head.partial_gradients(x, cotangent, self.shards)] if needs_dw else []
            return [*results, is_reached, *gradients, *map(widen, of_others)]

        row_axes = [*loop.results.values(), None, *([head.x_rows] if needs_dx else [])]
        zeros = [head.zero_gradients(self.shards)] if needs_dw else []
        zeros += [jnp.zeros_like(widen(known[value])) for value in others]
        buffers = dict(enumerate(zeros, len(row_axes)))
        row_axes += [None] * len(zeros)
        found = iter(map_rows(block, loop.rows, self.size, row_axes, buffers=buffers))
        results, is_reached = [next(found) for _ in loop.results], next(found)
        gradients = {head.x: head.with_all_rows(next(found), loop.rows)} if needs_dx else {}
        if needs_dw:
            gradients[head.w] = head.summed(next(found))
        for value, gradient in zip(others, found, strict=True):
            gradients[value] = (
                gradient + widen(gradients[value]) if value in gradients else gradient
            )
        return [*results, *(gradients[value] for value in active), is_reached]
