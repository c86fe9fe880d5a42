"""Models and losses as people write them: behind `jit`, with dropout, with an inner gradient.

A language model's loss takes `attention` and `losses`, so that the expert can swap in faster ones.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import reference_models as models
from reference_models import Attention, Head, f32, grouped_attention, token_losses


def _logits(params: Any, tokens: jax.Array, attention: Attention) -> jax.Array:
    return models.llama_loss(params, tokens, attention, head=lambda logits, _: logits)


def behind_jit_loss(params: Any, tokens: jax.Array) -> jax.Array:
    """The model is jitted and returns its logits, as Gemma's is."""
    model = jax.jit(functools.partial(_logits, attention=grouped_attention))
    return token_losses(model(params, tokens), jnp.roll(tokens, -1, 1)).mean()


def loss_and_logits(
    params: Any,
    tokens: jax.Array,
    attention: Attention = grouped_attention,
    losses: Head = token_losses,
) -> tuple[jax.Array, jax.Array]:
    """The step takes an accuracy from the logits, as Flax's examples do."""
    logits = _logits(params, tokens, attention)
    return losses(logits, jnp.roll(tokens, -1, 1)).mean(), logits


def dpo_loss(
    params: Any,
    tokens: jax.Array,
    attention: Attention = grouped_attention,
    losses: Head = token_losses,
) -> jax.Array:
    """The first half of the batch is preferred to the second: https://arxiv.org/abs/2305.18290."""
    log_probabilities = -losses(_logits(params, tokens, attention), jnp.roll(tokens, -1, 1)).sum(1)
    chosen, rejected = jnp.split(log_probabilities, 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def capped_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    k, v = (jnp.repeat(z, q.shape[2] // z.shape[2], 2) for z in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / 8
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), 50 * jnp.tanh(scores / 50), -2.38e38)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def tokamax_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    import tokamax

    options = dict(is_causal=True, logits_soft_cap=50.0, implementation="mosaic")
    return tokamax.dot_product_attention(q, k, v, **options)


def tokamax_ragged_dot(x: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    import tokamax

    return tokamax.ragged_dot(x, weights, group_sizes, implementation="mosaic")


def soft_cap_loss(
    params: Any,
    tokens: jax.Array,
    attention: Attention = capped_attention,
    losses: Head = token_losses,
) -> jax.Array:
    """Gemma 2's caps on the scores and on the logits: https://arxiv.org/abs/2408.00118."""
    logits = 30 * jnp.tanh(_logits(params, tokens, attention) / 30)
    return losses(logits, jnp.roll(tokens, -1, 1)).mean()


def bert_args(layers: int = 4, width: int = 768, batch: int = 64, length: int = 512) -> Any:
    params, tokens = models.gpt_args(layers, width, 30522, batch, length)
    by_row = jax.ShapeDtypeStruct((batch,), jnp.int32)
    return params | dict(head=f32(width, 2)), tokens, by_row, by_row


def bert_loss(params: Any, tokens: jax.Array, lengths: jax.Array, labels: jax.Array) -> jax.Array:
    """BERT, fine-tuned on padded rows with its usual dropout."""
    keys = iter(jax.random.split(jax.random.key(labels[0]), 3 * len(params["h"])))

    def drop(x: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(next(keys), 0.9, x.shape), x / 0.9, 0)

    def dense(p: Any, x: jax.Array) -> jax.Array:
        return x @ p["w"] + p["b"]

    x = params["wte"][tokens] + params["wpe"]
    is_token = jnp.arange(tokens.shape[1]) < lengths[:, None]
    for p in params["h"]:
        q, k, v = (z.reshape(*tokens.shape, -1, 64) for z in jnp.split(dense(p["qkv"], x), 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / 8
        weights = jax.nn.softmax(jnp.where(is_token[:, None, None], scores, -1e9)).astype(v.dtype)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", drop(weights), v).reshape(x.shape)
        x = models.layer_norm(p["ln1"], x + drop(dense(p["out"], mixed)))
        hidden = jax.nn.gelu(dense(p["up"], x))
        x = models.layer_norm(p["ln2"], x + drop(dense(p["down"], hidden)))
    return token_losses(x[:, 0] @ params["head"], labels % 2).mean()


def experts_args(
    layers: int = 2, width: int = 2048, hidden: int = 768, count: int = 16, tokens: int = 8192
) -> Any:
    wide = f32(count, width, hidden)
    layer = dict(router=f32(width, count), gate=wide, up=wide, down=f32(count, hidden, width))
    return [layer] * layers, f32(tokens, width)


def experts_loss(params: Any, x: jax.Array, ragged_dot: Any = jax.lax.ragged_dot) -> jax.Array:
    """A mixture of experts, in which each token goes to four."""
    top = 4
    for p in params:
        variance = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        h = x * jax.lax.rsqrt(variance + 1e-6).astype(x.dtype)
        gates, chosen = jax.lax.top_k(jax.nn.softmax((h @ p["router"]).astype(jnp.float32)), top)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=len(p["up"]))
        rows, dot = h[order // top], functools.partial(ragged_dot, group_sizes=sizes)
        y = dot(jax.nn.silu(dot(rows, p["gate"])) * dot(rows, p["up"]), p["down"])
        by_token = y[jnp.argsort(order)].reshape(len(x), top, -1)
        x += (by_token * gates[..., None].astype(y.dtype)).sum(1)
    return jnp.square(x.astype(jnp.float32)).mean()


def maml_args(layers: int = 4, width: int = 1024, tasks: int = 16, shots: int = 512) -> Any:
    return [f32(width, width)] * layers, f32(tasks, 2, shots, width), f32(tasks, 2, shots, width)


def maml_loss(params: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Each task's loss after one gradient step: https://arxiv.org/abs/1703.03400."""

    def error(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        for w in params[:-1]:
            x = jax.nn.gelu(x @ w)
        return jnp.square((x @ params[-1] - y).astype(jnp.float32)).mean()

    def adapted_error(x: jax.Array, y: jax.Array) -> jax.Array:
        grads = jax.grad(error)(params, x[0], y[0])
        return error([w - 0.1 * g for w, g in zip(params, grads, strict=True)], x[1], y[1])

    return jax.vmap(adapted_error)(inputs, targets).mean()
