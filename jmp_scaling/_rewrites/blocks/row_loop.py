"""The loop over blocks of rows that the fused loss, blockwise logits and attention share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._base.tree import is_narrow, widen
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Graph, Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import BlockEvaluator, Known, Window, without_explicit_axes
from jmp_scaling._jax import calls
from jmp_scaling._jax.derivatives import with_tangent_of
from jmp_scaling._jax.names import MATMULS, Op
from jmp_scaling._rewrites.blocks import label_comparison
from jmp_scaling._rewrites.blocks.downstream import Downstream
from jmp_scaling._rewrites.blocks.row_blocks import Spans, map_rows
from jmp_scaling._rewrites.interface import Match, Rewrite, Subgraph, Unsupported


class RowLoop(NamedTuple):
    """The part of a dot's downstream operations that runs in the loop. The rest runs after it.

    Attributes:
        downstream: All the operations.
        row_axes: Where the rows lie in each value that the loop computes.
        results: The loop's results, each with where its rows lie, or None if it sums over them. A
            large one is returned by the jaxpr, and must be left out before the loop runs.
        rows: The rows of the dot that the results need.
    """

    downstream: Downstream
    row_axes: dict[Value, SubAxis]
    results: dict[Value, SubAxis | None]
    rows: range

    @classmethod
    def of(cls, downstream: Downstream, axis: SubAxis, last: Value | None = None) -> "RowLoop":
        """Plans a loop along an axis of the dot's result, or raises `Unsupported`.

        Whatever reads the value `last` runs after the loop.
        """
        row_axes, large = {downstream.dot.outputs[0]: axis}, downstream.large
        summed, after_loop = set[Value](), set[Value]()
        for node in downstream.nodes[1:]:
            is_understood = indexing.is_understood(node.eqn)
            if node.eqn.effects or (calls.inner_jaxprs(node.eqn) and not is_understood):
                raise Unsupported(f"it goes through {node.op}")
            operands = [(i, row_axes[x]) for i, x in enumerate(node.inputs) if x in row_axes]
            needs_all_blocks = any(x in after_loop or x in summed or x is last for x in node.inputs)
            moved = {indexing.forward(node.eqn, *pair) for pair in operands}
            if not needs_all_blocks and len(moved) == 1 and (only := moved.pop()):
                row_axes.update(dict.fromkeys(node.outputs, only))
            elif not needs_all_blocks and _is_sum_of_blocks(node, operands):
                summed.update(node.outputs)
            elif large.isdisjoint([*node.inputs, *node.outputs]) and node.op not in MATMULS:
                after_loop.update(node.outputs)
            elif is_understood:
                raise Unsupported(f"{node.op} reduces across tokens")
            else:
                raise Unsupported(f"it goes through {node.op}")
        in_loop = {*row_axes, *summed}
        results: dict[Value, SubAxis | None] = {
            x: sub
            for x, sub in row_axes.items()
            if x.is_output or any(in_loop.isdisjoint(user.outputs) for user in x.users)
        }
        if not large.isdisjoint(summed):
            raise Unsupported("all of it is returned or used elsewhere")
        needed = [
            *(x for x in results if x not in large),
            *(x.maker.inputs[0] for x in summed if x.maker),
        ]
        spans = [(-row_axes[x].shift, row_axes[x].length(x.shape)) for x in needed]
        ranges = {range(start, start + length) for start, length in spans}
        if len(ranges) != 1:
            raise Unsupported(
                "its results need different rows" if ranges else "it is only returned"
            )
        sums = [x for node in downstream.nodes for x in node.outputs if x in summed]
        return cls(downstream, row_axes, results | dict.fromkeys(sums), ranges.pop())

    def check_results_are_small(self) -> None:
        if not self.downstream.large.isdisjoint(self.results):
            raise Unsupported("all of it is returned or used elsewhere")


def _is_sum_of_blocks(node: Node, operands: list[tuple[int, SubAxis]]) -> bool:
    """Whether a node's result is the sum of its results on each block.

    That holds for a sum, and for a gather, which gives zeros for the indices outside a block.
    """
    if len(operands) != 1 or operands[0][0] != 0:
        return False
    if node.op == Op.REDUCE_SUM:
        return node.outputs[0].aval.dtype.itemsize >= 4  # A narrow sum would round in each block.
    return indexing.indexed_component(node.eqn, operands[0][1]) is not None


@dataclasses.dataclass(frozen=True)
class KeySkipping:
    """Lets each block of an attention's queries skip the keys that a fixed mask hides from it.

    Attributes:
        spans: The range of keys that each block needs.
        fill: The highest score that the mask gives to a skipped key.
        may_be_empty: Whether another mask or a bias may bring a whole row down to `fill`. Such a
            row gives weight to the skipped keys too, so its block is run again with all keys.
        scores: The softmax's operand.
        key_axes: Where the keys lie in each value that has them.
    """

    spans: Spans
    fill: float
    may_be_empty: bool
    scores: Value = dataclasses.field(compare=False)
    key_axes: Mapping[Value, SubAxis] = dataclasses.field(compare=False)


class Blockwise(Rewrite):
    """Runs a `RowLoop`. The backward pass recomputes each block. Each pattern has a subclass.

    Attributes:
        loop: What the pattern matched. It follows from `axis` and the equations that are replaced,
            so it is left out of comparisons, and equal jaxprs get equal plans.
        axis: Where the rows lie in the dot's result.
        size: The number of rows in a block.
        matmuls: The rewrite of each dot that has one, by the index of its equation.
        compares_labels: Whether the rewrite "label_comparison" applies.
        skipping: Set for an attention with a fixed mask.
    """

    loop: RowLoop = dataclasses.field(compare=False)
    axis: SubAxis
    size: int
    matmuls: tuple[tuple[int, Rewrite], ...]
    compares_labels: bool = False
    skipping: KeySkipping | None = None

    @property
    def includes(self) -> tuple[str, ...]:
        parts = {"label_comparison": self.compares_labels, "key_skipping": self.skipping}
        of_matmuls = (name for _, rewrite in self.matmuls for name in rewrite.includes)
        return (*(name for name, is_used in parts.items() if is_used), *dict.fromkeys(of_matmuls))

    @property
    def can_checkpoint(self) -> bool:
        return False

    def as_match(self, graph: Graph) -> Match:
        """Returns this rewrite with the equations that it replaces and recomputes."""
        downstream = self.loop.downstream
        size = self.axis.length(downstream.dot.outputs[0].shape) * downstream.row_size
        return Match(downstream.indices, self, downstream.expansions(graph, size))

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        def run(*args: Array) -> list[Array]:
            known = dict(zip(subgraph.inputs, args, strict=True)) | self._run(subgraph, args)
            return list(map(BlockEvaluator[str](known, {}).get, subgraph.outputs))

        return without_explicit_axes(run, [v.aval.sharding for v in subgraph.outvars])(*args)

    def _run(self, subgraph: Subgraph, args: Sequence[Array]) -> dict[Value, Array]:
        """Returns the loop's results, and any later values that have a derivative rule."""
        return dict(zip(self.loop.results, self._results(subgraph, *args), strict=True))

    def _results(self, subgraph: Subgraph, *args: Array) -> list[Array]:
        return self.run_loop(dict(zip(subgraph.inputs, args, strict=True)))

    def run_loop(self, known: Mapping[Value, Array]) -> list[Array]:
        """Returns the loop's results, from the subgraph's inputs."""
        wide = {value: widen(x) for value, x in known.items() if is_narrow(x)}

        def block(rows: Window, keys: Window | None) -> list[Array]:
            # The gradients go to the float32 copies, so that the blocks are summed in float32.
            narrow = {v: with_tangent_of(lax.stop_gradient(known[v]), x) for v, x in wide.items()}
            return self._run_block({**known, **narrow}, rows, keys)

        spans = self.skipping.spans if self.skipping else None
        row_axes = list(self.loop.results.values())
        return map_rows(block, self.loop.rows, self.size, row_axes, spans)

    def block_evaluator(self, known: Mapping[Value, Known], rows: Window) -> BlockEvaluator[str]:
        windows, tracked = {"rows": rows}, {"rows": self.loop.row_axes}
        return BlockEvaluator(known, windows, tracked, self._override)

    def _run_block(
        self, known: Mapping[Value, Array], rows: Window, keys: Window | None
    ) -> list[Array]:
        """Returns the loop's results for one block of rows."""
        loop, skipping = self.loop, self.skipping

        def with_all_keys() -> list[Array]:
            return list(map(self.block_evaluator(known, rows).get, loop.results))

        if keys is None or skipping is None:
            return with_all_keys()
        tracked = {"rows": loop.row_axes, "keys": skipping.key_axes}
        block = BlockEvaluator(known, {"rows": rows, "keys": keys}, tracked, self._override)
        results = list(map(block.get, loop.results))
        if not skipping.may_be_empty or keys.size == loop.downstream.row_size:
            return results
        scores = lax.stop_gradient(block.get(skipping.scores))
        largest = scores.max(skipping.key_axes[skipping.scores].axis)
        return lax.cond(jnp.any(largest < skipping.fill / 2), with_all_keys, lambda: results)

    def _override(self, node: Node, args: Sequence[Array]) -> Sequence[Array] | None:
        if self.compares_labels and (axis := indexing.axis_of_one_pick(node.eqn)) is not None:
            return [label_comparison.pick_by_comparison(node.eqn, axis, *args)]
        if node.op != Op.DOT:
            return None
        eqn, rewrite = indexing.unsharded(node.eqn), dict(self.matmuls).get(node.index)
        return rewrite.apply(Subgraph.of_equation(eqn), args) if rewrite else calls.bind(eqn, args)
