"""The tables of `plans.py` on what a step holds: LoRA, storage formats and micro-batches."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import compilers
import jax
import jax.numpy as jnp
import optax
import reference_models as models
from measuring import peak_mib
from step_plans import FUSED, POLICY, Rows, step_plan

import jmp_scaling as js


def microbatches() -> Rows:
    job = models.gpt_loss, models.gpt_args(), optax.adamw(1e-4), POLICY
    plans = {n: step_plan(*job, microbatches=n, **FUSED) for n in (1, 2, 4, 8, 16)}
    return [
        {"microbatches": n, "plan temp MiB": plan.temp_mib, "estimate ms": plan.ms}
        for n, plan in plans.items()
    ]


def microbatched() -> Rows:
    """A contrastive loss on two views of each sequence, with a 4-layer GPT as the encoder."""

    def encode(params: Any, tokens: jax.Array) -> jax.Array:
        return models.transformer(params, params["wte"][tokens], models.plain_attention).mean(1)

    def loss(count: int, params: Any, first: jax.Array, second: jax.Array) -> jax.Array:
        encoder = js.microbatched(encode, count) if count > 1 else encode
        similarities = encoder(params, first) @ encoder(params, second).T
        return -jax.nn.log_softmax(similarities).diagonal().mean()

    params, tokens = models.gpt_args(batch=128, length=256)
    rows: Rows = []
    for n in 1, 2, 4, 8, 16:
        job = functools.partial(loss, n), (params, tokens, tokens), optax.adamw(1e-4), POLICY
        plan = step_plan(*job, **FUSED)
        rows.append({"n": n, "plan temp MiB": plan.temp_mib, "estimate ms": plan.ms})
    return rows


def lora_loss(
    params: Any, tokens: jax.Array, attention: models.Attention = models.grouped_attention
) -> jax.Array:
    """The Llama, in whose layers a weight may be a dict with an adapter."""

    def dot(x: jax.Array, p: Any) -> jax.Array:
        if not isinstance(p, dict):
            return x @ p
        return dot(x, p["w"]) + (x @ p["lora_a"].astype(x.dtype)) @ p["lora_b"].astype(x.dtype)

    return models.llama_loss(params, tokens, attention, dot)


def merged_lora_loss(params: Any, tokens: jax.Array) -> jax.Array:
    """The unchanged Llama, on weights that have their adapters added to them."""
    is_adapted = lambda p: isinstance(p, dict) and "lora_a" in p
    merge = lambda p: p["w"] + p["lora_a"] @ p["lora_b"] if is_adapted(p) else p
    return models.llama_loss(jax.tree.map(merge, params, is_leaf=is_adapted), tokens)


def lora_args(stacked: bool, base: str | None = None, layers: int = 30, length: int = 64) -> Any:
    """The sizes of SmolLM2-135M in bfloat16, with adapters of rank 8 on queries and values."""
    args = models.llama_args(layers, 576, 1536, 49152, batch=2, length=length, kv_heads=3)
    params, tokens = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), args[0]), args[1]
    layer = dict(params["layers"][0])
    shapes = {name: layer[name].shape for name in "qv"}
    for name in [name for name, w in layer.items() if base and w.ndim == 2]:
        layer[name] = jax.eval_shape(lambda w: js.quantize(w, base, axis=0), layer[name])
    for name, (rows, columns) in shapes.items():
        layer[name] = {
            "w": layer[name],
            "lora_a": models.f32(rows, 8),
            "lora_b": models.f32(8, columns),
        }
    args = params | {"layers": [layer] * layers}, tokens
    return models.scanned(args, "layers") if stacked else args


def lora() -> Rows:
    """A whole step's state and temporaries."""
    adamw, rows = optax.adamw(1e-4), []

    def plain(adapters: Any, opt_state: Any, base: Any, tokens: jax.Array) -> Any:
        def loss(adapters: Any) -> jax.Array:
            pick = lambda a, b: b if a is None else a
            params = jax.tree.map(pick, adapters, base, is_leaf=lambda x: x is None)
            return lora_loss(params, tokens, models.fused_attention)

        updates, opt_state = adamw.update(jax.grad(loss)(adapters), opt_state, adapters)
        return optax.apply_updates(adapters, updates), opt_state

    for stacked in (False, True):
        params, tokens = args = lora_args(stacked)
        adapters, base = (
            jax.tree.map_with_path(
                lambda p, x, on=on: x if ("lora" in str(p)) == on else None, params
            )
            for on in (True, False)
        )
        state = adapters, jax.eval_shape(adamw.init, adapters), base
        plans = {"plain optax": compilers.plan(plain, *state, tokens, donate_argnums=(0, 1))}
        for policy in (POLICY, "bfloat16", "mixed_float16", "mixed_float8"):
            plans[policy] = step_plan(lora_loss, args, adamw, policy, trainable="lora", **FUSED)
        for format in ("int8", "nvfp4"):
            quantized = lora_args(stacked, format)
            plans[f"{POLICY}, {format} base"] = step_plan(
                lora_loss, quantized, adamw, POLICY, trainable="lora", **FUSED
            )
        rows += whole_steps(plans, layers="scanned" if stacked else "unrolled")
    return rows


def merged_lora(sizes: Mapping[str, int] = {}) -> Rows:
    """Adapters that the loss adds to the weights, over adapters that are written into the model."""
    rows: Rows = []
    for stacked, base in itertools.product((False, True), (None, "nvfp4")):
        job = lora_args(stacked, base, **sizes), optax.adamw(1e-4), POLICY
        written, merged = (
            step_plan(loss, *job, trainable="lora", **FUSED)
            for loss in (lora_loss, merged_lora_loss)
        )
        ms, mib = merged.ms, peak_mib(merged.compiled)
        rows.append(
            {"layers": "scanned" if stacked else "unrolled", "base": base or "bfloat16"}
            | {"estimate ms": ms, "plan MiB": mib, "plan temp MiB": merged.temp_mib}
            | {"time ratio": ms / written.ms, "memory ratio": mib / peak_mib(written.compiled)}
            | {"temp ratio": merged.temp_mib / written.temp_mib}
        )
    return rows


def whole_steps(plans: dict[str, compilers.Plan], **columns: str) -> Rows:
    peaks = {way: peak_mib(plan.compiled) for way, plan in plans.items()}
    first = next(iter(peaks.values()))
    return [columns | {"way": w, "plan MiB": x, "ratio": x / first} for w, x in peaks.items()]


def storage() -> Rows:
    """A whole step of a scanned Llama on so few tokens that its parameters are what counts."""
    args = models.scanned(models.llama_args(16, 1024, 4096, 8192, 1, 128, 4), "layers")
    adamw, key = optax.adamw(1e-4), jax.random.key(0)
    ways = {
        "float32 parameters": (adamw, POLICY),
        "bfloat16, master weights": (adamw, "bfloat16"),
        "bfloat16, Kahan summation": (js.with_kahan_summation(adamw), "bfloat16"),
        "bfloat16, stochastic rounding": (js.with_stochastic_rounding(adamw, key), "bfloat16"),
        "float16, master weights": (adamw, "float16"),
        "float32 parameters, 8-bit Adam": (narrow := js.with_quantized_state(adamw), POLICY),
        "float32 parameters, 8-bit Adam, float16": (narrow, "mixed_float16"),
        "bfloat16, stochastic rounding, 8-bit Adam": (
            js.with_stochastic_rounding(narrow, key),
            "bfloat16",
        ),
    }
    plans = {way: step_plan(models.llama_loss, args, *how, **FUSED) for way, how in ways.items()}
    rows = whole_steps(plans)
    count = sum(x.size for x in jax.tree.leaves(args[0]))
    return [row | {"bytes a parameter": row["plan MiB"] * 2**20 / count} for row in rows]
