"""Recognising attention: a dot, some treatment of its scores, and a dot that contracts the keys."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator

from jmp_scaling._autocast.patterns import softmax
from jmp_scaling._autocast.patterns.blockwise import (
    Downstream,
    Unsupported,
    free_axes,
    has_static_shape,
)
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Graph, Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op, op
from jmp_scaling._roles.matmul import Matmul


@dataclasses.dataclass(frozen=True)
class Attention:
    """An attention in a graph.

    Attributes:
        reach: All that depends on its scores.
        second: The dot with the values.
        key_side: Which operand of the first dot holds the keys.
        key_axis: Their axis in the scores.
        query_axis: That of the queries.
    """

    reach: Downstream
    second: Node
    key_side: int
    key_axis: int
    query_axis: int

    @classmethod
    def at(cls, graph: Graph, first: Node) -> "Attention | None":
        """The attention that starts at a dot, if one does."""
        shape = first.outputs[0].shape
        for key_side in (1, 0):
            keys, queries = free_axes(first, key_side), free_axes(first, 1 - key_side)
            if len(keys) != 1 or not queries:
                continue
            try:
                reach = Downstream.of(graph, first, shape[keys[0]])
            except Unsupported:
                return None
            found = reach.follow(SubAxis(keys[0]), also_resized=True)
            if second := next((n for n in reach.nodes[1:] if _contracts(n, found, reach)), None):
                # The others are groups of heads. Any choice is right, and this one finds the masks.
                query_axis = max(queries, key=lambda a: (shape[a] == shape[keys[0]], shape[a], -a))
                return cls(reach, second, key_side, keys[0], query_axis)
        return None

    @property
    def first(self) -> Node:
        return self.reach.first

    @property
    def scores(self) -> Value:
        return self.first.outputs[0]

    @property
    def keys(self) -> SubAxis:
        return SubAxis(self.key_axis)

    @functools.cached_property
    def rows(self) -> SubAxis:
        """Where the queries lie in the scores, whose axis may hold a group of heads too."""
        shape, parts = self.scores.shape, [x for x in self.cuts if x.axis == self.query_axis]
        return max(parts, key=lambda x: (x.length(shape) == shape[self.key_axis], x.length(shape)))

    @property
    def lengths(self) -> tuple[int, int]:
        return self.rows.length(self.scores.shape), self.scores.shape[self.key_axis]

    @functools.cached_property
    def cuts(self) -> dict[SubAxis, dict[Value, SubAxis]]:
        """For each axis of the scores that is longer than 1, where it lies in what follows.

        An axis that is later split counts as its parts. PyTorch, for one, merges the batch and the
        heads for each product, and splits them again for the softmax.
        """
        axes = [SubAxis(axis) for axis, n in enumerate(self.scores.shape) if n > 1]
        return {part: found for axis in axes for part, found in self._parts(axis)}

    def _parts(self, cut: SubAxis) -> Iterator[tuple[SubAxis, dict[Value, SubAxis]]]:
        found, length = self.reach.follow(cut), cut.length(self.scores.shape)
        for node in self.reach.nodes if cut != self.keys else ():
            source = node.inputs[0]
            is_lost = (
                source in found and source in self.reach.large and node.outputs[0] not in found
            )
            if node.op != Op.RESHAPE or not is_lost:
                continue
            ahead = math.prod(source.shape[: found[source].axis]) * found[source].outer
            for boundary in itertools.accumulate(node.outputs[0].shape, operator.mul):
                major, rest = divmod(boundary, ahead)
                if not rest and 1 < major < length and length % major == 0:
                    yield from self._parts(cut._replace(inner=cut.inner * length // major))
                    yield from self._parts(cut._replace(outer=cut.outer * major))
                    return
        yield cut, found

    @functools.cached_property
    def dependents(self) -> frozenset[Value]:
        return frozenset(x for node in self.reach.nodes for x in node.outputs)

    @property
    def weights_side(self) -> int:
        """Which operand of the second dot holds the weights."""
        return int(self.second.inputs[1] in self.dependents)

    @property
    def operands(self) -> tuple[Value, Value, Value]:
        """The queries, the keys and the values."""
        own = self.first.inputs
        return own[1 - self.key_side], own[self.key_side], self.second.inputs[1 - self.weights_side]

    def softmax(self) -> softmax.Softmax:
        """Its one softmax, which is over the keys. Raises `Unsupported` if it has no such thing."""
        found = list(filter(None, map(softmax.match, self.reach.nodes)))
        if len(found) != 1:
            raise Unsupported("its weights are no plain softmax")
        if (keys := self.cuts[self.keys].get(found[0].scores)) is None:
            raise Unsupported("its softmax has other columns than the keys, as with sinks")
        if keys != SubAxis(keys.axis) or found[0].axes != (keys.axis,):
            raise Unsupported("its softmax is not over the keys")
        return found[0]


def attentions(context: Context) -> Iterator[tuple[Matmul, Attention]]:
    graph, sites = context.graph, context.sites
    for index, site in sites.items():
        is_exponential = Use.EXPONENTIAL in site.uses
        may_be = is_exponential or not site.has_weight or site.sizes.batch != 1
        if op(site.eqn) != Op.DOT or Use.MATMUL not in site.uses or not may_be:
            continue
        if not has_static_shape(first := graph.nodes_at(index)[0]):
            continue
        if (found := Attention.at(graph, first)) and found.second.index in sites:
            _, keys, values = found.operands
            # Without an `exp`, only the likeness of keys and values tells it from an MLP.
            if is_exponential or values.shape == keys.shape:
                yield site, found


def _contracts(node: Node, keys: dict[Value, SubAxis], reach: Downstream) -> bool:
    """Whether a node is a dot that sums over the keys, with one operand from the scores."""
    own = [i for i, x in enumerate(node.inputs) if x in reach.large]
    if node.op != Op.DOT or len(own) != 1 or (cut := keys.get(node.inputs[own[0]])) is None:
        return False
    return indexing.forward(node.eqn, own[0], cut) is None
