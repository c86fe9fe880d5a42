"""What every transformation promises."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from orbax import checkpoint as ocp

import jmp_scaling as js
from tests.helpers import bits, flat, types

ONE = js.LossScaleConfig(init_scale=1)
MAKERS = {
    "loss_scaling": lambda inner: js.with_loss_scaling(inner, ONE),
    "mixed_precision": lambda inner: js.mixed_precision(inner, "float16", ONE),
    "master": js.with_master_weights,
    "kahan": js.with_kahan_summation,
    "stochastic": lambda inner: js.with_stochastic_rounding(inner, jax.random.key(0)),
    "quantized": lambda inner: js.with_quantized_state(inner, min_size=8),
    "norm": lambda inner: js.clip_by_global_norm(100.0),
    "value": lambda inner: js.clip_by_value(100.0),
}
every = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
wrappers = pytest.mark.parametrize("make", list(MAKERS.values())[:6], ids=list(MAKERS)[:6])
DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16]


def mixed_tree():
    return {d.dtype.name: jnp.linspace(1, 2, 8).astype(d) for d in DTYPES} | {"none": None}


@every
def test_strict_promotion(make, strict):
    tx, params = make(optax.sgd(0.5, momentum=0.9)), mixed_tree()
    assert js.all_finite(jax.jit(tx.update)(params, tx.init(params), params))


@every
def test_types_are_stable_for_any_mix_of_dtypes(make):
    tx, traces = make(optax.adamw(1e-3)), []
    pairs = list(itertools.product(DTYPES, DTYPES))
    params = [jnp.ones(3, p) for p, _ in pairs] + [jnp.array(1.0)]
    grads = [jnp.ones(3, g) for _, g in pairs] + [jnp.array(1.0)]

    def body(state, _):
        traces.append(1)
        new = tx.update(grads, state, params)[1]
        assert types(new) == types(state)
        return new, None

    state, _ = jax.lax.scan(body, tx.init(params), length=3)
    assert types(state) == types(tx.init(params))
    assert len(traces) == 1


@every
def test_abstract_init_and_spare_arguments(make):
    tx, params = make(optax.adam(1e-3)), mixed_tree()
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    abstract = jax.tree.leaves(jax.eval_shape(tx.init, params))
    assert [(x.shape, x.dtype) for x in abstract] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(tx.init(params))
    ]
    updates, _ = tx.update(params, tx.init(params), params=params, unused=object())
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    assert tx.update({}, tx.init({}), {})[0] == {}


@wrappers
def test_extra_arguments_reach_the_inner_optimizer(make, run):
    def update(updates, state, params=None, *, gain, label):
        assert label == "text"
        return updates * gain, state

    tx, w = make(optax.GradientTransformationExtraArgs(optax.identity().init, update)), jnp.ones(2)
    updates, _ = run(lambda gain: tx.update(w, tx.init(w), w, gain=gain, label="text"))(3.0)
    assert updates.tolist() == [3, 3]


@wrappers
def test_float32_parameters_get_the_inner_optimizers_updates(make, run):
    inner, w = optax.adamw(0.1), jnp.array([1.0, -2.0])
    tx = make(inner)
    expected = inner.update(w, inner.init(w), w)[0]
    np.testing.assert_allclose(run(tx.update)(w, tx.init(w), w)[0], expected, rtol=1e-6)


@wrappers
def test_adam_on_float16_with_a_zero_gradient(make, run):
    tx, w = make(optax.adam(1e-3)), jnp.array([1.0, 3e-7, -6e4], jnp.float16)
    updates, state = run(tx.update)(jnp.zeros_like(w), tx.init(w), w)
    assert bits(optax.apply_updates(w, updates)) == bits(w)
    assert js.all_finite(state)


@wrappers
def test_injected_hyperparameters_stay_float32(make, run):
    tx, w = make(optax.inject_hyperparams(optax.adam)(1e-3)), jnp.ones(2, jnp.bfloat16)
    _, state = run(tx.update)(w, tx.init(w), w)
    assert optax.tree.get(state, "b2") == np.float32(0.999)


@wrappers
def test_the_inner_optimizer_must_be_one(make):
    with pytest.raises(TypeError, match="optax transformation"):
        make(optax.adam)


@every
@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shardings_are_stable(make, mode):
    mesh = jax.make_mesh((4,), ("d",), (mode,), devices=jax.devices("cpu"))
    tx, plain = make(optax.adam(1e-2)), mixed_tree()
    expected = jax.jit(tx.update)(plain, tx.init(plain), plain)[0]
    with jax.set_mesh(mesh):
        params = jax.device_put(plain, jax.P("d"))
        updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    assert all(
        x.sharding.spec == jax.P("d") for x in jax.tree.leaves((updates, state)) if x.size == 8
    )
    np.testing.assert_allclose(flat(updates), flat(expected), rtol=1e-6)


@every
def test_states_survive_saving_and_donation(make, tmp_path):
    tx, params = make(optax.adam(1e-3)), mixed_tree()
    _, state = jax.jit(tx.update, donate_argnums=1)(params, tx.init(params), params)
    assert bits(serialization.from_bytes(tx.init(params), serialization.to_bytes(state))) == bits(
        state
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert bits(checkpointer.restore(tmp_path / "state", tx.init(params))) == bits(state)
