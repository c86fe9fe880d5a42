"""The options of `autocast`, which every function that is built on it takes too."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from jmp_scaling._autocast.scopes import compute_policy
from jmp_scaling._base.checks import as_choice, as_flag, as_pattern
from jmp_scaling._policy import Policy, PolicyLike
from jmp_scaling._rewrites.interface import Settings
from jmp_scaling._rewrites.registry import Rewrites, select
from jmp_scaling._scale.config import LossScaleConfig, highest_scale

Rules: TypeAlias = Mapping[str, PolicyLike] | Mapping[re.Pattern[str], PolicyLike]


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    """A policy and the options of `autocast`, checked. The train steps set the last four fields.

    Attributes:
        accumulates: Whether a train step adds the gradients up over micro-batches.
        frozen: The indices of the first argument's leaves that are never differentiated.
        lacks_loss_scale: Whether a train step runs with the policy's default of no loss scaling.
        short_of_memory: Whether to give a little speed for memory, as the optimizer's state does.
    """

    rules: tuple[tuple[re.Pattern[str], Policy], ...]
    enabled: bool
    strict_rules: bool
    widen_params: bool
    saved_activations: str | None
    accumulates: bool = False
    frozen: frozenset[int] = frozenset()
    lacks_loss_scale: bool = False
    short_of_memory: bool = False

    @classmethod
    def create(
        cls,
        policy: PolicyLike,
        *,
        rules: Rules | None = None,
        recompute: bool = False,
        enabled: bool = True,
        attention: str = "auto",
        logits: str = "auto",
        strict_rules: bool = True,
        widen_params: bool = False,
        saved_activations: str | None = None,
        rewrites: Rewrites = True,
        **unknown: object,
    ) -> "Options":
        if "loss_scale" in unknown:
            raise TypeError(
                "Only autocast and diagnose take loss_scale. Leave it out. A train step scales the "
                "loss itself: to choose its scale, wrap the optimizer in with_loss_scaling."
            )
        if unknown:
            raise TypeError(
                f"Got an unexpected keyword argument {next(iter(unknown))!r}. Check its spelling "
                "against this function's options and those of autocast."
            )
        if not (saved_activations is None or str(saved_activations) == "int8"):
            raise ValueError(
                f"saved_activations must be None or 'int8', not {saved_activations!r}."
            )
        options = cls(
            compute_policy(policy),
            frozenset(),
            as_choice(attention, "attention", "auto", "fused", "blockwise", "plain"),
            as_choice(logits, "logits", "auto", "whole", "blockwise"),
            as_flag(recompute, "recompute"),
            _compile_rules(rules),
            as_flag(enabled, "enabled"),
            as_flag(strict_rules, "strict_rules"),
            as_flag(widen_params, "widen_params"),
            None if saved_activations is None else "int8",
        )
        return dataclasses.replace(options, rewrites=select(rewrites, vars(options)))

    @property
    def saves_int8(self) -> bool:
        return bool(self.saved_activations) and self.enabled and "int8_activations" in self.rewrites

    @property
    def scale_config(self) -> LossScaleConfig:
        """The settings with the highest loss scale that the policy or any rule needs."""
        policies = [self.policy, *(policy for _, policy in self.rules)]
        return highest_scale(*map(LossScaleConfig.for_policy, policies))

    def without(self, names: Iterable[str]) -> "Options":
        """Returns the options with these rewrites turned off."""
        return dataclasses.replace(self, rewrites=self.rewrites.difference(names))

    def with_rules(self, rules: Rules) -> "Options":
        return dataclasses.replace(self, rules=_compile_rules(rules))


def _compile_rules(rules: Rules | None) -> tuple[tuple[re.Pattern[str], Policy], ...]:
    if rules is not None and not isinstance(rules, Mapping):
        raise TypeError(
            "rules must be a dict from regular expressions to policies, such as "
            f"{{'head': 'float32'}}, not {rules!r}."
        )
    return tuple(
        (as_pattern(text, "The rule"), compute_policy(spec)) for text, spec in (rules or {}).items()
    )
