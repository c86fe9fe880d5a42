"""Recognising the additions that make up a residual stream: `x + f(x)`, where `f` has a matmul."""

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Graph, Node, Value, walk
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op


def residual_adds(graph: Graph) -> frozenset[Node]:
    """Returns the graph's additions to a residual stream."""
    if residual_adds not in graph.analyses:
        found: set[Node] = set()
        for node in graph.nodes:
            if node.op != Op.ADD or node.inputs[0].shape != node.inputs[1].shape:
                continue
            # A body may be given the stream and the last layer's result as two operands.
            if all(x.maker is None and x.literal is None for x in map(_unscaled, node.inputs)):
                found.add(node)
            for stream, branch in (node.inputs, node.inputs[::-1]):
                stream = _unscaled(stream)
                # The first test covers `x + f(x) + g(x)`.
                if stream.maker in found or _feeds_through_a_matmul(stream, branch):
                    found.add(node)
        graph.analyses[residual_adds] = frozenset(found)
    return graph.analyses[residual_adds]


def is_float32_sum(node: Node) -> bool:
    """Whether a node is an equation that adds two float32 arrays of one shape."""
    if node.op != Op.ADD or node.inside or traits.has_partial_sums(node.eqn):
        return False
    a, b = node.inputs
    return a.shape == b.shape and a.aval.dtype == FLOAT32


def _unscaled(value: Value) -> Value:
    """Returns `x` for `x * 0.5`, and for a cast or a reshape of `x` that nothing else reads."""
    while len(value.users) == 1 and (node := value.maker):
        is_linear = node.op in traits.REARRANGEMENTS or node.op in traits.RESCALINGS
        main = traits.main_operands(node.eqn) if is_linear else None
        if not main or len(main) > 1:
            break
        value = node.inputs[main[0]]
    return value


def _feeds_through_a_matmul(source: Value, result: Value) -> bool:
    """Whether there is a path from `source` to `result` with a matmul on it."""

    def step_back(state: tuple[Value, bool]) -> list[tuple[Value, bool]]:
        value, has_matmul = state
        if not (node := value.maker) or node.position < source.users[0].position:
            return []
        has_matmul = has_matmul or matmuls.may_hold_matmul(node.eqn)
        return [(x, has_matmul) for x in node.inputs]

    # One user is the addition.
    return len(source.users) > 1 and (source, True) in walk([(result, False)], step_back)
