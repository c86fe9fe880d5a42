"""Noticing that a float16 step has been given a state that does not scale the loss."""

import warnings
import weakref
from typing import Any

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.state import LossScaleState

_NOTHING, _ALWAYS = (lambda: None), (lambda: True)


class ScaleCheck:
    """Looks at each loss scale that the step did not produce itself, and warns at most once.

    So it reads the device when a run starts or resumes, and never makes a running one wait.
    """

    def __init__(self, needed: LossScaleConfig) -> None:
        self._watching = needed == LossScaleConfig()  # As for float16.
        self._trusted: Any = _NOTHING

    def trust(self, opt_state: PyTree) -> None:
        if self._watching:
            self._trusted = weakref.ref(_find(opt_state).scale)

    def check(self, opt_state: PyTree) -> None:
        if not self._watching or (state := _find(opt_state)).scale is self._trusted():
            return
        values = state.scale, state.total_skips
        if not all(map(_is_at_hand, values)):
            return
        # A loop that rebuilds its state at every step must not wait for each.
        if self._trusted is not _NOTHING and not all(
            getattr(x, "is_ready", _ALWAYS)() for x in values
        ):
            return
        scale, skips = jax.device_get(values)
        if np.all(scale == 1) and not np.any(skips):  # One that fell to 1 has done so for a reason.
            self._watching = False
            warnings.warn(
                "This step computes in float16 but its state does not scale the loss, so small "
                "gradients will be lost. Build the optimizer with mixed_precision(tx, "
                "'mixed_float16'), or for a restored state call set_loss_scale(state, "
                "scale=65536, enabled=True).",
                stacklevel=4,
            )


def _find(opt_state: PyTree) -> LossScaleState:
    is_outermost = isinstance(opt_state, LossScalingState)  # Spares a walk at every step.
    return get_loss_scale(opt_state.loss_scale if is_outermost else opt_state)


def _is_at_hand(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or not x.is_deleted()
