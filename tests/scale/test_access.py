import json

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from tests.helpers import bits, types

W = jnp.ones(2)
TX = optax.chain(optax.identity(), js.with_loss_scaling(optax.sgd(1.0), js.LossScaleConfig(64)))
TORCH = dict(
    scale=500.0, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000, _growth_tracker=10
)


def test_setting_keeps_types(run):
    before = TX.init(W)
    after = run(lambda s, x: js.set_loss_scale(s, scale=x))(before, 8)
    assert js.get_loss_scale(after).scale == 8
    assert types(after) == types(before)


@pytest.mark.parametrize("at_start", [True, False])
def test_disabled(run, at_start):
    tx = js.with_loss_scaling(
        optax.sgd(1.0), js.LossScaleConfig(64, growth_interval=1, enabled=not at_start)
    )
    switch = run(lambda s, on: js.set_loss_scale(s, enabled=on))
    state = tx.init(W) if at_start else switch(tx.init(W), False)
    assert js.scale_loss(3.0, js.get_loss_scale(state)) == 3
    for grads in ([2.0, jnp.inf], [2.0, 3.0]):
        updates, state = run(tx.update)(jnp.array(grads), state)
        assert (-updates).tolist() == grads
    assert js.get_loss_scale(state).scale == 1
    assert js.get_loss_scale(state).total_skips == 0
    assert js.get_loss_scale(switch(state, True)).scale == 64


def test_a_scale_set_while_disabled_waits():
    state = js.set_loss_scale(TX.init(W), enabled=False, scale=4)
    assert js.get_loss_scale(state).scale == 1
    assert js.get_loss_scale(js.set_loss_scale(state, enabled=True)).scale == 4


def test_found_inf_skips_exactly_the_next_update(run):
    state = run(lambda s, flag: js.set_loss_scale(s, found_inf=flag))(TX.init(W), True)
    first, state = run(TX.update)(32 * W, state)
    second, state = run(TX.update)(32 * W, state)
    assert (first.tolist(), second.tolist()) == ([0, 0], [-1, -1])


def test_an_overflow_never_raises_a_scale_set_below_the_floor():
    _, state = TX.update(W * jnp.inf, js.set_loss_scale(TX.init(W), scale=0.25))
    assert js.get_loss_scale(state).scale == 0.25


@pytest.mark.parametrize(
    "change", [{"scale": 0}, {"scale": jnp.nan}, {"enabled": "no"}, {"found_inf": W}]
)
def test_bad_values(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        js.set_loss_scale(TX.init(W), **change)


def test_a_traced_value_is_checked_by_its_shape():
    with pytest.raises(TypeError, match="scale must be a real number"):
        jax.jit(lambda s, x: js.set_loss_scale(s, scale=x))(TX.init(W), W)


@pytest.mark.parametrize(
    "use",
    [
        js.get_loss_scale,
        js.set_loss_scale,
        js.state_dict,
        lambda s: js.scaled_value_and_grad(sum, s),
    ],
)
def test_none_or_two_scalers(use):
    with pytest.raises(ValueError, match="no loss scaler.*with_loss_scaling"):
        use(optax.adam(1.0).init(W))
    with pytest.raises(ValueError, match="2 loss scalers.*Keep a single"):
        use(optax.chain(TX, TX).init(W))


@pytest.mark.parametrize("enabled", [True, False])
def test_state_dict_through_json(enabled):
    _, state = TX.update(W * jnp.nan, js.set_loss_scale(TX.init(W), scale=1000))
    for _ in range(10):
        _, state = TX.update(W, state)
    state = js.set_loss_scale(state, enabled=enabled, found_inf=True)
    saved = json.loads(json.dumps(js.state_dict(state)))
    assert (saved["scale"], saved["growth_tracker"], saved["total_skips"]) == (500, 10, 1)
    assert bits(js.load_state_dict(TX.init(W), saved)) == bits(state)


def test_pytorch_state_dict():
    scale = js.get_loss_scale(js.load_state_dict(TX.init(W), TORCH))
    assert (scale.scale, scale.growth_tracker, scale.enabled) == (500, 10, True)
    with pytest.warns(UserWarning, match="LossScaleConfig.*growth_interval=3"):
        js.load_state_dict(TX.init(W), TORCH | {"growth_interval": 3})


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda d: d | {"scale": float("nan")}, "damaged: scale"),
        (lambda d: d | {"scale": "64"}, "damaged: scale"),
        (lambda d: d | {"total_skips": -1}, "damaged: total_skips"),
        (lambda d: d | {"enabled": "false"}, "damaged: enabled"),
        (lambda d: d | {"extra": 1}, "unknown keys.*extra"),
        (lambda d: {"scale": 1.0}, "lacks.*growth_tracker"),
        (lambda d: d | {"format_version": 2}, "Upgrade"),
        (lambda d: {}, "empty"),
        (lambda d: TORCH | {"scale": 0.0}, "damaged: scale"),
        (json.dumps, "json.loads"),
    ],
)
def test_damaged_state_dicts(damage, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.load_state_dict(TX.init(W), damage(js.state_dict(TX.init(W))))
