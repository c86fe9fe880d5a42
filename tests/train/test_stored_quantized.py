"""Quantized and frozen states that commit 7203b5e stored. Every release must open them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from orbax import checkpoint as ocp

import jmp_scaling as js
from tests.helpers import DATA, bits, error, normal

FOLDER = DATA / "format_1_quantized"  # Never regenerate these.
# A format and the axis of its scales. 40 rows leave a short last block.
KINDS = {
    "e4m3": (jnp.float8_e4m3fn, None),
    "e5m2": (jnp.float8_e5m2, None),
    "e4m3_rows": (jnp.float8_e4m3fn, 0),
    "int8": ("int8", 0),
    "mxfp8": ("mxfp8", 0),
    "mxfp4": ("mxfp4", 0),
    "nvfp4": ("nvfp4", 0),
}


def loss(params, x):
    base = sum(js.dequantize(w) for w in params["base"].values()) + params["frozen"]
    return jnp.mean((jnp.tanh(x @ base) @ params["trained"]["w"] + params["trained"]["b"]) ** 2)


def start():
    """A fresh state, with 8-bit Adam, a frozen bfloat16 weight and each kind of `Quantized`."""
    weights = (normal(i, 40, 8, scale=0.05) for i in range(len(KINDS)))
    params = {
        "base": {name: js.quantize(next(weights), *kind) for name, kind in KINDS.items()},
        "frozen": normal(8, 40, 8, scale=0.05).astype(jnp.bfloat16),
        "trained": {"w": normal(9, 8, 70), "b": jnp.zeros(70)},
    }
    optimizer = js.with_quantized_state(optax.adam(1e-2), min_size=128)
    init, step = js.make_train_step(loss, optimizer, "float32", trainable="trained")
    return init(params), step


def advance(step, state, steps):
    for i in steps:
        state, _ = step(state, normal(100 + i, 16, 40))
    return state


def meaning(state):
    """What the stored codes stand for, in float32."""
    (adam, _), base = js.inner_state(state.opt_state), state.params["base"]
    weights = {name: js.dequantize(w) for name, w in base.items()}
    return weights | {"mu": adam.mu["trained"]["w"], "nu": adam.nu["trained"]["w"]}


def by_orbax(template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / "orbax", template)


def by_flax(template):
    return serialization.from_bytes(template, (FOLDER / "state.msgpack").read_bytes())


def by_pickle(template):
    return pickle.loads((FOLDER / "state.pkl").read_bytes())


@pytest.mark.parametrize("load", [by_orbax, by_flax, by_pickle])
def test_it_opens_whole_with_the_same_values_and_resumes(load):
    fresh, step = start()
    state = load(jax.tree.map(jnp.zeros_like, fresh))
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    stored = serialization.msgpack_restore((FOLDER / "state.msgpack").read_bytes())
    assert bits(serialization.to_state_dict(state)) == bits(stored)

    state, recorded = jax.tree.map(jnp.asarray, state), dict(np.load(FOLDER / "values.npz"))
    expected_w = recorded.pop("w after 5 steps")
    for name, values in meaning(state).items():
        np.testing.assert_allclose(values, recorded.pop(name), rtol=1e-6)
    assert not recorded

    before, frozen = np.array(state.params["trained"]["w"]), bits(state.params["frozen"])
    state = advance(step, state, range(3, 5))
    assert (state.step, bits(state.params["frozen"])) == (5, frozen)
    assert error(state.params["trained"]["w"] - before, expected_w - before) < 1e-3
