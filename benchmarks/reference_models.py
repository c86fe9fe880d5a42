"""The models on which time and memory are measured. Their arguments are abstract."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

Attention = Callable[..., jax.Array]  # Of queries, keys and values: (batch, length, heads, 64).
Head = Callable[[jax.Array, jax.Array], jax.Array]  # The loss, of logits and labels.
Implementation = Literal["cudnn", "xla"]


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


def scanned(args: Any, layers: str = "layers") -> Any:
    """The Llama's arguments with the layers' parameters stacked, which makes its loss scan."""
    params, tokens = args
    stacked = jax.tree.map(lambda *xs: xs[0].update(shape=(len(xs), *xs[0].shape)), *params[layers])
    return params | {layers: stacked}, tokens


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool = True) -> jax.Array:
    """With scores in the dtype of `q`."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
    if causal:
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def fused_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = True,
    implementation: Implementation = "cudnn",
) -> jax.Array:
    """cuDNN's kernel. "xla" computes the same anywhere, with float32 scores."""
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=causal, implementation=implementation
    )
    batch, length = q.shape[:2]
    if length % 2 == 0:
        return attend(q, k, v)
    # JAX refuses the gradient at an odd length, so pad by one and pass the true length.
    lengths = jnp.full(batch, length, jnp.int32)
    q, k, v = (jnp.pad(z, ((0, 0), (0, 1), (0, 0), (0, 0))) for z in (q, k, v))
    return attend(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths)[:, :length]


# Norms and losses compute in float32, so that casting a model by hand is a fair baseline.
def layer_norm(p: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return (jax.nn.standardize(x.astype(jnp.float32)) * p["g"] + p["b"]).astype(x.dtype)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return token_losses(logits, labels).mean()


def token_losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def token_losses_by_comparison(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The expert's losses. XLA fuses a comparison into the softmax, but not a gather's gradient."""
    z = logits.astype(jnp.float32)
    is_label = jnp.arange(z.shape[-1]) == labels[..., None]
    return jax.nn.logsumexp(z, -1) - jnp.where(is_label, z, 0).sum(-1)


def cross_entropy_by_comparison(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return token_losses_by_comparison(logits, labels).mean()


def _cross_entropy_by_gather(logits: jax.Array, labels: jax.Array) -> jax.Array:
    z = logits.astype(jnp.float32)
    return (jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[..., None], -1)[..., 0]).mean()


def transformer(params: Any, x: jax.Array, attention: Attention) -> jax.Array:
    """The positions, blocks and last norm that the GPT and the ViT share."""

    def dense(p: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return x @ p["w"] + p["b"]

    x += params["wpe"]
    for p in params["h"]:
        qkv = jnp.split(dense(p["qkv"], layer_norm(p["ln1"], x)), 3, -1)
        q, k, v = (z.reshape(*x.shape[:2], -1, 64) for z in qkv)
        x += dense(p["out"], attention(q, k, v).reshape(x.shape))
        x += dense(p["down"], jax.nn.gelu(dense(p["up"], layer_norm(p["ln2"], x))))
    return layer_norm(params["lnf"], x)


def gpt_loss(
    params: Any,
    tokens: jax.Array,
    attention: Attention = plain_attention,
    head: Head = _cross_entropy,
) -> jax.Array:
    x = transformer(params, params["wte"][tokens], attention)
    return head(x @ params["wte"].T, jnp.roll(tokens, -1, 1))


def vit_args(layers: int, width: int, batch: int, tokens: int) -> Any:
    """Patches of 16 x 16 x 3 values, and 1000 classes."""
    params = gpt_args(layers, width, 1000, batch, tokens)[0] | dict(embed=f32(768, width))
    return params, f32(batch, tokens, 768), jax.ShapeDtypeStruct((batch,), jnp.int32)


def vit_loss(
    params: Any, patches: jax.Array, labels: jax.Array, attention: Attention = plain_attention
) -> jax.Array:
    x = transformer(params, patches @ params["embed"], functools.partial(attention, causal=False))
    return _cross_entropy(x.mean(1) @ params["wte"].T, labels)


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
    params: Any,
    tokens: jax.Array,
    attention: Attention = grouped_attention,
    dot: Callable[..., jax.Array] = jnp.matmul,
    head: Head = _cross_entropy_by_gather,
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
    x, labels = norm(params["norm"], x), jnp.roll(tokens, -1, 1)
    return head(x @ params["embed"].T, labels)


def mlp_args(layers: int = 2, width: int = 4096, hidden: int = 14336, tokens: int = 8192) -> Any:
    layer = f32(width, hidden), f32(width, hidden), f32(hidden, width)
    return [layer] * layers, f32(tokens, width)


def mlp_loss(params: Any, x: jax.Array, dot: Callable[..., jax.Array] = jnp.matmul) -> jax.Array:
    for gate, up, down in params:
        h = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        x += dot(jax.nn.silu(dot(h, gate)) * dot(h, up), down)
    return jnp.mean(x * x).astype(jnp.float32)


def _conv_args(size: int, inputs: int, outputs: int) -> dict[str, jax.ShapeDtypeStruct]:
    return dict(w=f32(size, size, inputs, outputs), g=f32(outputs), b=f32(outputs))


def _conv_norm(p: dict[str, jax.Array], x: jax.Array, stride: int = 1) -> jax.Array:
    """A convolution, and BatchNorm with the batch's own statistics."""
    y = jax.lax.conv_general_dilated(
        x, p["w"], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return (jax.nn.standardize(y.astype(jnp.float32), (0, 1, 2)) * p["g"] + p["b"]).astype(x.dtype)


def convnet_args(blocks: int = 4, channels: int = 128, batch: int = 64, size: int = 56) -> Any:
    return [[_conv_args(3, channels, channels)] * 2] * blocks, f32(batch, size, size, channels)


def convnet_loss(params: Any, x: jax.Array) -> jax.Array:
    """Residual blocks of one size."""
    for first, second in params:
        x = jax.nn.relu(x + _conv_norm(second, jax.nn.relu(_conv_norm(first, x))))
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


def resnet_args(stages: tuple[int, ...], batch: int, size: int) -> Any:
    """`stages` has the number of bottleneck blocks in each stage."""

    def block(inputs: int, n: int) -> dict[str, Any]:
        return dict(a=_conv_args(1, inputs, n), b=_conv_args(3, n, n), c=_conv_args(1, n, 4 * n))

    blocks, channels = [], 64
    for index, count in enumerate(stages):
        n = 64 << index
        first = block(channels, n) | dict(skip=_conv_args(1, channels, 4 * n))
        channels = 4 * n
        blocks.append([first] + [block(channels, n)] * (count - 1))
    params = dict(stem=_conv_args(7, 3, 64), stages=blocks, head=f32(channels, 1000))
    return params, f32(batch, size, size, 3), jax.ShapeDtypeStruct((batch,), jnp.int32)


def resnet_loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    x = jax.nn.relu(_conv_norm(params["stem"], images, 2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for index, stage in enumerate(params["stages"]):
        for p in stage:
            stride = 2 if index and "skip" in p else 1
            y = jax.nn.relu(_conv_norm(p["a"], x))
            y = _conv_norm(p["c"], jax.nn.relu(_conv_norm(p["b"], y, stride)))
            x = jax.nn.relu(y + (_conv_norm(p["skip"], x, stride) if "skip" in p else x))
    return _cross_entropy(x.mean((1, 2)) @ params["head"], labels)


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


def seeded(args: Any) -> Any:
    """NumPy arrays for `(params, *batch)`, with weights scaled by their fan-in."""
    rng = np.random.default_rng(0)

    def draw(x: jax.ShapeDtypeStruct, scale: float) -> np.ndarray:
        if x.dtype == jnp.int32:
            return rng.integers(0, 256, x.shape, np.int32)
        return rng.standard_normal(x.shape, np.float32) * scale

    params = jax.tree.map(lambda x: draw(x, (x.shape[-1] / x.size) ** 0.5), args[0])
    return params, *jax.tree.map(lambda x: draw(x, 1.0), args[1:])


def materialise(args: Any) -> Any:
    """The `seeded` arrays, on JAX's default device."""
    return jax.tree.map(jnp.asarray, seeded(args))
