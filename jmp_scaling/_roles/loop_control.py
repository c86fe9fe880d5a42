"""Finding the values that decide when a loop stops, or how far it steps.

An adaptive solver compares an estimate of its error with a tolerance, and a fixed-point layer its
last change. Rounding the matmuls behind them adds noise that no smaller step removes. So the loop
runs far longer, and the gradient through its choices is wrong. A sampling loop is different: what
decides there is a token, and the path from the matmuls goes through an integer.
"""

import jax.numpy as jnp

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Facts, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op


def find_loop_controls(frame: Frame) -> Facts[bool]:
    """Marks the values from which floating arithmetic leads to a loop's comparison."""
    flow = Flow(False, _transfer)
    # The conditions of the while loops, and those of the branches inside any loop.
    tests = [
        test
        for call in frame.calls()
        if (test := dataflow.condition(*call))
        if any(node.op in (Op.WHILE, Op.SCAN) for _, node in (call, *call.frame.callers))
    ]
    if not tests:
        return Facts(flow, is_backward=True)
    return dataflow.backward(flow, frame, others=dict.fromkeys(tests, True))


def _transfer(_: Frame, node: Node, results: list[bool]) -> list[bool]:
    decides = [x for x, flag in zip(node.outputs, results, strict=True) if flag]
    if not decides or node.op in traits.ORDERINGS:  # A beam search ranks its scores.
        return [False] * len(node.inputs)
    if node.op in traits.INEQUALITIES or any(x.is_inexact for x in decides):
        return [x.is_inexact for x in node.inputs]
    return [getattr(x.aval, "dtype", None) == jnp.bool_ for x in node.inputs]
