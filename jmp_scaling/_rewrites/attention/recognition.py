"""Recognizes an attention: a dot, any operations on its scores, and a dot that sums over the keys.

    out = f(q @ k.mT) @ v

`f` is usually a scale, a mask and a softmax. The rewrites check whether they support it.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Graph, Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.attention.softmax_from_result import Softmax, match
from jmp_scaling._rewrites.blocks.downstream import Downstream, free_axes, has_static_shape
from jmp_scaling._rewrites.interface import Context, Match, Unsupported
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role


@dataclasses.dataclass(frozen=True)
class Attention:
    """An attention in a graph.

    Attributes:
        downstream: The first dot, `q @ k.mT`, and the operations that depend on its scores.
        second: The second dot, `weights @ v`.
        key_operand: Which operand of the first dot holds the keys.
        key_axis: The axis of the scores that runs over the keys.
        query_axis: The axis of the scores that runs over the queries.
    """

    downstream: Downstream
    second: Node
    key_operand: int
    key_axis: int
    query_axis: int

    @classmethod
    def at(cls, graph: Graph, first: Node) -> "Attention | None":
        """Returns the attention that starts at a dot, or None if there is none."""
        shape = first.outputs[0].shape
        for key_operand in (1, 0):
            keys, queries = free_axes(first, key_operand), free_axes(first, 1 - key_operand)
            if len(keys) != 1 or not queries:
                continue
            try:
                downstream = Downstream.of(graph, first, shape[keys[0]])
            except Unsupported:
                return None
            key_axes = downstream.follow(SubAxis(keys[0]), through_resizing=True)
            dots = (n for n in downstream.nodes[1:] if _sums_over_keys(n, key_axes, downstream))
            if second := next(dots, None):
                # Any free axis can serve as the queries, with the rest as groups of heads. Masks
                # most likely run along one that is as long as the keys, or else the longest.
                query_axis = max(queries, key=lambda a: (shape[a] == shape[keys[0]], shape[a], -a))
                return cls(downstream, second, key_operand, keys[0], query_axis)
        return None

    @property
    def first(self) -> Node:
        return self.downstream.dot

    @property
    def scores(self) -> Value:
        """The first dot's result, before any scale, mask or bias."""
        return self.first.outputs[0]

    @property
    def keys(self) -> SubAxis:
        return SubAxis(self.key_axis)

    @functools.cached_property
    def rows(self) -> SubAxis:
        """Where the queries lie in the scores. Their axis may also hold a group of heads."""
        shape, parts = self.scores.shape, [x for x in self.axes if x.axis == self.query_axis]
        return max(parts, key=lambda x: (x.length(shape) == shape[self.key_axis], x.length(shape)))

    @property
    def lengths(self) -> tuple[int, int]:
        """The numbers of queries and of keys."""
        return self.rows.length(self.scores.shape), self.scores.shape[self.key_axis]

    @functools.cached_property
    def axes(self) -> dict[SubAxis, dict[Value, SubAxis]]:
        """For each axis of the scores that is longer than 1, where it lies in each later value.

        An axis that a reshape later splits is listed as its sub-axes. PyTorch, for example, merges
        the batch and the heads for each matmul, and splits them again for the softmax.
        """
        axes = [SubAxis(axis) for axis, n in enumerate(self.scores.shape) if n > 1]
        return dict(pair for axis in axes for pair in self._split(axis))

    def _split(self, sub: SubAxis) -> Iterator[tuple[SubAxis, dict[Value, SubAxis]]]:
        """Yields the items of `axes` for `sub`, or for its parts if a reshape splits it."""
        found, length = self.downstream.follow(sub), sub.length(self.scores.shape)
        for node in self.downstream.nodes if sub != self.keys else ():
            source = node.inputs[0]
            is_lost = source in found and node.outputs[0] not in found
            if node.op != Op.RESHAPE or not is_lost or source not in self.downstream.large:
                continue
            ahead = math.prod(source.shape[: found[source].axis]) * found[source].outer
            for boundary in itertools.accumulate(node.outputs[0].shape, operator.mul):
                major, rest = divmod(boundary, ahead)
                if not rest and 1 < major < length and length % major == 0:
                    yield from self._split(sub._replace(inner=sub.inner * length // major))
                    yield from self._split(sub._replace(outer=sub.outer * major))
                    return
        yield sub, found

    @functools.cached_property
    def dependents(self) -> frozenset[Value]:
        """The scores and the values that are computed from them."""
        return frozenset(x for node in self.downstream.nodes for x in node.outputs)

    @property
    def weights_operand(self) -> int:
        """Which operand of the second dot holds the attention weights."""
        return int(self.second.inputs[1] in self.dependents)

    @property
    def operands(self) -> tuple[Value, Value, Value]:
        """The queries, the keys and the values."""
        q, k = self.first.inputs[1 - self.key_operand], self.first.inputs[self.key_operand]
        return q, k, self.second.inputs[1 - self.weights_operand]

    @functools.cached_property
    def softmaxes(self) -> list[Softmax]:
        return list(filter(None, map(match, self.downstream.nodes)))

    def softmax(self) -> Softmax:
        """Returns the softmax. Raises `Unsupported` unless there is just one, over the keys."""
        if len(self.softmaxes) != 1:
            raise Unsupported("its weights are no plain softmax")
        (softmax,) = self.softmaxes
        if (keys := self.axes[self.keys].get(softmax.scores)) is None:
            raise Unsupported("its softmax has other columns than the keys, as with sinks")
        if keys != SubAxis(keys.axis) or softmax.axes != (keys.axis,):
            raise Unsupported("its softmax is not over the keys")
        return softmax


def attentions(context: Context) -> Iterator[tuple[Matmul, Attention]]:
    """Yields each attention in a jaxpr, with its first matmul."""
    graph, matmuls = context.graph, context.matmuls
    for index, matmul in matmuls.items():
        is_softmax = matmul.role == Role.SCORES
        has_parameter = any(x.is_parameter for p in matmul.provenance for x in p.copy_of)
        may_be_other = (
            Use.MATMUL in matmul.uses
            and (not matmul.weights or matmul.sizes.batch != 1)
            and not (has_parameter or matmul.role == Role.GRADIENT)
        )
        first = graph.nodes_at(index)[0]
        if not (is_softmax or may_be_other) or first.op != Op.DOT or not has_static_shape(first):
            continue
        if (found := Attention.at(graph, first)) and found.second.index in matmuls:
            _, keys, values = found.operands
            # Without a softmax, only keys and values of one shape tell an attention from an MLP.
            if is_softmax or values.shape == keys.shape:
                yield matmul, found


def _sums_over_keys(node: Node, key_axes: dict[Value, SubAxis], downstream: Downstream) -> bool:
    """Whether a node is a dot that contracts the keys, with just one operand from the scores."""
    large = [i for i, x in enumerate(node.inputs) if x in downstream.large]
    if node.op != Op.DOT or len(large) != 1 or node.inputs[large[0]] not in key_axes:
        return False
    return indexing.forward(node.eqn, large[0], key_axes[node.inputs[large[0]]]) is None


class Outcome(NamedTuple):
    """What a rewrite makes of one attention.

    Attributes:
        matmul: Its first dot.
        attention: Its nodes in the graph.
        match: Its rewrite, or None if it has none.
        reason: Why it has none.
    """

    matmul: Matmul
    attention: Attention
    match: Match | None
    reason: str = ""


def try_each(context: Context, match: Callable[[Attention], Match]) -> Iterator[Outcome]:
    """Yields the outcome for each attention of `match`, which may raise `Unsupported`."""
    # A dot that computes a mask or a bias looks like a first dot too, with the same second dot.
    by_second_dot = collections.defaultdict(list)
    for matmul, attention in attentions(context):
        try:
            outcome = Outcome(matmul, attention, match(attention))
        except Unsupported as why:
            outcome = Outcome(matmul, attention, None, str(why))
        by_second_dot[attention.second].append(outcome)
    for found in by_second_dot.values():
        yield max(found, key=lambda outcome: (outcome.match is not None, outcome.matmul.flops))
