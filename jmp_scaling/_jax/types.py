"""Type annotations for jaxprs and their parts.

JAX annotates every variable's type as an `AbstractValue`, which has no shape and no dtype. These
protocols describe the same objects as this package sees them, with a `ShapedArray` for each.
"""

from collections.abc import Callable, Sequence, Set
from typing import Any, Protocol, TypeAlias

import jax
from jax.core import ShapedArray
from jax.extend import core, source_info_util

# A jaxpr with or without the values of its constants. `versions.opened` gives its equations.
Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Shape: TypeAlias = tuple[int, ...]  # Under `jax.export`, a size may be a symbolic dimension.
Params: TypeAlias = dict[str, Any]  # A primitive's parameters.
FlatFunction: TypeAlias = Callable[..., Sequence[jax.Array]]  # From arrays to a list of arrays.


class Atom(Protocol):
    """A variable or a literal."""

    @property
    def aval(self) -> ShapedArray: ...


class Eqn(Protocol):
    """A `core.JaxprEqn`."""

    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    primitive: core.Primitive
    params: Params
    effects: Set[core.Effect]
    source_info: source_info_util.SourceInfo
    ctx: Any  # JAX does not export its type.

    def replace(self, **fields: object) -> "Eqn": ...


class OpenJaxpr(Protocol):
    """A `core.Jaxpr`."""

    constvars: Sequence[Atom]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    eqns: Sequence[Eqn]
    debug_info: core.DebugInfo

    def replace(self, *, eqns: Sequence[Eqn]) -> core.Jaxpr: ...
