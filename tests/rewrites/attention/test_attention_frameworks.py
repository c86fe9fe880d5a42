"""Attention layers that we did not write get a kernel, at a batch of 2 with padding."""

import os

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmp_scaling as js
from tests.attention_checks import F16, results
from tests.helpers import error, normal

LENGTH = 33
X = normal(4, 2, LENGTH, 16)
KEPT = jnp.arange(LENGTH) < jnp.array([[LENGTH], [20]])


def flax_mask(module, x, kept, causal):
    mask = module.make_attention_mask(kept, kept)
    return module.combine_masks(mask, module.make_causal_mask(x[..., 0]) if causal else None)


def linen(causal):
    layer = nn.MultiHeadDotProductAttention(2)
    fn = lambda p, x, kept: layer.apply(p, x, mask=flax_mask(nn, x, kept, causal))
    return fn, layer.init(jax.random.key(0), X)


def flax_nnx(causal):
    graph, state = nnx.split(nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0)))
    return lambda p, x, kept: nnx.merge(graph, p)(x, mask=flax_mask(nnx, x, kept, causal)), state


def equinox(causal):
    layer = eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
    arrays, rest = eqx.partition(layer, eqx.is_array)

    def one(p, x, kept):
        mask = jnp.broadcast_to(kept, (LENGTH, LENGTH))
        return eqx.combine(p, rest)(x, x, x, mask=jnp.tril(mask) if causal else mask)

    return jax.vmap(one, (None, 0, 0)), arrays


def haiku(causal):
    def layer(x, kept):
        mask = kept[:, None, None] * (np.tri(LENGTH)[None, None] if causal else 1)
        attend = hk.MultiHeadAttention(2, 8, w_init=hk.initializers.VarianceScaling())
        return attend(x, x, x, mask=mask)

    net = hk.without_apply_rng(hk.transform(layer))
    return net.apply, net.init(jax.random.key(0), X, KEPT)


def keras(causal):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layer = keras.layers.MultiHeadAttention(2, 8)
    layer.build(X.shape, X.shape)

    def fn(p, x, kept):
        masks = {"query_mask": kept, "value_mask": kept, "use_causal_mask": causal}
        return layer.stateless_call(p, [], x, x, **masks)[0]

    return fn, [v.value for v in layer.trainable_variables]


def jax_nn(causal):
    def fn(w, x, kept):
        q, lengths = (x @ w).reshape(2, LENGTH, 2, 8), kept.sum(1, dtype=jnp.int32)
        return jax.nn.dot_product_attention(
            *(q, q[:, :, :1], q[:, :, 1:]),
            is_causal=causal,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
        )

    return fn, normal(5, 16, 16, scale=0.25)


def through_torchax(fill):
    """The operations that torchax traces for a Hugging Face model, which is too large for CI."""

    def make(causal):
        def fn(w, x, kept):
            rows, keys = (
                jnp.arange(LENGTH)[None, None, :, None],
                jnp.arange(LENGTH)[None, None, None],
            )
            mask = jnp.array(True) & (rows >= (keys if causal else 0))
            mask &= kept.astype(jnp.int32).astype(bool)[jnp.arange(2)[:, None, None, None], keys]
            bias = jnp.where(~mask, fill, jnp.zeros((LENGTH, LENGTH)))
            q, k, v = jnp.einsum("btd,ndhf->nbhtf", x, w).reshape(3, 4, LENGTH, 8)
            scores = jnp.einsum("bnm,bmk->bnk", q, k.mT).reshape(2, 2, LENGTH, LENGTH) * 8**-0.5
            weights = jax.nn.softmax(scores + bias * 1).reshape(4, LENGTH, LENGTH)
            return jnp.einsum("bnm,bmk->bnk", weights, v).reshape(2, 2, LENGTH, 8)

        return fn, normal(5, 3, 16, 2, 8, scale=0.25)

    return make


MODELS = {f.__name__: f for f in (linen, flax_nnx, equinox, haiku, keras, jax_nn)} | {
    "torchax, eager": through_torchax(jnp.finfo(jnp.float32).min),
    "torchax, sdpa": through_torchax(-jnp.inf),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_gets_a_kernel_with_a_mask_of_keys_alone(twin, name, causal):
    fn, params = MODELS[name](causal)
    (info,) = js.explain(fn, F16)(params, X, KEPT).attentions
    assert info.way == "twin"
    assert ("causal, a key mask" if causal else ", a key mask") in info.form
    assert (
        error(results(js.autocast(fn, F16), params, X, KEPT), results(fn, params, X, KEPT)) < 3e-3
    )
    assert twin
