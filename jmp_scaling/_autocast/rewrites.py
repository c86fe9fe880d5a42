"""What a plan is made of."""

import abc
import dataclasses
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jmp_scaling._graph.graph import Graph, graph_of
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import Values, variables
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """Some equations of a jaxpr, seen from outside as one.

    Attributes:
        jaxpr: The jaxpr.
        indices: Those of the equations, in order.
        invars: What they read from outside. For one equation, its operands.
        outvars: What others read of theirs. For one equation, its results.
    """

    jaxpr: Jaxpr
    indices: tuple[int, ...]
    invars: Sequence[Any]
    outvars: Sequence[Any]

    @classmethod
    def of(
        cls,
        jaxpr: Jaxpr,
        indices: tuple[int, ...],
        needed: set[Any],
        borrowed: tuple[int, ...] = (),
    ) -> "Subgraph":
        """The region of some equations, given the variables that are needed after it."""
        every = tuple(sorted((*indices, *borrowed)))
        eqns = [opened(jaxpr).eqns[i] for i in every]
        if len(eqns) == 1:
            return cls(jaxpr, indices, eqns[0].invars, eqns[0].outvars)
        made = {v for eqn in eqns for v in eqn.outvars}
        read = dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars) if v not in made)
        own = (v for i in indices for v in opened(jaxpr).eqns[i].outvars)
        return cls(jaxpr, every, list(read), [v for v in own if v in needed])

    @classmethod
    def of_equation(cls, eqn: Eqn) -> "Subgraph":
        """One equation, apart from its jaxpr."""
        return cls(types.SimpleNamespace(eqns=[eqn]), (0,), eqn.invars, eqn.outvars)

    @property
    def eqns(self) -> list[Eqn]:
        return [opened(self.jaxpr).eqns[i] for i in self.indices]

    @property
    def eqn(self) -> Eqn:
        """The last equation."""
        return opened(self.jaxpr).eqns[self.indices[-1]]

    @property
    def graph(self) -> Graph:
        """That of the whole jaxpr."""
        return graph_of(self.jaxpr)

    def as_written(self, args: Sequence[Any]) -> list[Any]:
        """The values of `outvars`, from the region's own equations."""
        pairs = zip(self.invars, args, strict=True)
        values = Values({v: x for v, x in pairs if variables([v])}, {})
        for eqn in self.eqns:
            results = calls.bind(eqn, values.read(eqn.invars))
            values.values.update(zip(eqn.outvars, results, strict=True))
        return values.read(self.outvars)


class Rewrite(abc.ABC):
    """What runs in place of a region.

    A step is a frozen dataclass that holds no variable and no name. So equal jaxprs get equal
    plans, and a jitted layer that is called forty times is rewritten once.
    """

    @property
    def can_checkpoint(self) -> bool:
        """Whether a checkpoint of ours may go around it, which overrides any inside it."""
        return True

    @abc.abstractmethod
    def apply(self, region: Subgraph, args: Sequence[Any]) -> Sequence[Any]:
        """The values of `region.outvars`, from those of `region.invars`."""

    def apply_with_checkpoints(self, region: Subgraph, args: Sequence[Any]) -> Sequence[Any]:
        """The same, where no checkpoint of ours is around it and so its bodies need their own."""
        return self.apply(region, args)

    def describe(self) -> str | None:
        """A few words for `explain`, unless its table of matmuls says it all."""
        return None

    def shared_shapes(self, region: Subgraph) -> list[tuple[int, ...]]:
        """The shapes of the narrow copies that XLA must know to be the same in both passes."""
        return []


class Match(NamedTuple):
    """A step in a plan.

    Attributes:
        indices: Those of the equations that it replaces. It runs in place of the last.
        step: The step.
        borrowed: Those of earlier ones that it computes for itself, such as a mask's. They run as
            written too, if anything else needs them.
    """

    indices: tuple[int, ...]
    step: Rewrite
    borrowed: tuple[int, ...] = ()


Plan: TypeAlias = tuple[Match, ...]
