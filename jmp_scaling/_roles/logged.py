"""Telling a function's main results from the values that it returns only for logging.

Returning a statistic, such as the median of a layer's output, must not change how that layer runs.
"""

from jmp_scaling._base.tree import PyTree
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax.names import Op


def main_outputs(frame: Frame, result: PyTree) -> list[bool]:
    """Returns, for each output, whether it is a main result.

    In `(loss, aux)` only the loss is. Otherwise every output is, except scalars with no gradient.

    Args:
        frame: The function.
        result: What it returns, with the graph's outputs as leaves.
    """
    outputs = frame.graph.outputs
    if len(outputs) < 2 or all(x.shape for x in outputs):
        return [True] * len(outputs)
    flow = Flow(False, _has_gradient)
    facts = dataflow.forward(flow, frame, [x.is_inexact for x in frame.graph.inputs])
    has_gradient = dict(zip(outputs, facts.of(frame, outputs), strict=True))
    while isinstance(result, tuple | list) and result:
        result = result[0]
    if isinstance(result, Value) and not result.shape and has_gradient[result]:
        return [x is result for x in outputs]
    return [bool(x.shape) or has_gradient[x] for x in outputs]


def _has_gradient(_: Frame, node: Node, operands: list[bool]) -> list[bool]:
    passes = any(operands) and node.op != Op.STOP_GRADIENT
    return [passes and x.is_inexact for x in node.outputs]
