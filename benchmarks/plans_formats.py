"""The tables of `plans.py` on the widths from which 8-bit and 4-bit formats pay."""

import functools
from typing import Any

import compilers
import jax
import jax.numpy as jnp
import reference_models as models
from step_plans import FUSED, POLICY, Rows, plan_of
from workloads import WORKLOADS, our_step

import jmp_scaling as js
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import analyze_call
from jmp_scaling._tuning.costs import Costs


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
