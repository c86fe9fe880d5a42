"""What release 0.3.0, commit 9ce748b, stored. Every release must open it."""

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
from tests.helpers import DATA, bits, error

FOLDER = DATA / "format_1_release_0_3"  # Never regenerate these.
X, W = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("float32")


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["base"]) @ params["w"] - 1) ** 2)


def start():
    """A fresh state with a loss scale, master weights, 8-bit Adam and a frozen NVFP4 weight."""
    optimizer = optax.chain(js.clip_by_global_norm(1.0), optax.adam(1e-2))
    init, step = js.make_train_step(
        loss, js.with_quantized_state(optimizer, min_size=128), "float16"
    )
    return init({"base": js.quantize(W / 8, "nvfp4", 0), "w": jnp.asarray(W[:, :8] / 8)}), step


def by_orbax(template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / "orbax", template)


def by_flax(template):
    return serialization.from_bytes(template, (FOLDER / "state.msgpack").read_bytes())


def by_pickle(_):
    return pickle.loads((FOLDER / "state.pkl").read_bytes())


def by_safetensors(template):
    return js.load_safetensors(FOLDER / "state.safetensors", like=template)


@pytest.mark.parametrize("load", [by_orbax, by_flax, by_pickle, by_safetensors])
def test_the_state_opens_whole_and_takes_the_same_next_step(load):
    fresh, step = start()
    state = jax.tree.map(jnp.asarray, load(jax.tree.map(jnp.zeros_like, fresh)))
    stored = serialization.msgpack_restore((FOLDER / "state.msgpack").read_bytes())
    assert bits(serialization.to_state_dict(state)) == bits(stored)
    scale = json.loads((FOLDER / "state_dict.json").read_text())
    assert js.state_dict(js.load_state_dict(fresh, scale)) == js.state_dict(state) == scale

    master = lambda state: np.array(optax.tree.get(state.opt_state, "master_params")["w"])
    before = master(state)
    change = master(step(state, X)[0]) - before
    assert error(change, np.load(FOLDER / "next_master_weights.npy") - before) < 1e-2


def test_a_pickled_explanation_prints():
    report = pickle.loads((FOLDER / "explanation.pkl").read_bytes())
    assert str(report).startswith("FLOPs: 100.0% float16") and "base" in report.details()
