"""Values that are computed while planning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_scaling._graph.constants import Constants


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "in jit"])
def test_computations_that_differ_only_in_an_array_do_not_share_a_result(wrap):
    def negated(array):
        return Constants.compute(lambda: wrap(lambda sign: jnp.asarray(array) * sign)(-1.0))

    for array in (np.arange(4.0), np.arange(4.0) * 2):
        assert np.array_equal(negated(array), -array)
