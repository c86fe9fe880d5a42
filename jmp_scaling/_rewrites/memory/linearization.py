"""A function whose backward pass keeps chosen values in a compact form, and recomputes the rest.

A checkpoint's policy sees one primitive at a time, and cannot change what it saves. So this traces
the forward pass and the derivative as one flat jaxpr, and lets the caller choose from all of it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
from jax import Array
from jax.custom_derivatives import zero_from_primal
from jax.extend import core

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, replaced
from jmp_scaling._graph import remat
from jmp_scaling._jax import calls, linear, matmuls
from jmp_scaling._jax.derivatives import nonzero
from jmp_scaling._jax.evaluate import (
    evaluate,
    inputs_of,
    needed_for,
    only_for_outputs,
    reached_from,
    run_equations,
    variables,
)
from jmp_scaling._jax.markers import ON_DEMAND, mark
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.memory.on_demand import on_demand


class Form(Protocol):
    """A compact way to store an array."""

    @property
    def bytes_per_value(self) -> float: ...

    def pack(self, x: Array) -> list[Array]: ...

    def unpack(self, parts: Sequence[Array]) -> Array: ...


class Kept(NamedTuple):
    """How a value is kept.

    Attributes:
        form: None keeps it as it is.
        behind_barrier: Whether XLA must not know where it comes from.
        on_demand: Whether what is recomputed from it is too large to be computed early.
    """

    form: Form | None
    behind_barrier: bool
    on_demand: bool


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
            results, derivative = jax.linearize(of_active, *(args[i] for i in tangents))
            return [*results, *derivative(*active)]

        nested = jax.make_jaxpr(both)(args, list(tangents.values()))
        flatten = jax.make_jaxpr(lambda *xs: evaluate(nested, xs, _inline_jit))
        jaxpr = only_for_outputs(flatten(*args, *tangents.values()))
        body = opened(jaxpr)
        return cls(jaxpr, frozenset(reached_from(body.eqns, body.invars[len(args) :])))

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

    def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        active = nonzero(tangents)
        whole = Linearization.of(fn, primals, active)
        body, kept = opened(whole.jaxpr), choose(whole)
        count = len(body.outvars) // 2
        inputs = inputs_of(whole.jaxpr, [*primals, *active.values()])
        values = _compute(body.eqns, inputs, [*body.outvars[:count], *kept])
        results, pairs = values[:count], zip(kept.values(), values[count:], strict=True)
        stored = [_pack(form, x) if form else [x] for (form, *_), x in pairs]

        out_tangents = enumerate(body.outvars[count:])
        wanted = {i: v for i, v in out_tangents if whole.tangents.intersection(variables([v]))}
        of_stored = functools.partial(_tangents, whole, kept, list(wanted.values()))
        found = on_demand(of_stored, stored, list(active.values())) if wanted else []
        zeros = [zero_from_primal(x, symbolic_zeros=True) for x in results]
        return results, replaced(zeros, wanted, found)

    return with_derivative(fn, derivative)(*args)


def _tangents(
    whole: Linearization,
    kept: Mapping[Atom, Kept],
    outputs: Sequence[Atom],
    stored: list[list[Array]],
    tangents: list[Array],
) -> list[Array]:
    """Returns the values of some tangents, from what was stored and from the inputs' tangents."""
    body = opened(whole.jaxpr)

    def behind_barrier(
        stored: list[list[Array]], which: Callable[[Kept], object]
    ) -> list[list[Array]]:
        hidden = [i for i, how in enumerate(kept.values()) if which(how)]
        return replaced(stored, hidden, remat.barrier([stored[i] for i in hidden]))

    def unpacked(stored: list[list[Array]]) -> dict[Atom, Array]:
        values = {}
        for (v, how), (*parts, last) in zip(kept.items(), stored, strict=True):
            last = mark(last, ON_DEMAND) if how.on_demand else last
            values[v] = _unpack(how.form, [*parts, last]) if how.form else last
        return values

    stored = behind_barrier(stored, lambda how: how.behind_barrier)
    known = unpacked(stored)
    # The matmuls' operands are recomputed behind a second barrier. If they shared their work with
    # the other residuals, XLA would write what they share to memory in float32.
    dots = (eqn for eqn in body.eqns if whole.is_linear(eqn) and is_matmul(eqn))
    read = (v for eqn in dots for v in variables(eqn.invars) if v not in whole.tangents)
    operands = [v for v in dict.fromkeys(read) if v not in kept]
    apart = unpacked(behind_barrier(stored, lambda how: how.form))
    known |= zip(operands, _compute(body.eqns, apart, operands), strict=True)
    known |= zip(body.invars[len(body.invars) - len(tangents) :], tangents, strict=True)
    return _compute(body.eqns, known, outputs)


def is_matmul(eqn: Eqn) -> bool:
    """Whether an equation of a linearization is a matmul, be it JAX's own or a 16-bit tangent's."""
    return matmuls.is_matmul(eqn) or linear.is_matmul(eqn)


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for equal layers.
def _pack(form: Form, x: Array) -> list[Array]:
    return form.pack(x)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _unpack(form: Form, parts: Sequence[Array]) -> Array:
    return form.unpack(parts)


def _compute(
    eqns: Sequence[Eqn], known: Mapping[Atom, Array], outputs: Sequence[Atom]
) -> list[Array]:
    """Runs only the equations that lead from the known variables to `outputs`."""
    return run_equations(needed_for(eqns, outputs, known), known, outputs)


def _inline_jit(eqn: Eqn, args: list[Array]) -> Sequence[Array]:
    if op(eqn) == Op.JIT and not calls.has_own_shardings(eqn):
        return evaluate(calls.bodies(eqn)[0].jaxpr, args, _inline_jit)
    return calls.bind(eqn, args)
