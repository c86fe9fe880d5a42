"""Checking that a policy, its rules, scopes and options make sense for a traced function."""

import warnings
from collections.abc import Sequence

import jax

from jmp_scaling._autocast.choice import Choice, request_for
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.plan import Planner, all_matches
from jmp_scaling._formats.format import FLOAT16, is_wide
from jmp_scaling._jax import matmuls, sources
from jmp_scaling._policy import recipe_of
from jmp_scaling._rewrites.attention.recognition import attentions
from jmp_scaling._rewrites.blocks.row_blocks import ATTENTION_BLOCK
from jmp_scaling._rewrites.interface import Plan
from jmp_scaling._roles.analysis import Analysis
from jmp_scaling._roles.matmul import Matmul


def check_rules(found: Sequence[Matmul], options: Options) -> None:
    """Raises an error for a rule that matches no matmul, which is most likely misspelt."""
    for pattern, _ in options.rules:
        if not any(identity.matches(pattern) for x in found for identity in x.identities):
            names = dict.fromkeys(name for matmul in found for name in matmul.names)
            listing = "".join(f"\n  {name}" for name in names if name) or " none."
            raise ValueError(
                f"The rule {pattern.pattern!r} matches no matmul or convolution. Correct it, "
                f"remove it, or pass strict_rules=False. The scopes and parameter paths here "
                f"are:{listing}"
            )


def check_loss_scale(found: Sequence[Matmul]) -> None:
    """Raises an error if a scope asks for float16, whose gradients underflow with no loss scale."""
    for matmul in found:
        if (policy := matmul.location.policy) and policy.compute_dtype == FLOAT16:
            raise ValueError(
                f"A precision_scope runs the matmul at {sources.source_line(matmul.eqn)} in "
                "float16, but this step's policy does not scale the loss, so small gradients would "
                "be lost. Pass with_loss_scaling(optimizer), or use bfloat16 in the scope."
            )


def warn_of_idle_options(analysis: Analysis, planner: Planner, plan: Plan) -> None:
    """Warns about each request that changes nothing."""
    choices = [(matmul, planner.choose(matmul)) for matmul in analysis.matmuls]
    if all(choice.impossible for _, choice in choices):
        messages = _nothing_lowered(analysis, choices, planner.options)
    else:
        messages = _formats_not_used(choices, planner.options)
    for message in messages + _patterns_not_found(analysis, planner, plan):
        warnings.warn(message, stacklevel=3)


def _nothing_lowered(
    analysis: Analysis, choices: Sequence[tuple[Matmul, Choice]], options: Options
) -> list[str]:
    reasons = {choice.reason for _, choice in choices}
    if not is_wide(recipe_of(options.policy).result):
        reasons |= {
            f"inside {matmuls.call_name(eqn)}"
            for eqn, location in analysis.opaque
            if matmuls.contains_matmul(eqn) and not location.in_inner_autocast
        }
    why = "; ".join(sorted(reasons))
    setting = jax.config.values["jax_default_matmul_precision"]
    if setting is not None and any(matmuls.requested_precision(x.eqn) for x, _ in choices):
        why += (
            f"; jax_default_matmul_precision is {setting!r}, which makes every matmul ask for "
            "it. Unset it, or call the function under jax.default_matmul_precision(None)"
        )
    message = f"autocast could downcast none of this function's matmuls ({why}). "
    return [message + "explain(fn, policy)(*args) lists them."] if reasons else []


def _formats_not_used(choices: Sequence[tuple[Matmul, Choice]], options: Options) -> list[str]:
    """Returns a message for each policy, rule or scope that gets 8 or 4 bits for no matmul."""
    reasons: dict[str, set[str]] = {}
    followed = set()
    for matmul, choice in choices:
        recipe, source, _ = request_for(matmul, options)
        if recipe.is_scaled and not matmul.location.in_inner_autocast:
            reasons.setdefault(source, set()).add(choice.reason)
            if choice.rewrite and choice.rewrite.recipe == recipe:
                followed |= {source, "policy"}
    return [
        f"The {source} cannot be followed by any matmul that it covers ({'; '.join(sorted(why))}), "
        "so none runs in 8 or 4 bits. "
        + ("Use 'mixed_bfloat16'." if source == "policy" else "Remove it, or ask for 16 bits.")
        for source, why in reasons.items()
        if source not in followed
    ]


def _patterns_not_found(analysis: Analysis, planner: Planner, plan: Plan) -> list[str]:
    options, names, messages = planner.options, {x.name for x in all_matches(plan)}, []
    if options.logits == "blockwise" and names.isdisjoint({"fused_loss", "blockwise_logits"}):
        messages.append(
            "logits='blockwise' found no output layer and loss that it could divide, so the "
            "logits stay whole. explain(fn, policy, logits='blockwise')(*args) says why."
        )
    if options.attention in ("auto", "plain") or names & {"fused_attention", "blockwise_attention"}:
        return messages
    contexts = map(planner.context, analysis.bodies())
    lengths = [found.lengths[0] for context in contexts for _, found in attentions(context)]
    if options.attention == "fused" or not lengths or max(lengths) > ATTENTION_BLOCK:
        option = f"attention={options.attention!r}"
        messages.append(
            f"{option} found no attention that it could take, so it changes nothing. "
            f"explain(fn, policy, {option})(*args) lists each attention, with the reason."
        )
    return messages
