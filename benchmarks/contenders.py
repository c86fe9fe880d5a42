"""The ways to take a mixed-precision step, each with global-norm clipping and AdamW.

A contender takes a loss and a compute dtype, or None to leave the loss as it is. It returns
`init(params)` and a jitted `step(state, batch)` that donates its state and returns `(state, loss)`.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from reference_models import cast_by_hand

import jmp_scaling as js

BASELINE = "by hand"
SCALE = 2.0**10  # Low enough that no contender skips, which would make it look fast.
ADAMW = optax.adamw(1e-5)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
OURS = js.with_loss_scaling(
    optax.chain(js.clip_by_global_norm(1.0), ADAMW), js.LossScaleConfig(SCALE)
)


def _by_hand(loss: Any, dtype: Any) -> Any:
    return loss if dtype is None else cast_by_hand(loss, dtype)


def _policy(dtype: Any) -> str:
    return "float32" if dtype is None else f"mixed_{dtype}"


def _optax_step(tx: Any, value_and_grad: Callable[..., Any]) -> Any:
    def step(state: Any, batch: Any) -> Any:
        params, opt_state = state
        loss, grads = value_and_grad(params, opt_state, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return lambda params: (params, tx.init(params)), jax.jit(step, donate_argnums=0)


def _plain(tx: Any) -> Any:
    return lambda loss, dtype: _optax_step(
        tx, lambda params, _, batch: jax.value_and_grad(_by_hand(loss, dtype))(params, batch)
    )


def _selecting_step(scale: Any, gradient: Callable[..., Any]) -> Any:
    """The step that both jmp's and Flax's documentation give: update, then select."""

    def step(state: Any, batch: Any) -> Any:
        params, opt_state, scale = state
        scale, finite, loss, grads = gradient(scale, params, batch)
        updates, new_opt_state = CLIPPED.update(grads, opt_state, params)
        new = optax.apply_updates(params, updates), new_opt_state
        kept = jax.tree.map(lambda a, b: jax.lax.select(finite, a, b), new, (params, opt_state))
        return (*kept, scale), loss

    return lambda params: (params, CLIPPED.init(params), scale()), jax.jit(step, donate_argnums=0)


def _recipe(loss: Any, dtype: Any) -> Any:
    """jmp's recipe written out, so that the baseline needs nothing installed."""

    def gradient(state: Any, params: Any, batch: Any) -> Any:
        scale, count = state
        value, grads = jax.value_and_grad(lambda p: scale * _by_hand(loss, dtype)(p, batch))(params)
        grads = optax.tree.scale(1 / scale, grads)
        finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
        count = jnp.where(finite, count + 1, 0)
        moved = jnp.where(finite, jnp.where(count == 2000, 2 * scale, scale), scale / 2)
        return [moved, count % 2000], finite, value / scale, grads

    return _selecting_step(lambda: [jnp.float32(SCALE), jnp.int32(0)], gradient)


def _jmp(loss: Any, dtype: Any) -> Any:
    import jmp

    # The state holds plain arrays, because jmp's class traces a function whenever it is rebuilt.
    def gradient(arrays: Any, params: Any, batch: Any) -> Any:
        scale = jmp.DynamicLossScale(*arrays)
        value, grads = jax.value_and_grad(lambda p: scale.scale(_by_hand(loss, dtype)(p, batch)))(
            params
        )
        grads = scale.unscale(grads)
        finite = jmp.all_finite(grads)
        return jax.tree.leaves(scale.adjust(finite)), finite, scale.unscale(value), grads

    return _selecting_step(lambda: [jnp.float32(SCALE), jnp.int32(0)], gradient)


def _flax(loss: Any, dtype: Any) -> Any:
    from flax.training.dynamic_scale import DynamicScale

    return _selecting_step(
        lambda: DynamicScale(scale=jnp.float32(SCALE), fin_steps=jnp.int32(0)),
        lambda scale, params, batch: scale.value_and_grad(_by_hand(loss, dtype))(params, batch),
    )


def _our_parts(loss: Any, dtype: Any) -> Any:
    cast = js.autocast(loss, _policy(dtype))
    return _optax_step(
        OURS, lambda params, state, batch: js.scaled_value_and_grad(cast, state)(params, batch)
    )


def installed() -> dict[str, Any]:
    """The contenders by name, without the peers that are missing."""
    peers = {"jmp": ("jmp", _jmp), "Flax DynamicScale": ("flax", _flax)}
    return {
        "ours, make_train_step": lambda loss, dtype: js.make_train_step(loss, OURS, _policy(dtype)),
        BASELINE: _recipe,
        **{
            name: make for name, (module, make) in peers.items() if importlib.util.find_spec(module)
        },
        "by hand, bare AdamW": _plain(ADAMW),
        "ours, optax parts": _our_parts,
        "optax.apply_if_finite": _plain(optax.apply_if_finite(CLIPPED, 100)),
    }


def float32(loss: Any, dtype: Any) -> Any:
    return _plain(CLIPPED)(loss, None)


@jax.custom_vjp
def given_gradient(params: Any, grads: Any) -> jax.Array:
    """A loss that costs nothing and whose gradient is its batch, to time the update alone."""
    return jnp.zeros(())


given_gradient.defvjp(
    lambda params, grads: (jnp.zeros(()), grads),
    lambda grads, cotangent: (optax.tree.scale(cotangent, grads), None),
)
