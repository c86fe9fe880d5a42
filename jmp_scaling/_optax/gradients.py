"""Gradients of a scaled loss, for users who write their own step and for `trainer.py`."""

from collections.abc import Callable, Sequence

import jax

from jmp_scaling._base.checks import as_pair, check_callable
from jmp_scaling._base.tree import (
    PyTree,
    float_leaves,
    floats_to_arrays,
    is_inexact_array,
    split,
    widen,
)
from jmp_scaling._optax.state_checks import check_order, check_scaler_is_alone
from jmp_scaling._optax.tied import check_not_tied
from jmp_scaling._scale.access import get_loss_scale
from jmp_scaling._scale.state import LossScaleState, check_loss, scale_loss


def scaled_value_and_grad(
    fn: Callable[..., PyTree],
    opt_state: PyTree,
    *,
    has_aux: bool = False,
    argnums: int | Sequence[int] = 0,
) -> Callable[..., PyTree]:
    """Like `jax.value_and_grad`, but the gradients are scaled, as `with_loss_scaling` expects.

    The loss is returned unscaled. Call this inside the step, with that step's
    `opt_state`, since the scale changes.

    Args:
        fn: Returns a real scalar loss, or `(loss, aux)` with `has_aux`.
        opt_state: The state of an optimizer with one loss scaler, or a `LossScaleState`.
        has_aux: Whether `fn` returns `(loss, aux)`.
        argnums: The argument or arguments to differentiate. A leaf that is not a floating or
            complex array gets None for its gradient, so do not pass such leaves to the
            optimizer.

    Returns:
        A function of `fn`'s arguments that returns `(loss, grads)` or `((loss, aux), grads)`.

    Raises:
        ValueError: If the optimizer has no loss scaler, or two, or has it in the wrong place.

    Examples:
        >>> tx = js.with_loss_scaling(optax.sgd(0.1), js.LossScaleConfig(init_scale=8))
        >>> print(*js.scaled_value_and_grad(jnp.square, tx.init(3.0))(3.0))
        9.0 48.0
    """
    check_callable(fn)
    scale = get_loss_scale(opt_state)
    check_order(opt_state)
    check_scaler_is_alone(opt_state)
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def value_and_grad(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if not all(-len(args) <= i < len(args) for i in positions):
            raise TypeError(
                f"argnums={argnums} needs more than the {len(args)} positional arguments given."
            )

        def loss_fn(chosen: list[PyTree]) -> tuple[jax.Array, PyTree]:
            merged = list(args)
            for i, value in zip(positions, chosen, strict=True):
                merged[i] = value
            out = fn(*merged, **kwargs)
            return as_pair(out, "(loss, aux)", "has_aux") if has_aux else (out, None)

        for i in positions:
            check_not_tied(args[i])
        loss, aux, grads = scaled_gradients(loss_fn, [args[i] for i in positions], scale)
        value = (loss, aux) if has_aux else loss
        return value, grads[0] if isinstance(argnums, int) else tuple(grads)

    return value_and_grad


def scaled_gradients(
    loss_fn: Callable[[PyTree], tuple[jax.Array, PyTree]],
    params: PyTree,
    scale: LossScaleState,
    objective: Callable[[jax.Array], jax.Array] = lambda loss: loss,
) -> tuple[jax.Array, PyTree, PyTree]:
    """Returns the loss, the aux of `loss_fn`, and the gradients of `objective(loss) * scale`."""
    params = floats_to_arrays(params)
    arrays, rebuild = split(params, is_inexact_array)
    if not arrays:
        raise TypeError(
            "There is nothing to differentiate: the parameters hold no floating array. Pass the "
            "parameters first, as a pytree of float arrays."
        )

    def scaled(arrays: list[jax.Array]) -> tuple[jax.Array, PyTree]:
        loss, aux = loss_fn(rebuild(arrays))
        check_loss(loss)
        return scale_loss(objective(widen(loss)), scale), (loss, aux)

    grads, (loss, aux) = jax.grad(scaled, has_aux=True)(arrays)
    return loss, aux, jax.tree.unflatten(jax.tree.structure(float_leaves(params)), grads)
