"""Autocast against a model cast by hand, in XLA's plan for an H100. Needs no GPU."""

import argparse
import functools
from pathlib import Path
from typing import Any

import h100_plan
import jax
import optax
import reference_models as models
from measuring import MIB, interleaved, report

import jmp_scaling as js

POLICY = "mixed_bfloat16"
MODELS = {
    "GPT": (models.gpt_loss, models.gpt_args()),
    "GPT under scan": (models.gpt_loss, models.scanned_gpt_args()),
    "MLP": (models.mlp_loss, models.mlp_args()),
    "convnet": (models.convnet_loss, models.convnet_args()),
}


def memory() -> list[dict[str, Any]]:
    rows = []
    for name, (loss, args) in MODELS.items():
        ways = {
            "by hand": models.cast_by_hand(loss),
            "float32": loss,
            "autocast": js.autocast(loss, POLICY),
            "recompute=True": js.autocast(loss, POLICY, recompute=True),
        }
        plans = {way: h100_plan.plan(jax.value_and_grad(fn), *args) for way, fn in ways.items()}
        for way, plan in plans.items():
            rows.append({"model": name, "way": way} | h100_plan.columns(plan, plans["by hand"]))
            rows[-1]["matmuls"] = sum(plan.calls.values())
    return rows


def compile_time() -> list[dict[str, Any]]:
    def from_cold(fn: Any, layers: int) -> None:
        jax.clear_caches()
        h100_plan.plan(jax.value_and_grad(fn), *models.gpt_args(layers))

    rows = []
    ways = {
        "by hand": models.cast_by_hand(models.gpt_loss),
        "ours": js.autocast(models.gpt_loss, POLICY),
    }
    for layers in (4, 16, 40):
        calls = {way: functools.partial(from_cold, fn, layers) for way, fn in ways.items()}
        by_hand, ours = (median / 1e3 for median, _ in interleaved(calls, rounds=5).values())
        rows.append(
            {"layers": layers, "by hand s": by_hand, "autocast s": ours, "ratio": ours / by_hand}
        )
    return rows


def microbatches() -> list[dict[str, Any]]:
    rows, (params, tokens) = [], models.gpt_args()
    for count in (1, 2, 4, 8, 16):
        init, step = js.make_train_step(
            models.gpt_loss, optax.adamw(1e-4), POLICY, microbatches=count
        )
        plan = h100_plan.plan(step, jax.eval_shape(init, params), tokens, donate_argnums=0)
        rows.append({"microbatches": count, "H100 temp MiB": plan.temp_bytes / MIB})
    return rows


def main() -> None:
    tables = {table.__name__: table for table in (memory, compile_time, microbatches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if not h100_plan.available():
        raise SystemExit("error: XLA's GPU compiler is not installed. See docs/benchmarks.md.")
    report(tables[options.table](), options.json)


if __name__ == "__main__":
    main()
