"""A linear function whose transpose reads each saved value only once a cotangent needs it.

A CPU ignores optimization barriers, and starts each operation as soon as its operands exist. It
would recompute every layer's activations at the start of the backward pass, and hold them all. So
there, each marked value is made to depend on the latest matmul of the backward pass.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching

from jmp_scaling._base.axes import varying
from jmp_scaling._base.tree import PyTree, is_floating, split
from jmp_scaling._graph.graph import walk
from jmp_scaling._jax import calls, matmuls, traits, wrapper
from jmp_scaling._jax.evaluate import (
    inputs_of,
    only_for_outputs,
    reached_from,
    run_equations,
    variables,
)
from jmp_scaling._jax.markers import ON_DEMAND, label_of
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.trace import is_input, trace
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Jaxpr
from jmp_scaling._jax.versions import opened
from jmp_scaling._jax.wrapper import wrapper_primitive

_on_demand_p = wrapper_primitive("on_demand")


def on_demand(fn: FlatFunction, *args: PyTree) -> Sequence[Array]:
    """Returns `fn(*args)`, all of which runs in the backward pass.

    There, each `mark(x, ON_DEMAND)` waits until it is needed.
    """
    traced = trace(fn, *args)
    return traced.rebuild(_on_demand_p.bind(*traced.inputs, call=traced.jaxpr))


def _transpose(cotangents: Sequence[Array], *args: Array, call: Jaxpr) -> list[Array | None]:
    traced = trace(lambda xs, cts: wrapper.transpose(cts, *xs, call=call), args, cotangents)
    count = len(split(args, is_input)[0])
    fixed, given = traced.inputs[:count], traced.inputs[count:]
    return traced.rebuild(_in_order_of_need(only_for_outputs(traced.jaxpr), fixed, given))


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, call: Jaxpr) -> PyTree:
    results = on_demand(lambda *xs: wrapper.batch_as_call(xs, axes, call=call)[0], *args)
    return results, [0] * len(results)


ad.primitive_transposes[_on_demand_p] = _transpose
batching.primitive_batchers[_on_demand_p] = _batch


def _in_order_of_need(
    jaxpr: core.ClosedJaxpr, fixed: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    """Evaluates a jaxpr. What depends on no cotangent runs just before its first reader."""
    body = opened(jaxpr)
    reached, order = reached_from(body.eqns, body.invars[len(fixed) :]), dict[int, None]()
    maker = {v: index for index, eqn in enumerate(body.eqns) for v in eqn.outvars}

    def waiting_makers(atoms: Sequence[Atom]) -> list[int]:
        return [maker[v] for v in variables(atoms) if v in maker and maker[v] not in order]

    for wanted in (*(e.outvars for e in body.eqns if reached.issuperset(e.outvars)), body.outvars):
        needed = walk(waiting_makers(wanted), lambda i: waiting_makers(body.eqns[i].invars))
        order |= dict.fromkeys(sorted(needed))
    latest = list(filter(is_floating, cotangents))[:1]

    def apply(eqn: Eqn, args: list[Array]) -> Sequence[Array]:
        if label_of(eqn) == ON_DEMAND:
            can_wait = latest and varying(latest[0]) <= varying(args[0])
            return _after(args[0], latest[0]) if can_wait else args
        results = calls.bind(eqn, args)
        if reached.issuperset(eqn.outvars) and matmuls.may_hold_matmul(eqn):
            if not traits.has_partial_sums(eqn):
                latest[:] = list(filter(is_floating, results))[:1] or latest
        return results

    eqns = [body.eqns[index] for index in order]
    return run_equations(eqns, inputs_of(jaxpr, [*fixed, *cotangents]), body.outvars, apply)


@jax.jit(inline=True)  # Traced once for equal layers.
def _after(x: Array, earlier: Array) -> list[Array]:
    """Returns `x`, which a CPU cannot read before it has computed `earlier`."""
    return by_target(lambda x, _: [x], _on_cpu, x, earlier)


def _on_cpu(target: Target) -> FlatFunction | None:
    def dependent(x: Array, earlier: Array) -> list[Array]:
        bits = lax.bitcast_convert_type(earlier.sum(dtype=jnp.float32), jnp.int32)
        return [jnp.where(bits | 1 == 0, jnp.zeros_like(x), x)]  # XLA cannot tell that it is `x`.

    return dependent if target.platform == "cpu" else None
