"""The parts of a plan. A plan says which equations of a jaxpr to replace, and with what."""

import abc
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from jax import Array

from jmp_scaling._graph.graph import Graph, Value
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import run, variables
from jmp_scaling._jax.types import Atom, Eqn, Shape


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """Some equations of a jaxpr, seen from outside as one operation.

    Attributes:
        eqns: The equations, in order.
        invars: What they read from outside. For one equation, its operands.
        outvars: What later equations read from them. For one equation, its results.
        inputs: For several equations, the graph's values for `invars`.
        outputs: The same for `outvars`.
    """

    eqns: Sequence[Eqn]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()

    @classmethod
    def of_equation(cls, eqn: Eqn) -> "Subgraph":
        return cls([eqn], eqn.invars, eqn.outvars)

    @classmethod
    def of_match(cls, graph: Graph, match: "Match", needed: Collection[Atom]) -> "Subgraph":
        """Returns the subgraph of a match, given the variables that are needed after it."""
        eqns = [graph.eqns[i] for i in sorted((*match.indices, *match.inlined))]
        if len(eqns) == 1:
            return cls.of_equation(eqns[0])
        made = {v for eqn in eqns for v in eqn.outvars}
        read = dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars) if v not in made)
        results = [v for i in match.indices for v in graph.eqns[i].outvars if v in needed]
        return cls(eqns, list(read), results, graph.values(read), graph.values(results))

    @property
    def eqn(self) -> Eqn:
        """The last equation."""
        return self.eqns[-1]

    def as_written(self, args: Sequence[Array]) -> list[Array]:
        """Evaluates the original equations."""
        known = {v: x for v, x in zip(self.invars, args, strict=True) if variables([v])}
        return run(self.eqns, known, self.outvars, calls.bind)


class Rewrite(abc.ABC):
    """What runs in place of a subgraph.

    A rewrite is a frozen dataclass that is compared by its settings alone. Equal jaxprs then get
    equal plans, so a jitted layer that is called forty times is rewritten once.
    """

    @abc.abstractmethod
    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        """Returns the values of `subgraph.outvars`, from those of `subgraph.invars`."""

    def apply_with_checkpoints(self, subgraph: Subgraph, args: Sequence[Array]) -> Sequence[Array]:
        """Like `apply`, where our checkpoint is not around it, so any bodies need their own."""
        return self.apply(subgraph, args)

    @property
    def can_checkpoint(self) -> bool:
        """Whether our checkpoint may go around it. That would override any checkpoint inside."""
        return True

    def shapes_shared_with_backward(self, subgraph: Subgraph) -> list[Shape]:
        """Returns the shapes of the narrow values, such as weights, that both passes must share.

        Other saved values go behind an optimization barrier, which hides from XLA what they are.
        """
        return []

    @property
    def includes(self) -> tuple[str, ...]:
        """The names of the registered rewrites that are no patterns, and that this one applies."""
        return ()

    def describe(self) -> str | None:
        """Returns a few words for `explain`. Of a pattern's matches for one place, one has them."""
        return None


class Match(NamedTuple):
    """A rewrite, and the equations that it replaces.

    Attributes:
        indices: Those of the equations. The rewrite runs in place of the last one listed.
        inlined: The indices of earlier equations that the rewrite computes for itself, such as a
            mask's. They also run as written if anything else needs them.
        name: The pattern's name in the registry. None for a plain cast, and for a call.
    """

    indices: tuple[int, ...]
    rewrite: Rewrite
    inlined: tuple[int, ...] = ()
    name: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all the registered rewrites that it applies."""
        return (self.name, *self.rewrite.includes) if self.name else self.rewrite.includes


Plan: TypeAlias = tuple[Match, ...]
