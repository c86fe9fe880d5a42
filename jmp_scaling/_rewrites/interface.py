"""The interface of a rewrite: a `find` function gives `Match`es, each with a `Rewrite` to run."""

import abc
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

from jax import Array

from jmp_scaling._base.by_value import ByValue
from jmp_scaling._graph.graph import Graph, Node, Value, graph_of
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import run, variables
from jmp_scaling._jax.target import is_probably_on_gpu
from jmp_scaling._jax.types import Atom, Eqn, Shape
from jmp_scaling._policy import Policy
from jmp_scaling._roles.analysis import Analysis
from jmp_scaling._roles.matmul import Matmul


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
    def of_equation(cls, eqn: Eqn) -> Self:
        return cls([eqn], eqn.invars, eqn.outvars)

    @classmethod
    def of_match(cls, graph: Graph, match: "Match", needed: Collection[Atom]) -> Self:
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


class Rewrite(ByValue, abc.ABC):
    """What runs in place of a subgraph.

    Every subclass becomes a frozen dataclass, which is compared by its settings alone. Equal jaxprs
    then get equal plans, so a jitted layer that is called forty times is rewritten once.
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
        """Returns a few words for `explain`, if the first line of its module says too little."""
        return None


class Match(NamedTuple):
    """A rewrite, and the equations that it replaces.

    Attributes:
        indices: Those of the equations. The rewrite runs in place of the last one listed, so
            nothing else may read a result of the others before that.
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


class Unsupported(Exception):
    """A subgraph cannot be rewritten. The message gives the reason, which `explain` shows."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `autocast` that rewrites read. `rewrites` names those that are on."""

    policy: Policy
    rewrites: frozenset[str]
    attention: str
    logits: str
    recompute: bool


@dataclasses.dataclass(frozen=True)
class Context:
    """What a pattern is given: one jaxpr, whose matmuls already have their precisions.

    Attributes:
        analysis: Its matmuls with their roles, and its calls.
        options: The options of `autocast`.
        chosen: The rewrite that was chosen for each matmul, or None, by its equation's index. For a
            matmul that the model casts itself, it is one that changes nothing.
        rewrites: What will run for the matmuls and the calls, likewise. For a matmul it differs
            from the chosen rewrite only under `diagnose`.
        saves_memory: Whether we decide what the jaxpr's backward pass keeps.
    """

    analysis: Analysis
    options: Settings
    chosen: Mapping[int, Rewrite | None]
    rewrites: Mapping[int, Rewrite]
    saves_memory: bool

    @property
    def graph(self) -> Graph:
        return graph_of(self.analysis.jaxpr)

    @property
    def on_gpu(self) -> bool:
        return is_probably_on_gpu(self.graph.mesh)

    @property
    def matmuls(self) -> dict[int, Matmul]:
        """The jaxpr's own matmuls by index, except those that an inner `autocast` has handled."""
        found = {i: x for i, x in self.analysis.found.items() if isinstance(x, Matmul)}
        return {i: x for i, x in found.items() if not x.location.in_inner_autocast}

    def is_on(self, name: str) -> bool:
        return name in self.options.rewrites

    def rewrites_of(self, indices: Iterable[int]) -> tuple[tuple[int, Rewrite], ...]:
        return tuple((i, self.rewrites[i]) for i in indices if i in self.rewrites)


class Declined(NamedTuple):
    """Code that a pattern recognizes and leaves as written, with the reason for `explain`."""

    node: Node
    reason: str
