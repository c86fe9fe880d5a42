"""Splits one matmul for an attention's queries, keys and values into one for each, on a GPU.

    q, k, v = jnp.split(x @ w + bias, 3, axis=-1)

Conditions: only the attention reads the parts, and `x` is at least as large as `w`. Each part's
bias is added in 16 bits, which cuBLAS does inside the matmul.

Gain: an attention kernel needs three separate arrays. So a GPU would copy them out of the result,
and copy their gradients into one array again. Splitting the weight moves far fewer bytes.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.derivatives import with_cotangent_through, with_tangent_of
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.target import hinted_on_gpu
from jmp_scaling._jax.types import Shape
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul
from jmp_scaling._roles.matmul import Matmul


def find(context: Context) -> Iterator[Match]:
    for index, dot in context.rewrites.items() if context.on_gpu else ():
        if not isinstance(dot, HalfMatmul) or dot.weights != (1,) or dot.wide_gradients != (1,):
            continue
        if dot.wide_result or dot.in_jvp_rule or dot.recomputed:
            continue
        nodes = _up_to_split(context.graph.nodes_at(index)[0])
        if nodes and all(_feeds_attention(part, context) for part in nodes[-1].outputs):
            sizes = tuple(part.shape[-1] for part in nodes[-1].outputs)
            yield Match(tuple(node.index for node in nodes), SplitProjection(dot, sizes))


def _up_to_split(dot: Node) -> list[Node]:
    """Returns a dense layer's dot, any addition of a bias, and the split of its features, or []."""
    if dot.op != Op.DOT or len(dot.inputs[1].shape) != 2:
        return []
    (x, w), nodes = dot.inputs, [dot]
    if matmuls.dimension_numbers(dot.eqn) != (((len(x.shape) - 1,), (0,)), ((), ())):
        return []
    if x.size < w.size:  # With so few rows, the copies cost less than more matmuls would.
        return []
    user = dot.outputs[0].only_user
    if user and user.op == Op.ADD:
        bias = user.inputs[1]
        if bias.shape[-1:] != w.shape[-1:] or bias.size != w.shape[-1]:
            return []
        nodes.append(user)
        user = user.outputs[0].only_user
    if not user or user.op != "split" or len(user.outputs) not in (2, 3):
        return []
    nodes.append(user)
    is_plain = not any(node.inside or traits.has_partial_sums(node.eqn) for node in nodes)
    is_plain &= all(value.literal is None for node in nodes for value in node.inputs)
    is_by_features = user.outputs[0].shape[:-1] == x.shape[:-1]
    return nodes if is_plain and is_by_features and dot.outputs[0].aval.dtype == FLOAT32 else []


def _feeds_attention(value: Value, context: Context) -> bool:
    """Whether a value goes to an attention's matmul, with at most a new layout or a scale."""
    while user := value.only_user:
        if isinstance(found := context.analysis.found.get(user.index), Matmul):
            return found.role.is_attention
        if user.op not in traits.WEIGHT_PRESERVING:
            break
        value = user.outputs[0]
    return False


class SplitProjection(Rewrite):
    """Splits a dense layer's weight and bias in place of its result.

    Attributes:
        dot: The rewrite of its matmul.
        sizes: The number of features in each part.
    """

    dot: HalfMatmul
    sizes: tuple[int, ...]

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        first, *additions, _ = subgraph.eqns
        known = dict(zip(subgraph.invars, args, strict=True))
        product, (x, w) = Subgraph.of_equation(first), (known[v] for v in first.invars)
        x = x.astype(self.dot.recipe.result)
        # XLA fuses a sum into a matmul only if the sum's other operand is no such sum itself. So a
        # barrier hides that the later parts' gradients of `x` are one.
        later = with_cotangent_through(lambda g: hinted_on_gpu(lax.optimization_barrier, g), x)
        parts = []
        for i, weight in enumerate(lax.split(w, self.sizes, 1)):
            dot = dataclasses.replace(self.dot, barriers=i)
            parts += dot.apply(product, [later if i else x, weight])
        for addition in additions:
            bias = known[addition.invars[1]]
            biases = lax.split(bias, self.sizes, bias.ndim - 1)
            parts = [self._with_bias(*pair) for pair in zip(parts, biases, strict=True)]
        return parts

    @property
    def includes(self) -> tuple[str, ...]:
        return self.dot.includes

    def _with_bias(self, y: Array, bias: Array) -> Array:
        """Adds in 16 bits, with the derivative of a float32 addition."""
        dtype = self.dot.recipe.result
        return with_tangent_of((y.astype(dtype) + bias.astype(dtype)).astype(y.dtype), y + bias)

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        whole = self.dot.shapes_shared_with_backward(Subgraph.of_equation(subgraph.eqns[0]))
        return [*whole, *((shape[0], size) for shape in whole for size in self.sizes)]
