"""The tables of `plans.py` for eight GPUs and for a TPU."""

import functools
from collections.abc import Sequence

import compilers
import jax
import optax
import reference_models as models
from measuring import example, peak_mib, plan_columns
from step_plans import FUSED, POLICY, Rows, step_plan

import jmp_scaling as js

SHARDED_MLP = models.mlp_args(width=1024, hidden=4096, tokens=65536)
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")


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
