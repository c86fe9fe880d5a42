"""The tables of `plans.py` on one attention's memory."""

import functools
import warnings
from collections.abc import Mapping

import compilers
import jax
import jax.numpy as jnp
import reference_models as models
from masks import MASKS, attention_args, attention_loss
from step_plans import FUSED, POLICY, Rows

import jmp_scaling as js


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
