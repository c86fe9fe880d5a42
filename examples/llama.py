"""A Llama in plain float32 JAX, with LoRA adapters, and a loader for its published weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
from settings import choice, count, number, refuse

import jmp_scaling as js

ADAPTED = ("q_proj", "v_proj")


def load(name: str) -> tuple[dict[str, jax.Array], Any, Any]:
    """The parameters as they are stored, the loss function and the tokenizer."""
    model = pretrained.read(name, "llama", "qwen2")
    params = model.take(shapes(model.config), prefix="model/", table="embed_tokens/weight")
    return params, make_loss(model.config), model.tokenizer


def head_size(config: dict[str, Any]) -> int:
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    return count(config, "head_dim", width // heads)


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, hidden, heads, depth = (
        count(config, key)
        for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    )
    queries, keys = (
        n * head_size(config) for n in (heads, count(config, "num_key_value_heads", heads))
    )
    inputs = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width)}
    layer = {f"self_attn/{k}/weight": v for k, v in (inputs | {"o_proj": (width, queries)}).items()}
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn/{name}/bias": shape[:1] for name, shape in inputs.items()}
    layer |= {f"mlp/{name}_proj/weight": (hidden, width) for name in ("gate", "up")}
    layer |= {"mlp/down_proj/weight": (width, hidden)}
    layer |= {f"{name}_layernorm/weight": (width,) for name in ("input", "post_attention")}
    is_tied = choice(config, "tie_word_embeddings", False, True, None)
    tables = ["embed_tokens"] + ([] if is_tied else ["lm_head"])
    return (
        {f"layers/{i}/{k}": v for i in range(depth) for k, v in layer.items()}
        | {f"{name}/weight": (count(config, "vocab_size"), width) for name in tables}
        | {"norm/weight": (width,)}
    )


def frequencies(config: dict[str, Any]) -> np.ndarray:
    """Returns the frequencies of the rotary position embedding."""
    # As in transformers, `rope_scaling` replaces all of `rope_parameters`, and a value in either
    # wins over one at the top level.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(nested := config.get(key) or {}, dict) or "full_attention" in nested:
        refuse(config, key, 'one object with a "rope_type"')
    rope = config | nested
    choice(rope, "partial_rotary_factor", 1, None)
    exponents = np.linspace(0, 1, head_size(config) // 2, endpoint=False)
    plain = number(rope, "rope_theta", 1e4) ** -exponents
    kind = nested.get("rope_type", nested.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise SystemExit(f"error: this example lacks the rope type {kind!r}. Try another --model.")
    # Llama 3 slows down the waves that make few turns within its original context. For this one
    # value, transformers prefers the top level.
    context = number(
        nested | config, "original_max_position_embeddings", config.get("max_position_embeddings")
    )
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if high < low:
        refuse(rope, "high_freq_factor", "a number above 'low_freq_factor'")
    turns = context * plain / (2 * math.pi)
    return plain * np.interp(turns, (low, high), (1 / number(rope, "factor"), 1))


def with_adapters(params: dict[str, Any], rank: int) -> dict[str, Any]:
    """The parameters with LoRA adapters that change nothing yet."""
    rng, adapters = np.random.default_rng(0), {}
    for path in sorted(params):
        if (name := path.removesuffix("/weight")).endswith(ADAPTED):
            outputs, inputs = params[path].shape
            adapters[f"{name}/lora_A/weight"] = (
                rng.standard_normal((rank, inputs), np.float32) / inputs**0.5
            )
            adapters[f"{name}/lora_B/weight"] = np.zeros((outputs, rank), np.float32)
    return params | adapters


def with_quantized_layers(params: dict[str, Any], format: str) -> dict[str, Any]:
    """Embeddings, norms and adapters stay as they are."""
    quantize = jax.jit(lambda w: js.quantize(w, format))
    return {k: quantize(x) if k.endswith("_proj/weight") else x for k, x in params.items()}


def merged(params: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns plain weights, on the host, that compute what `params` does with its adapters.

    An adapted or quantized weight becomes float32, because 16 bits would round away much of a
    small adapter. The other weights keep their dtype.
    """
    weights = {}
    for path, weight in params.items():
        if "/lora_" not in path:
            weight = np.asarray(
                js.dequantize(weight) if isinstance(weight, js.Quantized) else weight
            )
            if (name := path.removesuffix("/weight")) + "/lora_A/weight" in params:
                a, b = (np.asarray(params[f"{name}/lora_{x}/weight"], np.float32) for x in "AB")
                weight = weight.astype(np.float32) + b @ a
            weights[path] = weight
    return weights


def make_loss(config: dict[str, Any]) -> Any:
    choice(config, "hidden_act", "silu", "swish")  # Two names for one function.
    choice(config, "use_sliding_window", False, None)
    speeds, depth = frequencies(config).astype(np.float32), count(config, "num_hidden_layers")
    epsilon = number(config, "rms_norm_eps", 1e-6)

    def loss_fn(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            mean = (x * x).mean(-1, keepdims=True) + epsilon
            return x * jax.lax.rsqrt(mean) * params[f"{name}/weight"]

        def dense(name: str, x: jax.Array) -> jax.Array:
            weight = params[f"{name}/weight"]
            y = x @ (js.dequantize(weight) if isinstance(weight, js.Quantized) else weight).T
            if f"{name}/lora_A/weight" in params:
                y += dense(f"{name}/lora_B", dense(f"{name}/lora_A", x))
            return y + params[f"{name}/bias"] if f"{name}/bias" in params else y

        def rotate(x: jax.Array) -> jax.Array:
            (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        angles = jnp.arange(inputs.shape[1])[:, None, None] * speeds
        x = params["embed_tokens/weight"][inputs]
        for layer in (f"layers/{i}" for i in range(depth)):
            h = norm(f"{layer}/input_layernorm", x)
            q, k, v = (
                dense(f"{layer}/self_attn/{name}_proj", h).reshape(
                    *inputs.shape, -1, head_size(config)
                )
                for name in "qkv"
            )
            attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            x += dense(f"{layer}/self_attn/o_proj", attended.reshape(*inputs.shape, -1))
            h = norm(f"{layer}/post_attention_layernorm", x)
            gate, up = (dense(f"{layer}/mlp/{name}_proj", h) for name in ("gate", "up"))
            x += dense(f"{layer}/mlp/down_proj", jax.nn.silu(gate) * up)
        logits = dense("lm_head" if "lm_head/weight" in params else "embed_tokens", norm("norm", x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return loss_fn
