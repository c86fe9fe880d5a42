"""Casts an activation once for the two or three bfloat16 matmuls that read it, on a GPU.

    h = norm(x)
    q, k, v = h @ wq, h @ wk, h @ wv

Conditions: nothing else reads `h`. The matmuls' gradients for it are added in bfloat16.

Gain: cuBLAS adds them inside the matmuls. Otherwise each gradient is written to memory, and every
kernel of the norm's backward pass reads all of them. The matmuls also stay separate: to merge them,
XLA would copy their weights, results and cotangents.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array, lax

from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match, Rewrite, Subgraph
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import traits, versions
from jmp_scaling._jax.gradient_hints import with_gradient_hint
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Shape

_MAKERS = traits.ELEMENTWISE | {Op.RESHAPE, Op.TRANSPOSE}
_MOST_READERS = 3  # Each addition rounds, so a longer sum stays in float32.


def find(context: Context) -> Iterator[Match]:
    for node in context.graph.nodes if context.on_gpu else ():
        if node.inside or node.op not in _MAKERS or traits.has_partial_sums(node.eqn):
            continue
        (value,) = node.outputs
        if value.is_output or value.aval.dtype != FLOAT32:
            continue
        if not 1 < len(value.users) <= _MOST_READERS:
            continue
        if all(_rounds(user, value, context) for user in value.users):
            yield Match((node.index,), SharedCast())
            yield from _readers(value, context)


def _readers(value: Value, context: Context) -> Iterator[Match]:
    """Stops XLA from merging the matmuls that read `value`, unless they have few rows."""
    dots = {}
    for count, user in enumerate(value.users):
        dot = context.rewrites[user.index]
        assert isinstance(dot, HalfMatmul)
        if count and dot.wide_gradients and value.size >= user.inputs[dot.weights[0]].size:
            barriers = (count, 0) if dot.weights == (1,) else (0, count)
            dots[user] = dataclasses.replace(dot, barriers=barriers)
    if len(dots) == 2:
        second, third = dots
        # The third can run right after the second if its weight needs no computing.
        ready = [*second.eqn.invars, *versions.opened(context.analysis.jaxpr).invars]
        if all(any(x is y for y in ready) for x in third.eqn.invars):
            yield Match((third.index, second.index), LastTwoReaders(dots[second], dots[third]))
    yield from (Match((user.index,), dot) for user, dot in dots.items())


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
    """Casts an equation's result to bfloat16. Only matmuls read it."""

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        (result,) = subgraph.as_written(args)
        return [lax.convert_element_type(result, BFLOAT16)]

    def describe(self) -> str:
        return "an activation is cast once for its matmuls"


@dataclasses.dataclass(frozen=True)
class LastTwoReaders(Rewrite):
    """The second and third of three matmuls, with a barrier on the sum of their input's gradients.

    XLA does not fuse an addition into a matmul if it sees another such sum as the other operand.
    """

    second: HalfMatmul
    third: HalfMatmul

    @property
    def includes(self) -> tuple[str, ...]:
        return self.second.includes or self.third.includes

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        known = dict(zip(subgraph.invars, args, strict=True))
        shared = subgraph.eqn.invars[1 - self.third.weights[0]]
        known[shared] = with_gradient_hint(known[shared], lax.optimization_barrier)
        for dot, part in self._parts(subgraph):
            (known[part.outvars[0]],) = dot.apply(part, [known[v] for v in part.invars])
        return [known[v] for v in subgraph.outvars]

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        return [s for dot, x in self._parts(subgraph) for s in dot.shapes_shared_with_backward(x)]

    def _parts(self, subgraph: Subgraph) -> Iterator[tuple[HalfMatmul, Subgraph]]:
        return zip((self.second, self.third), map(Subgraph.of_equation, subgraph.eqns), strict=True)
