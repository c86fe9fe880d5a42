"""A function whose backward pass keeps chosen values in a compact form, and recomputes the rest.

A checkpoint's policy sees one primitive at a time, and cannot change what it saves. So this traces
the forward pass and the derivative as one flat jaxpr, and lets the caller choose from all of it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core

from jmp_scaling._base.tree import PyTree, replaced
from jmp_scaling._graph import remat
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import (
    evaluate,
    inputs_of,
    only_for_outputs,
    run_equations,
    variables,
)
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction
from jmp_scaling._jax.versions import opened


class Form(Protocol):
    """A compact way to store an array."""

    @property
    def bytes_per_value(self) -> float: ...

    def pack(self, x: Array) -> list[Array]: ...

    def unpack(self, parts: Sequence[Array]) -> Array: ...


class Kept(NamedTuple):
    """How a value is kept: in a form or as it is, and whether behind an optimization barrier."""

    form: Form | None
    behind_barrier: bool


@dataclasses.dataclass(frozen=True)
class Linearization:
    """A function and its derivative.

    Attributes:
        jaxpr: From the arguments and then the tangents, to the results and then their tangents.
        tangents: Its variables that depend on a tangent.
    """

    jaxpr: core.ClosedJaxpr
    tangents: frozenset[Atom]

    @classmethod
    def of(
        cls, fn: FlatFunction, args: Sequence[Array], tangents: Mapping[int, Array]
    ) -> "Linearization":
        def both(args: Sequence[Array], active: list[Array]) -> list[Array]:
            of_active = lambda *xs: fn(*replaced(args, tangents, xs))
            results, linear = jax.linearize(of_active, *(args[i] for i in tangents))
            return [*results, *linear(*active)]

        nested = jax.make_jaxpr(both)(args, list(tangents.values()))
        flatten = jax.make_jaxpr(lambda *xs: evaluate(nested, xs, _Flattener().apply))
        jaxpr = only_for_outputs(flatten(*args, *tangents.values()))
        reached = set(opened(jaxpr).invars[len(args) :])
        for eqn in opened(jaxpr).eqns:
            if not reached.isdisjoint(variables(eqn.invars)):
                reached.update(eqn.outvars)
        return cls(jaxpr, frozenset(reached))

    def is_linear(self, eqn: Eqn) -> bool:
        return not self.tangents.isdisjoint(eqn.outvars)

    @property
    def residuals(self) -> list[Atom]:
        """The values of the forward pass that the derivative reads."""
        read = (v for eqn in opened(self.jaxpr).eqns if self.is_linear(eqn) for v in eqn.invars)
        return [v for v in dict.fromkeys(variables(read)) if v not in self.tangents]


def keeping(
    fn: FlatFunction, args: Sequence[Array], choose: Callable[[Linearization], Mapping[Atom, Kept]]
) -> Sequence[Array]:
    """Returns `fn(*args)`. Its backward pass recomputes all but the values that `choose` keeps."""
    with_rule = jax.custom_jvp(fn)

    @functools.partial(with_rule.defjvp, symbolic_zeros=True)
    def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        active = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        whole = Linearization.of(fn, primals, active)
        body, kept = opened(whole.jaxpr), choose(whole)
        count = len(body.outvars) // 2
        outputs, out_tangents = body.outvars[:count], body.outvars[count:]
        nonzero = {
            i: v
            for i, v in enumerate(out_tangents)
            if not whole.tangents.isdisjoint(variables([v]))
        }

        forward = [eqn for eqn in body.eqns if not whole.is_linear(eqn)]
        inputs = inputs_of(whole.jaxpr, [*primals, *active.values()])
        values = run_equations(_needed(forward, [*outputs, *kept], ()), inputs, [*outputs, *kept])
        results = values[:count]
        stored = [_pack(how.form, x) for how, x in zip(kept.values(), values[count:], strict=True)]

        def backward(stored: list[list[Array]], tangents: list[Array]) -> Sequence[Array]:
            known = dict(zip(body.invars[len(primals) :], tangents, strict=True))
            hidden = [i for i, how in enumerate(kept.values()) if how.behind_barrier]
            stored = replaced(stored, hidden, remat.barrier_around([stored[i] for i in hidden]))
            for (v, how), parts in zip(kept.items(), stored, strict=True):
                known[v] = _unpack(how.form, tuple(parts)) if how.form else parts[0]
            wanted = list(nonzero.values())
            return run_equations(_needed(body.eqns, wanted, kept), known, wanted)

        zeros = [zero_from_primal(x, symbolic_zeros=True) for x in results]
        found = remat.in_backward_pass(backward, stored, list(active.values())) if nonzero else []
        return results, replaced(zeros, nonzero, found)

    return with_rule(*args)


def _pack(form: Form | None, x: Array) -> list[Array]:
    return _packed(form, x) if form else [x]


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for equal layers.
def _packed(form: Form, x: Array) -> list[Array]:
    return form.pack(x)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _unpack(form: Form, parts: Sequence[Array]) -> Array:
    return form.unpack(parts)


def _needed(
    eqns: Sequence[Eqn], outputs: Sequence[Atom], given: "Sequence[Atom] | Mapping[Atom, Kept]"
) -> list[Eqn]:
    """Returns the equations that compute `outputs` from the inputs and from `given`."""
    wanted, found = set(variables(outputs)), []
    for eqn in reversed(eqns):
        if any(v in wanted and v not in given for v in eqn.outvars):
            found.append(eqn)
            wanted.update(variables(eqn.invars))
    return found[::-1]


class _Flattener:
    """Inlines `jit` and our own checkpoints, and merges what they recompute with the original."""

    def __init__(self) -> None:
        # Each entry also holds its operands, so that their ids stay unique.
        self._seen: dict[Hashable, tuple[list[Array], Sequence[Array]]] = {}

    def apply(self, eqn: Eqn, args: list[Array]) -> Sequence[Array]:
        if op(eqn) == Op.JIT and not calls.has_own_shardings(eqn):
            return evaluate(calls.bodies(eqn)[0].jaxpr, args, self.apply)
        if remat.is_own_checkpoint(eqn):
            return evaluate(calls.inner_jaxprs(eqn)[0], args, self._without_barrier)
        key = eqn.primitive, tuple(eqn.params.items()), tuple(map(_identity, args))
        try:
            found = self._seen.get(key)
        except TypeError:  # A parameter has no hash.
            return calls.bind(eqn, args)
        self._seen[key] = found = found or (args, calls.bind(eqn, args))
        return found[1]

    def _without_barrier(self, eqn: Eqn, args: list[Array]) -> Sequence[Array]:
        return args if op(eqn) == remat.BARRIER else self.apply(eqn, args)


def _identity(x: Array) -> Hashable:
    if isinstance(x, jax.core.Tracer) or jnp.ndim(x) or isinstance(x, Array):
        return id(x)
    return jax.typeof(x), np.asarray(x).tobytes()
