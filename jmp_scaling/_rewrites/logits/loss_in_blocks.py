"""What the forms of the fused loss share. This base class is for a loss with no gradient."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array

from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.windows import (
    BlockEvaluator,
    Known,
    Window,
)
from jmp_scaling._jax.derivatives import partial_gradients, tangent_with_gradients
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._jax.wrapper import unless_read
from jmp_scaling._rewrites.blocks.row_blocks import buffer_like
from jmp_scaling._rewrites.blocks.row_loop import Blockwise
from jmp_scaling._rewrites.interface import Subgraph
from jmp_scaling._rewrites.logits.online_softmax import evaluate_softmax_sum
from jmp_scaling._rewrites.logits.output_layer import with_whole_features

_Loop: TypeAlias = Callable[[Any, Mapping[Value, Array]], list[Array]]


class LossInBlocks(Blockwise, kw_only=True):
    """Runs an output layer and its loss in blocks of rows.

    Attributes:
        dtype: That of the three matmuls' operands.
        shards: Into how many partial sums, along the rows, to split the weight's gradient.
        softmax_sums: The positions among the loop's nodes of the sums for "online_softmax".
        is_one_block_if_split: Whether to do without blocks if XLA turns out to partition the
            program. Its types then showed no mesh, so the blocks were chosen for one device.
    """

    dtype: np.dtype
    shards: int
    softmax_sums: tuple[int, ...]
    is_one_block_if_split: bool

    @property
    def includes(self) -> tuple[str, ...]:
        return (*super().includes, *(["online_softmax"] if self.softmax_sums else []))

    def _in_blocks(self, loop: _Loop, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        """Returns `loop(self, inputs)`, which starts with the results of `self.loop`.

        The loop leaves out the large results. If they are read, the logits are computed whole, and
        the loop takes its blocks from them.
        """
        everything = self.loop.results
        large = {i: x for i, x in enumerate(everything) if x in self.loop.downstream.large}
        if not large:
            return self._for_target(loop, subgraph.inputs, args)
        small = {x: axis for x, axis in everything.items() if x not in large.values()}
        rest = dataclasses.replace(self, loop=self.loop._replace(results=small))

        def merged(found: list[Array], get_large: Callable[[Value], Array]) -> list[Array]:
            for index, value in large.items():
                found.insert(index, get_large(value))
            return found

        def from_whole_logits(*args: Array) -> list[Array]:
            known = dict(zip(subgraph.inputs, args, strict=True))
            whole, (logits,) = (
                BlockEvaluator[str](known, {}, {}, self._override),
                self.loop.downstream.dot.outputs,
            )
            found = rest._for_target(loop, [*subgraph.inputs, logits], [*args, whole.get(logits)])
            return merged(found, whole.get)

        def without_them(*args: Array) -> list[Array]:
            found = rest._for_target(loop, subgraph.inputs, args)
            return merged(found, lambda x: buffer_like(x.aval, x.shape, x.aval.dtype))

        return unless_read(from_whole_logits, without_them, list(large), *args)

    def _for_target(
        self, loop: _Loop, inputs: Sequence[Value], args: Sequence[Array]
    ) -> list[Array]:
        """Runs a loop, perhaps in one block: see `is_one_block_if_split`.

        `by_target` also hides the loop from JAX, which would move large broadcasts out of it.
        """

        def in_blocks_of(size: int, *args: Array) -> list[Array]:
            return loop(dataclasses.replace(self, size=size), dict(zip(inputs, args, strict=True)))

        def choose(target: Target) -> FlatFunction | None:
            is_whole = target.partitioned and self.is_one_block_if_split
            return functools.partial(in_blocks_of, len(self.loop.rows)) if is_whole else None

        return by_target(functools.partial(in_blocks_of, self.size), choose, *args)

    def describe(self) -> str:
        return f"an output layer with no gradient runs in blocks of {self.size} rows"

    def _results(self, subgraph: Subgraph, *args: Array) -> list[Array]:
        def loop(rewrite: Blockwise, known: Mapping[Value, Array]) -> list[Array]:
            return rewrite.run_loop(with_whole_features(self.loop.downstream.dot, known))

        return self._in_blocks(loop, subgraph, args)

    def block_evaluator(self, known: Mapping[Value, Known], rows: Window) -> BlockEvaluator[str]:
        """Also applies "online_softmax"."""
        given = dict(known)
        values = super().block_evaluator(given, rows)
        for position in self.softmax_sums:
            evaluate_softmax_sum(self.loop.downstream.nodes[position], values, given)
        return values

    def _result(self, subgraph: Subgraph, index: int) -> Callable[..., Array]:
        """Returns one of the loop's results, as a function of the subgraph's inputs."""
        return lambda *args: self._results(subgraph, *args)[index]

    def _tangent_by_recomputing(
        self,
        subgraph: Subgraph,
        index: int,
        result: Array,
        args: Sequence[Array],
        tangents: Mapping[int, Array],
    ) -> Array:
        """Returns the tangent of a result. The loop runs again only if that is differentiated."""
        fn = self._result(subgraph, index)
        gradients = functools.partial(partial_gradients, fn, list(tangents))
        return tangent_with_gradients(fn, gradients, args, tangents, result)
