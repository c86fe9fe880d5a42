"""Finds the operations downstream of a dot whose result is large, up to where it is small again.

    logits = x @ w                                  # The dot: rows by vocabulary.
    losses = logsumexp(logits, -1) - logits[:, 0]   # Downstream, and only one number a row.

The logits pattern and the attention pattern both start from this search, and replace what it finds.
"""

import dataclasses
import heapq

from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Graph, Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._jax.names import MATMULS, Op
from jmp_scaling._rewrites.interface import Unsupported

_MOST_NODES = 400  # A longer search would make planning quadratic in a model's depth.
MOST_DEPTH = 64  # For a recursive search through a mask. What lies deeper is computed whole.


@dataclasses.dataclass(frozen=True)
class Downstream:
    """A dot and the nodes that depend on it, up to the last equation that reads a large value.

    Attributes:
        nodes: The dot and then its dependents, in the graph's order.
        row_size: The number of elements in a row of the dot's result.
        large: The dot's result, and the other results that have many elements for each row. The
            results of later matmuls never count as large.
    """

    nodes: tuple[Node, ...]
    row_size: int
    large: frozenset[Value]

    @classmethod
    def of(cls, graph: Graph, dot: Node, row_size: int, until: int = 0) -> "Downstream":
        """Searches from `dot`, at least to the equation `until`. Raises if it finds too much."""
        # A small value has at most a quarter of the dot's elements, and at most 64 for each row.
        small = dot.outputs[0].size // row_size * max(1, min(row_size // 4, 64))
        nodes: list[Node] = []
        large, pending, end = {dot.outputs[0]}, [dot.position], max(dot.index, until)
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
            raise Unsupported("over 400 operations follow this matmul")
        return cls(tuple(nodes), row_size, frozenset(large))

    @property
    def dot(self) -> Node:
        return self.nodes[0]

    @property
    def indices(self) -> tuple[int, ...]:
        """The indices of the nodes' equations in the jaxpr."""
        return tuple(dict.fromkeys(node.index for node in self.nodes))

    def follow(self, axis: SubAxis, through_resizing: bool = False) -> dict[Value, SubAxis]:
        """Returns where an axis of the dot's result lies in each value that still has it.

        With `through_resizing`, the axis is also followed through padding and concatenation.
        """
        found = {self.dot.outputs[0]: axis}
        for node in self.nodes[1:]:
            operands = [(i, found[x]) for i, x in enumerate(node.inputs) if x in found]
            moved = {indexing.forward(node.eqn, *pair) for pair in operands}
            if through_resizing and node.op in (Op.CONCATENATE, Op.PAD, Op.SLICE):
                moved = {sub._replace(shift=0) for _, sub in operands}
            if len(moved) == 1 and (only := moved.pop()):
                found.update(dict.fromkeys(node.outputs, only))
        return found

    def expansions(self, graph: Graph, size: int) -> tuple[int, ...]:
        """Returns the indices of the equations that build the nodes' large inputs from small ones.

        An example is the broadcast of a padding mask. A rewrite recomputes these equations one
        slice at a time, so their whole results never exist. Large means at least `size` elements.
        """
        indices = set(self.indices)
        inside = {node for index in indices for node in graph.nodes_at(index)}
        is_expansion: dict[int, bool] = {}

        def comes_from_small_values(value: Value, depth: int = MOST_DEPTH) -> bool:
            if value.size < size or value.maker in inside:
                return True
            if value.maker is None or not depth:
                return False
            if (index := value.maker.index) not in is_expansion:
                is_expansion[index], nodes = False, graph.nodes_at(index)
                if len(is_expansion) < _MOST_NODES and all(
                    n.op != Op.DOT and indexing.is_understood(n.eqn) for n in nodes
                ):
                    inputs = graph.values(graph.eqns[index].invars)
                    # A list, so that every input is visited.
                    found = [comes_from_small_values(x, depth - 1) for x in inputs]
                    is_expansion[index] = all(found) or nodes[-1].op == Op.BROADCAST
            return is_expansion[index]

        for index in indices - {node.index for node in self.nodes if node.op in MATMULS}:
            for value in graph.values(graph.eqns[index].invars):
                comes_from_small_values(value)
        return tuple(sorted(index for index, found in is_expansion.items() if found))


def free_axes(dot: Node, operand: int) -> list[int]:
    """Returns the axes of a dot's result that come from one operand alone and are longer than 1."""
    axes = [axis for axis, n in enumerate(dot.outputs[0].shape) if n > 1]
    found = ((axis, indexing.backward(dot.eqn, SubAxis(axis))) for axis in axes)
    return [axis for axis, operands in found if operands and not operands[1 - operand]]


def has_static_shape(node: Node) -> bool:
    return all(isinstance(n, int) and n > 0 for x in node.inputs for n in x.shape)
