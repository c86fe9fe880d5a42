"""Pretrained T5 in float16. Its residual stream exceeds 65504, so a plain cast gives NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jmp_scaling as js
from tests.helpers import error

SOURCE = "translate English to German: The house is wonderful, and the garden is full of flowers."
TARGET = "Das Haus ist wunderbar, und der Garten ist voller Blumen."
HEAD_SIZE = 64


def buckets(length, is_causal):
    """T5's 32 relative positions: exact when near, and logarithmic up to a distance of 128."""
    offset = np.arange(length) - np.arange(length)[:, None]
    count = 32 if is_causal else 16
    distance, exact = np.maximum(-offset, 0) if is_causal else np.abs(offset), count // 2
    far = exact + np.log(np.maximum(distance, 1) / exact) / np.log(128 / exact) * exact
    bucket = np.where(distance < exact, distance, np.minimum(far.astype(int), count - 1))
    return bucket + (0 if is_causal else count * (offset > 0))


def loss_fn(p, source, target):
    dense = lambda x, name: x @ p[f"{name}.weight"].T

    def norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * p[f"{name}.weight"]

    def attend(name, x, memory, bias=0):
        inputs = zip((x, memory, memory), "qkv", strict=True)
        q, k, v = (dense(z, f"{name}.{n}").reshape(len(z), -1, HEAD_SIZE) for z, n in inputs)
        weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) + bias)
        return dense(jnp.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1), f"{name}.o")

    def stack(name, tokens, memory=None):
        x, is_decoder = p["shared.weight"][tokens], memory is not None
        table = p[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        bias = table[buckets(len(x), is_decoder)].transpose(2, 0, 1)
        bias += np.where(np.tri(len(x)) + (not is_decoder), 0, -1e9)
        for block in range(sum(k.startswith(name) and "wo." in k for k in p)):
            at = f"{name}.block.{block}.layer"
            h = norm(x, f"{at}.0.layer_norm")
            x += attend(f"{at}.0.SelfAttention", h, h, bias)
            if is_decoder:
                x += attend(f"{at}.1.EncDecAttention", norm(x, f"{at}.1.layer_norm"), memory)
            h, mlp = norm(x, f"{at}.{1 + is_decoder}.layer_norm"), f"{at}.{1 + is_decoder}.Dense"
            gate, up = (dense(h, f"{mlp}ReluDense.wi_{i}") for i in (0, 1))
            x += dense(jax.nn.gelu(gate) * up, f"{mlp}ReluDense.wo")
        return norm(x, f"{name}.final_layer_norm")

    decoded = stack("decoder", jnp.pad(target[:-1], (1, 0)), stack("encoder", source))
    return optax.softmax_cross_entropy_with_integer_labels(dense(decoded, "lm_head"), target).mean()


@pytest.mark.slow
@pytest.mark.slowest
def test_flan_t5_trains_in_float16_with_no_rules():
    try:
        files = ["model.safetensors", "tokenizer.json"]
        folder = pretrained.snapshot_download("google/flan-t5-small", allow_patterns=files)
    except Exception as failure:
        pytest.skip(f"The Hugging Face hub cannot be reached: {type(failure).__name__}")
    params = load_file(f"{folder}/model.safetensors")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    batch = [np.array(tokenizer.encode(text).ids) for text in (SOURCE, TARGET)]
    loss, grads = jax.jit(jax.value_and_grad(loss_fn))(params, *batch)
    assert loss < 3  # So this is the model that was trained.

    init, step = js.make_train_step(loss_fn, optax.sgd(1.0), "mixed_float16")
    state, metrics = step(init(params), *batch)
    while not metrics.applied and metrics.loss_scale > 1:
        state, metrics = step(state, *batch)
    assert error(metrics.loss, loss) < 0.01
    assert error(jax.tree.map(np.subtract, params, state.params), grads) < 0.05
