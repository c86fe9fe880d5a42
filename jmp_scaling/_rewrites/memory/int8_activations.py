"""Stores the activations that the backward pass keeps in int8, if the option asks for it.

    autocast(fn, policy, saved_activations="int8")

This is a second pass, over the function that `autocast` has rewritten. Each run of equations gets a
derivative rule that keeps what `int8_choice.py` chooses. Loops and branches get such rules inside
their bodies, so that a scan stacks int8 values. `linearization.py` is the mechanism.

Conditions: the forward pass does not change. A value is rounded only if the gradient tolerates it.

Gain: about half of the activations' memory, for a gradient error of about 1%.
"""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from jmp_scaling._base.blame import blaming
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._jax import cache, calls, evaluate, sources, traits, versions
from jmp_scaling._jax.evaluate import Segment, variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Jaxpr
from jmp_scaling._rewrites.memory import int8_choice
from jmp_scaling._rewrites.memory.linearization import keeping
from jmp_scaling._rewrites.memory.tolerance import Origin, Origins, is_in_inner_autocast
from jmp_scaling._roles.provenance import Input, Provenance

_ENTERED = (Op.SCAN, Op.COND, Op.SHARD_MAP, Op.JIT)


@blaming("int8_activations")
def run(fn: FlatFunction, inputs: Sequence[Input], recompute: bool, *args: Array) -> list[Array]:
    """Returns `fn(*args)`, with its activations saved in int8. `inputs` describes `args`."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    origins = [Origin()] * len(jaxpr.consts) + [Origin(Provenance.of_input(x)) for x in inputs]
    return _run(jaxpr, tuple(int8_choice.Operand(x, True) for x in origins), recompute, *args)


def _run(
    jaxpr: Jaxpr, inputs: Sequence[int8_choice.Operand], recompute: bool, *args: Array
) -> list[Array]:
    body, frame = versions.opened(jaxpr), Frame(jaxpr)
    origins = Origins(frame, [x.origin for x in inputs])
    pairs = zip([*body.constvars, *body.invars][::-1], inputs[::-1], strict=False)
    resident = {*body.constvars, *(v for v, x in pairs if x.is_resident)}

    def described(atoms: Sequence[Atom]) -> list[int8_choice.Operand]:
        found = zip(atoms, origins.of(frame, frame.graph.values(atoms)), strict=True)
        return [int8_choice.Operand(x, resident.issuperset(variables([v]))) for v, x in found]

    def apply(step: Eqn | Segment[Eqn], operands: list[Array]) -> Sequence[Array]:
        if isinstance(step, Segment):
            return _with_rule(step, operands, described(step.invars), recompute)
        with sources.context_of(step):
            if op(step) not in _ENTERED or is_in_inner_autocast(step):
                return calls.bind(step, operands)
            return _enter(
                step, operands, described(step.invars), described(step.outvars), recompute
            )

    steps = list(evaluate.with_segments(body.eqns, body.outvars, _joins_run))
    return evaluate.run(steps, evaluate.inputs_of(jaxpr, args), body.outvars, apply)


def _with_rule(
    segment: Segment[Eqn],
    args: Sequence[Array],
    operands: list[int8_choice.Operand],
    recompute: bool,
) -> Sequence[Array]:
    def saved_int8(*xs: Array) -> list[Array]:  # Profiles show this name.
        known = dict(zip(segment.invars, xs, strict=True))
        return evaluate.run_equations(segment.operations, known, segment.outvars)

    return keeping(saved_int8, args, functools.partial(int8_choice.in_int8, operands, recompute))


def _joins_run(eqn: Eqn) -> bool:
    """Effects must happen once, and a `custom_vjp` rule says itself what it keeps."""
    if eqn.effects or traits.has_partial_sums(eqn):
        return False
    if op(eqn) == Op.JIT and not calls.has_own_shardings(eqn):
        return all(map(_joins_run, versions.opened(calls.bodies(eqn)[0].jaxpr).eqns))
    return op(eqn) not in (*_ENTERED, Op.WHILE, Op.CUSTOM_VJP, Op.CUSTOM_VJP_TANGENT)


def _enter(
    eqn: Eqn,
    args: Sequence[Array],
    operands: list[int8_choice.Operand],
    results: list[int8_choice.Operand],
    recompute: bool,
) -> Sequence[Array]:
    """Applies a call, a scan or a branch, with this pass applied to its bodies."""
    if op(eqn) == Op.SCAN:  # It keeps its constants and stacks whole, and a copy of each carry.
        start, count = versions.scan_layout(eqn)
        operands = [x._replace(is_resident=True) for x in operands]
        for i, result in enumerate(results[:count], start):
            operands[i] = int8_choice.Operand(operands[i].origin.join(result.origin), False)

    def rewritten(_: int, body: calls.Body) -> Jaxpr:
        inputs = tuple(operands[i] for i in body.positions)
        new = functools.partial(_run, body.jaxpr, inputs, recompute)
        return cache.rewritten(
            body.jaxpr, (run, inputs, recompute), lambda: calls.retrace(new, body.jaxpr)
        )

    return calls.bind_with_bodies(eqn, args, rewritten)
