"""Refusing optimizers whose loss scaler is in a place where it would go wrong silently."""

from typing import Any

import optax

from jmp_scaling._base.tree import PyTree, find_nodes
from jmp_scaling._optax.clipping import ClipByGlobalNormState, ClipByValueState
from jmp_scaling._scale.state import LossScaleState

_PARTIAL = "the other parameters' gradients would never be unscaled"
_WRAPPERS = {
    optax.MultiStepsState: ("MultiSteps", "one overflow would leave its accumulator NaN for good"),
    optax.ApplyIfFiniteState: ("apply_if_finite", "the scale would never learn of an overflow"),
    optax.PartitionState: ("partition", _PARTIAL),
    optax.MaskedState: ("masked", _PARTIAL),
}
_LINKS = {
    ClipByGlobalNormState: "clip_by_global_norm",
    ClipByValueState: "clip_by_value",
    optax.ApplyEvery: "apply_every",
    optax.ZeroNansState: "zero_nans",
    optax.ScaleByAdamState: "adam",
    optax.TraceState: "trace",
}


def check_order(opt_state: PyTree) -> None:
    """Raises if the state shows a wrapper around the loss scaler, or a link ahead of it."""
    for kind, (name, harm) in _WRAPPERS.items():
        if any(find_nodes(node, LossScaleState) for node in find_nodes(opt_state, kind)):
            raise ValueError(
                f"The loss scaler is inside optax.{name}, so {harm}. Swap them: "
                f"with_loss_scaling(optax.{name}(...))."
            )
    first: Any = find_nodes(opt_state, (LossScaleState, *_LINKS))[0]
    if name := _LINKS.get(type(first), ""):
        raise ValueError(
            f"{name} comes before the loss scaler, so it would see scaled gradients. Move it "
            f"inside: with_loss_scaling(optax.chain({name}(...), ...))."
        )
