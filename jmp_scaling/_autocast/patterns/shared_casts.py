"""Matches an activation that two or three bfloat16 matmuls read, and casts it once for them all.

    h = norm(x)
    q, k, v = h @ wq, h @ wk, h @ wv

Their gradients for `h` are then added in bfloat16, which cuBLAS does inside the matmuls. Otherwise
each gradient is written to memory, and every kernel of the norm's backward pass reads all of them.
The matmuls also stay separate: to merge them, XLA would copy their weights, results and cotangents.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array, lax

from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.target import is_probably_on_gpu

_MAKERS = traits.ELEMENTWISE | {Op.RESHAPE, Op.TRANSPOSE}
_MOST_READERS = 3  # Each addition rounds, so a longer sum stays in float32.


def find(context: Context) -> Iterator[Match]:
    for node in context.graph.nodes:
        if node.inside or node.op not in _MAKERS or traits.has_partial_sums(node.eqn):
            continue
        (value,) = node.outputs
        if value.is_output or value.aval.dtype != FLOAT32:
            continue
        if not 1 < len(value.users) <= _MOST_READERS:
            continue
        if all(_rounds(user, value, context) for user in value.users):
            yield Match((node.index,), SharedCast())
            yield from _kept_separate(value, context)


def _kept_separate(value: Value, context: Context) -> Iterator[Match]:
    """Stops XLA from merging the matmuls that read `value`, unless they have few rows."""
    for count, user in enumerate(value.users):
        dot = context.rewrites[user.index]
        assert isinstance(dot, HalfMatmul)
        if count and dot.wide_gradients and value.size >= user.inputs[dot.weights[0]].size:
            barriers = (count, 0) if dot.weights == (1,) else (0, count)
            yield Match((user.index,), dataclasses.replace(dot, barriers=barriers))


def _rounds(user: Node, value: Value, context: Context) -> bool:
    """Whether `user` is a dot with a weight that rounds `value`, and its gradient, to bfloat16."""
    dot = context.rewrites.get(user.index)
    if user.op != Op.DOT or not isinstance(dot, HalfMatmul) or dot.recipe.result != BFLOAT16:
        return False
    operand = user.inputs.index(value)
    is_activation = dot.weights == (1 - operand,) and operand not in dot.wide_gradients
    return is_activation and not dot.wide_result and not dot.in_jvp_rule


@dataclasses.dataclass(frozen=True)
class SharedCast(Rewrite):
    """Casts an equation's result to bfloat16 on a GPU. Only matmuls read it."""

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        (result,) = subgraph.as_written(args)
        if is_probably_on_gpu(result):
            return [lax.convert_element_type(result, BFLOAT16)]
        return [result]
