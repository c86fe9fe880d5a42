"""The package's one loop for evaluating jaxprs."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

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
    last_use, values = _last_uses(operations, outputs), dict(inputs)

    def read(atoms: Sequence[Atom]) -> list[V]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in atoms]

    for index, operation in enumerate(operations):
        values.update(zip(operation.outvars, apply(operation, read(operation.invars)), strict=True))
        for v in variables([*operation.invars, *operation.outvars]):
            if last_use.get(v, -1) <= index:
                values.pop(v, None)
    return read(outputs)


def _last_uses(operations: Sequence[Operation], outputs: Sequence[Atom]) -> dict[Atom, int]:
    """Returns the index of each variable's last reader. The outputs are read after all the rest."""
    reads = enumerate([*(operation.invars for operation in operations), outputs])
    return {v: index for index, atoms in reads for v in variables(atoms)}


@dataclasses.dataclass(frozen=True)
class Segment(Generic[AnyOperation]):
    """Consecutive operations, seen as one. `outvars` are the results that are read after them."""

    operations: Sequence[AnyOperation]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]


def with_segments(
    operations: Sequence[AnyOperation],
    outputs: Sequence[Atom],
    can_join: Callable[[AnyOperation], bool],
) -> Iterator[AnyOperation | Segment[AnyOperation]]:
    """Yields the operations, with a `Segment` in place of each run of those that can be joined."""
    last_use, end = _last_uses(operations, outputs), 0
    for is_run, each in itertools.groupby(operations, can_join):
        group = list(each)
        end += len(group)
        if not is_run:
            yield from group
            continue
        made = dict.fromkeys(v for x in group for v in x.outvars)
        read = dict.fromkeys(v for x in group for v in variables(x.invars) if v not in made)
        yield Segment(group, list(read), [v for v in made if last_use.get(v, -1) >= end])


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


def needed_for(
    eqns: Sequence[Eqn], outputs: Sequence[Atom], known: Container[Atom] = ()
) -> list[Eqn]:
    """Returns the equations that lead from the inputs and the `known` variables to `outputs`."""
    wanted, needed = set(variables(outputs)), []
    for eqn in reversed(eqns):
        if any(v in wanted and v not in known for v in eqn.outvars):
            needed.append(eqn)
            wanted.update(variables(eqn.invars))
    return needed[::-1]


def reached_from(eqns: Sequence[Eqn], sources: Iterable[Atom]) -> set[Atom]:
    """Returns `sources` and what is computed from them. A call's results depend on all operands."""
    reached = set(sources)
    for eqn in eqns:
        if not reached.isdisjoint(variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def only_for_outputs(jaxpr: Jaxpr) -> core.ClosedJaxpr:
    """Removes the equations that no output needs, including those with effects."""
    body = opened(jaxpr)
    return core.ClosedJaxpr(
        body.replace(eqns=needed_for(body.eqns, body.outvars)), consts_of(jaxpr)
    )
