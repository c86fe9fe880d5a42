"""A rewrite holds the nodes that it matched, and equal loop bodies are still rewritten once."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jmp_scaling as js
from tests.helpers import normal

X = normal(0, 2, 160, 8)


def padded_attention(x, cap=lambda s: s):
    causal = jnp.arange(160)[:, None] >= jnp.arange(160)
    return jax.nn.softmax(jnp.where(causal & (x[:, None, :, 0] > 0), cap(x @ x.mT), -1e9)) @ x


def output_layer(x):
    return x + jax.nn.logsumexp(x @ x[0].T, -1).mean()


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (padded_attention, {"attention": "fused"}),
        (lambda x: padded_attention(x, jnp.tanh), {"attention": "blockwise"}),
        (output_layer, {"logits": "blockwise"}),
    ],
    ids=["fused", "attention in blocks", "logits in blocks"],
)
def test_equal_bodies_share_one_rewritten_body(twin, layer, options):
    def rewritten_body(**options):
        # The lambdas are new at each call, so JAX traces a new jaxpr for the body.
        fn = lambda x: lax.scan(lambda x, _: (x, layer(x)), x, length=2)[1]
        jaxpr = jax.make_jaxpr(js.autocast(fn, "mixed_float16", **options))(X)
        (scan,) = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan")
        return scan.params["jaxpr"]

    first = rewritten_body(**options)
    assert rewritten_body(**options) is first
    assert str(rewritten_body(attention="plain", logits="whole")) != str(first)
