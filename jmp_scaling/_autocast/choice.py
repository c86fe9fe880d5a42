"""Choosing the precision of each matmul."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from jmp_scaling._autocast import jaxprs
from jmp_scaling._autocast.lowering import Fp8Matmul, HalfMatmul
from jmp_scaling._autocast.scopes import compute_policy
from jmp_scaling._autocast.sites import Identity, Site
from jmp_scaling._policy import Fp8Recipe, Policy, PolicyLike

Rules: TypeAlias = Mapping[str, PolicyLike] | Mapping[re.Pattern[str], PolicyLike]
_CASTABLE = (jnp.float32, jnp.float16, jnp.bfloat16)


class Choice(NamedTuple):
    """What becomes of a matmul.

    Attributes:
        action: Called with its equation and operands in its place. None leaves it as written.
        reason: Why, for `explain`.
        missed: Whether the policy wanted it narrower than it could be made.
    """

    action: Any
    reason: str
    missed: bool = False


@dataclasses.dataclass(frozen=True)
class Chooser:
    """A policy and its rules. Equal choosers share rewritten jaxprs."""

    policy: Policy
    rules: tuple[tuple[re.Pattern[str], Policy], ...]
    accumulates: bool = False  # Whether the gradients are added up over micro-batches.

    @classmethod
    def create(cls, policy: PolicyLike, rules: Rules | None) -> "Chooser":
        if rules is not None and not isinstance(rules, Mapping):
            raise TypeError(
                "rules must be a dict from regular expressions to policies, such as "
                f"{{'head': 'float32'}}, not {rules!r}."
            )
        compiled = [(_compile(text), compute_policy(spec)) for text, spec in (rules or {}).items()]
        return cls(compute_policy(policy), tuple(compiled))

    def __call__(self, site: Site) -> Choice:
        if site.place.scope.settled:
            return Choice(None, "settled by an inner autocast")
        policy, reason = self._policy_for(site)
        dtype = jnp.dtype(policy.compute_dtype)
        if dtype.itemsize >= 4:
            return Choice(None, reason)
        if obstacle := _obstacle(site):
            return Choice(None, obstacle, missed=True)
        if policy.fp8 is not None:
            obstacle = _fp8_obstacle(site, policy.fp8, by_default=reason == "policy")
            if not obstacle:
                scaling, backward = policy.fp8.scaling, site.place.backward
                return Choice(Fp8Matmul(scaling, backward, site.weights, self.accumulates), reason)
            reason = f"not FP8: {obstacle}"
        dtypes = [aval.dtype for aval in site.operands]
        if jnp.float32 not in dtypes:
            return Choice(None, "already 16-bit", missed=dtype not in dtypes)
        # An inner product is a sum, as in a norm's variance, and float16 would not hold it.
        return Choice(
            HalfMatmul(dtype, site.weights, wide_result=site.sizes[1] * site.sizes[3] == 1), reason
        )

    def _policy_for(self, site: Site) -> tuple[Policy, str]:
        if site.place.scope.policy is not None:
            return site.place.scope.policy, "precision_scope"
        return max(map(self._first_rule, site.identities), key=lambda found: _range(found[0]))

    def _first_rule(self, identity: Identity) -> tuple[Policy, str]:
        for pattern, policy in self.rules:
            if identity.matches(pattern):
                return policy, f"rule {pattern.pattern!r}"
        return self.policy, "policy"

    def check_rules(self, sites: Sequence[Site]) -> None:
        """Raises for a rule that matches nothing, which is most likely a misspelling."""
        if not self.rules:
            return
        names = list(dict.fromkeys(name for site in sites for name in site.names))
        for pattern, _ in self.rules:
            if not any(i.matches(pattern) for site in sites for i in site.identities):
                listing = "".join(f"\n  {name}" for name in names if name) or " none."
                raise ValueError(
                    f"The rule {pattern.pattern!r} matches no matmul or convolution. Correct it or "
                    f"remove it. The scopes and parameter paths here are:{listing}"
                )


def _range(policy: Policy) -> tuple[bool, int, int]:
    """Orders policies from the narrowest to the widest."""
    info = jnp.finfo(policy.compute_dtype)
    return policy.fp8 is None, info.bits, info.nexp


def _compile(pattern: Any) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"The rule {pattern!r} is not a regular expression ({error}). To match text as it "
            "stands, use re.escape."
        ) from None


def _obstacle(site: Site) -> str | None:
    """Why a matmul must stay as written under any policy, if it must."""
    for aval in (*site.operands, site.eqn.outvars[0].aval):
        if aval.dtype not in _CASTABLE:
            return f"works in {aval.dtype}"
    precision = site.eqn.params["precision"]
    for request in precision if type(precision) is tuple else (precision,):
        if request not in (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT):
            return f"asks for precision {getattr(request, 'name', request)}"
    if site.sizes[2] in (0, 1):
        return "contracts at most one element"
    if jaxprs.is_linear_algebra(site.eqn):
        return "part of a linear algebra routine"
    return None


def _fp8_obstacle(site: Site, recipe: Fp8Recipe, by_default: bool) -> str | None:
    if site.eqn.primitive.name != "dot_general":
        return "a convolution" if "conv" in site.eqn.primitive.name else "a ragged dot"
    if site.place.in_jvp_rule:
        return "inside a custom_jvp function"
    if site.place.in_backward_rule and not site.place.backward:
        return "written by hand in a backward rule"  # Either operand may be the gradient.
    specs = [v.aval.sharding.spec for v in (*site.eqn.invars, *site.eqn.outvars)]
    if any(spec.reduced or spec.unreduced for spec in specs):
        return "has a reduced or unreduced sharding"
    if not by_default:
        return None
    batch, *sizes = site.sizes
    if batch != 1:
        return "a batched product"
    if any(isinstance(size, int) and size < recipe.min_dim for size in sizes):
        return f"smaller than min_dim={recipe.min_dim}"
    if site.origins == (None, None) and not site.place.backward:
        return "neither operand is a weight"
    return None
