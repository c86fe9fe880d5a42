"""Set-up for the tests and for the examples in docstrings."""

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings

import jmp_scaling

jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, js=jmp_scaling)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Wraps a function so that a test covers it both eagerly and under `jit`."""
    return jax.jit if request.param == "jit" else lambda fn: fn


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
