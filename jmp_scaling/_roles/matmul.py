"""All that is known of one matmul or convolution in a traced function."""

import dataclasses
import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.sharding import AbstractMesh

from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import matmuls, sources
from jmp_scaling._jax.markers import AUTOCAST_SCOPE, POLICY_SCOPE
from jmp_scaling._jax.names import RECOMPUTED_SCOPE
from jmp_scaling._jax.types import Eqn
from jmp_scaling._policy import Policy, get_policy
from jmp_scaling._roles.provenance import Provenance
from jmp_scaling._roles.role import Role


class Original(NamedTuple):
    """What decides the precision of a matmul in a `custom_vjp` function, besides its role.

    A reversible layer computes the function again in its backward rule, and needs the same bits.

    Attributes:
        form: Its source line, parameters and shapes, by which a repetition is recognized.
        weights: The operands that may be its weight.
        uses: Those of all the function's matmuls of that form, which a rule cannot tell apart.
    """

    form: Hashable
    weights: tuple[int, ...]
    uses: Use


class Identity(NamedTuple):
    """What identifies a forward matmul, to a user's rules and to a custom derivative rule.

    Attributes:
        names: Its parameters' paths and its scope.
        number: Its index among the function's matmuls. None if it exists only in a derivative rule.
        sizes: The set of its dimensions, which its two backward matmuls share.
        original: In a `custom_vjp` function, what a rule that repeats the matmul must copy.
    """

    names: tuple[str, ...]
    number: int | None
    sizes: frozenset[int]
    role: Role
    original: Original | None = None

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return pattern.pattern == f"#{self.number}" or any(map(pattern.search, self.names))


class Location(NamedTuple):
    """The scopes, loops and calls around an operation.

    Attributes:
        scopes: The user's named scopes, outermost first.
        policy: The policy of the innermost `precision_scope`.
        in_inner_autocast: Whether another `autocast` has already chosen its precision.
        repeats: The product of the lengths of the scans around it.
        in_while_loop: Whether it may be repeated more often than that.
        transposed: Whether JAX made it, or a call around it, for a backward pass.
        is_differentiated: False in a while loop and in a function with a custom derivative rule.
        in_jvp_rule: Whether it is in a `custom_jvp` function or its rule, which JAX may transpose.
        in_custom_vjp: Whether it is in a `custom_vjp` function or one of its rules.
        in_backward_rule: Whether it is in the backward rule of a `custom_vjp` function.
        primal_matmuls: In a derivative rule, the matmuls of the function that has the rule.
    """

    scopes: tuple[str, ...] = ()
    policy: Policy | None = None
    in_inner_autocast: bool = False
    repeats: int = 1
    in_while_loop: bool = False
    transposed: bool = False
    is_differentiated: bool = True
    in_jvp_rule: bool = False
    in_custom_vjp: bool = False
    in_backward_rule: bool = False
    primal_matmuls: tuple[Identity, ...] | None = None

    def enter(self, eqn: Eqn) -> "Location":
        """Returns the location of an equation in a jaxpr that is at this location."""
        new = self._replace(transposed=self.transposed or sources.is_transposed(eqn))
        for name in sources.scope_names(eqn):
            if name == AUTOCAST_SCOPE:
                new = new._replace(in_inner_autocast=True)
            elif name.startswith(POLICY_SCOPE):
                new = new._replace(policy=get_policy(name[len(POLICY_SCOPE) : -1]))
            else:
                new = new._replace(scopes=(*new.scopes, name))
        return new

    @property
    def backward(self) -> bool:
        """Whether it computes gradients. A checkpoint's recomputation does not."""
        return self.transposed and RECOMPUTED_SCOPE not in self.scopes


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A dot, a ragged dot or a convolution.

    Attributes:
        eqn: Its equation.
        number: Its index among the matmuls of the function or the derivative rule.
        location: What surrounds it.
        role: What it computes.
        provenance: Where its two operands come from.
        weights: The operands that may be its weight: one, both if in doubt, or none.
        uses: What its result is used for.
        has_experts: Whether it is a batched dot by a stack of weights, or a gradient of one.
        form: As in `Original`. None outside a `custom_vjp` function.
        is_inner_gradient: Whether it is in a backward pass that a scalar loss is computed from.
    """

    eqn: Eqn
    number: int
    location: Location
    role: Role
    provenance: tuple[Provenance, ...]
    weights: tuple[int, ...]
    uses: Use
    has_experts: bool = False
    form: Hashable = None
    is_inner_gradient: bool = False

    @property
    def operands(self) -> list[ShapedArray]:
        return [v.aval for v in self.eqn.invars[:2]]

    @property
    def mesh(self) -> AbstractMesh:
        return self.eqn.outvars[0].aval.sharding.mesh

    @property
    def sizes(self) -> matmuls.Sizes:
        return matmuls.sizes(self.eqn)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes) * self.location.repeats

    @property
    def written_dtype(self) -> np.dtype:
        """The dtype of the wider operand, before any rewriting."""
        return max((aval.dtype for aval in self.operands), key=lambda dtype: dtype.itemsize)

    @property
    def quantized_weights(self) -> tuple[int, ...]:
        """The weight operands that are expanded from arrays of 8 bits or fewer."""
        inputs = [operand.copy_of for operand in self.provenance]
        return tuple(i for i in self.weights if any(x.is_quantized for x in inputs[i]))

    @property
    def paths(self) -> list[str]:
        """The paths of the inputs that its operands are copies of, with the weight's first."""
        inputs = [(i, x) for i in (1, 0) for x in self.provenance[i].copy_of if x.path]
        # In doubt, a leaf of an early pytree argument makes the most useful name.
        inputs.sort(key=lambda pair: math.inf if pair[1].is_whole_argument else pair[1].number)
        inputs.sort(key=lambda pair: pair[0] not in self.weights)
        return list(dict.fromkeys(x.path for _, x in inputs))

    @property
    def scope_name(self) -> str:
        return "/".join(self.location.scopes)

    @property
    def names(self) -> list[str]:
        """The strings that a user's rules are searched in."""
        inputs = (x for operand in self.provenance for x in operand.copy_of)
        leaves = (x.leaf_path for x in inputs if x.leaf_path != x.path)
        return [*self.paths, self.scope_name, *leaves]

    @property
    def identities(self) -> list[Identity]:
        """Its identity. In a derivative rule, one for each forward matmul that it may belong to."""
        original = Original(self.form, self.weights, self.uses) if self.form else None
        own = Identity(tuple(self.names), self.number, frozenset(self.sizes), self.role, original)
        if (primals := self.location.primal_matmuls) is None:
            return [own]
        # The inputs of a backward rule have no paths, so its matmuls take the function's names.
        inherits = self.location.in_backward_rule
        found = [x._replace(names=own.names + (x.names if inherits else ())) for x in primals]
        return found or [own._replace(number=None)]


def has_experts(matmul: Matmul, earlier: Sequence[Matmul]) -> bool:
    """Whether a matmul is a batched dot by a stack of weights, or a gradient of an earlier one.

    In `einsum("ecd,edf->ecf", tokens, up)`, each expert multiplies its tokens by its own weight.
    """
    if not matmuls.has_batch_axes(matmul.eqn):
        return False
    if matmul.location.backward:
        sizes = sorted(map(str, matmul.sizes))
        forward = (x for x in earlier if not x.location.backward)
        if alike := [x for x in forward if sorted(map(str, x.sizes)) == sizes]:
            return all(x.has_experts for x in alike)
    (summed, _), (batch, _) = matmuls.dimension_numbers(matmul.eqn)
    if any(aval.ndim == len(summed) + len(batch) for aval in matmul.operands):
        return False  # A weight that is gathered for each token multiplies only a vector.
    if not matmul.weights or matmul.role.is_attention:
        return False
    if len(matmul.weights) == 2:  # Both are inputs, as in linear attention's `q @ (k.T @ v)`.
        return Use.NO_WEIGHT not in matmul.uses
    # If the parameters are known, another argument is data, such as a graph for each example.
    weight, other = (matmul.provenance[i] for i in (matmul.weights[0], 1 - matmul.weights[0]))
    is_argument = any(x.path for x in weight.inputs)
    return bool(weight.parameters) or not (other.parameters and is_argument)
