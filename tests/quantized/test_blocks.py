import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from orbax import checkpoint as ocp

import jmp_scaling as js
from tests import emulation
from tests.helpers import DATA, bits, error, normal

NAMES = ["mxfp8", "mxfp4", "nvfp4", "int8"]
every = pytest.mark.parametrize("name", NAMES)
RECORDED = json.loads((DATA / "torchao_block_formats.json").read_text())["cases"]


def rows(array):
    return [row.tobytes().hex() for row in np.asarray(array)]


@pytest.mark.parametrize("case", RECORDED)
@pytest.mark.parametrize("recorded", ["mxfp8_rceil", "mxfp4_rceil", "nvfp4"])
def test_the_bits_are_torchaos(run, case, recorded):
    x = np.array([np.frombuffer(bytes.fromhex(row), "<f4") for row in RECORDED[case]["input"]])
    q = run(lambda x: js.quantize(x, recorded.removesuffix("_rceil")))(x)
    scales = q.scale.values if recorded == "nvfp4" else q.scale
    assert rows(scales) == RECORDED[case][recorded]["scales"]
    assert rows(q.values) == RECORDED[case][recorded]["codes"]


@given(
    st.sampled_from(NAMES),
    st.sampled_from([(1,), (33,), (5, 40), (64, 17), (3, 70, 2)]),
    st.integers(-3, 2),
    st.integers(-25, 25),
)
def test_any_axis_and_size_matches_float64(name, shape, axis, magnitude):
    x, axis = normal(1, *shape, scale=10.0**magnitude), axis % len(shape)
    ours = jax.jit(lambda x: js.dequantize(js.quantize(x, name, axis)))(x)
    np.testing.assert_allclose(ours, emulation.rounded(x, name, axis), rtol=1e-6)


@every
@pytest.mark.parametrize("largest", [0, 1e-30, 448, np.finfo(np.float32).max])
def test_finite_stays_finite_and_a_block_of_zeros_stays_zero(run, name, largest):
    x = np.zeros((2, 70), np.float32)
    x[0, :2] = largest, -largest / 2
    back = run(lambda x: js.dequantize(js.quantize(x, name)))(x)
    np.testing.assert_allclose(back, x, rtol=0.2)


@every
@pytest.mark.parametrize("bad", [jnp.inf, -jnp.inf, jnp.nan])
def test_a_fault_is_not_hidden(run, name, bad):
    q = run(lambda x: js.quantize(x, name))(jnp.ones(40).at[35].set(bad))
    assert not js.all_finite(q)
    assert not jnp.isfinite(js.dequantize(q)[35])


@every
def test_an_empty_array(name):
    assert js.dequantize(js.quantize(jnp.ones((0, 40)), name)).shape == (0, 40)


@every
def test_stacked_layers_are_expanded_one_at_a_time(name):
    layers = normal(0, 3, 8, 40)
    stacked = jax.vmap(lambda w: js.quantize(w, name))(layers)
    each = [js.dequantize(js.quantize(w, name)) for w in layers]
    np.testing.assert_allclose(jax.lax.map(js.dequantize, stacked), each, rtol=1e-6)
    np.testing.assert_allclose(js.dequantize(stacked), each, rtol=1e-6)


@every
@pytest.mark.parametrize("size", [256, 72])
def test_explicit_sharding_is_kept(name, size):
    x, both = normal(0, 4, size), lambda x: js.dequantize(js.quantize(x, name))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))):
        ours = jax.jit(both)(jax.device_put(x, jax.P("a", "b")))
    assert ours.sharding.spec == jax.P("a", "b")
    assert error(ours, both(x)) < 1e-6


@every
def test_it_can_be_checkpointed(name, tmp_path):
    q = js.quantize(normal(0, 3, 41), name)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "q", q)
        checkpointer.wait_until_finished()
        assert bits(checkpointer.restore(tmp_path / "q", q)) == bits(q)


def test_misuse():
    with pytest.raises(ValueError, match="'mxfp8', 'mxfp4', 'nvfp4', 'int8'"):
        js.quantize(jnp.ones(2), "nf4")
    with pytest.raises(ValueError, match="along one axis"):
        js.quantize(jnp.ones((2, 2)), "mxfp8", axis=(0, 1))
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: js.dequantize(js.quantize(x, "nvfp4")).sum())(jnp.ones(2))
