"""What the compilers plan for an H100, eight of them and a TPU. Needs none of the hardware."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import compilers
import jax
import jax.numpy as jnp
import optax
import reference_models as models
from measuring import example, interleaved, peak_mib, plan_columns, report, write_json

import jmp_scaling as js

POLICY = "mixed_bfloat16"
MODELS = {
    "GPT": (models.gpt_loss, models.gpt_args()),
    "GPT under scan": (models.gpt_loss, models.scanned(models.gpt_args())),
    "MLP": (models.mlp_loss, models.mlp_args()),
    "convnet": (models.convnet_loss, models.convnet_args()),
}
SHARDED_MLP = models.mlp_args(width=1024, hidden=4096, tokens=65536)
Rows = list[dict[str, Any]]


def ways_to_cast(loss: Callable[..., Any]) -> dict[str, Any]:
    careful = models.cast_by_hand(functools.partial(loss, attention=models.wide_attention))
    return {
        "by hand": models.cast_by_hand(loss),
        **({"by hand, float32 scores": careful} if loss is models.gpt_loss else {}),
        "float32": loss,
        "autocast": js.autocast(loss, POLICY),
        "recompute=True": js.autocast(loss, POLICY, recompute=True),
    }


def compare(name: str, ways: dict[str, Any], args: Any, chip: str = "H100") -> Rows:
    """The plan of each way's gradient, over the first's."""
    plans = [compilers.plan(jax.value_and_grad(fn), *args, chip=chip) for fn in ways.values()]
    return [
        {"chip": chip, "model": name, "way": way} | plan_columns(plan, plans[0])
        for way, plan in zip(ways, plans, strict=True)
    ]


def step_plan(loss: Any, args: Any, optimizer: Any, policy: str, **options: Any) -> compilers.Plan:
    """The plan of a whole train step, with the batch split over `cards`."""
    chip = options.pop("chip", "H100")
    mesh = compilers.mesh(chip, options.pop("cards", 1))
    init, step = js.make_train_step(loss, optimizer, policy, **options)
    state = compilers.placed(jax.eval_shape(init, args[0]), mesh)
    with compilers.as_if_on(chip):
        lowered = step.lower(state, *compilers.placed(args[1:], mesh, split=True))
    return compilers.compile_plan(lowered, chip)


def memory() -> Rows:
    rows = []
    for name, (loss, args) in MODELS.items():
        ways = ways_to_cast(loss)
        if name == "GPT":  # Without a driver the default's attention is the kernel's stand-in.
            plain = functools.partial(js.autocast, loss, POLICY, attention="plain")
            ways |= {"attention='plain'": plain(), "plain, recompute=True": plain(recompute=True)}
        rows += compare(name, ways, args)
    return rows


def tpu() -> Rows:
    two_layers = models.gpt_loss, models.gpt_args(layers=2)
    rows = []
    for chip, name, (loss, args) in [
        ("v5e", "GPT, 2 layers", two_layers),
        ("v5e", "MLP", MODELS["MLP"]),
        ("v5e", "convnet", MODELS["convnet"]),
        ("tpu7x", "GPT, 2 layers", two_layers),
    ]:
        ways = ways_to_cast(loss)
        del ways["recompute=True"]  # With no barrier, XLA itself decides what a TPU keeps.
        rows += compare(name, ways, args, chip)
    return rows


def attention() -> Rows:
    """The Llama at 4096 tokens. An H100's plan has no cuDNN call, which needs a driver."""
    cast = functools.partial(js.autocast, models.llama_loss, POLICY)
    ways = {
        "by hand": models.cast_by_hand(models.llama_loss),
        "attention='plain'": cast(attention="plain"),
        "default": cast(),
        "attention='blockwise'": cast(attention="blockwise"),
        "both blockwise": cast(attention="blockwise", logits="blockwise"),
    }
    rows = compare("Llama", ways, models.llama_args())
    # One sequence and a smaller vocabulary, so that the hand cast fits a v5e.
    return rows + compare("Llama, small", ways, models.llama_args(vocab=32000, batch=1), "v5e")


def lengths() -> Rows:
    """An attention alone, in blocks."""
    loss = js.autocast(
        lambda *xs: jnp.sin(models.grouped_attention(*xs)).sum(), POLICY, attention="blockwise"
    )
    plans = {
        n: compilers.plan(jax.grad(loss, (0, 1, 2)), *(models.f32(2, n, h, 64) for h in (32, 8, 8)))
        for n in (1024, 4096, 16384)
    }
    return [{"length": n, "plan temp MiB": plan.temp_mib} for n, plan in plans.items()]


def devices() -> Rows:
    """The MLP on eight H100s."""
    mesh = compilers.mesh("H100", 8)
    sharded = compilers.placed(SHARDED_MLP, mesh, split=True)
    like_params = jax.tree.map(lambda x: x.sharding, sharded[0])
    plans = {
        f"sharded parameters, {way}": compilers.compile_plan(
            jax.jit(jax.grad(fn), out_shardings=like_params).lower(*sharded)
        )
        for way, fn in ways_to_cast(models.mlp_loss).items()
    }
    for policy in (POLICY, "mixed_float16", "mixed_float8"):
        plans[f"4 micro-batches, {policy}"] = step_plan(
            models.mlp_loss, SHARDED_MLP, optax.adamw(1e-4), policy, cards=8, microbatches=4
        )
    kinds = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
    return [
        {"plan": name} | {f"{kind} MiB": round(plan.collective_mib(kind)) for kind in kinds}
        for name, plan in plans.items()
    ]


def compile_time() -> Rows:
    def from_cold(fn: Any, layers: int) -> None:
        jax.clear_caches()
        compilers.plan(jax.value_and_grad(fn), *models.gpt_args(layers))

    rows, ways = [], ways_to_cast(models.gpt_loss)
    for layers in (4, 16, 40):
        calls = {w: functools.partial(from_cold, ways[w], layers) for w in ("by hand", "autocast")}
        by_hand, ours = (median / 1e3 for median, _ in interleaved(calls, rounds=3).values())
        rows.append(
            {"layers": layers, "by hand s": by_hand, "autocast s": ours, "ratio": ours / by_hand}
        )
    return rows


def microbatches() -> Rows:
    plans = {
        count: step_plan(*MODELS["GPT"], optax.adamw(1e-4), POLICY, microbatches=count)
        for count in (1, 2, 4, 8, 16)
    }
    return [{"microbatches": n, "plan temp MiB": plan.temp_mib} for n, plan in plans.items()]


def lora_loss(params: Any, tokens: jax.Array) -> jax.Array:
    """The Llama, in whose layers a weight may be a dict with an adapter."""

    def dot(x: jax.Array, p: Any) -> jax.Array:
        if not isinstance(p, dict):
            return x @ (js.dequantize(p) if isinstance(p, js.Quantized) else p)
        return dot(x, p["w"]) + (x @ p["lora_a"].astype(x.dtype)) @ p["lora_b"].astype(x.dtype)

    return models.llama_loss(params, tokens, dot=dot)


def lora_args(stacked: bool, base: str | None = None) -> Any:
    """The sizes of SmolLM2-135M in bfloat16, with adapters of rank 8 on queries and values."""
    args = models.llama_args(30, 576, 1536, 49152, batch=2, length=64, kv_heads=3)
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
    args = params | {"layers": [layer] * 30}, tokens
    return models.scanned(args, "layers") if stacked else args


def lora() -> Rows:
    """A whole step's state and temporaries."""
    adamw, rows = optax.adamw(1e-4), []

    def plain(adapters: Any, opt_state: Any, base: Any, tokens: jax.Array) -> Any:
        def loss(adapters: Any) -> jax.Array:
            pick = lambda a, b: b if a is None else a
            return lora_loss(
                jax.tree.map(pick, adapters, base, is_leaf=lambda x: x is None), tokens
            )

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
            plans[policy] = step_plan(lora_loss, args, adamw, policy, trainable="lora")
        for format in ("int8", "nvfp4"):
            quantized = lora_args(stacked, format)
            plans[f"{POLICY}, {format} base"] = step_plan(
                lora_loss, quantized, adamw, POLICY, trainable="lora"
            )
        rows += whole_steps(plans, layers="scanned" if stacked else "unrolled")
    return rows


def whole_steps(plans: dict[str, compilers.Plan], **columns: Any) -> Rows:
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
        "bfloat16, stochastic rounding, 8-bit Adam": (
            js.with_stochastic_rounding(narrow, key),
            "bfloat16",
        ),
    }
    rows = whole_steps({way: step_plan(models.llama_loss, args, *how) for way, how in ways.items()})
    count = sum(x.size for x in jax.tree.leaves(args[0]))
    return [row | {"bytes a parameter": row["plan MiB"] * 2**20 / count} for row in rows]


def main_job() -> Rows:
    """The step that `examples/train_lm.py --size SIZE` runs."""
    lm, rows = example("train_lm"), []
    for chip, name in [("H100", "large"), ("v5e", "medium")]:
        size = lm.SIZES[name]
        tokens = jax.ShapeDtypeStruct((size.rows, size.length), "int32")
        args = jax.eval_shape(functools.partial(lm.init_params, model=size.model), tokens), tokens
        optimizer, policies = lm.make_optimizer(lm.STEPS, size), ("float32", POLICY)
        plans = [step_plan(size.loss_fn, args, optimizer, p, chip=chip) for p in policies]
        for policy, plan in zip(policies, plans, strict=True):
            row = {
                "chip": chip,
                "size": name,
                "policy": policy,
                "peak MiB": peak_mib(plan.compiled),
            }
            rows.append(row | plan_columns(plan, plans[0]))
    return rows


# Each table, with a chip whose compiler it needs.
TABLES = {
    table.__name__: (table, chip)
    for table, chip in [
        (memory, "H100"),
        (attention, "v5e"),
        (lengths, "H100"),
        (lora, "H100"),
        (storage, "H100"),
        (devices, "H100"),
        (microbatches, "H100"),
        (compile_time, "H100"),
        (tpu, "v5e"),
        (main_job, "v5e"),
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="*", help=f"any of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.table) - set(TABLES):
        parser.error(f"unknown table {sorted(unknown)}: choose from {list(TABLES)}")
    chosen = [TABLES[name] for name in options.table or TABLES]
    if missing := [chip for _, chip in chosen if not compilers.available(chip)]:
        raise SystemExit(
            f"error: the compiler for {missing[0]} is not installed. Use `make plans`."
        )
    jax.config.update("jax_platforms", "cpu")
    rows: Rows = []
    for table, _ in chosen:
        print(f"\n## {table.__name__}\n")
        report(new := table())
        rows += new
    write_json(rows, options.json)


if __name__ == "__main__":
    main()
