"""Refusing a custom backward rule that would see the loss scale, or a slice's share of the loss.

A step multiplies the loss by a factor before it differentiates. That is exact only if the gradient
is proportional to the factor. A rule that clips its cotangent to 1 would, under a loss scale of
65536, clip the true gradient to 1 / 65536. One that returns a constant, or normalizes, would lose
the factor. To find such a rule, we follow the *degree* of each value in the backward pass: the
power of the factor that the value is proportional to. A cotangent has degree 1, and its square 2.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from jmp_scaling._base.tree import PyTree, is_inexact_array, path_name, split
from jmp_scaling._graph.dataflow import Facts, Flow, Frame, forward
from jmp_scaling._graph.graph import Node, Value, walk
from jmp_scaling._jax import calls, sources, traits
from jmp_scaling._jax.names import MATMULS, Op, op
from jmp_scaling._jax.trace import trace
from jmp_scaling._jax.types import Jaxpr
from jmp_scaling._jax.versions import opened

# The degrees of a value's terms. Zero has none, and a value from the forward pass has 0.
_Degrees: TypeAlias = frozenset[float]
# Its elements have several degrees, as in an ODE's state with its adjoint. That is no fault.
_UNKNOWN = math.inf
_NONLINEAR = -math.inf
_FACTOR_ONLY = 1e9  # It has degree 0 in a product, and is no term of a sum, as an epsilon is not.
_UNSCALED = _Degrees({0, _FACTOR_ONLY})
_HIGHEST_DEGREE = 4  # So that a loop's facts stop growing.
_COMPARISONS = traits.INEQUALITIES | {Op.MINIMUM, Op.MAXIMUM, "clamp"}
_JOINS = {Op.CONCATENATE, "stack", Op.DYNAMIC_UPDATE_SLICE, Op.SCATTER}
_CURVED = frozenset("atan cos erf exp expm1 floor log log1p logistic round sin tanh".split())
# Smaller constants guard a division, and larger ones saturate a cast. Neither is a clip limit.
_THRESHOLDS = 1e-4, 5e4


def check_backward_rules(
    loss_fn: Callable[[PyTree], jax.Array], params: PyTree, factor: str, fix: str, may_clip: bool
) -> None:
    """Raises if the gradient of `loss_fn` is not proportional to its cotangent.

    Args:
        loss_fn: A function of `params`.
        params: The parameters.
        factor: What the cotangent is multiplied by, for the error.
        fix: How to do without that factor.
        may_clip: Whether a rule may compare a cotangent with a constant.
    """
    weights, rebuild = split(params, is_inexact_array)
    jaxpr = trace(lambda xs: loss_fn(rebuild(xs)), weights).jaxpr
    if not has_backward_rule(jaxpr):
        return

    def scaled(weights: list[jax.Array], scale: jax.Array) -> jax.Array:
        loss = jnp.sum(core.jaxpr_as_fun(jaxpr)(*weights)[0])
        return loss * scale.astype(loss.dtype)

    frame = Frame(jax.make_jaxpr(jax.grad(scaled))(weights, jnp.ones(())))
    starts = dict(_constant_terms(frame))
    inputs = [_Degrees({0})] * len(weights) + [_Degrees({1})]
    facts = forward(Flow(_Degrees(), _degrees), frame, inputs, starts)
    for node, limit in () if may_clip else _thresholds(frame, facts):
        raise ValueError(
            f"A custom backward rule ({sources.source_line(node.eqn, *node.inside[::-1])}) "
            f"compares gradients with the constant {limit:g}, but they are multiplied by {factor}. "
            f"Clip in the optimizer, or {fix}."
        )
    paths = (path for path, x in jax.tree.leaves_with_path(params) if is_inexact_array(x))
    for path, degrees in zip(paths, facts.of(frame, frame.graph.outputs), strict=True):
        if degrees - {1, _FACTOR_ONLY} and _UNKNOWN not in degrees:
            raise ValueError(
                f"A custom backward rule ({', '.join(_rule_lines(jaxpr))}) makes the gradient of "
                f"{path_name(path) or 'the parameters'} not proportional to its cotangent, as "
                f"when it returns a constant or normalizes. But cotangents are multiplied by "
                f"{factor}. Add a side loss to the loss itself, or normalize in the optimizer."
            )


def has_backward_rule(jaxpr: Jaxpr) -> bool:
    return any(calls.contains(x, lambda e: op(e) == Op.CUSTOM_VJP) for x in opened(jaxpr).eqns)


def _rule_lines(jaxpr: Jaxpr) -> list[str]:
    rules = (node.eqn for _, node in Frame(jaxpr).calls() if node.op == Op.CUSTOM_VJP)
    bodies = (opened(body) for eqn in rules for body in calls.inner_jaxprs(eqn))
    return list(dict.fromkeys(f"of {body.debug_info.func_src_info}" for body in bodies))


def _counts(number: float | None) -> bool:
    """Whether a constant is a term of its own, and not zero or a guard."""
    return number is None or _THRESHOLDS[0] <= abs(number) <= _THRESHOLDS[1]


def _degrees(frame: Frame, node: Node, operands: list[_Degrees]) -> list[_Degrees]:
    if len(node.outputs) == 1:
        return [_degrees_of_result(node, operands)]
    if [x.aval for x in node.inputs] == [x.aval for x in node.outputs]:  # A barrier or a check.
        return operands
    every = _Degrees().union(*operands)
    is_mixed = len(node.inputs) > 1 and len(every - {_FACTOR_ONLY}) > 1
    return [_Degrees({_UNKNOWN}) if is_mixed else every] * len(node.outputs)


def _degrees_of_result(node: Node, operands: list[_Degrees]) -> _Degrees:
    values = [x for x, value in zip(operands, node.inputs, strict=True) if value.is_inexact]
    every = _Degrees().union(*values)
    scaled = every - _UNSCALED
    if not values or not node.outputs[0].is_inexact or node.op == "sign":
        return _Degrees({0 if node.op == "sign" else _FACTOR_ONLY})
    if _UNKNOWN in every:
        return _Degrees({_UNKNOWN})
    if node.op in traits.SUMS or node.op == Op.SELECT:
        return every
    if node.op in _CURVED:
        return _Degrees({_NONLINEAR if scaled else 0})
    powers = (1, 1) if node.op in MATMULS else traits.operand_powers(node.eqn)
    if powers and _NONLINEAR not in every:
        factors = (x and (x - {_FACTOR_ONLY} or {0}) for x in operands[: len(powers)])
        sums = (sum(map(operator.mul, powers, case)) for case in itertools.product(*factors))
        return _Degrees(
            d if not d or 1 / 4 <= abs(d) <= _HIGHEST_DEGREE else _NONLINEAR for d in sums
        )
    if node.op in _JOINS and scaled and 0 in every:
        return _Degrees({_UNKNOWN})
    # JAX's own transposes are linear in the cotangent, whatever else they read. An operand with no
    # degree may be a cotangent that is still zero. A clip's limit is checked apart.
    if scaled:
        cotangents = _Degrees().union(*(x for x in values if x - _UNSCALED))
        return scaled if node.op in _COMPARISONS else cotangents
    return every if all(values) else every and _Degrees({_FACTOR_ONLY})


def _constant_terms(root: Frame) -> Iterator[tuple[tuple[Frame, Value], _Degrees]]:
    """Yields the literals and constants that are not zero, with their degrees."""
    for frame in walk([root], lambda x: itertools.chain(*x.bodies.values())):
        inputs, operands = set(frame.inputs), (x for node in frame.graph.nodes for x in node.inputs)
        for value in (*operands, *frame.graph.outputs):
            if not value.maker and value not in inputs:
                number = frame.constants.number(value) if value.is_float else None
                if number != 0:
                    yield (frame, value), _Degrees({0 if _counts(number) else _FACTOR_ONLY})


def _thresholds(root: Frame, facts: Facts[_Degrees]) -> Iterator[tuple[Node, float]]:
    """Yields each node that compares a value of known degree with a constant, and the constant."""
    for frame, node in root.primitives():
        degrees = facts.of(frame, node.inputs) if node.op in _COMPARISONS else ()
        if any(d - _UNSCALED and _UNKNOWN not in d for d in degrees):
            limits = filter(None, map(frame.constants.number, node.inputs))
            yield from ((node, limit) for limit in limits if _counts(limit))
