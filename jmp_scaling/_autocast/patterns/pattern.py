"""What a pattern is given, and what it must give back."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.rewrites import Match, Rewrite
from jmp_scaling._graph.graph import Graph, graph_of
from jmp_scaling._roles.analysis import Analysis
from jmp_scaling._roles.matmul import Matmul


@dataclasses.dataclass(frozen=True)
class Context:
    """One jaxpr whose matmuls have been chosen.

    Attributes:
        survey: What it holds.
        options: Those of `autocast`.
        chosen: Each matmul's chosen step or None, by the index of its equation.
        steps: The steps that will run for its matmuls and calls, likewise.
        saves_memory: Whether we decide what its backward pass keeps.
    """

    survey: Analysis
    options: Options
    chosen: Mapping[int, Rewrite | None]
    steps: Mapping[int, Rewrite]
    saves_memory: bool

    @property
    def graph(self) -> Graph:
        return graph_of(self.survey.jaxpr)

    @property
    def sites(self) -> dict[int, Matmul]:
        """Its own matmuls, but for those that an inner autocast has settled."""
        found = self.survey.found.items()
        return {i: x for i, x in found if isinstance(x, Matmul) and not x.place.scope.settled}

    def steps_of(self, indices: Iterable[int]) -> tuple[tuple[int, Rewrite], ...]:
        return tuple((index, self.steps[index]) for index in indices if index in self.steps)


# Finds regions and gives a step for each. No result of a region may be read before its last
# equation.
Pattern: TypeAlias = Callable[[Context], Iterable[Match]]
