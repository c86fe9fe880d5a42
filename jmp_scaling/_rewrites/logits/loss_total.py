"""Finds the scalar that a loss adds its rows up to, if that is a weighted sum.

    losses = cross_entropy(x @ w, labels)           # Anything that treats each row on its own.
    total = (losses * mask).sum() / mask.sum()      # Linear, with weights that ignore the logits.

The weight of each row is then known before the logits are, so a block of rows can compute its share
of the gradients at once. DPO's `log_sigmoid(losses.sum(1))` is not such a sum.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Node, Value, upstream, walk
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import mask_operand
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.blocks.downstream import Downstream
from jmp_scaling._rewrites.blocks.row_loop import RowLoop
from jmp_scaling._rewrites.interface import Context, Unsupported


class WeightedSum(NamedTuple):
    """A loop over rows, and the scalar through which all its gradient flows.

    Attributes:
        loop: The loop. The nodes after it include those that compute `total`.
        total: The scalar.
        terms: The loop's results that `total` is linear in.
        differentiable: The values that depend on the logits and may have a gradient, be it by
            another input. `stop_gradient(losses) - baseline` is one.
        before_masks: If a `where` could stop the gradient of every row, the last values on the
            paths from the logits that no `where` precedes. Otherwise None.
    """

    loop: RowLoop
    total: Value
    terms: list[Value]
    differentiable: frozenset[Value]
    before_masks: list[Value] | None

    @classmethod
    def of(cls, context: Context, start: Downstream, axis: SubAxis) -> "WeightedSum":
        """Extends `start` to the end of the sum, or raises `Unsupported`."""
        graph = context.graph
        total, differentiable = find_bottleneck(context, start.dot, 1)
        assert total.maker is not None
        downstream = Downstream.of(graph, start.dot, start.row_size, total.maker.index)
        loop = RowLoop.of(downstream, axis)
        dependents = {x for node in downstream.nodes for x in node.outputs}

        def summands(value: Value) -> list[Value]:
            if value in loop.results or not (node := value.maker):
                return []
            if not _is_linear(node, dependents):
                raise Unsupported(f"its loss goes through {node.op} after a sum over rows")
            return [x for x in node.inputs if x in differentiable]

        terms = [x for x in walk([total], summands) if x in loop.results]
        before_masks = _before_masks(loop, total, terms, context.analysis.constants)
        return cls(loop, total, terms, differentiable, before_masks)


def inputs_with_gradient(results: Iterable[Value], inputs: Collection[Value]) -> set[Value]:
    """Returns those of a loop's inputs that some of its results have a derivative by."""
    stops = {x for x in upstream(results, stop=inputs) if not _carries_gradient(x)}
    return set(upstream(results, stop={*inputs, *stops})).intersection(inputs) - stops


def find_bottleneck(context: Context, dot: Node, most: int) -> tuple[Value, frozenset[Value]]:
    """Returns the first value on every differentiable path from a dot to the main results.

    It has at most `most` elements. The second result is `WeightedSum.differentiable`.
    """
    graph, is_logged = context.graph, context.analysis.is_logged
    dependents, differentiable, total = set(dot.outputs), set(dot.outputs), None

    def may_have_gradient(value: Value) -> bool:
        if value in dependents:
            return value in differentiable
        return _carries_gradient(value) and value.literal is None

    def last_reader(value: Value) -> int:
        """Returns the position of the last node that passes a value on to a main result."""
        users = (user for user in value.users if any(map(_carries_gradient, user.outputs)))
        return max((u.position for u in users if not all(map(is_logged, u.outputs))), default=-1)

    unread = {x: last_reader(x) for x in dot.outputs}
    for node in graph.nodes[dot.position + 1 :]:
        if dependents.isdisjoint(node.inputs):
            continue
        dependents.update(node.outputs)
        if not any(map(may_have_gradient, node.inputs)):
            continue
        results = [x for x in node.outputs if _carries_gradient(x)]
        differentiable.update(results)
        if total is None and (main := [x for x in results if not is_logged(x)]):
            unread = {x: last for x, last in unread.items() if last > node.position}
            if not unread and len(main) == 1 and main[0].size <= most:
                total = main[0]
            unread |= {x: last_reader(x) for x in main}
    if total is None:
        raise Unsupported("its loss is no function of one number for each token")
    return total, frozenset(differentiable)


def _before_masks(
    loop: RowLoop, total: Value, terms: list[Value], constants: Constants
) -> list[Value] | None:
    """Returns `WeightedSum.before_masks`. Raises if the total has no gradient by the logits."""
    needed, in_loop = set(upstream([total], stop=loop.downstream.dot.outputs)), loop.row_axes
    unmasked, masked, found = set(loop.downstream.dot.outputs), set[Value](), []
    for node in loop.downstream.nodes[1:]:
        results = [x for x in node.outputs if x in needed and _carries_gradient(x)]
        unmasked_operands = [x for x in node.inputs if x in unmasked]
        if not masked.isdisjoint(node.inputs) or (unmasked_operands and _masks(node, constants)):
            masked.update(results)
            found += [x for x in unmasked_operands if x in in_loop] if results else []
        elif unmasked_operands:
            unmasked.update(results)
    if total in masked:
        return list(dict.fromkeys(found + [x for x in terms if x in unmasked]))
    if total not in unmasked:
        raise Unsupported("its loss has no gradient by the logits")
    return None


def _masks(node: Node, constants: Constants) -> bool:
    """Whether a node is a `where` that may take every element from one branch."""
    position = 0 if node.op == Op.SELECT else mask_operand(node)
    if position is None:
        return False
    mask = node.inputs[position]
    return not constants.is_fixed(mask) or constants.number(mask) is not None


def _carries_gradient(value: Value) -> bool:
    return value.is_float and not value.made_by(Op.STOP_GRADIENT)


def _is_linear(node: Node, dependents: set[Value]) -> bool:
    """Whether a node is linear in the loop's results, with factors that do not depend on them."""
    operands = [i for i, x in enumerate(node.inputs) if x in dependents]
    return node.op not in traits.COLLECTIVES and traits.is_linear(node.eqn, operands)
