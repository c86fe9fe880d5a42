"""The interface of a pattern: a function that finds subgraphs and gives each a rewrite."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jmp_scaling._autocast.rewrites import Match, Rewrite
from jmp_scaling._graph.graph import Graph, Node, graph_of
from jmp_scaling._jax.target import is_probably_on_gpu
from jmp_scaling._roles.analysis import Analysis
from jmp_scaling._roles.matmul import Matmul

if TYPE_CHECKING:  # The options import the registry, which imports the patterns.
    from jmp_scaling._autocast.options import Options


@dataclasses.dataclass(frozen=True)
class Context:
    """What a pattern is given: one jaxpr, whose matmuls already have their precisions.

    Attributes:
        analysis: Its matmuls with their roles, and its calls.
        options: The options of `autocast`.
        chosen: The rewrite that was chosen for each matmul, or None, by its equation's index.
        rewrites: What will run for the matmuls and the calls, likewise. For a matmul it differs
            from the chosen rewrite only under `diagnose`.
        saves_memory: Whether we decide what the jaxpr's backward pass keeps.
    """

    analysis: Analysis
    options: "Options"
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


# No result of a match may be read before the match's last equation.
Pattern: TypeAlias = Callable[[Context], Iterable[Match | Declined]]
