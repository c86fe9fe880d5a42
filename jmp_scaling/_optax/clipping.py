"""Gradient clipping, as functions and as optax transformations.

Unlike optax's, these also report the norm or the largest magnitude from before clipping.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jmp_scaling._base.axes import AxisName, as_axes
from jmp_scaling._base.checks import as_number
from jmp_scaling._base.norms import Norm, max_abs, measure, norm_dtype
from jmp_scaling._base.tree import PyTree, T, is_inexact, widen
from jmp_scaling._scale.state import multiply

# Inside `shard_map`, a train step passes this extra argument: a function that returns the `Norm` of
# a tree over all devices.
GLOBAL_NORM_FN = "global_norm_fn"


class ClipByGlobalNormState(NamedTuple):
    """The state of `clip_by_global_norm`.

    Attributes:
        grad_norm: The norm of the last gradients, before clipping.
    """

    grad_norm: jax.Array


class ClipByValueState(NamedTuple):
    """The state of `clip_by_value`.

    Attributes:
        grad_max_abs: The largest magnitude in the last gradients, before clipping.
    """

    grad_max_abs: jax.Array


def clip_grad_norm(
    grads: T, max_norm: ArrayLike, *, axis_name: AxisName = None, specs: PyTree = None
) -> tuple[T, jax.Array]:
    """Scales gradients down so that their global norm is at most `max_norm`.

    Gradients within the limit come back bit for bit. Non-finite ones stay non-finite.

    Args:
        grads: A pytree of unscaled gradients.
        max_norm: The limit, from 0 to inf.
        axis_name: As for `global_norm`.
        specs: As for `global_norm`.

    Returns:
        The gradients in their own dtypes, and their norm before clipping.

    Examples:
        >>> print(*js.clip_grad_norm(jnp.array([3.0, 4.0]), 1.0))
        [0.6 0.8] 5.0
    """
    _check_limit(max_norm, "max_norm")
    return _clip_to_norm(grads, max_norm, measure(grads, as_axes(axis_name), specs))


def _clip_to_norm(grads: T, max_norm: ArrayLike, norm: Norm) -> tuple[T, jax.Array]:
    limit = jnp.asarray(max_norm).astype(norm.root.dtype)
    within, ratio = norm.value <= limit, limit / norm.value
    # If `ratio` underflows, apply it as two factors. The first brings the norm to about 1.
    tiny = jnp.finfo(limit.dtype).tiny
    size = jnp.where(within | (ratio >= tiny), 1, jnp.clip(norm.value, tiny, 1 / tiny))
    first, second = 1 / size, limit / (norm.root * (norm.unit / size))
    second = jnp.where(within, 1, jnp.where(jnp.isfinite(norm.root), second, jnp.nan))

    def clip(g: jax.Array) -> jax.Array:
        if not is_inexact(g):
            return g
        return multiply(multiply(g, first), second).astype(jnp.result_type(g))

    return jax.tree.map(clip, grads), norm.value


def clip_grad_value(grads: T, max_value: ArrayLike) -> tuple[T, jax.Array]:
    """Limits each gradient value to the range from `-max_value` to `max_value`.

    An inf or a NaN is left as it is, so that a later check still sees it. Real and imaginary parts
    count as separate values.

    Args:
        grads: A pytree of unscaled gradients.
        max_value: The limit, from 0 to inf.

    Returns:
        The gradients in their own dtypes, and their largest magnitude before clipping.

    Examples:
        >>> print(*js.clip_grad_value(jnp.array([10.0, -5.0]), 2.0))
        [ 2. -2.] 10.0
    """
    _check_limit(max_value, "max_value")

    def clip(g: jax.Array) -> jax.Array:
        if not is_inexact(g):
            return g
        if jnp.iscomplexobj(g):
            return lax.complex(clip(jnp.real(g)), clip(jnp.imag(g)))
        x = widen(jnp.asarray(g))
        limit = jnp.asarray(max_value).astype(x.dtype)
        return jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x).astype(jnp.result_type(g))

    return jax.tree.map(clip, grads), max_abs(grads)


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: AxisName = None, specs: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Returns `clip_grad_norm` as an optax transformation. Put it inside `with_loss_scaling`.

    Args:
        max_norm: The limit, from 0 to inf.
        axis_name: As for `global_norm`.
        specs: As for `global_norm`.

    Returns:
        A transformation whose state is a `ClipByGlobalNormState`.
    """
    _check_limit(max_norm, "max_norm")
    axes = as_axes(axis_name)

    def clip(grads: PyTree, extra_args: dict[str, PyTree]) -> tuple[PyTree, jax.Array]:
        if (not axes or specs is None) and GLOBAL_NORM_FN in extra_args:
            return _clip_to_norm(grads, max_norm, extra_args[GLOBAL_NORM_FN](grads))
        return _clip_to_norm(grads, max_norm, measure(grads, axes, specs))

    return _as_optax(clip, ClipByGlobalNormState)


def clip_by_value(max_value: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Returns `clip_grad_value` as an optax transformation. Put it inside `with_loss_scaling`.

    Args:
        max_value: The limit, from 0 to inf.

    Returns:
        A transformation whose state is a `ClipByValueState`.
    """
    _check_limit(max_value, "max_value")
    return _as_optax(lambda grads, _: clip_grad_value(grads, max_value), ClipByValueState)


def _as_optax(
    clip: Callable[..., tuple[PyTree, jax.Array]],
    state_type: type[ClipByGlobalNormState | ClipByValueState],
) -> optax.GradientTransformationExtraArgs:
    """Wraps `clip(grads, extra_args)`, which returns the clipped gradients and a statistic.

    The state holds that statistic.
    """

    def init(params: PyTree) -> optax.OptState:
        return state_type(jnp.zeros((), norm_dtype(params)))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> PyTree:
        updates, statistic = clip(updates, extra)
        return updates, state_type(statistic.astype(state[0].dtype))

    return optax.GradientTransformationExtraArgs(init, update)


def _check_limit(limit: ArrayLike, name: str) -> None:
    if not isinstance(limit, jax.core.Tracer) and not as_number(limit, name) >= 0:
        raise ValueError(f"{name} must be 0 or more, not {limit}. Use inf for no clipping.")
