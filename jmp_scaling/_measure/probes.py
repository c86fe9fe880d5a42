"""Rewrites that label each matmul in a jaxpr, so that it can be found again after `jax.grad`.

A named scope that holds the matmul's number goes around its operations. In the reference pass, its
operands and result also go through `probe`, an identity primitive that labels their gradients too.
"""

from collections.abc import Sequence

import jax

from jmp_scaling._base.tree import is_floating
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jax import calls, matmuls
from jmp_scaling._jax.markers import MATMUL_SCOPE, probe
from jmp_scaling._rewrites.interface import Rewrite, Subgraph
from jmp_scaling._roles.matmul import Matmul


def numbered(matmul: Matmul, rewrite: Rewrite | None) -> Rewrite | None:
    """Returns the rewrite chosen for a matmul, inside a scope that holds the matmul's number."""
    number = matmul.identities[0].number
    return rewrite if number is None else _Numbered(number, rewrite)


def probed_in_float32(matmul: Matmul, rewrite: Rewrite | None) -> Rewrite | None:
    """Returns the reference pass's rewrite for a matmul: numbered, probed and in true float32."""
    number = matmul.identities[0].number
    return None if number is None else _Numbered(number, Exact(), probes=True)


class _Numbered(Rewrite):
    number: int
    inner: Rewrite | None
    probes: bool = False

    def apply(self, subgraph: Subgraph, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
        def labelled(x: jax.Array, tensor_name: str) -> jax.Array:
            return probe(x, self.number, tensor_name) if self.probes and is_floating(x) else x

        with jax.named_scope(f"{MATMUL_SCOPE}{self.number}]"):
            args = [labelled(args[0], "lhs"), labelled(args[1], "rhs"), *args[2:]]
            inner, eqn = self.inner, subgraph.eqn
            (result,) = inner.apply(subgraph, args) if inner else calls.bind(eqn, args)
            return [labelled(result, "result")]


class Exact(Rewrite):
    """Runs a matmul as written, and in true float32 (not TF32) if its operands are float32."""

    def apply(self, subgraph: Subgraph, args: Sequence[jax.Array]) -> list[jax.Array]:
        if all(x.dtype == FLOAT32 for x in args[:2]):
            return [matmuls.bind_exactly(subgraph.eqn, args)]
        return calls.bind(subgraph.eqn, args)


def split_matmul_number(scopes: Sequence[str]) -> tuple[int | None, list[str]]:
    """Returns the matmul number that `numbered` left in `scopes`, if any, and the other scopes."""
    numbers = [int(s[len(MATMUL_SCOPE) : -1]) for s in scopes if s.startswith(MATMUL_SCOPE)]
    return (numbers[-1] if numbers else None), [s for s in scopes if not s.startswith(MATMUL_SCOPE)]
