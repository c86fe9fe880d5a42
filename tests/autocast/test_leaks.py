"""Tracing the same function again and again keeps no more jaxprs than tracing it once."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend import core

import jmp_scaling as js
from jmp_scaling._jax import cache


@jax.custom_jvp
def activation(x):
    return jnp.tanh(x)


activation.defjvp(lambda xs, ts: (jnp.tanh(*xs), ts[0] / jnp.cosh(*xs) ** 2))


def layer(w, x, mask):
    scores = jnp.where(mask, jnp.tanh(x @ w @ x.T), -1e9)
    return activation(jax.nn.softmax(scores) @ (x @ w))


def model(ws, x, mask):
    return lax.scan(lambda x, w: (layer(w, x, mask), None), x, ws)[0].sum()


@pytest.mark.parametrize("attention", ["auto", "blockwise"])
def test_a_scan_of_a_custom_jvp(attention):
    args = jnp.ones((2, 64, 64)), jnp.ones((64, 64)), jnp.tri(64, dtype=bool)

    def jaxprs_after_a_trace():
        jax.make_jaxpr(jax.grad(js.autocast(model, "mixed_bfloat16", attention=attention)))(*args)
        while gc.collect():  # Dropping a cache entry can free more cycles.
            pass
        return sum(type(x) is core.Jaxpr for x in gc.get_objects())

    _, second, third = (jaxprs_after_a_trace() for _ in range(3))
    assert third <= second


def test_a_jaxpr_that_is_its_own_rewrite_is_dropped():
    jaxpr = jax.make_jaxpr(lambda x: activation(x))(1.0)
    assert cache.rewritten(jaxpr, "same", [jaxpr].pop) is jaxpr
    reference = weakref.ref(jaxpr)
    del jaxpr
    gc.collect()
    assert reference() is None
