"""Describing one matmul or convolution."""

import dataclasses
import math
import re
from typing import Any, TypeAlias

from jmp_scaling._autocast.jaxprs import Eqn
from jmp_scaling._autocast.scopes import Scope

# The paths of the inputs that a value is a rearranged or rescaled copy of. Empty for a constant,
# and None for an activation.
Origin: TypeAlias = tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Site:
    """A matmul or a convolution in a traced function.

    Attributes:
        eqn: Its equation.
        scope: Where it stands.
        origins: Where its two operands come from.
        numbers: Its place among the function's matmuls, from 0. In a derivative rule, those of the
            matmuls in the function that the rule belongs to.
        repeats: The product of the lengths of the scans around it.
        in_jvp_rule: Whether it belongs to a `custom_jvp` function, and so may be transposed.
    """

    eqn: Eqn
    scope: Scope
    origins: tuple[Origin, ...]
    numbers: tuple[int, ...]
    repeats: int
    in_jvp_rule: bool

    @property
    def operands(self) -> list[Any]:
        return [v.aval for v in self.eqn.invars[:2]]

    @property
    def scope_name(self) -> str:
        return "/".join(self.scope.names)

    @property
    def paths(self) -> list[str]:
        """The paths that feed it. The right operand's come first, as it is usually the weight."""
        return [path for origin in reversed(self.origins) for path in origin or ()]

    @property
    def names(self) -> list[str]:
        """What rules are searched in."""
        return [*self.paths, self.scope_name]

    def matches(self, pattern: re.Pattern[str]) -> bool:
        """Whether a rule is found in one of its names, or spells its number as `#3`."""
        numbered = (pattern.pattern == f"#{number}" for number in self.numbers)
        return any(map(pattern.search, self.names)) or any(numbered)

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
        return 2 * math.prod(self.sizes) * self.repeats


def _without(shape: tuple[Any, ...], axes: list[int]) -> Any:
    return math.prod(size for axis, size in enumerate(shape) if axis not in axes)
