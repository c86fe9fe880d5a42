import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jmp_scaling as js
from tests.helpers import normal

pytestmark = pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])


def quantizer(run, dtype, axis=None):
    return run(lambda x: js.quantize(x, dtype, axis))


def test_every_code_and_every_tie(run, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    np.testing.assert_array_equal(
        run(js.dequantize)(js.Quantized(codes, jnp.float32(2))), 2 * values
    )
    finite = values[np.isfinite(values)]
    ties = (np.sort(finite)[1:] + np.sort(finite)[:-1]) / 2
    x = np.concatenate([finite, ties, ties * np.float32(1.001), ties * np.float32(0.999)])
    q = quantizer(run, dtype)(8 * x)
    assert (q.scale, q.scale.dtype, q.values.dtype) == (8, jnp.float32, dtype)
    assert np.asarray(q.values).tobytes() == x.astype(dtype).tobytes()


@pytest.mark.parametrize("largest", [0, 1e-37, 1e-5, 465, 1e30, np.finfo(np.float32).max])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1)])
def test_finite_stays_finite_and_zero_stays_zero(run, dtype, largest, axis):
    x = np.float32([[1, -0.5, 0], [0, 0, 0]]) * np.float32(largest)
    q = quantizer(run, dtype, axis)(x)
    assert js.all_finite(q) and (q.scale > 0).all()
    np.testing.assert_allclose(js.dequantize(q), x, rtol=0.125)


def test_rows_get_their_own_scales(dtype):
    x = normal(0, 3, 16) * jnp.array([[1e-9], [1], [1e9]])
    q = js.quantize(x, dtype, axis=-1)
    assert q.scale.shape == (3, 1)
    assert (jnp.linalg.norm(js.dequantize(q) - x, axis=1) < 0.08 * jnp.linalg.norm(x, axis=1)).all()


@pytest.mark.parametrize("bad", [jnp.inf, -jnp.inf, jnp.nan])
def test_non_finite_is_not_hidden(run, dtype, bad):
    assert not js.all_finite(js.dequantize(quantizer(run, dtype)(jnp.array([1, bad]))))
    assert not js.all_finite(js.cast_floating(jnp.array([1, bad]), dtype))


def test_a_policys_cast_saturates(run, dtype):
    policy, largest = js.Policy(jnp.float32, dtype, jnp.float32), float(jnp.finfo(dtype).max)
    tree = [jnp.array([1, 1e9, -3e38]), jnp.array([65504], jnp.float16)]
    back = run(lambda t: policy.cast_to_output(policy.cast_to_compute(t)))(tree)
    assert [x.tolist() for x in back] == [[1, largest, -largest], [largest]]


def test_misuse(dtype):
    with pytest.raises(ValueError, match="float8_e4m3fn or"):
        js.quantize(jnp.ones(2), jnp.float16)
    with pytest.raises(TypeError, match="floating"):
        js.quantize(jnp.arange(2), dtype)
    with pytest.raises(ValueError, match="axis"):
        js.quantize(jnp.ones(2), dtype, axis=1)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: js.dequantize(js.quantize(x, dtype)))(1.0)


def test_quantizing_under_vmap(dtype):
    x = jnp.array([[1.0, 1], [100, 100]])
    np.testing.assert_allclose(
        js.dequantize(jax.vmap(lambda row: js.quantize(row, dtype))(x)), x, rtol=1e-6
    )
