"""Describing one matmul or convolution."""

import dataclasses
import math
import re
from typing import Any, NamedTuple, TypeAlias

from jmp_scaling._autocast import jaxprs
from jmp_scaling._autocast.jaxprs import Eqn
from jmp_scaling._autocast.scopes import Scope
from jmp_scaling._autocast.tracing import ModelPath

# The paths of the inputs that a value is a rearranged or rescaled copy of. Empty for a constant,
# and None for an activation.
Origin: TypeAlias = tuple[str, ...] | None


class Identity(NamedTuple):
    """What a rule can know a matmul by."""

    names: tuple[str, ...]
    number: int | None

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return pattern.pattern == f"#{self.number}" or any(map(pattern.search, self.names))


class Place(NamedTuple):
    """What surrounds an operation.

    Attributes:
        scope: Its named scopes.
        repeats: The product of the lengths of the scans around it.
        transposed: Whether JAX made it, or a call around it, in a backward pass.
        in_jvp_rule: Whether it belongs to a `custom_jvp` function, and so may yet be transposed.
        in_backward_rule: Whether it belongs to the backward rule of a `custom_vjp` function.
        stands_for: In a derivative rule, the matmuls of the function that the rule belongs to.
    """

    scope: Scope = Scope()
    repeats: int = 1
    transposed: bool = False
    in_jvp_rule: bool = False
    in_backward_rule: bool = False
    stands_for: tuple[Identity, ...] | None = None

    def enter(self, eqn: Eqn) -> "Place":
        return self._replace(
            scope=self.scope.enter(jaxprs.scope_names(eqn)),
            transposed=self.transposed or jaxprs.is_transposed(eqn),
        )

    @property
    def backward(self) -> bool:
        """Whether this is a backward pass proper, and not a checkpoint's second forward one."""
        return self.transposed and "rematted_computation" not in self.scope.names


@dataclasses.dataclass(frozen=True)
class Site:
    """A matmul or a convolution in a traced function.

    Attributes:
        eqn: Its equation.
        place: Where it stands.
        origins: Where its two operands come from.
        number: Its place among the matmuls of the function or the derivative rule, from 0.
    """

    eqn: Eqn
    place: Place
    origins: tuple[Origin, ...]
    number: int

    @property
    def operands(self) -> list[Any]:
        return [v.aval for v in self.eqn.invars[:2]]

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
        origins = enumerate(self.origins)
        return tuple(
            i for i, paths in origins if any(isinstance(p, ModelPath) for p in paths or ())
        )

    @property
    def names(self) -> list[str]:
        """What rules are searched in."""
        return [*self.paths, self.scope_name]

    @property
    def identities(self) -> list[Identity]:
        """Its own, or in a derivative rule one for each matmul that it may stand for."""
        names, others = tuple(self.names), self.place.stands_for
        if others is None:
            return [Identity(names, self.number)]
        # A backward rule's inputs have no paths, so there it borrows the function's.
        borrows = self.place.in_backward_rule
        return [Identity(names + o.names * borrows, o.number) for o in others] or [
            Identity(names, None)
        ]

    @property
    def sizes(self) -> tuple[Any, Any, Any, Any]:
        """It as a batched matrix product: the batch, rows, contracted elements and columns."""
        (lhs, rhs), params = (aval.shape for aval in self.operands), self.eqn.params
        if self.eqn.primitive.name == "conv_general_dilated":
            layout, out = params["dimension_numbers"], self.eqn.outvars[0].aval.shape
            features = layout.rhs_spec[0]
            return 1, _without(out, [layout.out_spec[1]]), _without(rhs, [features]), rhs[features]
        ragged = params.get("ragged_dot_dimension_numbers")
        layout = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = layout
        groups = ragged.rhs_group_dimensions if ragged else ()
        return (
            math.prod(lhs[i] for i in lhs_batch),
            _without(lhs, [*lhs_sum, *lhs_batch]),
            math.prod(lhs[i] for i in lhs_sum),
            _without(rhs, [*rhs_sum, *rhs_batch, *groups]),
        )

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes) * self.place.repeats


def _without(shape: tuple[Any, ...], axes: list[int]) -> Any:
    return math.prod(size for axis, size in enumerate(shape) if axis not in axes)
