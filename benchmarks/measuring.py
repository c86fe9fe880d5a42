"""Timing and tables for the benchmarks."""

import importlib
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from compilers import Plan

sys.path.append(str(Path(__file__).parent.parent / "examples"))


def example(name: str) -> Any:
    """A module of `examples/`."""
    return importlib.import_module(name)


peak_mib = example("reference").peak_mib


def repeatable(step: Callable[..., Any], state: Any, *batch: Any) -> Callable[[], Any]:
    """A call that takes the next step each time, since a step donates its state."""

    def call() -> Any:
        nonlocal state
        state, result = step(state, *batch)
        return state, result

    return call


def interleaved(
    calls: Mapping[str, Callable[[], Any]], rounds: int
) -> dict[str, tuple[float, float]]:
    """For each call, its median milliseconds and its interquartile range as a share of that."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):  # The first round warms up.
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(1e3 * (time.perf_counter() - start))
    quartiles = {name: np.percentile(t[1:], [25, 50, 75]) for name, t in times.items()}
    return {
        name: (median, (high - low) / median) for name, (low, median, high) in quartiles.items()
    }


def plan_columns(plan: Plan, baseline: Plan) -> dict[str, float]:
    """A plan's memory, and its traffic on a GPU or its cycles on a TPU, beside a baseline's."""
    name, unit = ("cycles", "megacycles") if plan.megacycles else ("traffic", "traffic_mib")
    return {
        "plan temp MiB": plan.temp_mib,
        "temp ratio": plan.temp_mib / baseline.temp_mib,
        "plan " + unit.replace("_mib", " MiB"): getattr(plan, unit),
        f"{name} ratio": getattr(plan, unit) / getattr(baseline, unit),
    }


def report(rows: Sequence[Mapping[str, Any]], json_path: Path | None = None) -> None:
    """Prints rows as a Markdown table, under a line that says where they were measured."""

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return (
            f"{value:.0f}"
            if abs(value) >= 100
            else f"{value:.3g}"
            if abs(value) >= 1
            else f"{value:.3f}"
        )

    device = jax.devices()[0].device_kind
    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, *([cell(row.get(key, "")) for key in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    is_plan = any("plan" in key for key in header)
    planned = " A plan's figures come from a compiler, and nothing was run." if is_plan else ""
    print(f"jax {jax.__version__} on {device}.{planned}\n")
    print("\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines))
    write_json(rows, json_path)


def write_json(rows: Sequence[Mapping[str, Any]], path: Path | None) -> None:
    if path:
        where = {"jax": jax.__version__, "device": jax.devices()[0].device_kind}
        path.write_text(json.dumps(where | {"rows": rows}, indent=1))
