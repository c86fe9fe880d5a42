import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from orbax import checkpoint as ocp

import jmp_scaling as js
from tests.helpers import DATA, bits, error, mlp_batch, mlp_loss, mlp_params, poisoned, types

BATCHES = [mlp_batch(seed=i) if i != 2 else poisoned(mlp_batch()) for i in range(7)]
FORMAT_1 = DATA / "format_1"  # Never regenerate these: every release must open them.


def every_state():
    """A step whose state holds each of the library's states, and an accumulation window."""
    groups = {
        "w1": js.with_kahan_summation(optax.sgd(0.1)),
        "w2": js.with_stochastic_rounding(optax.sgd(0.1), jax.random.key(0)),
        "b": optax.sgd(0.1),
    }
    inner = optax.chain(
        js.clip_by_value(1.0),
        js.clip_by_global_norm(1.0),
        optax.partition(groups, {k: k for k in groups}),
    )
    tx = js.with_loss_scaling(
        optax.MultiSteps(inner, 3), js.LossScaleConfig(1024, growth_interval=3)
    )
    loss = lambda params, calls, batch: (mlp_loss(params, batch), calls + 1)
    init, step = js.make_train_step(loss, tx, "f16", has_state=True)
    return lambda place=lambda x: x: init(place(mlp_params()), 0), step


def advance(step, state, batches):
    for batch in batches:
        state = jax.block_until_ready(step(state, batch)[0])
    return state


def through_orbax(state, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", template)


def through_flax(state, template, folder):
    return serialization.from_bytes(template, serialization.to_bytes(state))


@pytest.mark.parametrize("reload", [through_orbax, through_flax])
def test_resuming_is_bit_for_bit_after_any_step(reload, tmp_path):
    fresh, step = every_state()
    expected = bits(advance(step, fresh(), BATCHES))
    for stop in (1, 3, 4):  # Inside a window, after a skip, and at a window's end.
        state = reload(advance(step, fresh(), BATCHES[:stop]), fresh(), tmp_path / str(stop))
        assert bits(advance(step, state, BATCHES[stop:])) == expected


def test_resuming_on_another_number_of_devices(tmp_path):
    def on(count):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:count], "d")
        return lambda tree: jax.device_put(tree, jax.NamedSharding(mesh, jax.P("d")))

    fresh, step = every_state()
    state = advance(step, fresh(on(4)), map(on(4), BATCHES[:3]))
    state = advance(step, through_orbax(state, fresh(on(2)), tmp_path), map(on(2), BATCHES[3:]))
    expected = advance(step, fresh(), BATCHES)
    assert len(state.params["w1"].devices()) == 2
    assert (
        js.state_dict(state) == js.state_dict(expected)
        and error(state.params, expected.params) < 1e-3
    )


def test_format_1_opens_whole():
    fresh, step = every_state()
    stored = (FORMAT_1 / "state.msgpack").read_bytes()
    state = serialization.from_bytes(fresh(), stored)
    raw = serialization.msgpack_restore(stored)
    assert bits(serialization.to_state_dict(state)) == bits(raw)
    with ocp.StandardCheckpointer() as checkpointer:
        assert bits(checkpointer.restore(FORMAT_1 / "orbax", fresh())) == bits(state)

    saved = json.loads((FORMAT_1 / "state_dict.json").read_text())
    assert js.state_dict(js.load_state_dict(fresh(), saved)) == js.state_dict(state) == saved
    assert (state.step, state.model_state, saved["scale"], saved["total_skips"]) == (5, 4, 512, 1)
    resumed, expected = advance(step, state, BATCHES[5:]), advance(step, fresh(), BATCHES)
    assert error(resumed.params, expected.params) < 1e-3
    assert resumed.params["w1"].dtype == jnp.float16 and np.isfinite(resumed.params["w1"]).all()


def test_a_pickle_of_format_1_opens_whole():
    fresh, step = every_state()
    stored = pickle.loads((FORMAT_1 / "pickled.pkl").read_bytes())
    expected = serialization.from_bytes(fresh(), (FORMAT_1 / "state.msgpack").read_bytes())
    assert types(stored["state"]) == types(expected)
    assert error(stored["state"], expected) < 1e-3
    assert advance(step, stored["state"], BATCHES[5:]).step == 7
    assert stored["metrics"].applied
    assert js.dequantize(stored["quantized"]).tolist() == [896, -3]
    assert stored["policy"] == js.get_policy("p=f32,c=bf16,o=f32,fp8=row:128")
    assert stored["config"] == js.LossScaleConfig(8)
    assert stored["jmp"].loss_scale == 8
    assert "2 Triton" in str(stored["kernels"])
    assert "100.0% float16" in str(stored["explanation"])
    assert "x already holds inf" in str(stored["diagnosis"])
