"""Marking each matmul's operands, result and their gradients in a jaxpr."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._autocast import jaxprs
from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.jaxprs import Eqn
from jmp_scaling._autocast.sites import Site
from jmp_scaling._base.tree import is_floating

_SCOPE = "matmul["

probe_p = core.Primitive("probe")  # The identity, with a matmul's `number` and a `role`.
probe_p.def_impl(lambda x, **_: x)
probe_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(probe_p, lambda _, x, **params: [x])
batching.defvectorized(probe_p)
ad.defjvp(
    probe_p,
    lambda t, x, number, role: probe_p.bind(t, number=number, role=role.split("_")[0] + "_tangent"),
)
ad.primitive_transposes[probe_p] = lambda ct, x, number, role: [
    ct
    if isinstance(ct, ad.Zero)
    else probe_p.bind(ct, number=number, role=role.split("_")[0] + "_grad")
]


@dataclasses.dataclass(frozen=True)
class _Marked:
    """A matmul's action under a scope that gives its number, with probes if it is as written."""

    number: int
    action: Any
    exact: bool  # Whether this is the reference pass, in true float32.

    def __call__(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        def probe(x: Any, role: str) -> Any:
            return probe_p.bind(x, number=self.number, role=role) if is_floating(x) else x

        with jax.named_scope(f"{_SCOPE}{self.number}]"):
            if self.action is not None:
                return self.action(eqn, args)
            operands = [probe(args[0], "lhs"), probe(args[1], "rhs"), *args[2:]]
            params = dict(eqn.params)
            if self.exact and all(x.dtype == jnp.float32 for x in operands[:2]):
                # By default a GPU multiplies float32 in TF32, and a TPU in bfloat16.
                params["precision"] = (lax.Precision.HIGHEST,) * 2
            (result,) = jaxprs.bind(eqn, operands, params)
            return [probe(result, "result")]


@dataclasses.dataclass(frozen=True)
class Marking:
    """Chooses as `choose` does, or leaves all as written if that is None, and marks each matmul."""

    choose: Callable[[Site], Choice] | None

    def __call__(self, site: Site) -> Choice:
        choice = self.choose(site) if self.choose else Choice(None, "")
        number = site.identities[0].number
        if number is None:
            return choice
        return choice._replace(action=_Marked(number, choice.action, exact=self.choose is None))


def split_marks(names: Sequence[str]) -> tuple[int | None, list[str]]:
    """The number of the matmul that these scopes belong to, if any, and the other scopes."""
    numbers = [int(name[len(_SCOPE) : -1]) for name in names if name.startswith(_SCOPE)]
    return (numbers[-1] if numbers else None), [n for n in names if not n.startswith(_SCOPE)]
