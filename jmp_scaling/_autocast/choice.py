"""Choosing the precision of each matmul."""

from collections.abc import Sequence
from typing import NamedTuple

from jmp_scaling._autocast import delicate
from jmp_scaling._autocast.matmul_rewrites import HalfMatmul, LoweredMatmul, ScaledMatmul
from jmp_scaling._autocast.options import Options
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32, is_wide
from jmp_scaling._formats.recipe import Recipe, plain_recipe
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import matmuls, sources, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.traits import rough_size
from jmp_scaling._policy import recipe_of
from jmp_scaling._roles.matmul import Identity, Matmul

_LEAST_VOCABULARY = 1000


class Choice(NamedTuple):
    """What becomes of a matmul.

    Attributes:
        step: What runs in its place. None leaves it as written.
        reason: Why, for `explain`.
        missed: Whether the policy wanted it narrower than it could be made.
        why_wide: Why its result stays in float32 although its operands do not.
        cautious: Whether only a fear for its accuracy keeps it from the policy's recipe.
    """

    step: LoweredMatmul | None
    reason: str
    missed: bool = False
    why_wide: str | None = None
    cautious: bool = False


class Request(NamedTuple):
    """The recipe that a matmul is asked to follow, who asks, and whether that is the policy."""

    recipe: Recipe
    reason: str
    by_default: bool = False


class Groups(NamedTuple):
    """What only a whole function shows of its matmuls, which are given by their numbers.

    Attributes:
        small: Those that are too small a share of the work to pay.
        projections: Those on either side of an attention.
    """

    small: frozenset[int]
    projections: frozenset[int]


def choose(site: Matmul, options: Options, groups: Groups) -> Choice:
    """What becomes of a matmul."""
    if not options.enabled:
        return Choice(None, "disabled")
    if site.place.scope.settled:
        return Choice(None, "settled by an inner autocast")
    recipe, reason, by_default = request_for(site, options)
    if is_wide(recipe.result):
        return Choice(None, reason)
    if obstacle := _obstacle(site):
        return Choice(None, obstacle, missed=True)
    dtypes = [aval.dtype for aval in site.operands]
    if by_default and FLOAT32 in dtypes and all(i.number in groups.small for i in site.identities):
        return Choice(None, f"under {delicate.SMALL_SHARE:.0%} of the work")
    fear = None
    if recipe.is_scaled:
        obstacle = _scaling_obstacle(site, recipe)
        if by_default and not obstacle:
            obstacle = _why_no_gain(site, recipe) or (fear := _why_sensitive(site, recipe, groups))
        if not obstacle:
            known = recipe, site.weights, site.place.backward
            wide_gradients = delicate.wide_gradients(site, recipe.result)
            return Choice(ScaledMatmul(*known, options.accumulates, wide_gradients), reason)
        reason = f"not {'FP8' if recipe.is_fp8 else recipe.name}: {obstacle}"
        recipe = plain_recipe(recipe.result)
    if FLOAT32 not in dtypes:
        reason = reason if fear else "already 16-bit"
        return Choice(None, reason, missed=recipe.result not in dtypes, cautious=fear is not None)
    why_wide = delicate.why_wide_result(site)
    wide = why_wide is not None, delicate.wide_gradients(site, recipe.result)
    step = HalfMatmul(recipe, site.weights, *wide, site.place.in_jvp_rule, site.quantized_weights)
    return Choice(step, reason, why_wide=why_wide, cautious=fear is not None)


def request_for(site: Matmul, options: Options) -> Request:
    if site.place.scope.policy is not None:
        return Request(recipe_of(site.place.scope.policy), "precision_scope")
    requests = (_first_rule(identity, options) for identity in site.identities)
    return max(requests, key=lambda request: request.recipe.width)


def _first_rule(identity: Identity, options: Options) -> Request:
    for pattern, policy in options.rules:
        if identity.matches(pattern):
            return Request(recipe_of(policy), f"rule {pattern.pattern!r}")
    return Request(recipe_of(options.policy), "policy", by_default=True)


def check_rules(sites: Sequence[Matmul], options: Options) -> None:
    """Raises for a rule that matches nothing, which is most likely a misspelling."""
    for pattern, _ in options.rules:
        if not any(i.matches(pattern) for site in sites for i in site.identities):
            names = dict.fromkeys(name for site in sites for name in site.names)
            listing = "".join(f"\n  {name}" for name in names if name) or " none."
            raise ValueError(
                f"The rule {pattern.pattern!r} matches no matmul or convolution. Correct it, "
                f"remove it, or pass strict_rules=False. The scopes and parameter paths here "
                f"are:{listing}"
            )


def _obstacle(site: Matmul) -> str | None:
    """Why a matmul must stay as written under any policy, if it must."""
    for aval in (*site.operands, site.eqn.outvars[0].aval):
        if aval.dtype not in (FLOAT32, FLOAT16, BFLOAT16):
            return f"works in {aval.dtype}"
    if precision := matmuls.requested_precision(site.eqn):
        return f"asks for precision {precision}"
    if site.sizes.contracted in (0, 1):
        return "contracts at most one element"
    if sources.is_linear_algebra(site.eqn):
        return "part of a linear algebra routine"
    return None


def _scaling_obstacle(site: Matmul, recipe: Recipe) -> str | None:
    """Why a matmul cannot follow a recipe with scales, if it cannot."""
    if op(site.eqn) == Op.CONVOLUTION:
        return "a convolution"
    if op(site.eqn) == Op.RAGGED_DOT and not recipe.is_fp8:
        return "a ragged dot"  # A block would span two experts' tokens.
    if op(site.eqn) == Op.RAGGED_DOT and not matmuls.is_by_experts(site.eqn):
        return "a ragged dot that is not of a matrix by a stack of them"
    if not recipe.is_fp8 and 1 in (site.sizes.rows, site.sizes.columns):
        return "an operand is a vector"  # A backward product would have nothing to put in blocks.
    if site.place.in_jvp_rule:
        return "inside a custom_jvp function"
    if site.place.in_backward_rule and not site.place.backward:
        return "written by hand in a backward rule"  # Either operand may be the gradient.
    if traits.has_partial_sums(site.eqn):
        return "has a reduced or unreduced sharding"
    return None


def _why_no_gain(site: Matmul, recipe: Recipe) -> str | None:
    """Why a recipe with scales would not make a matmul faster. A rule can still ask for one."""
    batch, *sizes = site.sizes
    if batch != 1:
        return "a batched product"
    if any(isinstance(size, int) and size < recipe.min_dim for size in sizes):
        return f"smaller than min_dim={recipe.min_dim}"
    if not site.has_weight and not site.place.backward:
        return "neither operand is a weight"
    return None


def _why_sensitive(site: Matmul, recipe: Recipe, groups: Groups) -> str | None:
    """Why a matmul would suffer from a recipe with scales. A rule can still ask for one."""
    if Use.ORDERING in site.uses:  # Rounding would send tokens to other experts.
        return "a router" if Use.MATMUL in site.uses else "a vocabulary head"
    outputs = rough_size([site.sizes.rows if site.weights == (0,) else site.sizes.columns])
    is_wide_layer = outputs >= _LEAST_VOCABULARY and outputs > 4 * rough_size(
        [site.sizes.contracted]
    )
    if Use.MATMUL not in site.uses and (Use.EXPONENTIAL in site.uses or is_wide_layer):
        return "a vocabulary head"
    if recipe.spares_attention and any(i.number in groups.projections for i in site.likeliest):
        return "an attention's projection"
    return None


def unfollowed(choices: Sequence[tuple[Matmul, Choice]], options: Options) -> dict[str, str]:
    """The rules and scopes that ask for 8 bits or fewer and get them for no matmul, and why."""
    reasons: dict[str, list[str | None]] = {}
    for site, choice in choices:
        recipe, who, by_default = request_for(site, options)
        if recipe.is_scaled and not by_default and not site.place.scope.settled:
            is_followed = choice.step and choice.step.recipe == recipe
            reasons.setdefault(who, []).append(None if is_followed else choice.reason)
    return {who: "; ".join(sorted(set(map(str, why)))) for who, why in reasons.items() if all(why)}
