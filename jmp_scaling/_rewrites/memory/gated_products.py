"""Recomputes a gated MLP's product in a GPU's backward pass, instead of saving it.

    (silu(x @ gate) * (x @ up)) @ down

Conditions: all three matmuls run in 16 bits, and only the last reads the product. No value changes.

Gain: the kernel for the product's gradient reads both factors anyway. So one more write saves a
third of the largest values that a layer keeps.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array

from jmp_scaling._graph.graph import Node, Value, walk
from jmp_scaling._jax import traits
from jmp_scaling._jax.markers import recomputed_cast
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul


def find(context: Context) -> Iterator[Match]:
    if not context.saves_memory or not context.on_gpu:
        return

    def half_dot(node: Node) -> HalfMatmul | None:
        found = context.rewrites.get(node.index) if node.op == Op.DOT else None
        return found if isinstance(found, HalfMatmul) and len(found.weights) == 1 else None

    for node in context.graph.nodes:
        if node.op != Op.MULTIPLY or node.inside or traits.has_partial_sums(node.eqn):
            continue
        (product,) = node.outputs
        if not (user := product.only_user) or not (dot := half_dot(user)):
            continue
        operand = user.inputs.index(product)
        if dot.wide_result or dot.in_jvp_rule or operand in (*dot.weights, *dot.wide_gradients):
            continue
        makers = _sources(product)
        if len(makers) == 2 and all(maker and half_dot(maker) for maker in makers):
            yield Match((node.index,), _RecomputedProduct(dot.recipe.result))


def _sources(value: Value) -> set[Node | None]:
    """Returns the nodes that an elementwise function starts from, with None for an input."""

    def whole_operands(x: Value) -> list[Value]:
        return [y for y in x.operands if y.shape == value.shape and x.made_by(*traits.ELEMENTWISE)]

    return {x.maker for x in walk([value], whole_operands) if not x.made_by(*traits.ELEMENTWISE)}


class _RecomputedProduct(Rewrite):
    dtype: np.dtype

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        (product,) = subgraph.as_written(args)
        return [recomputed_cast(product, self.dtype)]
