"""Updating parameters that are stored in 16 bits, without losing small updates to rounding.

There are three methods: float32 master weights, Kahan summation and stochastic rounding. Each
wrapper returns `rounded new value - old value` as its update, so `optax.apply_updates` is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.branch import with_types_of
from jmp_scaling._base.tree import (
    PyTree,
    find_nodes,
    is_array,
    is_key,
    is_narrow,
    strongly_typed,
    structure,
    widen,
)
from jmp_scaling._formats.rounding import round_nearest, round_stochastic
from jmp_scaling._optax.inner import announce, as_transformation, unhandled_narrow
from jmp_scaling._policy import Policy


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`.

    Attributes:
        master_params: The 16-bit parameters in float32, with None for the other parameters.
        inner_state: The state of the wrapped transformation.
    """

    master_params: PyTree
    inner_state: optax.OptState


class KahanSummationState(NamedTuple):
    """The state of `with_kahan_summation`.

    Attributes:
        compensation: The rounding error of each 16-bit parameter, in that parameter's dtype. For
            float16 it is multiplied by 2^10. None for the other parameters.
        inner_state: The state of the wrapped transformation.
    """

    compensation: PyTree
    inner_state: optax.OptState


class StochasticRoundingState(NamedTuple):
    """The state of `with_stochastic_rounding`.

    Attributes:
        key_data: The next random key, as `uint32`, which every checkpoint format can hold.
        inner_state: The state of the wrapped transformation.
    """

    key_data: jax.Array
    inner_state: optax.OptState


WEIGHT_STATES = (MasterWeightsState, KahanSummationState, StochasticRoundingState)


def with_master_weights(
    inner: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Trains 16-bit parameters through a float32 copy, at 4 more bytes a parameter.

    If something else changes a parameter, such as a projection or loading a file, the copy is
    reset to the new value.

    Args:
        inner: The optimizer. It sees gradients and parameters in at least float32.

    Returns:
        A transformation whose `update` needs `params`. Apply its float32 updates with
        `optax.apply_updates`.

    Examples:
        >>> tx, params = js.with_master_weights(optax.sgd(2**-10)), jnp.ones(1, jnp.bfloat16)
        >>> updates, opt_state = tx.update(jnp.ones(1), tx.init(params), params)
        >>> print(optax.apply_updates(params, updates), opt_state.master_params)
        [1] [0.99902344]
    """
    return _master_weights(as_transformation(inner), _narrow_mask)


def with_missing_master_weights(
    inner: optax.GradientTransformationExtraArgs, policy: Policy
) -> optax.GradientTransformationExtraArgs:
    """Adds master weights for the 16-bit parameters that no wrapper in `inner` handles.

    If there are no such parameters, the state is that of `inner` alone.
    """
    wrapped = _master_weights(inner, lambda params: unhandled_narrow(inner, params))

    def is_needed(params: PyTree) -> bool:
        if params is None or jax.tree.leaves(params):
            return any(unhandled_narrow(inner, params))
        # `optax.tree.map_params` passes a placeholder without dtypes, so the policy decides.
        narrow = jnp.dtype(policy.param_dtype).itemsize < 4
        return narrow and not find_nodes(inner.init(params), WEIGHT_STATES)

    def init(params: PyTree) -> optax.OptState:
        return (wrapped if is_needed(params) else inner).init(params)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> PyTree:
        if isinstance(state, MasterWeightsState):
            _check_params(params)
            # With no 16-bit parameter left, `wrapped` would not run and check the dtypes.
            if not any(narrow := _narrow_mask(params)):
                _per_parameter_state(state, MasterWeightsState, params, narrow)
        return (wrapped if is_needed(params) else inner).update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _master_weights(
    inner: optax.GradientTransformationExtraArgs, choose: Callable[[PyTree], list[bool]]
) -> optax.GradientTransformationExtraArgs:
    """Keeps a float32 copy of each parameter leaf for which `choose(params)` has True."""

    def value(p: jax.Array, master: jax.Array) -> jax.Array:
        """Returns the master copy, or the parameter where the copy does not round to it."""
        return jnp.where(round_nearest(master, p.dtype) == widen(p), master, widen(p))

    def step(
        p: jax.Array, _: jax.Array, wide: jax.Array, update: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        master = _add(wide, update)
        return round_nearest(master, p.dtype) - widen(p), master

    return _with_array_per_parameter(inner, MasterWeightsState, choose, widen, value, step)


def with_kahan_summation(
    inner: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Carries each 16-bit parameter's rounding error into its next update, at 2 more bytes.

    Args:
        inner: The optimizer. It sees gradients and parameters in at least float32.

    Returns:
        A transformation whose `update` needs `params`. Apply its float32 updates with
        `optax.apply_updates`.
    """

    def gain(p: jax.Array) -> float:
        # A float16 parameter's error would often be subnormal in float16, so it is stored scaled
        # up. The error is at most 16, so that cannot overflow.
        return 2.0**10 if p.dtype == jnp.float16 else 1.0

    def step(
        p: jax.Array, error: jax.Array, wide: jax.Array, update: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        compensated = _add(widen(error) / gain(p), update)
        applied = round_nearest(wide + compensated, p.dtype) - wide
        return applied, ((compensated - applied) * gain(p)).astype(p.dtype)

    tx, value = as_transformation(inner), lambda p, _: widen(p)
    return _with_array_per_parameter(
        tx, KahanSummationState, _narrow_mask, jnp.zeros_like, value, step
    )


def with_stochastic_rounding(
    inner: optax.GradientTransformation, key: jax.Array
) -> optax.GradientTransformationExtraArgs:
    """Rounds each 16-bit parameter up or down at random, so that updates count on average.

    It stores nothing per parameter.

    Args:
        inner: The optimizer. It sees gradients and parameters in at least float32.
        key: A random key. Give every device the same one, so that replicas stay equal.

    Returns:
        A transformation whose `update` needs `params`. Apply its float32 updates with
        `optax.apply_updates`.
    """
    tx = as_transformation(inner)
    if is_array(key) and not is_key(key) and key.dtype == jnp.uint32:
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape != ():
        raise TypeError(f"key must be one random key, such as jax.random.key(0), not {key!r}.")

    def init(params: PyTree) -> StochasticRoundingState:
        announce(*(p for p in jax.tree.leaves(params) if is_narrow(p)))
        inner_state = jax.tree.map(strongly_typed, tx.init(jax.tree.map(widen, params)))
        return StochasticRoundingState(jnp.copy(jax.random.key_data(key)), inner_state)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> PyTree:
        _check_params(params)
        updates, inner_state = _run_inner(tx, updates, state, jax.tree.map(widen, params), extra)
        current = jax.random.wrap_key_data(state.key_data, impl=jax.random.key_impl(key))
        keys = iter(jax.random.split(current, 1 + len(jax.tree.leaves(params))))

        def rounded(p: jax.Array, u: jax.Array) -> jax.Array:
            if not is_narrow(p):
                return u
            return round_stochastic(_add(widen(p), u), p.dtype, next(keys)) - widen(p)

        key_data = jax.random.key_data(next(keys))
        return _map(rounded, params, updates), StochasticRoundingState(key_data, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _narrow_mask(params: PyTree) -> list[bool]:
    return [is_narrow(p) for p in jax.tree.leaves(params)]


def _run_inner(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    extra: dict[str, object],
) -> tuple[PyTree, optax.OptState]:
    """Runs `inner.update` on float32 gradients, and keeps the dtypes of its state."""
    updates, new = inner.update(jax.tree.map(widen, grads), state.inner_state, params, **extra)
    return updates, with_types_of(new, state.inner_state)


def _with_array_per_parameter(
    inner: optax.GradientTransformationExtraArgs,
    kind: type[MasterWeightsState | KahanSummationState],
    choose: Callable[[PyTree], list[bool]],
    make: Callable[[jax.Array], jax.Array],
    value: Callable[..., jax.Array],
    step: Callable[..., tuple[jax.Array, jax.Array]],
) -> optax.GradientTransformationExtraArgs:
    """Wraps `inner` in a state of this `kind`, which stores `make(p)` for each chosen parameter.

    `inner` sees `value(p, stored)` for it. `step(p, stored, that value, update)` returns the update
    to apply, and what to store next.
    """

    def init(params: PyTree) -> optax.OptState:
        pairs = list(zip(jax.tree.leaves(params), choose(params), strict=True))
        announce(*(p for p, take in pairs if take))
        stored = structure(params).unflatten([make(p) if take else None for p, take in pairs])
        wide = _map(lambda p, x: p if x is None else widen(p), params, stored)
        return kind(stored, jax.tree.map(strongly_typed, inner.init(wide)))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: object) -> PyTree:
        _check_params(params)
        stored = _per_parameter_state(state, kind, params, choose(params))
        wide = _map(lambda p, x: p if x is None else value(p, x), params, stored)
        updates, inner_state = _run_inner(inner, updates, state, wide, extra)
        apply = lambda p, x, w, u: (u, None) if x is None else step(p, x, w, u)
        pairs = _map(apply, params, stored, wide, updates)
        updates = _map(lambda _, pair: pair[0], params, pairs)
        return updates, kind(_map(lambda _, pair: pair[1], stored, pairs), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _per_parameter_state(
    state: PyTree, kind: type[tuple], params: PyTree, chosen: list[bool]
) -> PyTree:
    """Returns the per-parameter tree in `state`. Raises unless it has the `chosen` leaves."""
    if isinstance(state, kind):
        stored = state[0]
        if [x is not None for x in structure(params).flatten_up_to(stored)] == chosen:
            return stored
    raise ValueError(
        "The parameters do not have the dtypes that the optimizer's init was given. Cast them "
        "first, for instance with policy.cast_to_param(params), and then call init."
    )


def _map(fn: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """Like `jax.tree.map`, but also calls `fn` where the first tree has None."""
    return jax.tree.map(fn, *trees, is_leaf=lambda x: x is None)


def _add(x: jax.Array, update: jax.Array | None) -> jax.Array:
    return x if update is None else x + jnp.asarray(update).astype(x.dtype)


def _check_params(params: PyTree) -> None:
    if params is None:
        raise ValueError(
            "Rounding 16-bit parameters needs their values. Call update(grads, opt_state, params)."
        )
