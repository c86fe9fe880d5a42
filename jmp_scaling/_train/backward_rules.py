"""Refusing a custom backward rule that compares scaled gradients with a fixed threshold.

A rule that clips its cotangent to 1 would, under a loss scale of 65536, clip the true gradient to
1 / 65536. To find such a rule, we follow the *degree* of each value in the backward pass: the power
of the loss scale that the value is proportional to. A cotangent has degree 1, and its square 2.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jmp_scaling._base.tree import PyTree, is_inexact_array, split
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Facts, Flow, Frame, forward
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import calls, sources, traits
from jmp_scaling._jax.names import MATMULS, Op, op
from jmp_scaling._jax.trace import trace
from jmp_scaling._jax.versions import opened

# Empty for a value that does not depend on the scale. None stands for an unknown dependence.
_Degrees: TypeAlias = frozenset[float | None]
_UNKNOWN = _Degrees({None})
_HIGHEST_DEGREE = 4  # So that a loop's facts stop growing.
_COMPARISONS = {Op.MINIMUM, Op.MAXIMUM, "clamp", "gt", "ge", "lt", "le"}
_KEEP_DEGREE = traits.REARRANGEMENTS | frozenset(
    """
    abs add add_any broadcast_in_dim clamp concatenate convert_element_type cumsum gather max min
    dynamic_update_slice neg pad psum reduce_max reduce_sum scatter-add sub transpose
    """.split()
)
# Smaller constants guard a division, and larger ones saturate a cast. Neither is a threshold.
_THRESHOLDS = 1e-4, 5e4


def check_backward_rules(loss_fn: Callable[[PyTree], jax.Array], params: PyTree) -> None:
    """Raises if the gradient of `loss_fn` clips a cotangent at a constant."""
    weights, rebuild = split(params, is_inexact_array)
    eqns = opened(trace(lambda xs: loss_fn(rebuild(xs)), weights).jaxpr).eqns
    if not any(calls.contains(eqn, lambda e: op(e) == Op.CUSTOM_VJP) for eqn in eqns):
        return

    def scaled(weights: list[jax.Array], scale: jax.Array) -> jax.Array:
        loss = jnp.sum(loss_fn(rebuild(weights)))
        return loss * scale.astype(loss.dtype)

    frame = Frame(jax.make_jaxpr(jax.grad(scaled))(weights, jnp.ones(())))
    facts = forward(Flow(_Degrees(), operator.or_, _degrees), frame, [_Degrees({1})])
    for node, limit in _thresholds(frame, facts, Constants().with_closure_of(frame.jaxpr)):
        raise ValueError(
            f"A custom backward rule ({sources.source_line(node.eqn, *node.inside[::-1])}) "
            f"compares gradients with the constant {limit:g}, but they are multiplied by a loss "
            "scale that changes. Clip in the optimizer, or use 'mixed_bfloat16', or multiply the "
            "threshold by a static scale: LossScaleConfig(init_scale=..., dynamic=False)."
        )


def _degrees(frame: Frame, node: Node, operands: list[_Degrees]) -> list[_Degrees]:
    every = _Degrees().union(*(operands[1:] if node.op == Op.SELECT else operands))
    if not every or node.op in _KEEP_DEGREE or node.op == Op.SELECT:
        return [every] * len(node.outputs)
    powers = (1, 1) if node.op in MATMULS else traits.operand_powers(node.eqn)
    if powers is None or None in every:
        return [_UNKNOWN] * len(node.outputs)
    cases = itertools.product(*(degrees or {0} for degrees in operands))
    sums = (sum(p * (d or 0) for p, d in zip(powers, case, strict=False)) for case in cases)
    return [_Degrees(d if 1 / 4 <= abs(d) <= _HIGHEST_DEGREE else None for d in sums if d)]


def _thresholds(
    frame: Frame, facts: Facts[_Degrees], constants: Constants
) -> Iterator[tuple[Node, float]]:
    """Yields each node that compares a value of known degree with a constant, and the constant."""
    for node in frame.graph.nodes:
        if node in frame.bodies:
            for inner, body in zip(frame.bodies[node], calls.bodies(node.eqn), strict=True):
                yield from _thresholds(inner, facts, constants.inside(frame.graph, node.eqn, body))
        elif node.op in _COMPARISONS:
            if any(d and None not in d for d in facts.of(frame, node.inputs)):
                for limit in filter(None, map(constants.number, node.inputs)):
                    if _THRESHOLDS[0] <= abs(limit) <= _THRESHOLDS[1]:
                        yield node, limit
