"""The models on which memory and traffic are measured. Their arguments are abstract."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def f32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def gpt_args(
    layers: int = 4, width: int = 768, vocab: int = 8192, batch: int = 16, length: int = 512
) -> Any:
    norm = dict(g=f32(width), b=f32(width))

    def dense(rows: int, columns: int) -> Any:
        return dict(w=f32(rows, columns), b=f32(columns))

    block = dict(ln1=norm, qkv=dense(width, 3 * width), out=dense(width, width))
    block |= dict(ln2=norm, up=dense(width, 4 * width), down=dense(4 * width, width))
    params = dict(wte=f32(vocab, width), wpe=f32(length, width), lnf=norm, h=[block] * layers)
    return params, jax.ShapeDtypeStruct((batch, length), jnp.int32)


def scanned(args: Any, layers: str = "h") -> Any:
    """The same arguments with the layers' parameters stacked, which makes the loss scan."""
    params, tokens = args
    stacked = jax.tree.map(lambda *xs: xs[0].update(shape=(len(xs), *xs[0].shape)), *params[layers])
    return params | {layers: stacked}, tokens


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal, with scores in the dtype of `q`."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
    causal = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    scores = jnp.where(causal, scores, jnp.finfo(scores.dtype).min)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def wide_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal, with float32 scores whatever the dtype of `q`."""
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla")


def fused_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """cuDNN's kernel on a GPU. Elsewhere its stand-in, so that the benchmark can be rehearsed."""
    kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)


def gpt_loss(params: Any, tokens: jax.Array, attention: Any = plain_attention) -> jax.Array:
    """Norm statistics and the loss stay in float32, so that casting by hand is a fair baseline."""

    def norm(p: Any, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y -= y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-5) * p["g"] + p["b"]
        return y.astype(x.dtype)

    def dense(p: Any, x: jax.Array) -> jax.Array:
        return x @ p["w"] + p["b"]

    def block(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        qkv = jnp.split(dense(p["qkv"], norm(p["ln1"], x)), 3, -1)
        q, k, v = (z.reshape(batch, length, -1, 64) for z in qkv)
        x += dense(p["out"], attention(q, k, v).reshape(x.shape))
        return x + dense(p["down"], jax.nn.gelu(dense(p["up"], norm(p["ln2"], x)))), None

    batch, length = tokens.shape
    x = params["wte"][tokens] + params["wpe"][:length]
    if isinstance(params["h"], list):
        for p in params["h"]:
            x, _ = block(x, p)
    else:
        x, _ = jax.lax.scan(block, x, params["h"])
    logits = (norm(params["lnf"], x) @ params["wte"].T).astype(jnp.float32)
    return (
        jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]
    ).mean()


def llama_args(
    layers: int = 2,
    width: int = 2048,
    hidden: int = 8192,
    vocab: int = 128256,
    batch: int = 2,
    length: int = 4096,
    kv_heads: int = 8,
) -> Any:
    """The sizes of Llama 3.2 1B, with fewer layers."""
    square, kv, wide = f32(width, width), f32(width, 64 * kv_heads), f32(width, hidden)
    block = dict(ln1=f32(width), q=square, k=kv, v=kv, o=square)
    block |= dict(ln2=f32(width), gate=wide, up=wide, down=f32(hidden, width))
    params = dict(embed=f32(vocab, width), norm=f32(width), layers=[block] * layers)
    return params, jax.ShapeDtypeStruct((batch, length), jnp.int32)


def grouped_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal, with the keys and values repeated for each group of heads."""
    k, v = (jnp.repeat(z, q.shape[2] // z.shape[2], 2) for z in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / 8
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def llama_loss(
    params: Any, tokens: jax.Array, attention: Any = grouped_attention, dot: Any = jnp.matmul
) -> jax.Array:
    """Stacked layers run under `scan` and `checkpoint`. `dot(x, weight)` is a layer's matmul."""
    batch, length = tokens.shape
    angles = jnp.arange(length)[:, None, None] * 1e4 ** (-jnp.arange(32) / 32)

    def norm(gain: jax.Array, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        return (y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6) * gain).astype(x.dtype)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def block(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        h = norm(p["ln1"], x)
        q, k, v = (dot(h, p[name]).reshape(batch, length, -1, 64) for name in "qkv")
        x += dot(attention(rotate(q), rotate(k), v).reshape(x.shape), p["o"])
        h = norm(p["ln2"], x)
        return x + dot(jax.nn.silu(dot(h, p["gate"])) * dot(h, p["up"]), p["down"]), None

    x = params["embed"][tokens]
    if isinstance(params["layers"], list):
        for p in params["layers"]:
            x, _ = block(x, p)
    else:
        x, _ = jax.lax.scan(jax.checkpoint(block), x, params["layers"])
    logits = (norm(params["norm"], x) @ params["embed"].T).astype(jnp.float32)
    targets = jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - targets).mean()


def mlp_args(layers: int = 2, width: int = 4096, hidden: int = 14336, tokens: int = 8192) -> Any:
    layer = f32(width, hidden), f32(width, hidden), f32(hidden, width)
    return [layer] * layers, f32(tokens, width)


def mlp_loss(params: Any, x: jax.Array, dot: Callable[..., jax.Array] = jnp.matmul) -> jax.Array:
    for gate, up, down in params:
        h = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        x += dot(jax.nn.silu(dot(h, gate)) * dot(h, up), down)
    return jnp.mean(x * x).astype(jnp.float32)


def convnet_args(blocks: int = 4, channels: int = 128, batch: int = 64, size: int = 56) -> Any:
    layer = dict(w=f32(3, 3, channels, channels), g=f32(channels), b=f32(channels))
    return [[layer, layer]] * blocks, f32(batch, size, size, channels)


def convnet_loss(params: Any, x: jax.Array) -> jax.Array:
    """Residual blocks of convolution, BatchNorm in float32, and ReLU."""

    def layer(p: Any, x: jax.Array) -> jax.Array:
        y = jax.lax.conv_general_dilated(
            x, p["w"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return (jax.nn.standardize(y.astype(jnp.float32), (0, 1, 2)) * p["g"] + p["b"]).astype(
            x.dtype
        )

    for first, second in params:
        x = jax.nn.relu(x + layer(second, jax.nn.relu(layer(first, x))))
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


def stack_args(layers: int = 20, width: int = 1024, batch: int = 8) -> Any:
    return [f32(width, width)] * layers, f32(batch, width)


def stack_loss(params: Any, x: jax.Array) -> jax.Array:
    for w in params:
        x = jnp.tanh(x @ w)
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


def cast_by_hand(loss: Callable[..., Any], dtype: Any = jnp.bfloat16) -> Callable[..., Any]:
    def cast(x: jax.Array) -> jax.Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return lambda *args: loss(*jax.tree.map(cast, args))


def materialise(args: Any) -> Any:
    """Seeded arrays for `(params, batch)`, with weights scaled by their fan-in."""
    rng = np.random.default_rng(0)

    def draw(x: Any, scale: float) -> jax.Array:
        if x.dtype == jnp.int32:
            return jnp.asarray(rng.integers(0, 256, x.shape, np.int32))
        return jnp.asarray(rng.standard_normal(x.shape, np.float32) * scale)

    params = jax.tree.map(lambda x: draw(x, (x.shape[-1] / x.size) ** 0.5), args[0])
    return params, jax.tree.map(lambda x: draw(x, 1.0), args[1])
