"""Runs an output layer, its loss and their gradients in one pass over blocks of rows.

    loss = (cross_entropy(x @ w, labels) * mask).sum() / mask.sum()  # As written.

    for block in blocks(x):                                          # As run.
        loss, dlogits = value_and_grad(f)(block @ w)
        dx[block], dw = dlogits @ w.T, dw + block.T @ dlogits

The backward pass only multiplies `dx` and `dw` by the gradient of the loss, which is one number.

Conditions: the layer runs in 16 bits on one device, each row is treated on its own, and the rows'
losses are added with weights that do not depend on the logits. `loss_total.py` checks that.

Gain: the logits never exist whole. It takes three matmuls, as the whole logits do.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jmp_scaling._base.axes import vary
from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, is_floating, replaced, widen
from jmp_scaling._graph.graph import Value, upstream
from jmp_scaling._graph.windows import (
    BlockEvaluator,
    Known,
    Window,
    as_known,
    slice_of,
    without_explicit_axes,
)
from jmp_scaling._jax import traits
from jmp_scaling._jax.linear import linear
from jmp_scaling._jax.markers import UNROUNDED, mark
from jmp_scaling._jax.names import MATMULS
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._rewrites.blocks import label_comparison
from jmp_scaling._rewrites.blocks.downstream import free_axes
from jmp_scaling._rewrites.blocks.row_blocks import map_rows
from jmp_scaling._rewrites.blocks.row_loop import Blockwise
from jmp_scaling._rewrites.interface import Context, Match, Subgraph, Unsupported
from jmp_scaling._rewrites.logits.loss_total import WeightedSum
from jmp_scaling._rewrites.logits.online_softmax import evaluate_softmax_sum, softmax_sums
from jmp_scaling._rewrites.logits.output_layer import OutputLayer
from jmp_scaling._rewrites.logits.search import Blocks, Outcome, try_each
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul

_Known = Mapping[Value, Array]


def find(context: Context) -> Iterator[Match]:
    return (outcome.match for outcome in outcomes(context) if outcome.match)


def outcomes(context: Context) -> Iterator[Outcome]:
    return try_each(context, _match)


def _match(context: Context, blocks: Blocks) -> Match:
    matmul, loop, axis, size = blocks
    dot, mesh = loop.downstream.dot, context.graph.mesh
    if not context.is_on("fused_loss"):
        raise Unsupported("the rewrite 'fused_loss' is off")
    if any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes)):
        raise Unsupported("on a mesh, blocks would send more bytes between devices")
    if not isinstance(rewrite := context.chosen[dot.index], HalfMatmul):
        raise Unsupported("the layer is not lowered to 16 bits")
    if matmul.location.in_jvp_rule or traits.has_partial_sums(dot.eqn):
        raise Unsupported("the layer is in a custom_jvp function, or has a reduced sharding")
    found = WeightedSum.of(context, loop.downstream, axis)
    if any(node.op in MATMULS for node in found.loop.downstream.nodes[1:]):
        raise Unsupported("another matmul follows")
    if dot.inputs[0] is dot.inputs[1] or not free_axes(dot, 0) or not free_axes(dot, 1):
        raise Unsupported("it is not a matrix times another")
    sums = softmax_sums(found.loop) if context.on_gpu and context.is_on("online_softmax") else ()
    return FusedLoss(
        found.loop,
        axis,
        size,
        ((dot.index, dataclasses.replace(rewrite, rounded_on_gpu=())),),
        label_comparison.applies(context, found.loop.downstream),
        found=found,
        dtype=rewrite.recipe.result,
        softmax_sums=sums,
        is_required=context.options.logits == "blockwise",
    ).as_match(context.graph)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedLoss(Blockwise):
    """Without a gradient it runs as `Blockwise` does.

    Attributes:
        found: The loop and its weighted sum. Like `loop`, it follows from the other fields.
        dtype: That of the three matmuls' operands.
        softmax_sums: The positions among the loop's nodes of the sums for "online_softmax".
        is_required: Whether the user asked for blocks, whatever they cost.
    """

    found: WeightedSum = dataclasses.field(compare=False)
    dtype: np.dtype
    softmax_sums: tuple[int, ...]
    is_required: bool

    @property
    def includes(self) -> tuple[str, ...]:
        return (*super().includes, *(["online_softmax"] if self.softmax_sums else []))

    def describe(self) -> str:
        return f"an output layer and its gradients run in one pass, in blocks of {self.size} rows"

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        def named(args: Sequence[Array]) -> _Known:
            return dict(zip(subgraph.inputs, args, strict=True))

        def results_and_total(*args: Array) -> tuple[list[Array], Array]:
            results = self._for_target(lambda rewrite, *xs: rewrite.run_loop(named(xs)), args)
            return results, self._total(named(args), results)

        with_rule = with_derivative(
            results_and_total, functools.partial(self._derivative, subgraph)
        )

        def run(*args: Array) -> list[Array]:
            results, total = with_rule(*args)
            values = [*subgraph.inputs, *self.loop.results, self.found.total]
            after = BlockEvaluator[str](
                dict(zip(values, [*args, *results, total], strict=True)), {}
            )
            return list(map(after.get, subgraph.outputs))

        return without_explicit_axes(run, [v.aval.sharding for v in subgraph.outvars])(*args)

    def _for_target(self, loop: FlatFunction, args: Sequence[Array]) -> list[Array]:
        """Returns `loop(self, *args)`, in one block if XLA turns out to partition the program.

        `by_target` also hides the loop from JAX, which would move large broadcasts out of it.
        """
        whole = functools.partial(loop, dataclasses.replace(self, size=len(self.loop.rows)))

        def choose(target: Target) -> FlatFunction | None:
            return whole if target.partitioned and not self.is_required else None

        return by_target(functools.partial(loop, self), choose, *args)

    def _total(self, known: Mapping[Value, Known], results: Sequence[Array]) -> Array:
        known = {**known, **dict(zip(self.loop.results, results, strict=True))}
        return BlockEvaluator[str](known, {}).get(self.found.total)

    def _derivative(
        self, subgraph: Subgraph, args: Sequence[Array], tangents: Sequence[Array]
    ) -> PyTree:
        active = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        primals, active_tangents = [args[i] for i in active], [tangents[i] for i in active]

        def known_with(args: Sequence[Array], primals: Sequence[Array]) -> _Known:
            return dict(zip(subgraph.inputs, replaced(args, active, primals), strict=True))

        # Any other input gets no gradient from the loop, not even a zero that a NaN could spoil.
        read = self.found.inputs_with_gradient(subgraph.inputs)
        in_loop = [i for i in active if subgraph.inputs[i] in read]
        *found, is_reached = self._results_and_gradients(subgraph, in_loop, args)
        results, gradients = found[: len(self.loop.results)], found[len(self.loop.results) :]
        # The total may depend on inputs outside the loop too, such as its terms' weights.
        total, total_tangent = jax.jvp(
            lambda xs: self._total(known_with(args, xs), results), [primals], [active_tangents]
        )
        for n, (i, gradient) in enumerate(zip(in_loop, gradients, strict=True)):
            change = jnp.sum(widen(mark(gradient, UNROUNDED)) * widen(tangents[i]))
            if self.found.before_masks is not None:
                change = jnp.where(is_reached[n] > 0, change, 0)
            total_tangent += change.astype(total.dtype)

        def tangent_by_recomputing(index: int) -> Array:
            """For a result beside the total. This is traced only if that is differentiated."""

            def result(args: Sequence[Array], *primals: Array) -> Array:
                return self.run_loop(known_with(args, primals))[index]

            def forward(tangents: list[Array], *args: Array) -> Array:
                fn = functools.partial(result, args)
                return jax.jvp(fn, [args[i] for i in active], tangents)[1]

            def backward(cotangent: Array, *args: Array) -> Sequence[Array]:
                fn = functools.partial(result, args)
                return jax.vjp(fn, *(args[i] for i in active))[1](cotangent)

            return linear(forward, backward, active_tangents, args, like=results[index])

        result_tangents = [
            tangent_by_recomputing(index)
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

        @jax.custom_jvp
        def in_one_pass(*args: Array) -> list[Array]:
            return self._for_target(lambda own, *xs: own._one_pass(subgraph, inputs, *xs), args)

        def by_recomputing(*args: Array) -> list[Array]:
            def total(primals: list[Array]) -> PyTree:
                known = dict(zip(subgraph.inputs, replaced(args, active, primals), strict=True))
                results = self.run_loop(known)
                fixed = dict(zip(subgraph.inputs, args, strict=True))
                return self._total(fixed, results).sum(), results

            gradients, results = jax.grad(total, has_aux=True)([args[i] for i in active])
            return [*results, *gradients]

        @in_one_pass.defjvp
        def second_derivative(args: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
            # Tangents would not survive the scaling that the one pass gives to float16.
            found, (_, dots) = in_one_pass(*args), jax.jvp(by_recomputing, args, tangents)
            pairs = zip(found, [*dots, jnp.zeros_like(found[-1])], strict=True)
            return found, [dot.astype(x.dtype) if is_floating(x) else dot for x, dot in pairs]

        return in_one_pass(*args)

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
            return list(map(self.block_evaluator(given, rows).get, nans))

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

    def _one_pass(self, subgraph: Subgraph, active: list[Value], *args: Array) -> list[Array]:
        known = dict(zip(subgraph.inputs, args, strict=True))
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
                given = with_inputs(logits, arrays)
                values = self.block_evaluator(given, rows)
                for position in self.softmax_sums:
                    evaluate_softmax_sum(loop.downstream.nodes[position], values, given)
                wanted = weights, loop.results, before_masks or ()
                terms, results, unmasked = (list(map(values.get, each)) for each in wanted)
                return terms, (results, unmasked)

            x, arrays = head.rows_of_x(rows), [known[value] for value in others]
            logits = head.logits(x)
            _, pullback, (results, unmasked) = jax.vjp(
                terms_and_results, logits, arrays, has_aux=True
            )
            dlogits, of_others = pullback(self._in_block(weights, rows))
            is_reached = jnp.ones(len(active))
            if before_masks is not None:
                sources = dict(zip(before_masks, unmasked, strict=True))
                is_reached = self._reached(with_inputs(logits, arrays), rows, sources, active)
            gradients = head.gradients(x, dlogits, needs_dx, needs_dw)
            return [*results, is_reached, *gradients, *map(widen, of_others)]

        row_axes = [*loop.results.values(), None, *([head.x_rows] if needs_dx else [])]
        summed = [*([head.weight] if needs_dw else []), *(known[value] for value in others)]
        totals = [jnp.zeros_like(widen(array)) for array in summed]
        found = iter(map_rows(block, loop.rows, self.size, row_axes, totals=totals))
        results, is_reached = [next(found) for _ in loop.results], next(found)
        gradients = {head.x: head.with_all_rows(next(found), loop.rows)} if needs_dx else {}
        if needs_dw:
            gradients[head.w] = lax.slice(next(found), [0] * len(head.w.shape), head.w.shape)
        for value, gradient in zip(others, found, strict=True):
            gradients[value] = (
                gradient + widen(gradients[value]) if value in gradients else gradient
            )
        return [*results, *(gradients[value] for value in active), is_reached]
