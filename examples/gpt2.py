"""GPT-2 in plain JAX, with no dtype handling, and a loader for its published weights."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
import pretrained
from settings import choice, count, number


def load(name: str) -> tuple[dict[str, jax.Array], Any, Any]:
    """The parameters in float32, the loss function and the tokenizer."""
    model = pretrained.read(name, "gpt2")
    params = model.take(shapes(model.config), prefix="transformer/", table="wte/weight")
    return (
        {k: x.astype(jnp.float32) for k, x in params.items()},
        make_loss(model.config),
        model.tokenizer,
    )


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width = count(config, "n_embd")
    hidden = count(config, "n_inner", 4 * width)
    layer = {"ln_1": (width,), "attn/c_attn": (width, 3 * width), "attn/c_proj": (width, width)}
    layer |= {"ln_2": (width,), "mlp/c_fc": (width, hidden), "mlp/c_proj": (hidden, width)}
    parts = {f"h/{i}/{k}": v for i in range(count(config, "n_layer")) for k, v in layer.items()}
    parts["ln_f"] = (width,)
    return (
        {f"{name}/weight": shape for name, shape in parts.items()}
        | {f"{name}/bias": shape[-1:] for name, shape in parts.items()}
        | {
            "wte/weight": (count(config, "vocab_size"), width),
            "wpe/weight": (count(config, "n_positions"), width),
        }
    )


def make_loss(config: dict[str, Any]) -> Any:
    choice(config, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    choice(config, "scale_attn_weights", True)
    choice(config, "scale_attn_by_inverse_layer_idx", False, None)
    choice(config, "tie_word_embeddings", True)
    depth, heads = count(config, "n_layer"), count(config, "n_head")
    epsilon = number(config, "layer_norm_epsilon", 1e-5)

    def loss_fn(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            x = x - x.mean(-1, keepdims=True)
            x = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
            return x * params[f"{name}/weight"] + params[f"{name}/bias"]

        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ params[f"{name}/weight"] + params[f"{name}/bias"]

        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        length = inputs.shape[1]
        x = params["wte/weight"][inputs] + params["wpe/weight"][:length]
        for layer in (f"h/{i}" for i in range(depth)):
            qkv = jnp.split(dense(f"{layer}/attn/c_attn", norm(f"{layer}/ln_1", x)), 3, -1)
            q, k, v = (z.reshape(*inputs.shape, heads, -1) for z in qkv)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
            x += dense(
                f"{layer}/attn/c_proj", jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
            )
            hidden = jax.nn.gelu(dense(f"{layer}/mlp/c_fc", norm(f"{layer}/ln_2", x)))
            x += dense(f"{layer}/mlp/c_proj", hidden)
        logits = norm("ln_f", x) @ params["wte/weight"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return loss_fn
