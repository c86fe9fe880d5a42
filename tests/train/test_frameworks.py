"""Flax linen, Equinox and Haiku, each with BatchNorm and Dropout."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training import train_state

import jmp_scaling as js
from tests.helpers import bits, error, matmul_dtypes, mlp_batch, poisoned, whole_error

BATCH, KEY = mlp_batch(), jax.random.key(0)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(16)(x))
        return nn.Dense(4)(nn.Dropout(0.1, deterministic=False)(nn.relu(x)))


def linen():
    def loss(params, stats, batch, key):
        out, stats = Linen().apply(
            {"params": params, **stats}, batch["x"], rngs={"dropout": key}, mutable="batch_stats"
        )
        return jnp.mean((out - batch["y"]) ** 2), stats

    variables = Linen().init(KEY, BATCH["x"])
    return loss, variables.pop("params"), variables


class Equinox(eqx.Module):
    layers: list

    def __init__(self):
        norm = eqx.nn.BatchNorm(16, "rows", mode="batch")
        self.layers = [
            eqx.nn.Linear(8, 16, key=KEY),
            norm,
            jax.nn.relu,
            eqx.nn.Dropout(0.1),
            eqx.nn.Linear(16, 4, key=KEY),
        ]

    def __call__(self, x, state, key):
        first, norm, act, dropout, last = self.layers
        x, state = norm(first(x), state)
        return last(dropout(act(x), key=key)), state


def equinox():
    def loss(model, state, batch, key):
        mapped = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")
        out, state = mapped(batch["x"], state, jax.random.split(key, len(batch["x"])))
        return jnp.mean((out - batch["y"]) ** 2), state

    return loss, *eqx.nn.make_with_state(Equinox)()


def haiku():
    @hk.transform_with_state
    def model(batch):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(16)(batch["x"]), is_training=True)
        out = hk.Linear(4)(hk.dropout(hk.next_rng_key(), 0.1, jax.nn.relu(x)))
        return jnp.mean((out - batch["y"]) ** 2)

    return (lambda params, state, batch, key: model.apply(params, state, key, batch)), *model.init(
        KEY, BATCH
    )


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


@pytest.mark.parametrize("framework", [linen, equinox, haiku])
@pytest.mark.parametrize(
    "policy, tolerance, of_a_leaf",
    [("mixed_float16", 5e-3, 5e-3), ("bf16", 3e-2, 3e-2), ("c=bf16,fp8=tensor:1", 0.1, 0.25)],
)
def test_a_step_matches_float32_and_a_skip_spares_the_statistics(
    framework, policy, tolerance, of_a_leaf
):
    loss, params, model_state = framework()
    (_, expected_state), grads = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(
        params, model_state, BATCH, KEY
    )
    tx = js.with_loss_scaling(optax.sgd(1.0), js.LossScaleConfig(1024))
    init, step = js.make_train_step(loss, tx, policy, has_state=True)
    state, metrics = step(init(params, model_state), BATCH, KEY)
    assert metrics.applied
    both = arrays(state.params), arrays(eqx.apply_updates(params, optax.tree.scale(-1, grads)))
    assert 0 < whole_error(*both) < tolerance and error(*both) < of_a_leaf
    assert error(state.model_state, expected_state) < tolerance

    before = bits(arrays((state.params, state.model_state)))
    state, metrics = step(state, poisoned(BATCH), KEY)
    assert not metrics.applied and bits(arrays((state.params, state.model_state))) == before
    assert jnp.isfinite(
        loss(js.cast_floating(state.params, "float32"), state.model_state, BATCH, KEY)[0]
    )


@pytest.mark.parametrize("framework", [linen, equinox, haiku])
def test_microbatches_and_diagnosis(framework):
    loss, params, model_state = framework()
    init, step = js.make_train_step(
        loss, optax.adam(0.01), "mixed_bfloat16", has_state=True, microbatches=2
    )
    state, first = step(init(params, model_state), BATCH, KEY)
    assert step(state, BATCH, KEY)[1].loss < first.loss
    report = js.diagnose(loss, "mixed_float16", loss_scale=2**30)(params, model_state, BATCH, KEY)
    assert report.cause == "loss_scale" and len(report.matmuls) == 2 and report.fault.paths


def test_flax_train_state_unchanged():
    loss, params, stats = linen()
    tx = js.mixed_precision(optax.adam(0.01), "mixed_float16")
    state = train_state.TrainState.create(apply_fn=Linen().apply, params=params, tx=tx)

    @jax.jit
    def step(state, batch):
        grad_fn = js.scaled_value_and_grad(
            js.autocast(loss, "mixed_float16"), state.opt_state, has_aux=True
        )
        (value, _), grads = grad_fn(state.params, stats, batch, KEY)
        return state.apply_gradients(grads=grads), value

    state, _ = step(state, poisoned(BATCH))
    assert bits(state.params) == bits(params) and js.get_loss_scale(state).total_skips == 1
    state, first = step(state, BATCH)
    assert step(state, BATCH)[1] < first


def test_haiku_takes_our_policy():
    hk.mixed_precision.set_policy(hk.Linear, js.get_policy("mixed_bfloat16"))
    try:
        loss, params, state = haiku()
        assert matmul_dtypes(loss, params, state, BATCH, KEY) == {"bfloat16"}
        assert (
            params["linear"]["w"].dtype == loss(params, state, BATCH, KEY)[0].dtype == jnp.float32
        )
    finally:
        hk.mixed_precision.clear_policy(hk.Linear)
