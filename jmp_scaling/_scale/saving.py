"""Saving and restoring the loss scale as a dict of Python values, like PyTorch's `GradScaler`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jmp_scaling._base.checks import as_count, as_flag, as_scale
from jmp_scaling._base.tree import PyTree, T
from jmp_scaling._scale.access import get_loss_scale, replace_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.resuming import is_marked_as_chosen, with_chosen_scale, with_chosen_switch
from jmp_scaling._scale.state import LossScaleState, scale_when_enabled

_VERSION = 1
_FLAGS = ("enabled", "found_inf", "skip_next")
_COUNTS = ("growth_tracker", "consecutive_skips", "total_skips")
_TORCH_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


def state_dict(opt_state: PyTree) -> dict[str, Any]:
    """Returns an optimizer state's loss scale as plain Python values, safe to write as JSON.

    Its "scale" is the stored scale, also while scaling is disabled. It holds neither the
    `LossScaleConfig` nor the rest of the optimizer's state.

    Examples:
        >>> opt_state = js.with_loss_scaling(optax.sgd(0.1)).init(jnp.ones(2))
        >>> js.state_dict(opt_state)["scale"]
        65536.0
    """
    state = get_loss_scale(opt_state)
    if np.ndim(state.scale):
        raise ValueError(
            f"This state holds a stack of loss scales, of shape {state.scale.shape}. Take one "
            "replica first: jax.tree.map(lambda x: x[0], opt_state)."
        )
    return {
        "format_version": _VERSION,
        "scale": float(scale_when_enabled(state)),
        **{name: bool(getattr(state, name)) for name in _FLAGS},
        **{name: max(int(getattr(state, name)), 0) for name in _COUNTS},
        **({"chosen": True} if is_marked_as_chosen(state) else {}),
    }


def load_state_dict(opt_state: T, saved: Mapping[str, Any]) -> T:
    """Returns an optimizer state with its loss scale restored from `saved`.

    Args:
        opt_state: An optimizer state, or any pytree that holds one.
        saved: The output of `state_dict`, or of PyTorch's `GradScaler.state_dict()`. PyTorch's
            factors and interval belong in `LossScaleConfig` here, so a warning names any that
            are not the defaults.

    Raises:
        ValueError: If `saved` is damaged or comes from a later release.
    """
    if not isinstance(saved, Mapping):
        raise TypeError(
            f"saved must be the dict that state_dict returned, not a {type(saved).__name__}. "
            "Parse JSON text with json.loads first."
        )
    if not saved:
        raise ValueError(
            "The state_dict is empty, as that of a disabled PyTorch GradScaler is. For that, call "
            "set_loss_scale(opt_state, enabled=False) instead."
        )
    version = saved.get("format_version", _VERSION)
    if version != _VERSION:
        raise ValueError(
            f"The state_dict has format_version {version!r}, and this release reads {_VERSION}. "
            "Upgrade jmp_scaling."
        )
    try:
        state = _read_torch(saved) if "_growth_tracker" in saved else _read(saved)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The state_dict is damaged: {error} Load an unchanged copy, or set the scale alone "
            "with set_loss_scale."
        ) from None
    return replace_loss_scale(opt_state, state)


def _read(saved: Mapping[str, Any]) -> LossScaleState:
    saved = dict(saved)
    is_chosen = as_flag(saved.pop("chosen", False), "chosen")
    _check_keys(saved, "format_version", "scale", *_FLAGS, *_COUNTS)
    fields: dict[str, Any] = {name: as_flag(saved[name], name) for name in _FLAGS}
    fields |= {name: as_count(saved[name], name, least=0) for name in _COUNTS}
    fields["stored_scale"] = as_scale(saved["scale"], "scale")
    fields["scale"] = fields["stored_scale"] if fields["enabled"] else 1.0
    state = LossScaleState(**fields)
    return with_chosen_scale(with_chosen_switch(state)) if is_chosen else state


def _read_torch(saved: Mapping[str, Any]) -> LossScaleState:
    """Converts PyTorch's `GradScaler.state_dict()`, and warns of non-default settings."""
    _check_keys(saved, "scale", "_growth_tracker", *_TORCH_SETTINGS)
    config = LossScaleConfig(**{name: saved[name] for name in _TORCH_SETTINGS})
    state = _read(
        dict.fromkeys(_FLAGS, False)
        | dict.fromkeys(_COUNTS, 0)
        | {"format_version": _VERSION, "enabled": True, "scale": saved["scale"]}
        | {"growth_tracker": saved["_growth_tracker"], "chosen": True}
    )
    if config != LossScaleConfig():
        settings = ", ".join(f"{name}={saved[name]}" for name in _TORCH_SETTINGS)
        warnings.warn(
            "The scale and its tracker are restored, but a state holds no settings. To go on as "
            f"PyTorch did, build the optimizer with LossScaleConfig({settings}).",
            stacklevel=3,
        )
    return state


def _check_keys(saved: Mapping[str, Any], *expected: str) -> None:
    if missing := [key for key in expected if key not in saved]:
        raise ValueError(f"it lacks {missing}.")
    if unknown := [key for key in saved if key not in expected]:
        raise ValueError(f"it has the unknown keys {unknown}.")
