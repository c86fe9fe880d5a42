"""Inlines the `jit` calls that would hide a matmul from the other rewrites, which see one jaxpr.

    logits = jax.jit(model)(params, tokens)
    loss = cross_entropy(logits, labels).mean()

Conditions: the call has no shardings of its own, and the whole function is being compiled, since
an eager run would lose the call's speed. A layer with several matmuls that is called repeatedly
stays a call, so that it is traced once, unless it begins or ends inside a softmax.

Gain: that of every rewrite that the call's boundary would have cut. XLA inlines all calls anyway.
"""

import collections
from collections.abc import Sequence

from jax import Array

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.uses import Use, find_uses
from jmp_scaling._jax import calls, matmuls, traits
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.names import CUSTOM_RULES, Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr, OpenJaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened


def with_calls_inlined(jaxpr: Jaxpr) -> Jaxpr:
    """Returns an equivalent jaxpr, or `jaxpr` itself if it has no call to inline."""
    root = Frame(jaxpr)
    found = list(filter(_can_inline, root.calls()))
    if not found:
        return jaxpr
    counts = collections.Counter(_body_of(call) for call in found)
    uses = find_uses(root, [Use.OUTPUT] * len(root.graph.outputs), {})
    after_exp = dataflow.forward(Flow(False, _follows_exp), root)

    def is_shared_layer(call: Call) -> bool:
        frame, node = call
        crossing = [x for x in (*node.inputs, *node.outputs) if x.is_float and x.maker]
        is_in_softmax = any(Use.EXPONENTIAL in use for use in uses.of(frame, crossing))
        is_in_softmax |= any(after_exp.of(frame, crossing))
        inside = (matmuls.is_matmul(x.node.eqn) for x in frame.bodies[node][0].primitives())
        return counts[_body_of(call)] > 1 and sum(inside) > 1 and not is_in_softmax

    inlined = frozenset(id(call.node.eqn) for call in found if not is_shared_layer(call))
    return _rewritten(jaxpr, inlined, {})


def _can_inline(call: Call) -> bool:
    is_plain_jit = call.node.op == Op.JIT and not calls.has_own_shardings(call.node.eqn)
    return is_plain_jit and all(_is_entered(node.eqn) for _, node in (call, *call.frame.callers))


def _is_entered(eqn: Eqn) -> bool:
    is_plain = calls.bodies(eqn) and op(eqn) not in CUSTOM_RULES and not is_hijax_call(eqn)
    return bool(is_plain) and matmuls.contains_matmul(eqn)


def _body_of(call: Call) -> OpenJaxpr:
    return opened(calls.bodies(call.node.eqn)[0].jaxpr)


def _follows_exp(_: Frame, node: Node, operands: list[bool]) -> list[bool]:
    passes = any(operands) and node.op in traits.WEIGHT_PRESERVING
    return [passes or node.op == Op.EXP] * len(node.outputs)


def _rewritten(jaxpr: Jaxpr, inlined: frozenset[int], done: dict[OpenJaxpr, Jaxpr]) -> Jaxpr:
    """Returns a jaxpr without the calls whose `id` is in `inlined`. `done` has the earlier ones."""

    def has_any(eqn: Eqn) -> bool:
        return _is_entered(eqn) and calls.contains(eqn, lambda inner: id(inner) in inlined)

    def apply(eqn: Eqn, operands: list[Array]) -> Sequence[Array]:
        if id(eqn) in inlined:
            return evaluate(calls.bodies(eqn)[0].jaxpr, operands, apply)
        if not has_any(eqn):
            return calls.bind(eqn, operands)
        return calls.bind_with_bodies(
            eqn, operands, lambda _, x: _rewritten(x.jaxpr, inlined, done)
        )

    if not any(map(has_any, opened(jaxpr).eqns)):
        return jaxpr
    if opened(jaxpr) not in done:
        done[opened(jaxpr)] = calls.retrace(lambda *xs: evaluate(jaxpr, xs, apply), jaxpr)
    return done[opened(jaxpr)]
