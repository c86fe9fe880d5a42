"""Quantized arrays that are restored into a template of another layout."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from orbax import checkpoint as ocp

import jmp_scaling as js
from jmp_scaling._quantized import restored
from jmp_scaling._quantized.packing import pack
from tests.helpers import bits, error, normal

W = normal(0, 64, 64)


@pytest.fixture
def by_orbax(tmp_path):
    def round_trip(saved, template):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", saved)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "state", template)

    return round_trip


@pytest.fixture
def by_flax():
    return lambda saved, like: serialization.from_bytes(like, serialization.to_bytes(saved))


def start(min_size):
    tx = js.with_quantized_state(optax.adam(1e-2), min_size=min_size)
    init, step = js.make_train_step(lambda p: jnp.sum(p["w"] ** 2), tx, "float32", donate=False)
    return init({"w": W}), step


@pytest.mark.parametrize("saved, now, word", [(4096, 8192, "smaller"), (8192, 4096, "larger")])
def test_another_min_size(by_orbax, by_flax, saved, now, word):
    (state, old_step), (fresh, step) = start(saved), start(now)
    state, _ = old_step(state)
    step(fresh)  # A step that has already run still checks a state that it did not produce.
    with pytest.raises(ValueError, match=f"'0/mu/w' was saved with a {word} min_size"):
        step(by_orbax(state, fresh))
    # Flax restores the arrays as they were saved, so the run goes on in the saved layout.
    assert bits(step(by_flax(state, fresh))[0]) == bits(old_step(state)[0])


def test_another_min_size_in_nnx():
    model = nnx.Linear(64, 64, use_bias=False, rngs=nnx.Rngs(0))
    tx = js.mixed_precision(js.with_quantized_state(optax.adam(1), min_size=8192), "float32")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    codes = pack(W)[0].astype(jnp.float32)
    nnx.update(optimizer, jax.tree.map(lambda x: codes if x.ndim else x, nnx.state(optimizer)))
    with pytest.raises(ValueError, match="smaller min_size"):
        js.nnx.make_train_step(lambda m: m(W).sum(), "float32")(model, optimizer)


def test_a_running_loop_reads_nothing(monkeypatch):
    state, step = start(8192)
    state, _ = step(state)
    read = []
    monkeypatch.setattr(restored, "_corner", lambda x, axis: read.append(x))
    for _ in range(2):
        state, _ = step(state)
    assert all(isinstance(x, jax.core.Tracer) for x in read)


@pytest.mark.parametrize(
    "saved, now",
    [
        ("mxfp8", "mxfp4"),
        ("float8_e5m2", "float8_e4m3fn"),
        ("float8_e4m3fn", "int8"),
        ("float8_e5m2", "int8"),
    ],
)
def test_weights_in_a_format_of_less_range(by_orbax, by_flax, saved, now):
    weights, template = ({"base": js.quantize(normal(0, 80, 64), f, -1)} for f in (saved, now))
    assert bits(by_flax(weights, template)) == bits(weights)
    base = by_orbax(weights, template)["base"]
    with pytest.raises(ValueError, match="saved in another format"):
        js.dequantize(base)
    loss = lambda p: jnp.sum(js.dequantize(p["base"]) @ p["w"])
    init, step = js.make_train_step(loss, optax.sgd(1), "float32", trainable="^w")
    with pytest.raises(ValueError, match="'base' was saved in another format"):
        step(init({"base": base, "w": W}))

    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    model.base = nnx.Variable(base)
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(1), "float32"), wrt=nnx.Param)
    with pytest.raises(ValueError, match="'base.*saved in another format"):
        js.nnx.make_train_step(lambda m: m(W).sum(), "float32")(model, optimizer)


def test_nvfp4_restored_by_flax_as_another_format(by_flax):
    with pytest.raises(ValueError, match="saved in another format"):
        js.dequantize(by_flax(js.quantize(W, "nvfp4"), js.quantize(W, "mxfp4")))


@pytest.mark.parametrize("format", ["mxfp4", "int8", "float8_e4m3fn"])
def test_unusual_weights_are_not_refused(format):
    signs = jnp.sign(W)
    for w in (0 * W, 0 * W + 0.02, 3 * signs, signs * W[:, :1], W.at[0, 0].set(jnp.nan)):
        js.dequantize(js.quantize(w, format))


@pytest.mark.parametrize("gradient", [0 * W + 100, jnp.round(3 * W)])
def test_whole_numbers_in_a_moment_are_not_refused(gradient):
    tx = js.with_quantized_state(optax.trace(0.9), min_size=8192)
    assert error(js.inner_state(tx.update(gradient, tx.init(W))[1]).trace, gradient) == 0


@pytest.mark.parametrize("inner", [optax.adadelta(1.0), optax.contrib.cocob(), optax.ema(0.99)])
def test_what_cannot_take_8_bits_is_left_whole(inner):
    def run(tx):
        step = lambda state, g: tx.update(g, state, W)[::-1]
        return jax.lax.scan(step, tx.init(W), normal(1, 20, 64, 64))[1]

    assert error(run(js.with_quantized_state(inner)), run(inner)) < 1e-6


@pytest.mark.parametrize("how", ["by_orbax", "by_flax"])
def test_a_checkpoint_that_holds_such_arrays_in_8_bits_goes_on(request, how):
    inner = optax.scale_by_adadelta()
    tx, exact = js.with_quantized_state(inner), optax.ScaleByAdaDeltaState(W**2, W.T**2)
    codes, scales = zip(*map(pack, exact), strict=True)
    saved = js.QuantizedState(jnp.uint32(3), list(scales), type(exact)(*codes))
    state = request.getfixturevalue(how)(saved, tx.init(W))
    exact = js.inner_state(saved)
    assert bits(js.inner_state(state)) == bits(exact)
    for _ in range(2):
        (ours, state), (expected, exact) = jax.jit(tx.update)(W, state), inner.update(W, exact)
    # Only orbax casts the codes to the template's float32, so only that run leaves 8 bits.
    assert error(ours, expected) < (1e-6 if how == "by_orbax" else 0.03)
    assert np.isfinite(ours).all()
