"""The forms that the 8-bit and 4-bit dots take on a GPU, run on a CPU that is taken for one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests import emulation
from tests.helpers import error, normal
from tests.quantized.narrow import BFLOAT16_STEP, DENSE, POLICIES, cast, cotangent, dense, pullback

pytestmark = pytest.mark.usefixtures("as_if_on_gpu")


def without_ties(x):
    """Returns float32 values that a GPU's rounding to bfloat16 leaves alone."""
    return np.float32(emulation.bfloat16(x))


W, X = without_ties(normal(0, 33, 20, scale=0.2)), cotangent(18, 33)


@pytest.mark.parametrize("name", ["fp8 tensor", "mxfp8"])
def test_each_product_matches_float64(name):
    y, dw, dx = jax.jit(pullback(cast(dense, name)))(W, X)
    expected = emulation.products(name, DENSE, X, W, cotangent(18, 20))
    assert max(map(error, (y, dx, dw), expected)) < BFLOAT16_STEP


@pytest.mark.parametrize("name", ["int8", "nvfp4"])
def test_bfloat16_operands_give_what_they_give_on_a_cpu(name, monkeypatch):
    on_gpu = jax.jit(pullback(cast(dense, name)))(W, X)
    monkeypatch.undo()
    on_cpu = jax.jit(pullback(cast(dense, name)))(W, X)
    assert max(map(error, on_gpu, on_cpu)) < BFLOAT16_STEP


@pytest.mark.parametrize("name, bits", [("mxfp8", "float8_e4m3fn"), ("nvfp4", "float4_e2m1fn")])
def test_a_trained_weight_is_saved_in_its_format(name, bits):
    fn = cast(dense, name)
    saved = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(fn, W, X)[1]))
    assert {x.dtype.name for x in saved if x.shape == W.shape} == {bits}
    dx = cotangent(18, 33)
    tangent = jax.jit(lambda dx: jax.jvp(lambda x: fn(W, x), (X,), (dx,))[1])(dx)
    rounded = emulation.rounded(W, name, 1, square=name == "nvfp4")
    assert error(tangent, dx @ rounded) < BFLOAT16_STEP


def block(p, x):
    x = x + jnp.tanh(x @ p["up"] + p["up_bias"]) @ p["down"] + p["down_bias"]
    x = x + (jnp.tanh(x @ p["up2"]) @ p["down2"] + p["down_bias2"])
    return jnp.square(jnp.tanh(x)).mean()


PARAMS = {k: normal(i, 64, 64, scale=0.1) for i, k in enumerate(["up", "down", "up2", "down2"])}
PARAMS |= {
    k: normal(i, 64, scale=0.1) for i, k in enumerate(["up_bias", "down_bias", "down_bias2"])
}
BATCH = normal(7, 4, 8, 64)


@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
def test_fp8_with_biases_and_a_stream_is_as_accurate_as_on_a_cpu(kind, monkeypatch):
    def gradient_error():
        grad = jax.jit(jax.grad(js.autocast(block, "mixed_float8")))
        if kind is None:
            return error(grad(PARAMS, BATCH), exact)
        types = (getattr(jax.sharding.AxisType, kind),)
        with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",), axis_types=types)):
            args = jax.device_put(PARAMS, jax.P()), jax.device_put(BATCH, jax.P("data"))
            return error(jax.device_get(grad(*args)), exact)

    exact = jax.grad(block)(PARAMS, BATCH)
    on_gpu = gradient_error()
    monkeypatch.undo()
    assert 0.9 < on_gpu / gradient_error() < 1.1


def test_faults_skip_the_step_and_zeros_do_not():
    init, step = js.make_train_step(block, optax.sgd(0.1), POLICIES["fp8 tensor"])
    applied = lambda params, x: step(init(jax.tree.map(jnp.array, params)), x)[1].applied
    for bad in (np.inf, np.nan):
        assert not applied(PARAMS, jnp.array(BATCH).at[0, 0, 0].set(bad))
        assert not applied(PARAMS | {"down": jnp.array(PARAMS["down"]).at[0, 0].set(bad)}, BATCH)
    assert applied(*jax.tree.map(np.zeros_like, (PARAMS, BATCH)))


def test_a_quantized_weight_gets_no_second_copy():
    w, x = js.quantize(normal(0, 96, 64), "nvfp4"), normal(1, 128, 64)
    layer = js.autocast(lambda w, x: jnp.tanh(x @ w.T), "mixed_mxfp8")
    saved = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(lambda x: layer(w, x), x)[1]))
    assert {z.dtype for z in saved if z.size == 96 * 64} == {w.values.dtype}
