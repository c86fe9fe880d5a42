"""Describing one matmul or convolution."""

import dataclasses
import math
import re
from typing import Any, NamedTuple, TypeAlias

from jmp_scaling._autocast.scopes import Scope
from jmp_scaling._autocast.tracing import ModelPath, QuantizedPath
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import matmuls, sources
from jmp_scaling._jax.names import RECOMPUTED_SCOPE
from jmp_scaling._jax.types import Eqn

# The paths of the inputs that a value is a rearranged or rescaled copy of. Empty for a constant,
# and None for an activation.
Origin: TypeAlias = tuple[str, ...] | None


class Identity(NamedTuple):
    """What a matmul can be known by. Its backward products have the same set of sizes."""

    names: tuple[str, ...]
    number: int | None
    sizes: frozenset[Any]

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return pattern.pattern == f"#{self.number}" or any(map(pattern.search, self.names))


class Enclosure(NamedTuple):
    """What surrounds an operation.

    Attributes:
        scope: Its named scopes.
        repeats: The product of the lengths of the scans around it.
        transposed: Whether JAX made it, or a call around it, in a backward pass.
        in_jvp_rule: Whether it belongs to a `custom_jvp` function, and so may yet be transposed.
        is_differentiated: Whether a backward pass can go through it: not in a custom rule's
            function, nor in a while loop.
        in_backward_rule: Whether it belongs to the backward rule of a `custom_vjp` function.
        owner_matmuls: In a derivative rule, the matmuls of the function that the rule belongs to.
    """

    scope: Scope = Scope()
    repeats: int = 1
    transposed: bool = False
    in_jvp_rule: bool = False
    is_differentiated: bool = True
    in_backward_rule: bool = False
    owner_matmuls: tuple[Identity, ...] | None = None

    def enter(self, eqn: Eqn) -> "Enclosure":
        return self._replace(
            scope=self.scope.enter(sources.scope_names(eqn)),
            transposed=self.transposed or sources.is_transposed(eqn),
        )

    @property
    def backward(self) -> bool:
        """Whether this is a backward pass proper, and not a checkpoint's second forward one."""
        return self.transposed and RECOMPUTED_SCOPE not in self.scope.names


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A matmul or a convolution in a traced function.

    Attributes:
        eqn: Its equation.
        place: Where it stands.
        origins: Where its two operands come from.
        number: Its place among the matmuls of the function or the derivative rule, from 0.
        uses: What becomes of its result.
        averages: Whether an operand holds a softmax's weights, as in attention's second product.
    """

    eqn: Eqn
    place: Enclosure
    origins: tuple[Origin, ...]
    number: int
    uses: Use
    averages: bool

    @property
    def operands(self) -> list[Any]:
        return [v.aval for v in self.eqn.invars[:2]]

    @property
    def written_dtype(self) -> Any:
        """That of the wider operand."""
        return max((aval.dtype for aval in self.operands), key=lambda dtype: dtype.itemsize)

    @property
    def scope_name(self) -> str:
        return "/".join(self.place.scope.names)

    @property
    def paths(self) -> list[str]:
        """The paths that feed it, with the likeliest weight first."""
        paths = [path for origin in reversed(self.origins) for path in origin or ()]
        return sorted(paths, key=lambda path: not isinstance(path, ModelPath))

    @property
    def weights(self) -> tuple[int, ...]:
        """The positions of the operands that come from the function's first argument."""
        return self._fed_by(ModelPath)

    @property
    def quantized_weights(self) -> tuple[int, ...]:
        return self._fed_by(QuantizedPath)

    def _fed_by(self, kind: type) -> tuple[int, ...]:
        origins = enumerate(self.origins)
        return tuple(i for i, paths in origins if any(isinstance(p, kind) for p in paths or ()))

    @property
    def has_weight(self) -> bool:
        """Whether an operand is an input or a constant, and the other is not that same input."""
        lhs, rhs = self.origins
        return lhs != rhs or lhs == ()

    @property
    def names(self) -> list[str]:
        """What rules are searched in."""
        return [*self.paths, self.scope_name]

    @property
    def identities(self) -> list[Identity]:
        """Its own, or in a derivative rule one for each matmul that it may stand for."""
        names, others = tuple(self.names), self.place.owner_matmuls
        if others is None:
            return [Identity(names, self.number, frozenset(self.sizes))]
        # A backward rule's inputs have no paths, so there it borrows the function's.
        borrows = self.place.in_backward_rule
        found = [o._replace(names=names + o.names if borrows else names) for o in others]
        return found or [Identity(names, None, frozenset(self.sizes))]

    @property
    def likeliest(self) -> list[Identity]:
        """Those of the matmuls that it may stand for which have its weight and sizes, if any do."""
        found = list(self.place.owner_matmuls or self.identities)
        found = [i for i in found if self.paths and self.paths[0] in i.names] or found
        return [i for i in found if i.sizes == frozenset(self.sizes)] or found

    @property
    def sizes(self) -> matmuls.Sizes:
        return matmuls.sizes(self.eqn)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes) * self.place.repeats
