"""Recognising attention: a dot, some treatment of its scores, and a dot that contracts the keys."""

import dataclasses
import functools
from collections.abc import Iterator

from jmp_scaling._autocast.patterns import softmax
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.patterns.rows import Reach, Unfit, free_axes, has_static_shape
from jmp_scaling._autocast.sites import Site
from jmp_scaling._jaxpr import cuts
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.graph import Graph, Node, Value
from jmp_scaling._jaxpr.names import Op, op
from jmp_scaling._jaxpr.uses import Use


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

    reach: Reach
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
                reach = Reach.of(graph, first, shape[keys[0]])
            except Unfit:
                return None
            found = reach.follow(Cut(keys[0]))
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
    def lengths(self) -> tuple[int, int]:
        return self.scores.shape[self.query_axis], self.scores.shape[self.key_axis]

    @functools.cached_property
    def cuts(self) -> dict[int, dict[Value, Cut]]:
        """For each axis of the scores that is longer than 1, where it lies in what follows."""
        return {a: self.reach.follow(Cut(a)) for a, n in enumerate(self.scores.shape) if n > 1}

    @functools.cached_property
    def dependents(self) -> frozenset[Value]:
        return frozenset(x for node in self.reach.nodes for x in node.outputs)

    @property
    def weights_side(self) -> int:
        """Which operand of the second dot holds the weights."""
        return int(self.second.inputs[1] in self.dependents)

    def softmax(self) -> softmax.Softmax:
        """Its one softmax, which is over the keys. Raises `Unfit` if it has no such thing."""
        found = list(filter(None, map(softmax.match, self.reach.nodes)))
        if len(found) != 1:
            raise Unfit("its weights are no plain softmax")
        keys = self.cuts[self.key_axis].get(found[0].scores)
        if keys is None or keys != Cut(keys.axis) or found[0].axes != (keys.axis,):
            raise Unfit("its softmax is not over the keys")
        return found[0]


def attentions(context: Context) -> Iterator[tuple[Site, Attention]]:
    graph, sites = context.graph, context.sites
    for index, site in sites.items():
        is_exponential = Use.EXPONENTIAL in site.uses
        may_be = is_exponential or not site.has_weight or site.sizes.batch != 1
        if op(site.eqn) != Op.DOT or Use.MATMUL not in site.uses or not may_be:
            continue
        if not has_static_shape(first := graph.nodes_at(index)[0]):
            continue
        if (found := Attention.at(graph, first)) and found.second.index in sites:
            values = found.second.inputs[1 - found.weights_side]
            # Without an `exp`, only the likeness of keys and values tells it from an MLP.
            if is_exponential or values.shape == first.inputs[found.key_side].shape:
                yield site, found


def _contracts(node: Node, keys: dict[Value, Cut], reach: Reach) -> bool:
    """Whether a node is a dot that sums over the keys, with one operand from the scores."""
    own = [i for i, x in enumerate(node.inputs) if x in reach.large]
    if node.op != Op.DOT or len(own) != 1 or (cut := keys.get(node.inputs[own[0]])) is None:
        return False
    return cuts.forward(node.eqn, own[0], cut) is None
