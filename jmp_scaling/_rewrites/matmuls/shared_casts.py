"""Casts an activation once for the two or three bfloat16 matmuls that read it, on a GPU or a mesh.

    h = norm(x)
    q, k, v = h @ wq, h @ wk, h @ wv

Conditions: nothing else reads `h`. The matmuls' gradients for it are added in bfloat16.

Gain: under tensor parallelism, devices exchange that sum in bfloat16 instead of float32. On one
GPU, the norm's backward pass reads one gradient instead of three.
"""

from collections.abc import Iterator, Sequence

from jax import Array, lax

from jmp_scaling._base.axes import is_partitioned
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul

_MAKERS = traits.ELEMENTWISE | {Op.RESHAPE, Op.TRANSPOSE}
_MOST_READERS = 3  # Each addition rounds, so a longer sum stays in float32.


def find(context: Context) -> Iterator[Match]:
    is_wanted = context.on_gpu or is_partitioned(context.graph.mesh)
    for node in context.graph.nodes if is_wanted else ():
        if node.inside or node.op not in _MAKERS or traits.has_partial_sums(node.eqn):
            continue
        (value,) = node.outputs
        is_shared = 1 < len(value.users) <= _MOST_READERS and not value.is_output
        if is_shared and value.aval.dtype == FLOAT32:
            if all(_rounds(user, value, context) for user in value.users):
                yield Match((node.index,), _SharedCast())


def _rounds(user: Node, value: Value, context: Context) -> bool:
    """Whether `user` is a dot with a weight that rounds `value`, and its gradient, to bfloat16."""
    dot = context.rewrites.get(user.index)
    if user.op != Op.DOT or not isinstance(dot, HalfMatmul) or dot.recipe.result != BFLOAT16:
        return False
    operand = user.inputs.index(value)
    is_activation = dot.weights == (1 - operand,) and operand not in dot.wide_gradients
    return is_activation and not dot.wide_result and not dot.in_jvp_rule


class _SharedCast(Rewrite):
    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        return [lax.convert_element_type(subgraph.as_written(args)[0], BFLOAT16)]
