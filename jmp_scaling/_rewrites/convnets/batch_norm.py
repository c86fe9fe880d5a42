"""Combines the coefficients of BatchNorm, GroupNorm or InstanceNorm into one scale and one shift.

    y = (x - mean) * lax.rsqrt(variance + epsilon) * gain + bias

Conditions: the norm is float32, in a function with a 16-bit convolution. Only the order of the
float32 operations changes.

Gain: JAX's derivative sums a whole array for each of the four coefficients, and XLA needs two
passes over memory for those sums. This leaves two sums, which share a pass.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.graph import Node, Value, graph_of
from jmp_scaling._jax import calls, sources
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.convnets.convolutions import convnet_nodes
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph

_ROOTS = ("rsqrt", "sqrt", Op.POWER)
_SEARCH_DEPTH = 6  # Enough for a gain, and for the reshapes that repeat a group's statistics.


class Step(NamedTuple):
    """A node that combines a large `operand` with a broadcast `coefficient`."""

    node: Node
    operand: Value
    coefficient: Value


def step_at(result: Value) -> Step | None:
    """Returns the step that computes a value, or None if the value is something else."""
    node = result.made_by(Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE)
    if not node or result.aval.dtype != FLOAT32:
        return None
    operand, coefficient = node.inputs
    if node.op in (Op.ADD, Op.MULTIPLY) and operand.shape != result.shape:
        operand, coefficient = coefficient, operand
    is_broadcast = operand.shape == result.shape != coefficient.shape
    return Step(node, operand, coefficient) if is_broadcast else None


def normalizes(node: Node) -> bool:
    """Whether a node scales an array by something with a square root in it, as a norm does."""
    step = step_at(node.outputs[0]) if node.op in (Op.MULTIPLY, Op.DIVIDE) else None
    return step is not None and _has_root(step.coefficient)


def _has_root(value: Value, depth: int = _SEARCH_DEPTH) -> bool:
    if not (node := value.maker) or not depth or value.size == 1:
        return False
    operands = (x for x in node.inputs if x.size <= value.size)
    return node.op in _ROOTS or any(_has_root(x, depth - 1) for x in operands)


def _steps_up_to(result: Value) -> list[Step]:
    """Returns the steps of the norm that ends in a value, if JAX would take over two sums for it.

    They are a subtraction, then products and quotients, and then perhaps an addition.
    """
    steps: list[Step] = []
    shape = (1,) * len(result.shape)  # That of all the coefficients together.
    while step := step_at(steps[0].operand if steps else result):
        shape = lax.broadcast_shapes(shape, step.coefficient.shape)
        # LayerNorm's statistics and gain together are as large as its operand.
        if shape == result.shape or (steps and step.node.op == Op.ADD):
            break
        steps.insert(0, step)
        if step.node.op == Op.SUBTRACT:
            return steps if len(steps) > 2 else []
    return []


def _whole_norm(node: Node) -> list[Step]:
    """Returns the steps of the norm that ends in a node, unless the next node extends that norm."""
    steps = _steps_up_to(node.outputs[0]) if node.outputs else []
    users = node.outputs[0].users if steps else []
    goes_on = len(users) == 1 and any(steps[-1] in _steps_up_to(x) for x in users[0].outputs)
    return [] if goes_on else steps


def find(context: Context) -> Iterator[Match]:
    for steps in filter(None, map(_whole_norm, convnet_nodes(context))):
        if any(normalizes(step.node) for step in steps):
            *earlier, last = sorted({step.node.index for step in steps})
            yield Match((last,), CombinedNorm(), tuple(earlier))


class CombinedNorm(Rewrite):
    """Evaluates a subgraph, with one scale and one shift for each norm in it."""

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        # A norm may start inside a call, such as `jax.nn.standardize`. The graph inlines those.
        jaxpr = jax.make_jaxpr(subgraph.as_written)(args)
        graph = graph_of(jaxpr)
        known: dict[Value, Any] = dict(zip(graph.inputs, (*jaxpr.consts, *args), strict=True))

        def read(value: Value) -> Any:  # An array or a literal.
            return known.get(value, value.literal)

        for node in graph.nodes:
            with sources.context_of(node.eqn):
                if steps := _whole_norm(node):
                    operands = steps[0].operand, *(step.coefficient for step in steps)
                    results: Sequence[Array] = [_normalize(steps, *map(read, operands))]
                else:
                    results = calls.bind(node.eqn, list(map(read, node.inputs)))
            known.update(zip(node.outputs, results, strict=True))
        return list(map(read, graph.outputs))


def _normalize(steps: Sequence[Step], x: Array, mean: Array, *coefficients: Array) -> Array:
    scale, shift = jnp.float32(1), jnp.float32(0)
    for step, coefficient in zip(steps[1:], coefficients, strict=True):
        if step.node.op == Op.ADD:
            shift = coefficient
        else:
            scale = scale * coefficient if step.node.op == Op.MULTIPLY else scale / coefficient
    # Folding the mean into the shift would lose digits where it is far above the spread. So only
    # its derivative goes there.
    centre = lax.stop_gradient(mean)
    return (x - centre) * scale + (shift - (mean - centre) * scale)
