"""Choosing the precision of each matmul, from its role, the policy and the user's rules."""

from collections.abc import Collection
from typing import NamedTuple

from jmp_scaling._autocast import delicate
from jmp_scaling._autocast.options import Options
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32, is_wide
from jmp_scaling._formats.recipe import Recipe, plain_recipe
from jmp_scaling._jax import matmuls, sources, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.target import is_probably_on_gpu
from jmp_scaling._policy import recipe_of
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul, HalfMatmul, ScaledMatmul
from jmp_scaling._rewrites.matmuls.fused_quantization import in_gpu_form
from jmp_scaling._roles.matmul import Identity, Matmul
from jmp_scaling._roles.provenance import Kind
from jmp_scaling._roles.role import Role


class Choice(NamedTuple):
    """The decision for one matmul.

    Attributes:
        rewrite: What runs in its place. None leaves it as written.
        reason: Why, for `explain`.
        impossible: Whether the policy asked for fewer bits than the matmul can have.
        why_wide: Why its result stays in float32 although its operands are narrower.
        already_cast: If the model casts it to 16 bits itself, the rewrite that is equal to it.
        cautious: Whether only an accuracy heuristic kept it out of the policy's format.
    """

    rewrite: DowncastMatmul | None
    reason: str
    impossible: bool = False
    why_wide: str | None = None
    already_cast: HalfMatmul | None = None
    cautious: bool = False


class Request(NamedTuple):
    """The recipe that is asked for, who asks for it, and whether that is only the policy."""

    recipe: Recipe
    source: str
    by_default: bool = False


def choose(matmul: Matmul, options: Options, small: Collection[int]) -> Choice:
    """Decides a matmul's precision. `small` numbers the matmuls not worth downcasting."""
    if not options.enabled:
        return Choice(None, "disabled")
    if matmul.location.in_inner_autocast:
        return Choice(None, "chosen by an inner autocast")
    recipe, reason, by_default = request_for(matmul, options)
    if is_wide(recipe.result):
        return Choice(None, reason)
    if why := _why_never_lowered(matmul):
        return Choice(None, why, impossible=True)
    is_float32 = FLOAT32 in [aval.dtype for aval in matmul.operands]
    if by_default and is_float32 and (why := delicate.why_as_written(matmul, small)):
        return Choice(None, why)
    if by_default and recipe.result == FLOAT16 and matmul.is_inner_gradient:
        # No loss scale reaches it, so its cotangents may be far below float16's range.
        recipe, reason = plain_recipe(BFLOAT16), "not float16: a gradient inside the loss"
    if not recipe.is_scaled:
        return _in_16_bits(matmul, recipe, reason)
    why, caution = _why_not_scalable(matmul, recipe), None
    if by_default and not why:
        why = _why_no_gain(matmul, recipe) or (caution := _why_sensitive(matmul, recipe))
    if why:
        reason = f"not {'FP8' if recipe.is_fp8 else recipe.name}: {why}"
        return _in_16_bits(matmul, plain_recipe(recipe.result), reason, caution is not None)
    known = recipe, matmul.weights, delicate.wide_gradients(matmul, recipe.result)
    activations = (i for i in (0, 1) if i not in matmul.weights)
    computed = tuple(i for i in activations if matmul.provenance[i].kind != Kind.COPY)
    rewrite = ScaledMatmul(*known, matmul.location.backward, options.accumulates, computed)
    if "fused_quantization" in options.rewrites and is_probably_on_gpu(matmul.mesh):
        rewrite = in_gpu_form(rewrite)
    return Choice(rewrite, reason)


def _in_16_bits(matmul: Matmul, recipe: Recipe, reason: str, cautious: bool = False) -> Choice:
    dtypes = [aval.dtype for aval in matmul.operands]
    if FLOAT32 not in dtypes:
        reason = reason if cautious else "already 16-bit"
        own = None
        if dtypes[0] == dtypes[1]:
            is_wide_result = matmul.eqn.outvars[0].aval.dtype == FLOAT32
            known = plain_recipe(dtypes[0]), matmul.weights, (), matmul.location.in_jvp_rule, ()
            own = HalfMatmul(*known, wide_result=is_wide_result)
        impossible = recipe.result not in dtypes
        return Choice(None, reason, impossible, already_cast=own, cautious=cautious)
    why_wide = delicate.why_wide_result(matmul, recipe.result)
    rewrite = HalfMatmul(
        recipe,
        matmul.weights,
        delicate.wide_gradients(matmul, recipe.result),
        matmul.location.in_jvp_rule,
        matmul.quantized_weights,
        wide_result=why_wide is not None,
    )
    return Choice(rewrite, reason, why_wide=why_wide, cautious=cautious)


def request_for(matmul: Matmul, options: Options) -> Request:
    """Returns the request of the innermost scope, or else of the first rule, or else of the policy.

    A matmul in a derivative rule gets the widest request among the matmuls that it may belong to.
    """
    if matmul.location.policy is not None:
        return Request(recipe_of(matmul.location.policy), "precision_scope")
    requests = (_first_rule(identity, options) for identity in matmul.identities)
    return max(requests, key=lambda request: request.recipe.width)


def _first_rule(identity: Identity, options: Options) -> Request:
    for pattern, policy in options.rules:
        if identity.matches(pattern):
            return Request(recipe_of(policy), f"rule {pattern.pattern!r}")
    return Request(recipe_of(options.policy), "policy", by_default=True)


def _why_never_lowered(matmul: Matmul) -> str | None:
    """Returns why a matmul must stay as written under any policy or rule."""
    for aval in (*matmul.operands, matmul.eqn.outvars[0].aval):
        if aval.dtype not in (FLOAT32, FLOAT16, BFLOAT16):
            return f"works in {aval.dtype}"
    if precision := matmuls.requested_precision(matmul.eqn):
        return f"asks for precision {precision}"
    if matmul.sizes.contracted in (0, 1):
        return "contracts at most one element"
    if sources.is_linear_algebra(matmul.eqn):
        return "part of a linear algebra routine"
    return None


def _why_not_scalable(matmul: Matmul, recipe: Recipe) -> str | None:
    """Returns why a matmul cannot run in an 8-bit or 4-bit recipe, even if a rule asks for it."""
    eqn, location = matmul.eqn, matmul.location
    if op(eqn) == Op.CONVOLUTION:
        return "a convolution"
    if op(eqn) == Op.RAGGED_DOT and not recipe.is_fp8:
        return "a ragged dot"  # A block would span two experts' tokens.
    if op(eqn) == Op.RAGGED_DOT and not matmuls.is_by_experts(eqn):
        return "a ragged dot that is not of a matrix by a stack of them"
    if location.in_jvp_rule:
        return "inside a custom_jvp function"
    if location.in_backward_rule and not location.backward:
        return "written by hand in a backward rule"  # Either operand may be the gradient.
    if traits.has_partial_sums(eqn):
        return "has a reduced or unreduced sharding"
    return None


def _why_no_gain(matmul: Matmul, recipe: Recipe) -> str | None:
    """Returns why 8 or 4 bits would not make a matmul faster. A rule can still ask for them."""
    sizes, weights = matmul.sizes, matmul.weights
    if matmuls.has_batch_axes(matmul.eqn) and not matmul.has_experts:
        return "a batched product, and not by a stack of weights"
    # Only the weight's dimensions count, so that a token gets the same format in any batch.
    dimensions = sizes.of_operand(weights[0]) if len(weights) == 1 else [sizes.contracted]
    if any(isinstance(size, int) and size < recipe.min_dim for size in dimensions):
        return f"smaller than min_dim={recipe.min_dim}"
    if not weights and not matmul.location.backward:
        return "neither operand is a weight"
    return None


def _why_sensitive(matmul: Matmul, recipe: Recipe) -> str | None:
    """Returns why 8 or 4 bits would cost too much accuracy. A rule can still ask for them."""
    reasons = {
        Role.ROUTER: "a router",  # Rounding would send tokens to other experts.
        Role.HEAD: "a vocabulary head",
        Role.SCORES: "part of an attention",
        Role.AVERAGE: "part of an attention",
        Role.WEIGHT_FACTORS: "computes a weight",
    }
    if recipe.skips_attention_projections:
        reasons[Role.PROJECTION] = "an attention's projection"
    return reasons.get(matmul.role)
