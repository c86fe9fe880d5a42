"""What the convnets' rewrites share: finding 16-bit convolutions, and rounding their values."""

from collections.abc import Container
from typing import NamedTuple

from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.remat import barrier
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.derivatives import with_cotangent_through
from jmp_scaling._jax.names import ACTIVATION_FUNCTIONS, Op
from jmp_scaling._rewrites.interface import Context
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul
from jmp_scaling._roles.matmul import Matmul

_KEEP_ELEMENTS = traits.ELEMENTWISE | {Op.RESHAPE, Op.TRANSPOSE}


def downcast_convolution(node: Node | None, context: Context) -> HalfMatmul | None:
    """Returns a node's rewrite, if the node is a 16-bit convolution of a forward pass."""
    if not node or node.op != Op.CONVOLUTION:
        return None
    matmul, rewrite = context.analysis.found.get(node.index), context.chosen.get(node.index)
    if not isinstance(matmul, Matmul) or not isinstance(rewrite, HalfMatmul):
        return None
    if matmul.written_dtype != FLOAT32:  # The model casts itself.
        return None
    # In a derivative rule a value may be a tangent, and JAX could not transpose these rewrites.
    where = matmul.location
    return None if where.in_jvp_rule or where.in_backward_rule or where.backward else rewrite


def convnet_nodes(context: Context) -> list[Node]:
    """Returns a graph's nodes if it has a 16-bit convolution and no partial sums, or else none."""
    graph = context.graph
    is_convnet = any(downcast_convolution(node, context) for node in graph.nodes)
    return graph.nodes if is_convnet and not any(map(traits.has_partial_sums, graph.eqns)) else []


def is_bfloat16(node: Node | None, context: Context) -> bool:
    """Whether a node is a convolution that rounds its operands and its result to bfloat16."""
    rewrite = downcast_convolution(node, context)
    return rewrite is not None and rewrite.recipe.result == BFLOAT16 and not rewrite.wide_result


class Path(NamedTuple):
    """The `nodes` that compute a value, element by element, from the result of `source` alone."""

    source: Node | None
    nodes: list[Node]


def path_to(value: Value, stop_at: Container[Node | None] = ()) -> Path:
    """Follows a value back through elementwise operations. Broadcast operands do not count.

    For `relu(batch_norm(conv(x) + bias))`, the source is the convolution. A value that is computed
    from two arrays, or from an input, has none.
    """
    starts: list[Node | None] = []
    nodes, seen, pending = [], {value}, [value]
    while pending and len(starts) < 2:
        # The latest first, so that the walk does not go down a whole residual stream.
        pending.sort(key=lambda x: x.maker.position if x.maker else -1)
        node = pending.pop().maker
        if node and node not in stop_at and _keeps_elements(node):
            nodes.append(node)
            operands = {x for x in node.inputs if x.size == value.size} - seen
            seen |= operands
            pending += operands
        elif not node or node.op != Op.BROADCAST:
            starts.append(node)
    return Path(starts[0], nodes) if len(starts) == 1 else Path(None, [])


def _keeps_elements(node: Node) -> bool:
    if node.op in _KEEP_ELEMENTS or traits.only_adds_or_drops_unit_axes(node.eqn):
        return True
    return calls.plain_rule_name(node.eqn) in ACTIVATION_FUNCTIONS


def stored_narrow(x: Array) -> Array:
    """Returns `x`, rounded so that it crosses memory in bfloat16.

    XLA removes a cast to bfloat16 and back. It then writes the array in float32, or computes it
    again from everything before it. So a barrier stands between the two casts.
    """
    return lax.convert_element_type(barrier(lax.convert_element_type(x, BFLOAT16)), FLOAT32)


def with_narrow_gradient(x: Array) -> Array:
    """Returns `x` unchanged. Its gradient is rounded to bfloat16."""
    return with_cotangent_through(stored_narrow, x)
