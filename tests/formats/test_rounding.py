import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_scaling._formats.rounding import round_nearest, round_stochastic


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_rounding_agrees_with_numpy_over_the_whole_range(dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=20000) * 2.0 ** rng.integers(-30, 20, 20000)).astype(np.float32)
    x = np.concatenate(
        [x, np.float32([0, 65504, 65519, 65520, 2**-25, 3 * 2**-25, np.inf, np.nan])]
    )
    with np.errstate(over="ignore"):
        nearest = x.astype(dtype)
        np.testing.assert_array_equal(
            jax.jit(round_nearest, static_argnums=1)(x, dtype), nearest.astype(np.float32)
        )
        drawn = np.asarray(round_stochastic(jnp.asarray(x), dtype, jax.random.key(0)))
        other = np.nextafter(nearest, np.where(x > nearest, np.inf, -np.inf).astype(dtype))
    assert np.isnan(drawn[-1]) and ((drawn == nearest) | (drawn == other))[:-1].all()
