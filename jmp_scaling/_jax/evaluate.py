"""Evaluating a jaxpr one equation at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import core

from jmp_scaling._jax import calls, sources
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened


class Values:
    """The values of a jaxpr's variables. Each is dropped after its last use, to free its memory."""

    def __init__(self, values: dict[Any, Any], last_use: dict[Any, int]) -> None:
        self.values = values
        self.last_use = last_use

    @classmethod
    def of(cls, jaxpr: Jaxpr, args: Sequence[Any], work: Sequence[Any] | None = None) -> "Values":
        """The values at the start.

        Args:
            jaxpr: What is to be evaluated.
            args: Its inputs, or its constants and then its inputs.
            work: What will run in place of its equations. Each item has `invars`, as they do.
        """
        body = opened(jaxpr)
        uses = enumerate([*(x.invars for x in (body.eqns if work is None else work)), body.outvars])
        last_use = {v: index for index, atoms in uses for v in variables(atoms)}
        names = [*body.constvars, *body.invars]
        inputs = args if len(args) == len(names) else [*jaxpr.consts, *args]
        return cls(dict(zip(names, inputs, strict=True)), last_use)

    def read(self, atoms: Iterable[Any]) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else self.values[v] for v in atoms]

    def advance(
        self, index: int, inputs: Sequence[Any], outputs: Sequence[Any], fn: Callable[..., Any]
    ) -> None:
        """Sets `outputs` to `fn` of the list of `inputs`, as the work up to item `index`."""
        self.values.update(zip(outputs, fn(self.read(inputs)), strict=True))
        for v in variables([*inputs, *outputs]):
            if self.last_use.get(v, -1) <= index:
                self.values.pop(v, None)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [v for v in atoms if not isinstance(v, core.Literal)]


def evaluate(
    jaxpr: Jaxpr, args: Sequence[Any], apply: Callable[[Eqn, list[Any]], Sequence[Any]] = calls.bind
) -> list[Any]:
    """The results of a jaxpr, with `apply(eqn, operands)` for each equation."""
    body, values = opened(jaxpr), Values.of(jaxpr, args)
    for index, eqn in enumerate(body.eqns):
        with sources.context_of(eqn):
            values.advance(index, eqn.invars, eqn.outvars, lambda xs, eqn=eqn: apply(eqn, xs))
    return values.read(body.outvars)


def only_for_outputs(jaxpr: Jaxpr, also: Callable[[Eqn], bool] = lambda eqn: False) -> Jaxpr:
    """A closed jaxpr without the equations that no output needs, even if they have effects.

    Those for which `also` is true stay, with all that they need.
    """
    body = opened(jaxpr)
    needed, kept = set(variables(body.outvars)), []
    for eqn in reversed(body.eqns):
        if also(eqn) or not needed.isdisjoint(eqn.outvars):
            kept.append(eqn)
            needed.update(variables(eqn.invars))
    return core.ClosedJaxpr(body.replace(eqns=kept[::-1]), jaxpr.consts)
