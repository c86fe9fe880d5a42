"""GPT-2 in plain JAX, with no dtype handling, and a loader for its published weights."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def load(name: str) -> tuple[dict[str, jax.Array], Any, Any]:
    """The parameters, the loss function and the tokenizer, from a folder or from the hub."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=FILES))
        except Exception as error:
            raise SystemExit(
                f"error: {name} is not a folder, and the Hugging Face hub did not give it "
                f"({type(error).__name__}). Check --model."
            ) from None
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise SystemExit(
            f"error: {name} lacks {', '.join(missing)}. Give --model a GPT-2 with them."
        )
    try:
        config = json.loads((folder / "config.json").read_text("utf-8-sig"))
        if config.get("model_type") != "gpt2":
            raise SystemExit(f"error: {name} is not a GPT-2 model. Give --model one.")
        with safe_open(folder / "model.safetensors", "numpy") as file:
            params = {
                key.removeprefix("transformer.").replace(".", "/"): jnp.array(
                    file.get_tensor(key), "float32"
                )
                for key in file.keys()
                if not key.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
            }
    except (ValueError, SafetensorError) as error:
        raise SystemExit(f"error: {name} is damaged ({error}). Download it again.") from None
    return params, make_loss(config), Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


def make_loss(config: dict[str, Any]) -> Any:
    def loss_fn(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            x = x - x.mean(-1, keepdims=True)
            x = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_epsilon"])
            return x * params[f"{name}/weight"] + params[f"{name}/bias"]

        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ params[f"{name}/weight"] + params[f"{name}/bias"]

        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        length = inputs.shape[1]
        x = params["wte/weight"][inputs] + params["wpe/weight"][:length]
        for layer in (f"h/{i}" for i in range(config["n_layer"])):
            qkv = jnp.split(dense(f"{layer}/attn/c_attn", norm(f"{layer}/ln_1", x)), 3, -1)
            q, k, v = (z.reshape(*inputs.shape, config["n_head"], -1) for z in qkv)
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
