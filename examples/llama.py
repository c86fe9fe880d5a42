"""A Llama in plain float32 JAX, with LoRA adapters, and a loader for its published weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained

import jmp_scaling as js

ADAPTED = ("q_proj", "v_proj")


def load(name: str) -> tuple[dict[str, jax.Array], Any, Any]:
    """The parameters as they are stored, the loss function and the tokenizer."""
    model = pretrained.read(name, "llama", "qwen2")
    params, config = model.take(shapes, prefix="model/"), model.config
    if config.get("hidden_act", "silu") != "silu" or config.get("use_sliding_window"):
        raise SystemExit(
            f"error: {name} needs another activation or a window. Try another --model."
        )
    return params, make_loss(config), model.tokenizer


def head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, hidden, heads = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    queries, keys = (
        n * head_size(config) for n in (heads, config.get("num_key_value_heads") or heads)
    )
    inputs = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width)}
    layer = {f"self_attn/{k}/weight": v for k, v in (inputs | {"o_proj": (width, queries)}).items()}
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn/{name}/bias": shape[:1] for name, shape in inputs.items()}
    layer |= {f"mlp/{name}_proj/weight": (hidden, width) for name in ("gate", "up")}
    layer |= {"mlp/down_proj/weight": (width, hidden)}
    layer |= {f"{name}_layernorm/weight": (width,) for name in ("input", "post_attention")}
    tables = ["embed_tokens"] + ([] if config.get("tie_word_embeddings") else ["lm_head"])
    return (
        {f"layers/{i}/{k}": v for i in range(config["num_hidden_layers"]) for k, v in layer.items()}
        | {f"{name}/weight": (config["vocab_size"], width) for name in tables}
        | {"norm/weight": (width,)}
    )


def frequencies(config: dict[str, Any]) -> np.ndarray:
    """Those of the rotary position embedding."""
    rope = {"rope_theta": config.get("rope_theta", 1e4)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rope["rope_theta"] ** -np.linspace(0, 1, head_size(config) // 2, endpoint=False)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise SystemExit(f"error: this example lacks the rope type {kind!r}. Try another --model.")
    # Llama 3 slows down the waves that make few turns within its original context.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return plain * np.interp(turns, limits, (1 / rope["factor"], 1))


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


def make_loss(config: dict[str, Any]) -> Any:
    speeds = frequencies(config).astype(np.float32)

    def loss_fn(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            mean = (x * x).mean(-1, keepdims=True) + config.get("rms_norm_eps", 1e-6)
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
        for layer in (f"layers/{i}" for i in range(config["num_hidden_layers"])):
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
