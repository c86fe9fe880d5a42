import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmp_scaling as js
from jmp_scaling import LossScaleConfig as Config

pytestmark = pytest.mark.usefixtures("strict")


def at(scale):
    return js.init_loss_scale(Config(init_scale=scale, dynamic=False))


def states(run, config, finite):
    update = run(functools.partial(js.update_loss_scale, config=config))
    history = [js.init_loss_scale(config)]
    for flag in finite:
        history.append(update(history[-1], bool(flag)))
    return history[1:]


def test_scaling_and_unscaling(run):
    assert run(js.scale_loss)(1.0, js.init_loss_scale(Config())) == 65536
    assert run(js.scale_loss)(0.5, at(100)) == 50
    grads = run(js.unscale)(jnp.array([100.0, 200, 300]), at(100))
    assert grads.tolist() == [1, 2, 3]
    assert run(js.all_finite)(grads)


def test_float16_is_widened_first(run):
    assert run(js.scale_loss)(jnp.float16(4), at(2**15)) == 131072
    np.testing.assert_allclose(run(js.unscale)(jnp.float16(5e-4), at(2**15)), 1.526e-8, rtol=1e-3)


def test_complex(run):
    assert run(js.unscale)(jnp.array(8 + 16j), at(8)) == 1 + 2j
    assert not run(js.all_finite)(jnp.array(complex(1, np.inf)))


def test_other_leaves_are_untouched_and_finite(run):
    others = [
        jnp.arange(2),
        jnp.array(True),
        np.zeros(2, jax.dtypes.float0),
        jax.random.key(0),
        len,
    ]

    def check(state):
        out = js.unscale([*others, None, jnp.zeros(0)], state)
        assert all(a is b for a, b in zip(out, others, strict=False))
        assert out[-2] is None and out[-1].shape == (0,) and js.unscale({}, state) == {}
        return js.all_finite(out), js.all_finite({})

    assert all(run(check)(at(8)))
    assert not js.all_finite([float("nan")])


def test_one_overflow(run):
    (state,) = states(run, Config(init_scale=1000), [False])
    assert (state.scale, state.growth_tracker, state.total_skips) == (500, 0, 1)
    assert state.found_inf


@pytest.mark.parametrize(
    "config, finite, expected",
    [
        (Config(100, growth_interval=3), [1] * 6, [100, 100, 200, 200, 200, 400]),
        (Config(2**15, growth_interval=1, max_scale=65504), [1] * 3, [65504] * 3),
        (Config(2**15, growth_interval=1, max_scale=65536), [1] * 3, [65536] * 3),
        (Config(growth_interval=1), [1] * 200, [2**32]),
        (Config(min_scale=256), [0] * 15, [256]),
        (Config(1024, hysteresis=2), [0, 1, 0, 0, 0], [1024, 1024, 1024, 512, 256]),
        (Config(1, growth_interval=1, dynamic=False), [0, 1], [1, 1]),
    ],
)
def test_the_rule(run, config, finite, expected):
    history = states(run, config, finite)
    assert [float(s.scale) for s in history][-len(expected) :] == expected
    assert [not s.found_inf for s in history] == finite


@given(
    st.lists(st.booleans(), min_size=40, max_size=40),
    st.builds(
        Config,
        init_scale=st.sampled_from([4, 100, 1024]),
        growth_factor=st.sampled_from([1.5, 2, 16]),
        backoff_factor=st.sampled_from([0.1, 0.5]),
        growth_interval=st.integers(1, 4),
        min_scale=st.sampled_from([0.25, 3]),
        max_scale=st.sampled_from([1024, 5000]),
        hysteresis=st.integers(1, 3),
        dynamic=st.sampled_from([True, True, False]),
    ),
)
def test_the_rule_follows_a_plain_model(finite, config):
    scale, good, bad, skips = np.float32(config.init_scale), 0, 0, 0
    for flag, state in zip(finite, states(jax.jit, config, finite), strict=True):
        good, bad, skips = (good + 1, 0, skips) if flag else (0, bad + 1, skips + 1)
        if good == config.growth_interval:
            good = 0
            if config.dynamic:
                scale = np.float32(min(scale * config.growth_factor, config.max_scale))
        if bad >= config.hysteresis and config.dynamic:
            scale = np.float32(max(scale * config.backoff_factor, config.min_scale))
        assert (state.scale, state.growth_tracker) == (scale, good)
        assert (state.consecutive_skips, state.total_skips) == (bad, skips)


def test_counts_do_not_wrap():
    state = js.init_loss_scale()._replace(total_skips=jnp.int32(2**31 - 1))
    assert js.update_loss_scale(state, False).total_skips == 2**31 - 1


@pytest.mark.parametrize("value", [1024, 1024.0, np.float16(1024), jnp.float16(1024)])
def test_the_scale_is_float32(value):
    scale = js.init_loss_scale(Config(init_scale=value)).scale
    assert (scale, scale.dtype, scale.weak_type) == (1024, jnp.float32, False)


@pytest.mark.parametrize(
    "policy, expected",
    [
        ("mixed_float16", Config()),
        ("p=f16,c=f32", Config()),
        ("mixed_bfloat16", Config(init_scale=1, dynamic=False)),
        ("mixed_float8", Config(init_scale=1024)),
        ("float32", Config(enabled=False)),
    ],
)
def test_presets(policy, expected):
    assert Config.for_policy(policy) == expected


@pytest.mark.parametrize(
    "name, values",
    {
        "init_scale": [0, -1, np.inf, np.nan, 0.5, 2.0**33, "8", None, True, [1.0]],
        "growth_factor": [1, np.inf, np.nan],
        "backoff_factor": [0, 1, np.nan],
        "growth_interval": [0, 1.5, 2**31, np.nan],
        "min_scale": [0, 2.0**40],
        "max_scale": [np.inf, 1e39],
        "hysteresis": [0],
        "dynamic": ["no", 0],
        "enabled": [None],
    }.items(),
)
def test_senseless_settings_are_named(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            Config(**{name: value})


@pytest.mark.parametrize("loss", [jnp.ones(1), 1, jnp.array(1j), (1.0, 2.0), None, True])
def test_the_loss_must_be_a_real_scalar(loss):
    with pytest.raises(TypeError, match="real scalar"):
        js.scale_loss(loss, at(8))


def test_mixed_up_arguments():
    with pytest.raises(TypeError, match="all_finite"):
        js.update_loss_scale(at(8), jnp.ones(2))
    with pytest.raises(TypeError, match="get_loss_scale"):
        js.unscale(jnp.ones(2), 8.0)
