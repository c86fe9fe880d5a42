import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jmp_scaling as js
from tests.helpers import bits, error, normal


@pytest.mark.parametrize("block", ["tensor", "row"])
def test_rows_in_no_group_do_not_affect_a_ragged_dot(block):
    policy = js.Policy(jnp.float32, jnp.bfloat16, jnp.float32, fp8=js.Fp8Recipe(block))
    dot = lambda w, x: lax.ragged_dot(x, w, jnp.array([10, 14]))
    w, x, cotangent = normal(0, 2, 64, 64), normal(1, 32, 64), normal(2, 32, 64)

    def results(fn, filler):
        y, pullback = jax.vjp(fn, w, x.at[24:].set(filler))
        return y, *pullback(cotangent.at[24:].set(filler))

    ours = jax.jit(lambda filler: results(js.autocast(dot, policy), filler))
    assert 0.01 < error(ours(0.0), results(dot, 0.0)) < 0.1
    for filler in (jnp.nan, 1e6):
        assert bits(ours(filler)) == bits(ours(0.0))
