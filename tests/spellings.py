"""Ways to write attention. Each takes `q`, `k`, `v` as batch, length, heads and features."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import normal


def qkv(rows=32, keys=None, heads=2, kv_heads=None, features=8, batch=2):
    kv = (batch, keys or rows, kv_heads or heads, features)
    return normal(0, batch, rows, heads, features), normal(1, *kv), normal(2, *kv)


def _repeated(x, heads):
    return jnp.repeat(x, heads // x.shape[2], 2)


def by_einsum(q, k, v, treat, softmax=jax.nn.softmax):
    k, v = _repeated(k, q.shape[2]), _repeated(v, q.shape[2])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(q.shape[-1])
    return jnp.einsum("bhqk,bkhd->bqhd", softmax(treat(scores)), v)


def by_matmul(q, k, v, treat, softmax=jax.nn.softmax):
    q, k, v = (_repeated(x, q.shape[2]).swapaxes(1, 2) for x in (q, k, v))
    return (softmax(treat(q @ k.mT * 0.25)) @ v).swapaxes(1, 2)


def keys_first(q, k, v, treat, softmax=jax.nn.softmax):
    q, k, v = (_repeated(x, q.shape[2]).swapaxes(1, 2) for x in (q, k, v))
    scores = treat((k @ (q / 3).mT).mT).mT
    return (v.mT @ softmax(scores, axis=-2)).transpose(0, 3, 1, 2)


def grouped(q, k, v, treat, softmax=jax.nn.softmax):
    split = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", split, k) * 0.3
    weights = softmax(treat(scores.reshape(len(q), -1, *scores.shape[3:]))).reshape(scores.shape)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(*q.shape[:3], -1)


def folded(q, k, v, treat, softmax=jax.nn.softmax):
    """As PyTorch models trace: the heads are part of the batch, except around the softmax."""
    (batch, rows, heads, _), keys = q.shape, k.shape[1]
    q, k, v = (jax.lax.collapse(_repeated(x, heads).swapaxes(1, 2), 0, 2) for x in (q, k, v))
    weights = softmax(treat((q @ k.mT).reshape(batch, heads, rows, keys) * 0.2))
    return (weights.reshape(-1, rows, keys) @ v).reshape(batch, heads, rows, -1).swapaxes(1, 2)


def by_hand(x, axis=-1):
    exp = jnp.exp(x - jax.lax.stop_gradient(x.max(axis, keepdims=True)))
    return exp / exp.sum(axis, keepdims=True)


PRODUCTS = {f.__name__: f for f in (by_einsum, by_matmul, keys_first, grouped, folded)}
SOFTMAXES = {"jax": jax.nn.softmax, "by hand": by_hand}


def distance(s):
    return jnp.arange(s.shape[-2])[:, None] - jnp.arange(s.shape[-1])


def padding(s, lengths):
    return (jnp.arange(s.shape[-1]) < lengths[:, None])[:, None, None]


def documents(s, lengths):
    of_query, of_key = (jnp.arange(n) < lengths[:, None] for n in s.shape[-2:])
    return (of_query[:, :, None] == of_key[:, None])[:, None]


# Each takes the scores, and a dict with each example's length and a trained bias.
TREATMENTS = {
    "none": lambda s, e: s,
    "causal": lambda s, e: jnp.where(jnp.tril(jnp.ones(s.shape[-2:], bool)), s, -jnp.inf),
    "causal, inverted": lambda s, e: jnp.where(distance(s) < 0, jnp.finfo(s.dtype).min, s),
    "causal, added": lambda s, e: s + np.triu(np.full(s.shape[-2:], -1e9, np.float32), 1),
    "causal, subtracted": lambda s, e: s - 1e9 * (1 - jnp.tri(*s.shape[-2:])),
    "window": lambda s, e: jnp.where((distance(s) >= 0) & (distance(s) < 9), s, -1e30),
    "two-sided window": lambda s, e: jnp.where(jnp.abs(distance(s)) < 9, s, -1e30),
    "strided": lambda s, e: jnp.where((distance(s) >= 0) & (distance(s) % 2 == 0), s, -1e9),
    "padding": lambda s, e: jnp.where(padding(s, e["lengths"]), s, -1e9),
    "padding, added": lambda s, e: s + (1 - padding(s, e["lengths"])) * -1e9,
    "documents": lambda s, e: jnp.where(documents(s, e["lengths"]) & (distance(s) >= 0), s, -1e9),
    # Its first rows are all masked.
    "left padding": lambda s, e: jnp.where(
        ~padding(s, e["lengths"] // 2) & (distance(s) >= 0), s, -1e9
    ),
    "bias": lambda s, e: s + e["bias"],
    "bias, then causal": lambda s, e: jnp.where(distance(s) >= 0, s + 2 * e["bias"], -1e9) / 2,
    "alibi": lambda s, e: s + jnp.arange(s.shape[-1]) * 4.1,
}


def holes(s, e):
    return e["kept"][:, None, None]


def by_flax(s, e, *others):
    kept = e["kept"].astype(jnp.int32)
    mask = nn.combine_masks(nn.make_attention_mask(kept[:, : s.shape[-2]], kept), *others)
    return jnp.where(mask, s, jnp.finfo(s.dtype).min)


def causal(s, fill=-1e9):
    return jnp.where(distance(s) >= 0, s, fill)


def as_transformers_adds_it(s, e):
    """The causal mask and the padding are joined first, in an array of queries by keys."""
    lowest = jnp.finfo(s.dtype).min
    added = jnp.broadcast_to(causal(jnp.zeros(s.shape[-2:]), lowest), (len(s), 1, *s.shape[-2:]))
    return s + jnp.where(~holes(s, e), lowest, added)


def slopes(s):
    return (2.0 ** -jnp.arange(s.shape[1]))[None, :, None, None] * jnp.arange(s.shape[-1])


# These differ between queries only by a band, or by hiding all of a query's keys. Each comes with
# the form that a kernel must get. `kept` has holes and starts with padding.
BY_KEY = {
    "holes": (lambda s, e: jnp.where(holes(s, e), s, -1e9), "a key mask"),
    "holes, added": (lambda s, e: s + (1 - holes(s, e)) * -1e9, "a key mask"),
    "holes, added as the minimum": (
        lambda s, e: s + ~holes(s, e) * jnp.finfo(s.dtype).min,
        "a key mask",
    ),
    "holes, of which some are shown again": (
        lambda s, e: s + (~holes(s, e) * -1e9 + ~holes(s, e) * (jnp.arange(s.shape[-1]) % 2 * 1e9)),
        "a key bias",
    ),
    "holes, by log": (lambda s, e: s + jnp.log(holes(s, e) * 1.0), "a key mask"),
    "holes, in floats": (lambda s, e: s + e["added"][:, None, None], "a key bias"),
    "holes of -10000": (lambda s, e: s - 1e4 * ~holes(s, e), "a key bias"),
    "holes, by Flax": (by_flax, "a key mask"),
    "causal holes": (
        lambda s, e: jnp.where(holes(s, e) & (distance(s) >= 0), s, -1e9),
        "causal, a key mask",
    ),
    "causal holes, by Flax": (
        lambda s, e: by_flax(s, e, (distance(s) >= 0)[None, None]),
        "causal, a key mask",
    ),
    "causal holes, as in transformers": (as_transformers_adds_it, "causal, a key mask"),
    "causal holes, with two fills": (
        lambda s, e: causal(jnp.where(holes(s, e), s, -1e9), -jnp.inf),
        "causal, a key mask",
    ),
    "causal, then holes in floats": (
        lambda s, e: causal(s) + e["added"][:, None, None],
        "causal, a key bias",
    ),
    "causal holes, as a product that is added": (
        lambda s, e: s + (1 - holes(s, e) * jnp.tri(*s.shape[-2:])) * -1e9,
        "causal, a key mask",
    ),
    "causal holes, by a minimum": (
        lambda s, e: jnp.where(
            jnp.minimum(holes(s, e) * 1.0, jnp.tri(*s.shape[-2:])) > 0, s, -1e9 * jnp.ones_like(s)
        ),
        "causal, a key mask",
    ),
    "causal holes, clamped": (
        lambda s, e: jnp.maximum(causal(s, -jnp.inf) + e["added"][:, None, None], -2e9),
        "causal, a key bias",
    ),
    "holes by Flax, then alibi": (lambda s, e: by_flax(s, e) + slopes(s) / 8, "a key bias"),
    "a window, then added holes": (
        lambda s, e: jnp.where(distance(s) < 3, causal(s), -1e9) - 1e9 * ~holes(s, e),
        "window of 2 back and 0 ahead, a key mask",
    ),
    "causal alibi": (lambda s, e: causal(s + slopes(s), -jnp.inf), "causal, a key bias"),
    "a window with holes": (
        lambda s, e: jnp.where((distance(s) >= 0) & holes(s, e) & (distance(s) < 3), s, -1e9),
        "window of 2 back and 0 ahead, a key mask",
    ),
}


def extras(q, k, with_bias=True):
    lengths = jnp.asarray(np.resize(np.int32([k.shape[1] - 3, k.shape[1] // 2]), len(q)))
    kept = np.random.default_rng(0).random(k.shape[:2]) < 0.7
    kept[0, :3], kept[:, -1] = False, True
    return {
        "lengths": lengths,
        "bias": normal(3, 1, q.shape[2], q.shape[1], k.shape[1]) if with_bias else None,
        "kept": jnp.asarray(kept),
        "added": jnp.where(kept, normal(4, *kept.shape), -1e9),
    }
