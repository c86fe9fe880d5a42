"""The package's one loop for evaluating jaxprs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from jax.extend import core

from jmp_scaling._jax import calls, sources
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr
from jmp_scaling._jax.versions import consts_of, opened


class Operation(Protocol):
    """An equation, or something that runs in place of several."""

    @property
    def invars(self) -> Sequence[Atom]: ...

    @property
    def outvars(self) -> Sequence[Atom]: ...


AnyOperation = TypeVar("AnyOperation", bound=Operation)
V = TypeVar("V")  # An array, or a wrapper around one that `apply` understands.


def run(
    operations: Sequence[AnyOperation],
    inputs: Mapping[Atom, V],
    outputs: Sequence[Atom],
    apply: Callable[[AnyOperation, list[V]], Sequence[V]],
) -> list[V]:
    """Calls `apply(operation, operands)` for each operation, and returns the values of `outputs`.

    Each value is dropped after its last use, which frees its memory in an eager run.
    """
    reads = enumerate([*(operation.invars for operation in operations), outputs])
    last_use = {v: index for index, atoms in reads for v in variables(atoms)}
    values = dict(inputs)

    def read(atoms: Sequence[Atom]) -> list[V]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in atoms]

    for index, operation in enumerate(operations):
        values.update(zip(operation.outvars, apply(operation, read(operation.invars)), strict=True))
        for v in variables([*operation.invars, *operation.outvars]):
            if last_use.get(v, -1) <= index:
                values.pop(v, None)
    return read(outputs)


def evaluate(
    jaxpr: Jaxpr, args: Sequence[Any], apply: Callable[[Eqn, list[Any]], Sequence[Any]] = calls.bind
) -> list[Any]:
    """Evaluates a jaxpr with `apply(eqn, operands)` for each equation."""
    body = opened(jaxpr)
    return run_equations(body.eqns, inputs_of(jaxpr, args), body.outvars, apply)


def run_equations(
    eqns: Sequence[Eqn],
    inputs: Mapping[Atom, Any],
    outputs: Sequence[Atom],
    apply: Callable[[Eqn, list[Any]], Sequence[Any]] = calls.bind,
) -> list[Any]:
    """Like `run`, but keeps each equation's source line, scopes and mesh."""

    def apply_in_context(eqn: Eqn, operands: list[V]) -> Sequence[V]:
        with sources.context_of(eqn):
            return apply(eqn, operands)

    return run(eqns, inputs, outputs, apply_in_context)


def inputs_of(jaxpr: Jaxpr, args: Sequence[V]) -> dict[Atom, V]:
    """Pairs a jaxpr's constants and inputs with values. `args` may leave the constants out."""
    names = [*opened(jaxpr).constvars, *opened(jaxpr).invars]
    values: Sequence[Any] = args if len(args) == len(names) else [*consts_of(jaxpr), *args]
    return dict(zip(names, values, strict=True))


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    """Returns the atoms that are not literals."""
    return [v for v in atoms if not isinstance(v, core.Literal)]


def only_for_outputs(jaxpr: Jaxpr) -> core.ClosedJaxpr:
    """Removes the equations that no output needs, including those with effects."""
    body = opened(jaxpr)
    needed, kept = set(variables(body.outvars)), []
    for eqn in reversed(body.eqns):
        if not needed.isdisjoint(eqn.outvars):
            kept.append(eqn)
            needed.update(variables(eqn.invars))
    return core.ClosedJaxpr(body.replace(eqns=kept[::-1]), consts_of(jaxpr))
