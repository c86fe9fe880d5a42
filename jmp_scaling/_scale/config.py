"""`LossScaleConfig`: the static settings of a loss scale. `state.py` has the part that changes."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp

from jmp_scaling._base.checks import as_count, as_flag, as_number, as_scale
from jmp_scaling._formats.format import needs_scale
from jmp_scaling._policy import PolicyLike, get_policy, recipe_of


@dataclasses.dataclass(frozen=True)
class LossScaleConfig:
    """The initial loss scale, and how it grows and backs off.

    Attributes:
        init_scale: The scale at the first step.
        growth_factor: Multiplies the scale on the `growth_interval`-th finite step in a row.
        backoff_factor: Multiplies the scale on a non-finite step.
        growth_interval: How many finite steps in a row make the scale grow.
        min_scale: The floor of a dynamic scale.
        max_scale: The ceiling of a dynamic scale.
        hysteresis: How many non-finite steps in a row it takes before the scale backs off. Every
            non-finite step is skipped regardless.
        dynamic: False keeps the scale fixed. Non-finite steps are still skipped.
        enabled: False scales nothing and skips nothing, until `set_loss_scale` enables it
            or the state is resumed with settings that are enabled.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 1.0
    max_scale: float = 2.0**32
    hysteresis: int = 1
    dynamic: bool = True
    enabled: bool = True

    def __post_init__(self) -> None:
        def normalise(check: Callable[..., object], *names: str, **options: int) -> None:
            for name in names:
                object.__setattr__(self, name, check(getattr(self, name), name, **options))

        normalise(as_scale, "init_scale", "min_scale", "max_scale")
        normalise(as_number, "growth_factor", "backoff_factor")
        normalise(as_count, "growth_interval", "hysteresis", least=1)
        normalise(as_flag, "dynamic", "enabled")
        hint = "For a scale that never moves, pass dynamic=False."
        if not 1 < self.growth_factor < math.inf:
            raise ValueError(
                f"growth_factor must be finite and above 1, not {self.growth_factor}. {hint}"
            )
        if not 0 < self.backoff_factor < 1:
            raise ValueError(
                f"backoff_factor must be between 0 and 1, not {self.backoff_factor}. {hint}"
            )
        if self.min_scale > self.max_scale:
            raise ValueError(
                f"min_scale ({self.min_scale}) is above max_scale ({self.max_scale}). "
                "Lower the first or raise the second."
            )
        if self.dynamic and not self.min_scale <= self.init_scale <= self.max_scale:
            raise ValueError(
                f"init_scale ({self.init_scale}) is not between min_scale ({self.min_scale}) and "
                f"max_scale ({self.max_scale}). Change init_scale or widen the range."
            )

    @classmethod
    def for_policy(cls, policy: PolicyLike) -> "LossScaleConfig":
        """Returns the usual settings for a policy.

        Args:
            policy: Anything that `get_policy` takes.

        Returns:
            The defaults if the policy stores or computes in float16. Otherwise a dynamic scale
            from 1024 for 8 or 4 bits, a static scale of 1 for bfloat16, and a disabled one for
            float32.
        """
        policy = get_policy(policy)
        dtypes = [jnp.dtype(policy.param_dtype), jnp.dtype(policy.compute_dtype)]
        if jnp.float16 in dtypes:
            return cls()
        if recipe_of(policy).is_scaled or any(map(needs_scale, dtypes)):
            return cls(init_scale=1024)
        if jnp.bfloat16 in dtypes:
            return cls(init_scale=1, dynamic=False)
        return cls(enabled=False)


def highest_scale(*configs: LossScaleConfig) -> LossScaleConfig:
    """Returns the first of the settings with the highest initial scale. Disabled ones rank last."""
    return max(configs, key=lambda config: config.init_scale if config.enabled else 0)


def check_config(config: object) -> None:
    if not isinstance(config, LossScaleConfig):
        raise TypeError(
            f"config must be a LossScaleConfig, not {config!r}. Build one with "
            "LossScaleConfig(init_scale=...) or LossScaleConfig.for_policy(policy)."
        )
