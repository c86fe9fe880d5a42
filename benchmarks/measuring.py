"""Timing and tables for the benchmarks."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

MIB = 2**20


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


def compiled(jitted: Any, *args: Any) -> tuple[Any, float]:
    """The executable, and the seconds that tracing, lowering and compiling took from cold."""
    jax.clear_caches()
    start = time.perf_counter()
    executable = jitted.lower(*args).compile()
    return executable, time.perf_counter() - start


def peak_mib(executable: Any) -> float:
    """All that XLA allocates for a call: arguments, temporaries, and results that reuse neither."""
    m = executable.memory_analysis()
    total = m.argument_size_in_bytes + m.temp_size_in_bytes + m.output_size_in_bytes
    return (total - m.alias_size_in_bytes) / MIB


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
    planned = " H100 columns are XLA's plan, not a timing." * any("H100" in key for key in header)
    print(f"jax {jax.__version__} on {device}.{planned}\n")
    print("\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines))
    if json_path:
        json_path.write_text(
            json.dumps({"jax": jax.__version__, "device": device, "rows": rows}, indent=1)
        )
