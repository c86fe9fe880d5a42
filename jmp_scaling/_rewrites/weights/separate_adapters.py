"""Applies a LoRA adapter apart from the weight that the model adds it to.

    x @ (w + scale * a @ b)            # As written.
    x @ w + scale * ((x @ a) @ b)      # As run.

This module finds the adapters, and `_rewrites/weights/low_rank.py` does the rewriting.

Conditions: none. The two are equal for any dot, so a mistake here could only cost time.

Gain: the update is not lost in rounding the sum, and no gradient has the size of the weight.
"""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32
from jmp_scaling._graph import dataflow, parts
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.deferred import FLOATS, Sites
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._rewrites.weights import low_rank
from jmp_scaling._rewrites.weights.late_upcast import Upcast
from jmp_scaling._rewrites.weights.low_rank import LowRank
from jmp_scaling._roles.provenance import Input, Kind, Provenance, find_provenance

# The dots that a value is a linear function of, each with whether a weight has been added to it.
_Terms: TypeAlias = frozenset[tuple[Call, bool]]
_LINEAR = traits.SUMS | low_rank.SCALINGS | traits.PLACEMENTS | {Op.CONVERT}


def find_adapters(jaxpr: Jaxpr, inputs: Sequence[Input]) -> Sites:
    """Returns the dots whose results are added to a weight, and then used as one."""
    frame = Frame(jaxpr)
    sources = find_provenance(frame, list(map(Provenance.of_input, inputs)))
    dots = {call for call in frame.primitives() if _multiplies_weights(call, sources)}
    if not dots:
        return Sites()

    def transfer(frame: Frame, node: Node, operands: list[_Terms]) -> list[_Terms]:
        if (call := Call(frame, node)) in dots:
            return [frozenset({(call, False)})]
        terms = _Terms().union(*operands)
        if not terms or not (node.op in _LINEAR or parts.is_move(node.eqn)):
            return [_Terms()] * len(node.outputs)
        if node.op in traits.SUMS and node.inputs[0].shape == node.inputs[1].shape:
            for base, update in zip(sources.of(frame, node.inputs), operands[::-1], strict=True):
                terms |= {(dot, True) for dot, _ in update if _is_base(base, dot, sources)}
        return [terms] * len(node.outputs)

    facts = dataflow.forward(Flow(_Terms(), transfer), frame)
    found = set[Call]()
    for user in frame.primitives():
        if matmuls.is_matmul(user.node.eqn) or user.node.op == Op.GATHER:
            operands = user.node.inputs[:2]
            others = sources.of(user.frame, operands[::-1])
            for terms, other in zip(facts.of(user.frame, operands), others, strict=True):
                found |= {d for d, is_added in terms if is_added and _is_thin(d, other, sources)}
    # Only with known parameters is it certain that a base has no gradient to sum in float32.
    known = {(d, True) for d in found if _are_parameters(sources.of(d.frame, d.node.inputs))}
    for owner, node in frame.primitives() if known else ():
        if node.op in traits.SUMS and not known.isdisjoint(facts.of(owner, node.outputs)[0]):
            pairs = zip(node.inputs, sources.of(owner, node.inputs), strict=True)
            casts = (x.made_by(Op.CONVERT) for x, source in pairs if not source.parameters)
            found |= {Call(owner, cast) for cast in casts if cast and _widens(cast)}
    return _sites(frame, found)


def _widens(cast: Node) -> bool:
    before, after = cast.inputs[0].aval.dtype, cast.outputs[0].aval.dtype
    return not cast.inside and before in (BFLOAT16, FLOAT16) and after == FLOAT32


def _frozen_upcast(cast: Eqn, operands: Sequence[Array]) -> Upcast:
    """Defers the cast of a 16-bit weight that is made only so that an update can be added."""
    return Upcast(operands[0], frozen=True)


def _are_parameters(factors: Sequence[Provenance]) -> bool:
    return all(f.copy_of and all(x.is_parameter for x in f.copy_of) for f in factors)


def _multiplies_weights(call: Call, sources: Facts[Provenance]) -> bool:
    """Whether a dot's operands may both be weights. A parameter times anything else is a layer."""
    eqn = call.node.eqn
    if call.node.op != Op.DOT or len(matmuls.dimension_numbers(eqn)[0][0]) != 1:
        return False
    if any(v.aval.dtype not in FLOATS for v in (*eqn.invars, *eqn.outvars)):
        return False
    factors = sources.of(call.frame, call.node.inputs)
    if any(factor.parameters for factor in factors):
        return _are_parameters(factors)
    return all(factor.copy_of for factor in factors)


def _is_base(value: Provenance, dot: Call, sources: Facts[Provenance]) -> bool:
    """Whether a value that is added to a dot's result is a weight, unlike `x` in `x + x @ w`."""
    factors = sources.of(dot.frame, dot.node.inputs)
    if not value.copy_of or any(value.inputs & factor.inputs for factor in factors):
        return False
    return _are_parameters(factors) or any(x.is_matrix for x in value.copy_of)


def _is_thin(dot: Call, multiplier: Provenance, sources: Facts[Provenance]) -> bool:
    """Whether a dot's shape is an adapter's. `multiplier` is what multiplies the sum.

    Unless the parameters are known, only shapes tell `w + a @ b` from a layer's `skip + x @ w`.
    """
    if _are_parameters(sources.of(dot.frame, dot.node.inputs)):
        return True
    _, rows, rank, columns = (traits.rough_size([n]) for n in matmuls.sizes(dot.node.eqn))
    pick = max if multiplier.kind == Kind.ACTIVATION else min
    return 2 * rank <= pick(rows, columns)


def _sites(frame: Frame, found: Collection[Call]) -> Sites:
    nodes = (node for owner, node in found if owner is frame)
    own = {id(x.eqn): LowRank.of_dot if x.op == Op.DOT else _frozen_upcast for x in nodes}
    inside = {
        id(node.eqn): [_sites(body, found) for body in bodies]
        for node, bodies in frame.bodies.items()
    }
    return Sites(own, {call: each for call, each in inside.items() if any(map(any, each))})
