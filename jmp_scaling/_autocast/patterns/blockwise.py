"""Regions that start at a dot, treat each row of its result alone, and end in something small.

Such a region can run a block of rows at a time, whatever it does to each row.
"""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._base.tree import is_narrow, widen
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Graph, Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Block, Window, without_explicit_axes
from jmp_scaling._jax import calls
from jmp_scaling._jax.names import MATMULS, Op
from jmp_scaling._ops.row_blocks import Spans, map_rows

_MOST_NODES = 400  # A longer search would make planning quadratic in a model's depth.


class Unsupported(Exception):
    """A region cannot run in some way. The message says why, for `explain`."""


@dataclasses.dataclass(frozen=True)
class Downstream:
    """What depends on a dot's result, for as long as some of that is large.

    Attributes:
        first: The dot.
        nodes: It and the nodes that depend on it, in order.
        large: The values among their results that have many elements to a row, but for later
            matmuls'.
    """

    first: Node
    nodes: tuple[Node, ...]
    large: frozenset[Value]

    @classmethod
    def of(cls, graph: Graph, first: Node, row_size: int) -> "Downstream":
        """Follows a result that has `row_size` elements to a row."""
        small = first.outputs[0].size // row_size * max(1, min(row_size // 4, 64))
        nodes: list[Node] = []
        large, pending, end = {first.outputs[0]}, [first.position], first.index
        while pending and graph.nodes[pending[0]].index <= end and len(nodes) < _MOST_NODES:
            if (node := graph.nodes[heapq.heappop(pending)]) in nodes[-1:]:
                continue
            nodes.append(node)
            for value in node.outputs:
                if node.op not in MATMULS and value.size > small:
                    large.add(value)
                for user in value.users:
                    heapq.heappush(pending, user.position)
                    end = max(end, user.index) if value in large else end
        if len(nodes) == _MOST_NODES:
            raise Unsupported("too much follows from it")
        return cls(first, tuple(nodes), frozenset(large))

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(node.index for node in self.nodes))

    def follow(self, cut: SubAxis, also_resized: bool = False) -> dict[Value, SubAxis]:
        """Where some positions of the dot's result lie, in each value that still has them.

        With `also_resized`, an axis is followed even where it is padded or joined with more.
        """
        found = {self.first.outputs[0]: cut}
        for node in self.nodes[1:]:
            own = [(i, found[x]) for i, x in enumerate(node.inputs) if x in found]
            moved = {indexing.forward(node.eqn, *pair) for pair in own}
            if also_resized and node.op in (Op.CONCATENATE, Op.PAD, Op.SLICE):
                moved = {SubAxis(*at[:3]) for _, at in own}
            if len(moved) == 1 and (only := moved.pop()):
                found.update(dict.fromkeys(node.outputs, only))
        return found

    def borrowed(self, graph: Graph, least: int) -> tuple[int, ...]:
        """The equations that spread small values out to `least` elements or more for the region."""
        own = set(self.indices)
        inside = {node for index in own for node in graph.nodes_at(index)}
        found: dict[int, bool] = {}

        def is_generated(value: Value) -> bool:
            if value.size < least or value.maker in inside:
                return True
            if value.maker is None:
                return False
            if (index := value.maker.index) not in found:
                found[index], nodes = False, graph.nodes_at(index)
                if len(found) < _MOST_NODES and all(
                    n.op != Op.DOT and indexing.is_understood(n.eqn) for n in nodes
                ):
                    inputs = [is_generated(x) for x in graph.values(graph.eqns[index].invars)]
                    found[index] = all(inputs) or nodes[-1].op == Op.BROADCAST
            return found[index]

        for index in own - {node.index for node in self.nodes if node.op in MATMULS}:
            for value in graph.values(graph.eqns[index].invars):
                is_generated(value)
        return tuple(sorted(index for index, is_borrowed in found.items() if is_borrowed))


class Rows(NamedTuple):
    """How a reach divides into a loop over blocks and what comes after it.

    Attributes:
        cuts: Where the rows lie in each value that the loop computes.
        exits: The loop's results, with None for a sum over the rows.
        rows: The rows of the dot that these need.
    """

    cuts: dict[Value, SubAxis]
    exits: dict[Value, SubAxis | None]
    rows: range

    @classmethod
    def of(cls, reach: Downstream, cut: SubAxis) -> "Rows":
        """Raises `Unsupported` if the rows are not independent."""
        found, summed, after = {reach.first.outputs[0]: cut}, set(), set()
        for node in reach.nodes[1:]:
            if node.eqn.effects or (
                calls.inner_jaxprs(node.eqn) and not indexing.is_understood(node.eqn)
            ):
                raise Unsupported(f"it goes through {node.op}")
            own = [(i, found[x]) for i, x in enumerate(node.inputs) if x in found]
            is_late = any(x in after or x in summed for x in node.inputs)
            moved = {indexing.forward(node.eqn, *pair) for pair in own}
            if not is_late and len(moved) == 1 and (only := moved.pop()):
                found.update(dict.fromkeys(node.outputs, only))
            elif not is_late and _adds_up_rows(node, own):
                summed.update(node.outputs)
            elif reach.large.isdisjoint([*node.inputs, *node.outputs]) and node.op not in MATMULS:
                after.update(node.outputs)
            else:
                raise Unsupported(
                    f"{node.op} mixes its rows"
                    if indexing.is_understood(node.eqn)
                    else f"it goes through {node.op}"
                )
        exits: dict[Value, SubAxis | None] = {
            x: cut
            for x, cut in found.items()
            if x.is_output
            or any(
                found.keys().isdisjoint(u.outputs) and summed.isdisjoint(u.outputs) for u in x.users
            )
        }
        if not reach.large.isdisjoint([*exits, *summed]):
            raise Unsupported("all of it is returned or used elsewhere")
        whole = [*exits, *(x.maker.inputs[0] for x in summed if x.maker)]
        ranges = {range(-found[x].shift, found[x].length(x.shape) - found[x].shift) for x in whole}
        if len(ranges) != 1:
            raise Unsupported("its results need different rows" if ranges else "nothing uses it")
        ordered = [x for node in reach.nodes for x in node.outputs if x in summed]
        return cls(found, exits | dict.fromkeys(ordered), ranges.pop())


def _adds_up_rows(node: Node, own: list[tuple[int, SubAxis]]) -> bool:
    if len(own) != 1 or own[0][0] != 0:
        return False
    is_exact = node.outputs[0].aval.dtype.itemsize >= 4  # A narrow sum would round block by block.
    return (node.op == Op.REDUCE_SUM and is_exact) or indexing.indexed_component(
        node.eqn, own[0][1]
    ) is not None


class Skipping(NamedTuple):
    """The keys that each block of an attention needs.

    Attributes:
        cut: Where the keys lie in the dot's result.
        spans: Those for each block. A fixed mask gives all the others a score of at most `fill`.
        scores: The place in the graph of the node that makes the softmax's operand, if another mask
            or a bias might bring a whole row down to `fill`. Such a row weighs the other keys too.
        fill: That score.
    """

    cut: SubAxis
    spans: Spans
    scores: int | None
    fill: float


@dataclasses.dataclass(frozen=True)
class Blockwise(Rewrite):
    """Runs a reach in blocks, and computes each block again in the backward pass.

    Attributes:
        name: What it is, for `explain`.
        first: The index of the dot's equation.
        row_size: As for `Downstream.of`.
        cut: Where the rows lie in the dot's result.
        size: How many are in a block.
        matmuls: The step for each dot that has one, by the index of its equation.
        skipping: For an attention with a fixed mask.
    """

    name: str
    first: int
    row_size: int
    cut: SubAxis
    size: int
    matmuls: tuple[tuple[int, Rewrite], ...]
    skipping: Skipping | None = None

    @property
    def can_checkpoint(self) -> bool:
        return False

    def placed(self, graph: Graph, reach: Downstream) -> Match:
        rows = self.cut.length(reach.first.outputs[0].shape)
        return Match(reach.indices, self, reach.borrowed(graph, rows * self.row_size))

    def apply(self, region: Subgraph, args: Sequence[Any]) -> Sequence[Any]:
        graph = region.graph
        reach = Downstream.of(graph, graph.nodes_at(self.first)[0], self.row_size)
        rows = Rows.of(reach, self.cut)

        def run(*args: Any) -> list[Any]:
            known = dict(zip(graph.values(region.invars), args, strict=True))
            wide = {value: widen(x) for value, x in known.items() if is_narrow(x)}

            def block(own: Window, keys: Window | None) -> list[Any]:
                tied = {
                    value: _with_gradient_to(lax.stop_gradient(known[value]), x)
                    for value, x in wide.items()
                }
                return self._block(graph, reach, rows, known | tied, own, keys)

            results = map_rows(
                block,
                rows.rows,
                self.size,
                list(rows.exits.values()),
                self.skipping.spans if self.skipping else None,
            )
            after = Block(known | dict(zip(rows.exits, results, strict=True)), {})
            return list(map(after.get, graph.values(region.outvars)))

        return without_explicit_axes(run, [v.aval.sharding for v in region.outvars])(*args)

    def _block(
        self,
        graph: Graph,
        reach: Downstream,
        rows: Rows,
        known: Any,
        own: Window,
        keys: Window | None,
    ) -> list[Any]:
        def whole_rows() -> list[Any]:
            return list(
                map(Block(known, {"rows": own}, {"rows": rows.cuts}, self._matmul).get, rows.exits)
            )

        if keys is None or self.skipping is None:
            return whole_rows()
        tracked: Any = {"rows": rows.cuts, "keys": reach.follow(self.skipping.cut)}
        block = Block(known, {"rows": own, "keys": keys}, tracked, self._matmul)
        results = list(map(block.get, rows.exits))
        if self.skipping.scores is None or keys.size == self.row_size:
            return results
        scores = graph.nodes[self.skipping.scores].outputs[0]
        largest = lax.stop_gradient(block.get(scores)).max(tracked["keys"][scores].axis)
        return lax.cond(jnp.any(largest < self.skipping.fill / 2), whole_rows, lambda: results)

    def _matmul(self, node: Node, args: Sequence[Any]) -> Sequence[Any]:
        eqn, step = indexing.unsharded(node.eqn), dict(self.matmuls).get(node.index)
        return step.apply(Subgraph.of_equation(eqn), args) if step else calls.bind(eqn, args)

    def describe(self) -> str:
        return f"{self.name} in blocks of {self.size} rows"


@jax.custom_jvp
def _with_gradient_to(narrow: Any, wide: Any) -> Any:
    """`narrow`. Its gradient goes to its float32 copy, in which the blocks' parts are added up."""
    return narrow


_with_gradient_to.defjvps(None, lambda tangent, result, *_: tangent.astype(result.dtype))


def free_axes(dot: Node, side: int) -> list[int]:
    """The axes of a dot's result that come from one operand alone and are longer than 1."""
    result = dot.outputs[0]
    found = (
        (axis, indexing.backward(dot.eqn, SubAxis(axis)))
        for axis, n in enumerate(result.shape)
        if n > 1
    )
    return [axis for axis, sides in found if sides and not sides[1 - side]]


def has_static_shape(node: Node) -> bool:
    return all(isinstance(n, int) and n > 0 for x in node.inputs for n in x.shape)
