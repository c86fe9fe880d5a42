"""Differentiates a softmax from its 16-bit result, so that its float32 scores need not be saved.

    weights = jax.nn.softmax(scores)  # Or written out with `exp` and `sum`.
    out = weights @ values

Conditions: only 16-bit matmuls read the weights, perhaps after dropout, so they are rounded anyway.

Gain: the matmul saves that 16-bit copy in any case, so the softmax saves nothing more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._jax import traits
from jmp_scaling._jax.markers import SAVED, mark
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.interface import Context, Declined, Match, Rewrite, Subgraph
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul


class Softmax(NamedTuple):
    """`result = softmax(scores, axes)`. Nothing outside `nodes` reads their other results."""

    scores: Value
    result: Value
    axes: tuple[int, ...]
    nodes: tuple[Node, ...]


def match(divide: Node) -> Softmax | None:
    """Returns the softmax that ends in this node, or None if there is none."""
    if divide.op != Op.DIVIDE or not (exp := divide.inputs[0].made_by(Op.EXP)):
        return None
    total = _reduction(divide.inputs[1], exp.outputs[0], Op.REDUCE_SUM)
    if not total:
        return None
    scores, axes, nodes = exp.inputs[0], total[0], [divide, *total[1], exp]
    if shift := scores.made_by(Op.SUBTRACT):
        largest = _reduction(shift.inputs[1], shift.inputs[0], Op.REDUCE_MAX)
        if largest and largest[0] == axes:
            scores, nodes = shift.inputs[0], [*nodes, shift, *largest[1]]
    values = [node.outputs[0] for node in nodes[1:]]
    if any(x.is_output or not set(x.users) <= set(nodes) for x in values):
        return None
    return Softmax(scores, divide.outputs[0], axes, tuple(nodes))


def _reduction(value: Value, operand: Value, kind: Op) -> tuple[tuple[int, ...], list[Node]] | None:
    """Matches `value = kind(operand, axes, keepdims=True)`.

    Returns the axes and the nodes involved, last first, or None if `value` is something else.
    """
    nodes, start = [], value
    while (node := value.maker) and node.op != kind:
        if node.op == Op.MAXIMUM and node.inputs[0].literal == -np.inf:  # `initial=-inf`.
            value = node.inputs[1]
        elif node.op == Op.STOP_GRADIENT and kind == Op.REDUCE_MAX:
            value = node.inputs[0]
        elif node.op == Op.CONVERT and node.inputs[0].aval.dtype == FLOAT32:  # Of a 16-bit sum.
            value = node.inputs[0]
        elif node.op == Op.TRANSPOSE or traits.only_adds_or_drops_unit_axes(node.eqn):
            value = node.inputs[0]
        else:
            return None
        nodes.append(node)
    if node is None:
        return None
    nodes.append(node)
    order = list(range(len(operand.shape)))  # Where each axis of `operand` is in the reduced array.
    reduced, upcast = node.inputs[0], []
    if reduced.aval.dtype == FLOAT32 != operand.aval.dtype and (
        cast := reduced.made_by(Op.CONVERT)
    ):
        reduced, upcast = cast.inputs[0], [cast]  # JAX sums 16-bit values in float32.
    if reduced is not operand:  # Under `vmap`, the reduction may come before a transpose.
        if not (moved := operand.made_by(Op.TRANSPOSE)) or moved.inputs[0] is not reduced:
            return None
        order = traits.permutation(moved.eqn)
    axes = tuple(sorted(map(order.index, traits.reduced_axes(node.eqn))))
    keepdims = tuple(1 if axis in axes else size for axis, size in enumerate(operand.shape))
    is_scalar = start.shape == () and len(axes) == len(keepdims)
    is_aligned = start.shape == keepdims and all(
        _source_axis(axis, nodes) == order[axis] for axis, size in enumerate(keepdims) if size != 1
    )
    return (axes, nodes + upcast) if is_aligned or is_scalar else None


def _source_axis(axis: int, nodes: list[Node]) -> int | None:
    """Follows an axis that is longer than 1 back through a reduction's nodes, to its operand."""
    sub: SubAxis | None = SubAxis(axis)
    for node in nodes:
        sub = sub and (indexing.backward(node.eqn, sub) or [None])[-1]
    return sub.axis if sub else None


def find(context: Context) -> Iterator[Match | Declined]:
    if not context.saves_memory:
        return
    graph = context.graph
    for softmax in filter(None, map(match, graph.nodes)):
        if softmax.result.aval.dtype != FLOAT32:
            continue
        dtypes = _dtypes_of_readers(softmax.result, context)
        indices = tuple(sorted({node.index for node in softmax.nodes}))
        # Only whole equations can be replaced, so skip a call that does more than this softmax.
        is_whole = all(node in softmax.nodes for i in indices for node in graph.nodes_at(i))
        first, last = (graph.eqns[i] for i in (indices[0], indices[-1]))
        ends = graph.values([first.invars[0], *last.outvars])
        is_whole &= ends == [softmax.scores, softmax.result]
        if len(dtypes) == 1 and is_whole and (dtype := next(iter(dtypes))) is not None:
            only_matmuls_read = all(user.index in context.chosen for user in softmax.result.users)
            yield Match(indices, NarrowSoftmax(dtype, softmax.axes, only_matmuls_read))
        elif dtypes - {None}:
            other_reader = "something besides 16-bit matmuls reads it"
            yield Declined(softmax.nodes[0], other_reader if is_whole else "its call does more")


def _dtypes_of_readers(value: Value, context: Context, depth: int = 8) -> set[np.dtype | None]:
    """Returns the dtypes of the matmuls that a value flows into, and None for any other use."""
    found: set[np.dtype | None] = {None} if value.is_output else set()
    for user in value.users:
        rewrite = context.chosen.get(user.index)
        if isinstance(rewrite, HalfMatmul) and user.index in context.rewrites:
            found.add(rewrite.recipe.result)
        elif user.op in traits.WEIGHT_PRESERVING and depth and not _divides_by(user, value):
            found |= _dtypes_of_readers(user.outputs[0], context, depth - 1)
        else:
            found.add(None)
    return found


def _divides_by(node: Node, value: Value) -> bool:
    return node.op == Op.DIVIDE and node.inputs[1] is value


class NarrowSoftmax(Rewrite):
    """Rounds a softmax to `dtype`, and differentiates it from that rounded result.

    If only matmuls read the result, it stays in `dtype`. Otherwise it is cast back.
    """

    dtype: np.dtype
    axes: tuple[int, ...]
    only_matmuls_read: bool

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        def softmax(*args: Array) -> Array:
            return lax.convert_element_type(subgraph.as_written(args)[0], self.dtype)

        def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            narrow = mark(softmax(*primals), SAVED)  # It is half the size of the scores.
            y = narrow.astype(tangents[0].dtype)
            # Renormalize, or a shift of all the scores would get a gradient from the rounding.
            # XLA fuses all of this, because it has two reductions in a row, as a softmax does.
            y = y / y.sum(self.axes, keepdims=True)
            mean = (y * tangents[0]).sum(self.axes, keepdims=True)
            return narrow, (y * (tangents[0] - mean)).astype(self.dtype)

        result = with_derivative(softmax, derivative, symbolic_zeros=False)(*args)
        return [result if self.only_matmuls_read else result.astype(subgraph.outvars[0].aval.dtype)]

    def describe(self) -> str:
        return f"a softmax keeps only its {self.dtype} result"
