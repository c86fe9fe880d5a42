"""Counting the bytes that a function keeps for its backward pass, from a trace alone."""

import jax
import jax.numpy as jnp

from jmp_scaling._autocast import interpreter
from jmp_scaling._autocast.transform import AnalyzedCall
from jmp_scaling._base.tree import PyTree, replaced
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.trace import is_input
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.interface import Plan


def saved_bytes(call: AnalyzedCall, plan: Plan | None, first_argument: PyTree) -> int | None:
    """Returns what `jax.vjp` by the first argument keeps, besides the arguments themselves.

    Without a plan, the function runs as written. The result is None if there is no such
    derivative, or if a shape is symbolic.
    """
    consts, inputs = call.traced.jaxpr.consts, call.traced.inputs
    arrays = [(i, x) for i, x in enumerate(jax.tree.leaves(first_argument)) if is_input(x)]
    trained = [
        number
        for number, (index, x) in enumerate(arrays, len(consts))
        if jnp.issubdtype(x.dtype, jnp.inexact) and index not in call.planner.options.frozen
    ]

    def residuals(*values: jax.Array) -> list[jax.Array]:
        def of_trained(*xs: jax.Array) -> list[jax.Array]:
            args = replaced(values, trained, xs)
            if plan is None:
                return interpreter.run(call.traced.jaxpr, (), None, *args)
            return call.run(plan, *args)

        _, backward = jax.vjp(of_trained, *(values[i] for i in trained))
        return [x for x in jax.tree.leaves(backward) if isinstance(x, jax.core.Tracer)]

    try:
        body = opened(jax.make_jaxpr(residuals)(*consts, *inputs))
    except (ValueError, TypeError, NotImplementedError):
        # JAX has no derivative of a callback or a while loop, and inference needs none.
        return None
    kept = set(variables(body.outvars)).difference(body.invars, body.constvars)
    total = sum(v.aval.size * v.aval.dtype.itemsize for v in kept)
    return total if trained and isinstance(total, int) else None
