"""Warning when a float16 step gets a state that does not scale the loss.

That happens if the optimizer was built, or the checkpoint was saved, under another policy.
"""

import warnings
import weakref

import jax
import numpy as np

from jmp_scaling._base.tree import PyTree
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.state import LossScaleState


class ScaleCheck:
    """Checks each loss scale that the step did not produce itself, and warns at most once.

    So it reads from the device when a run starts or resumes, and never stalls a running loop.
    """

    def __init__(self, needed: LossScaleConfig) -> None:
        self._watching = needed == LossScaleConfig()  # Only float16 gets the defaults.
        self._last_output: weakref.ref[jax.Array] | None = None

    def trust(self, opt_state: PyTree) -> None:
        """Records the loss scale that the step has just returned, which needs no check."""
        if self._watching:
            self._last_output = weakref.ref(_find(opt_state).scale)

    def check(self, opt_state: PyTree) -> None:
        if not self._watching:
            return
        state, last = _find(opt_state), self._last_output
        if last is not None and state.scale is last():
            return
        values = state.scale, state.total_skips
        if not all(map(_is_readable, values)):
            return
        # A loop that rebuilds its state at every step must not wait for the device each time.
        if last is not None and any(hasattr(x, "is_ready") and not x.is_ready() for x in values):
            return
        scale, skips = jax.device_get(values)
        if np.all(scale == 1) and not np.any(skips):  # A scale that backed off to 1 is fine.
            self._watching = False
            warnings.warn(
                "This step computes in float16 but its state does not scale the loss, so small "
                "gradients will be lost. Build the optimizer with mixed_precision(tx, "
                "'mixed_float16'), or for a restored state call set_loss_scale(state, "
                "scale=65536, enabled=True).",
                stacklevel=4,
            )


def _find(opt_state: PyTree) -> LossScaleState:
    is_outermost = isinstance(opt_state, LossScalingState)  # Avoids a tree search at every step.
    return get_loss_scale(opt_state.loss_scale if is_outermost else opt_state)


def _is_readable(x: object) -> bool:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or not x.is_deleted()
