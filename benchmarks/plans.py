"""What the compilers plan for a GPU, eight of them and a TPU. Needs none of the hardware."""

import argparse
import ast
import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import compilers
import jax
import jax.numpy as jnp
import optax
import reference_models as models
from masks import MASKS, attention_args, attention_loss
from measuring import example, interleaved, peak_mib, plan_columns, report, write_json
from workloads import WORKLOADS, TrainStep, expert_step, our_step

import jmp_scaling as js
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import analyze_call
from jmp_scaling._tuning.costs import Costs

POLICY = "mixed_bfloat16"
FUSED = {"attention": "fused"}  # The default takes a kernel only on a live device.
SHARDED_MLP = models.mlp_args(width=1024, hidden=4096, tokens=65536)
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
Loss = Callable[..., jax.Array]
Rows = list[dict[str, object]]


def plan_of(
    train_step: TrainStep, args: Sequence[Any], chip: str = "H100", cards: int = 1
) -> compilers.Plan:
    """The plan of a whole step on `(params, *batch)`, with the batch split over `cards`."""
    mesh = compilers.mesh(chip, cards)
    state = compilers.placed(jax.eval_shape(train_step.init, args[0]), mesh)
    with compilers.as_if_on(chip):
        lowered = train_step.step.lower(state, *compilers.placed(args[1:], mesh, split=True))
    return compilers.compile_plan(lowered, chip, triton=chip == "B200")  # For its block formats.


def step_plan(
    loss: Loss,
    args: Sequence[Any],
    optimizer: optax.GradientTransformation,
    policy: str,
    chip: str = "H100",
    cards: int = 1,
    **options: object,
) -> compilers.Plan:
    """The plan of `make_train_step`'s step."""
    train_step = TrainStep(*js.make_train_step(loss, optimizer, policy, **options))
    return plan_of(train_step, args, chip, cards)


def slowest_kernels(plan: compilers.Plan, count: int) -> Rows:
    """Kernels of one name and result, such as each layer's copy, share a row."""
    groups = collections.defaultdict(list)
    for kernel in plan.kernels:
        groups[kernel.kind, kernel.signature].append(kernel)
    rows = [
        {
            "estimate ms": sum(kernel.ms for kernel in group),
            "plan traffic MiB": sum(kernel.traffic_mib for kernel in group),
            "runs": sum(kernel.repeats for kernel in group),
            "kind": kind,
            "kernel": signature,
        }
        for (kind, signature), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["estimate ms"])[:count]


def workloads(
    names: Sequence[str] = tuple(WORKLOADS),
    policies: Sequence[str] = (POLICY,),
    chip: str = "H100",
    options: Mapping[str, object] = {},
    sizes: Mapping[str, object] = {},
    kernels: int = 0,
) -> Rows:
    """Each workload's step, as the expert's and under each policy."""
    rows: Rows = []
    for name in names:
        workload = WORKLOADS[name](**sizes)
        chosen = {**(FUSED if workload.has_attention else {}), **options}
        steps = {"expert": expert_step(workload)}
        steps |= {policy: our_step(workload, policy, **chosen) for policy in policies}
        plans = {way: plan_of(step, workload.args, chip) for way, step in steps.items()}
        expert_ms, expert_mib = plans["expert"].ms, plans["expert"].temp_mib
        for way, plan in plans.items():
            by_kind = dict.fromkeys(("matmul ms", "attention ms", "other ms"), 0.0)
            for kernel in plan.kernels:
                by_kind[f"{kernel.kind} ms"] += kernel.ms
            ms = plan.ms
            rows.append(
                {"chip": chip, "workload": name, "way": way}
                | {"estimate ms": ms, "plan temp MiB": plan.temp_mib}
                | {"time ratio": ms / expert_ms, "temp ratio": plan.temp_mib / expert_mib}
                | by_kind
            )
            if kernels:
                print(f"The slowest kernels of {name}, {way}. ", end="")
                report(slowest_kernels(plan, kernels))
                print()
    return rows


def widths() -> Rows:
    """Each format's step over our bfloat16 step, for one Llama layer of each width."""
    formats = {"H100": ["float8"], "A100": ["int8"], "B200": ["mxfp8", "nvfp4"]}
    rows: Rows = []
    for chip, names in formats.items():
        for width in (512, 1024, 2048):
            sizes = dict(width=width, hidden=width * 7 // 2, kv_heads=width // 256, length=1024)
            workload = WORKLOADS["llama_8b_layers"](layers=1, batch=16, **sizes)
            steps = (our_step(workload, f"mixed_{x}", **FUSED) for x in ("bfloat16", *names))
            baseline, *times = (plan_of(step, workload.args, chip).ms for step in steps)
            rows += [
                {"chip": chip, "format": name, "width": width, "plan time ratio": ms / baseline}
                for name, ms in zip(names, times, strict=True)
            ]
    return rows


def masks(
    chip: str = "H100", options: Mapping[str, object] = {}, sizes: Mapping[str, int] = {}
) -> Rows:
    """The gradient of one attention by its queries, keys and values."""
    rows: Rows = []
    for mask in MASKS:
        loss = js.autocast(functools.partial(attention_loss, mask), POLICY, **{**FUSED, **options})
        plan = compilers.plan(jax.grad(loss, (0, 1, 2)), *attention_args(**sizes), chip=chip)
        forward = sum(
            kernel.repeats
            for kernel in plan.kernels
            if kernel.kind == "attention" and "Backward" not in kernel.instruction.target
        )
        rows.append(
            {"chip": chip, "mask": mask, "plan temp MiB": plan.temp_mib}
            | {"estimate ms": plan.ms, "forward kernels": forward}
        )
    return rows


def lengths() -> Rows:
    """An attention alone, in blocks, as it runs on a GPU that has no kernel for it."""
    warnings.filterwarnings("ignore", "The cuDNN kernel cannot be tried")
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
    ways = {
        "by hand": models.cast_by_hand(models.mlp_loss),
        "autocast": js.autocast(models.mlp_loss, POLICY),
        "recompute=True": js.autocast(models.mlp_loss, POLICY, recompute=True),
    }
    plans = {
        f"sharded parameters, {way}": compilers.compile_plan(
            jax.jit(jax.grad(fn), out_shardings=like_params).lower(*sharded)
        )
        for way, fn in ways.items()
    }
    for policy in (POLICY, "mixed_float16", "mixed_float8"):
        plans[f"4 micro-batches, {policy}"] = step_plan(
            models.mlp_loss, SHARDED_MLP, optax.adamw(1e-4), policy, cards=8, microbatches=4
        )
    return [
        {"plan": name} | {f"{kind} MiB": round(plan.collective_mib(kind)) for kind in COLLECTIVES}
        for name, plan in plans.items()
    ]


def compile_time() -> Rows:
    """The seconds to trace the GPT's gradient and compile it, with cuDNN's attention."""

    def from_cold(loss: Loss, layers: int) -> None:
        jax.clear_caches()
        compilers.plan(jax.value_and_grad(loss), *models.gpt_args(layers))

    with_cudnn = functools.partial(models.gpt_loss, attention=models.fused_attention)
    ways = {
        "by hand": models.cast_by_hand(with_cudnn),
        "autocast": js.autocast(models.gpt_loss, POLICY, **FUSED),
    }
    rows: Rows = []
    for layers in (4, 16, 40):
        calls = {way: functools.partial(from_cold, loss, layers) for way, loss in ways.items()}
        by_hand, ours = (median / 1e3 for median, _ in interleaved(calls, rounds=3).values())
        rows.append(
            {"layers": layers, "by hand s": by_hand, "autocast s": ours, "ratio": ours / by_hand}
        )
    return rows


def microbatches() -> Rows:
    job = models.gpt_loss, models.gpt_args(), optax.adamw(1e-4), POLICY
    plans = {n: step_plan(*job, microbatches=n, **FUSED) for n in (1, 2, 4, 8, 16)}
    return [
        {"microbatches": n, "plan temp MiB": plan.temp_mib, "estimate ms": plan.ms}
        for n, plan in plans.items()
    ]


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


def dense_layer(policy: str, w: jax.Array, x: jax.Array, cotangent: jax.Array) -> Any:
    """A layer's result and gradients, among layers that pass bfloat16 to each other."""
    layer = lambda w, x: (x.astype(jnp.float32) @ w).astype(jnp.bfloat16)
    result, pullback = jax.vjp(js.autocast(layer, policy, widen_params=True), w, x)
    return result, pullback(cotangent)


def tune_costs() -> Rows:
    """A square layer's time over its time in bfloat16, by `tune`'s costs and by its plan."""
    table: Rows = []
    for policy, chip, rows, width in [
        *(("mixed_float8", "H100", 8192, width) for width in (512, 1024, 1536, 4096)),
        ("mixed_float8", "H100", 512, 4096),
        *(("mixed_int8", "A100", 8192, width) for width in (1024, 2048)),
        *(("mixed_mxfp8", "B200", 8192, width) for width in (1024, 2048)),
    ]:
        w, x = models.f32(width, width), models.f32(rows, width)
        costs, half = Costs.create([js.get_policy(policy)], (0, 1), 1), x.update(dtype=jnp.bfloat16)
        modelled, planned = [], []
        for each in (policy, POLICY):
            options = Options.create(each, widen_params=True)
            ((matmul, choice),) = analyze_call(options, lambda w, x: x @ w, (w, x), {}).choices
            modelled.append(costs.of(matmul, choice.rewrite))
            layer = functools.partial(dense_layer, each)
            planned.append(
                compilers.plan(layer, w, half, half, chip=chip, triton=chip == "B200").ms
            )
        table.append(
            {"chip": chip, "policy": policy, "rows": rows, "width": width}
            | {"tune's cost": modelled[0] / modelled[1], "estimate": planned[0] / planned[1]}
        )
    return table


def main_job_plan(
    size_name: str, policy: str, chip: str, cards: int = 1, **options: object
) -> compilers.Plan:
    """The plan of the step that `examples/train_lm.py --size SIZE` runs."""
    lm = example("train_lm")
    size = lm.SIZES[size_name]
    tokens = jax.ShapeDtypeStruct((size.rows, size.length), "int32")
    args = jax.eval_shape(functools.partial(lm.init_params, model=size.model), tokens), tokens
    optimizer = lm.make_optimizer(lm.STEPS, size)
    return step_plan(size.loss_fn, args, optimizer, policy, chip, cards, **options)


def main_job(
    policies: Sequence[str] = (POLICY,), chip: str = "H100", size_name: str = "large"
) -> Rows:
    """On one card, and with the same batch split over eight. The estimate has no collectives."""
    size, rows = example("train_lm").SIZES[size_name], []
    for policy, cards in [("float32", 1), *((p, n) for p in policies for n in (1, 8))]:
        options = {} if policy == "float32" else FUSED  # cuDNN's kernel takes only 16 bits.
        plan = main_job_plan(size_name, policy, chip, cards, **options)
        ms = plan.ms
        rows.append(
            {"chip": chip, "cards": cards, "policy": policy, "estimate ms, no collectives": ms}
            | {"tokens a second": 1e3 * size.rows * (size.length - 1) / ms}
            | {"plan temp MiB": plan.temp_mib, "peak MiB": peak_mib(plan.compiled)}
            | {f"{kind} MiB": mib for kind in COLLECTIVES if (mib := plan.collective_mib(kind))}
        )
    return rows


def tpu() -> Rows:
    """Each model's gradient, over the same model cast by hand."""
    gpt = models.gpt_loss, models.gpt_args(layers=2)
    blockwise = {"attention": "blockwise", "logits": "blockwise"}
    rows: Rows = []
    for chip, name, (loss, args) in [
        ("v5e", "GPT, 2 layers", gpt),
        ("v5e", "MLP", (models.mlp_loss, models.mlp_args())),
        ("v5e", "convnet", (models.convnet_loss, models.convnet_args())),
        # One sequence and a smaller vocabulary, so that the hand cast fits.
        ("v5e", "Llama", (models.llama_loss, models.llama_args(vocab=32000, batch=1))),
        ("tpu7x", "GPT, 2 layers", gpt),
    ]:
        ways = {"by hand": models.cast_by_hand(loss), "float32": loss}
        ways["autocast"] = js.autocast(loss, POLICY)
        if name == "Llama":
            ways["both blockwise"] = js.autocast(loss, POLICY, **blockwise)
        plans = {
            way: compilers.plan(jax.value_and_grad(fn), *args, chip=chip)
            for way, fn in ways.items()
        }
        rows += [
            {"chip": chip, "model": name, "way": way} | plan_columns(plan, plans["by hand"])
            for way, plan in plans.items()
        ]
    return rows


def tpu_main_job() -> Rows:
    """The medium size, on one v5e."""
    plans = {policy: main_job_plan("medium", policy, "v5e") for policy in ("float32", POLICY)}
    return [
        {"policy": policy, "peak MiB": peak_mib(plan.compiled)}
        | plan_columns(plan, plans["float32"])
        for policy, plan in plans.items()
    ]


def tables(flags: argparse.Namespace) -> dict[str, tuple[Callable[[], Rows], str]]:
    """Each table, with a chip whose compiler it needs."""
    chip, options, sizes = flags.chip, dict(flags.option), dict(flags.size)
    on_gpu = {
        "workloads": lambda: workloads(
            flags.workload, flags.policy, chip, options, sizes, flags.kernels
        ),
        "masks": lambda: masks(chip, options, sizes),
        "widths": widths,
        "tune_costs": tune_costs,
        "merged_lora": lambda: merged_lora(sizes),
        "main_job": lambda: main_job(flags.policy, chip),
    }
    on_gpu |= {f.__name__: f for f in (lengths, lora, storage, devices, microbatches, compile_time)}
    on_tpu = {f.__name__: (f, "v5e") for f in (tpu, tpu_main_job)}
    return {name: (table, chip) for name, table in on_gpu.items()} | on_tpu


def assignment(text: str) -> tuple[str, object]:
    """Reads NAME=VALUE. A value that is no Python literal is a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, and got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    table = parser.add_argument("table", nargs="*")
    parser.add_argument("--json", type=Path, metavar="FILE")
    add = parser.add_argument_group("for workloads").add_argument
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--kernels", type=int, default=0, metavar="N", help="list each step's N slowest kernels")
    add = parser.add_argument_group(
        "for workloads and masks, and --size for merged_lora"
    ).add_argument
    assignments = dict(nargs="+", type=assignment, default=[], metavar="NAME=VALUE")
    add("--option", **assignments, help="of autocast, such as recompute=True")
    add("--size", **assignments, help="such as batch=4")
    add = parser.add_argument_group("for workloads and main_job").add_argument
    add("--policy", nargs="+", type=example("flags").policy_name, default=[POLICY])
    add("--chip", choices=compilers.GPUS, default="H100", help="also for masks")
    table.help = f"any of {', '.join(tables(parser.parse_args([])))} (default: all)"
    return parser


def main() -> None:
    parser = make_parser()
    flags = parser.parse_args()
    known = tables(flags)
    if unknown := set(flags.table) - set(known):
        parser.error(f"unknown table {sorted(unknown)}: choose from {list(known)}")
    rows: Rows = []
    for name in flags.table or known:
        table, chip = known[name]
        if chip in compilers.TPUS and (needed := compilers.missing(chip)):
            print(f"\nSkipped the table {name}: it needs {needed}.")
            continue
        compilers.require(chip)
        print(f"\n## {name}\n", flush=True)
        report(new := table())
        rows += new
    write_json(rows, flags.json)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
