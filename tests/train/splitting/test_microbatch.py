import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests.helpers import bits, error, mlp_batch, mlp_loss, mlp_params, poisoned

SGD = optax.sgd(1.0)


def once(loss, params, *args, optimizer=SGD, policy="float32", state=(), **options):
    init, step = js.make_train_step(loss, optimizer, policy, **options)
    return step(init(params, *state), *args)


@pytest.mark.parametrize("policy, tolerance", [("float32", 1e-6), ("mixed_float16", 1e-3)])
def test_slices_add_up_to_the_whole_batch(policy, tolerance):
    (whole, one), (sliced, four) = (
        once(mlp_loss, mlp_params(), mlp_batch(), policy=policy, microbatches=n) for n in (1, 4)
    )
    assert four.applied and error(sliced.params, whole.params) < tolerance
    np.testing.assert_allclose(
        [four.loss, four.grad_norm], [one.loss, one.grad_norm], rtol=tolerance
    )


def test_clipping_and_the_scale_act_once():
    tx = js.with_loss_scaling(
        optax.chain(js.clip_by_global_norm(2.0), SGD), js.LossScaleConfig(8, growth_interval=1)
    )
    state, _ = once(
        lambda w, x: w * x.mean(), 0.0, jnp.array([10.0, -8]), optimizer=tx, microbatches=2
    )
    assert (state.params, js.get_loss_scale(state).scale) == (-1, 16)


def test_accumulation_is_float32_for_16_bit_parameters():
    _, metrics = once(
        lambda w, x: w * x.mean(), 0.0, jnp.ones(1024), policy="bf16", microbatches=1024
    )
    assert metrics.grad_norm == 1


def token_mean(w, x, mask):
    return (w * x * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    "mask, expected",
    [([[1, 0, 0], [1, 1, 1]], 1), ([[1, 0, 0], [0, 0, 0]], 4), ([[0, 0, 0], [0, 0, 0]], 0)],
)
def test_weighting_by_tokens(mask, expected):
    x = jnp.array([[4.0, 4, 4], [0, 0, 0]])
    state, metrics = once(
        token_mean,
        1.0,
        x,
        jnp.array(mask),
        policy="mixed_float16",
        microbatches=2,
        microbatch_weight=lambda x, mask: mask.sum(),
    )
    assert metrics.applied and (state.params, metrics.loss) == (1 - expected, expected)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_state_is_threaded_and_each_slice_has_its_own_key(make_key):
    def loss(w, seen, x, key, gain):
        return w * gain, (10 * seen + x[0], jax.random.uniform(key))

    state, metrics = once(
        loss,
        1.0,
        jnp.arange(1, 7),
        make_key(0),
        2.0,
        state=(0,),
        has_state=True,
        has_aux=True,
        microbatches=3,
    )
    assert state.model_state == 135 and len(set(metrics.aux.tolist())) == 3


def test_one_bad_slice_skips_the_step_once():
    loss = lambda p, calls, batch: (mlp_loss(p, batch), calls + 1)
    batch = poisoned(mlp_batch(), row=9)
    state, _ = once(
        loss,
        mlp_params(),
        batch,
        policy="mixed_float16",
        state=(0,),
        has_state=True,
        microbatches=4,
    )
    assert bits(state.params) == bits(mlp_params()) and state.model_state == 0
    assert js.get_loss_scale(state).scale == 32768


def test_batch_argnums():
    state, _ = once(
        lambda w, shared, x: w * shared.sum() * x.mean(),
        0.0,
        jnp.ones(4),
        jnp.ones(4),
        microbatches=2,
        batch_argnums=[1],
    )
    assert state.params == -4


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((jnp.ones(6),), {}, "does not divide the batch of 6"),
        ((jnp.ones(8), jnp.ones(4)), {}, "differ in their first dimension.*batch_argnums"),
        ((1.0,), {}, "needs a batch"),
        ((jnp.ones(8),), {"batch_argnums": [1]}, "does not fit"),
        ((jnp.ones(8),), {"microbatch_weight": lambda x: x}, "scalar"),
        ((jnp.ones(8),), {"microbatch_weight": 1.0}, "function"),
        ((jnp.ones(8),), {"microbatches": 0}, "whole number"),
        ((jnp.ones(2), jax.random.PRNGKey(0)), {"microbatches": 2}, "jax.random.key"),
    ],
)
def test_bad_batches(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        once(lambda w, *xs: w, 1.0, *args, **{"microbatches": 4} | options)


def test_an_old_style_key_outside_batch_argnums_is_split():
    loss = lambda w, x, key: (w, jax.random.uniform(key))
    _, metrics = once(
        loss, 1.0, jnp.ones(2), jax.random.PRNGKey(0), has_aux=True, microbatches=2, batch_argnums=0
    )
    assert metrics.aux[0] != metrics.aux[1]


def test_float64():
    with jax.enable_x64():
        state, metrics = once(
            lambda w, x: w * x.mean(), 1.0, np.arange(3.0), policy="f64", microbatches=3
        )
        np.testing.assert_allclose([metrics.loss, 1 - state.params], 1, rtol=1e-15)
