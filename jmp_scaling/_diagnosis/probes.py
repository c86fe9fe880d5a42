"""Marking each matmul's operands, result and their gradients in a jaxpr."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jmp_scaling._autocast.rewrites import Rewrite, Subgraph
from jmp_scaling._base.tree import is_floating
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jax import calls, matmuls
from jmp_scaling._jax.markers import MATMUL_SCOPE, probe
from jmp_scaling._roles.matmul import Matmul


def numbered(site: Matmul, step: Rewrite | None) -> Rewrite | None:
    """A planner's `watch` that keeps each choice, and lets a fault be traced to its matmul."""
    number = site.identities[0].number
    return step if number is None else _Numbered(number, step)


def probed_in_float32(site: Matmul, step: Rewrite | None) -> Rewrite | None:
    """A planner's `watch` for the reference pass, which also marks each matmul's tensors."""
    number = site.identities[0].number
    return None if number is None else _Numbered(number, _Probed(number))


@dataclasses.dataclass(frozen=True)
class _Numbered(Rewrite):
    number: int
    step: Rewrite | None

    def apply(self, region: Subgraph, args: Sequence[Any]) -> Sequence[Any]:
        with jax.named_scope(f"{MATMUL_SCOPE}{self.number}]"):
            return self.step.apply(region, args) if self.step else calls.bind(region.eqn, args)


@dataclasses.dataclass(frozen=True)
class _Probed(Rewrite):
    number: int

    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        def marked(x: Any, role: str) -> Any:
            return probe(x, self.number, role) if is_floating(x) else x

        operands = [marked(args[0], "lhs"), marked(args[1], "rhs"), *args[2:]]
        return [marked(Exact().apply(region, operands)[0], "result")]


@dataclasses.dataclass(frozen=True)
class Exact(Rewrite):
    """A matmul as written, and in true float32 if its operands are float32."""

    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        if all(x.dtype == FLOAT32 for x in args[:2]):
            return [matmuls.bind_exactly(region.eqn, args)]
        return calls.bind(region.eqn, args)


def split_marks(names: Sequence[str]) -> tuple[int | None, list[str]]:
    """The number of the matmul that these scopes belong to, if any, and the other scopes."""
    numbers = [int(n[len(MATMUL_SCOPE) : -1]) for n in names if n.startswith(MATMUL_SCOPE)]
    return (numbers[-1] if numbers else None), [n for n in names if not n.startswith(MATMUL_SCOPE)]
