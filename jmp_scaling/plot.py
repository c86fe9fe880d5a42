"""Plots of a `Monitor`'s history and of the reports from `diagnose` and `tune`.

Each function draws on the matplotlib axes `ax`, or on a new figure, and returns the axes.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_scaling._base.checks import as_choice
from jmp_scaling._base.extras import needs
from jmp_scaling._base.tree import T
from jmp_scaling._diagnosis.report import GRADIENTS, VALUES, Diagnosis
from jmp_scaling._diagnosis.stats import TensorStats
from jmp_scaling._monitor import Monitor
from jmp_scaling._tuning.report import Tuning

with needs("matplotlib", "plot", "jmp_scaling.plot"):
    from matplotlib import pyplot
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

__all__ = ["errors", "exponents", "history", "ranges", "tuning"]

_FORMATS = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "FP8 E5M2": jnp.float8_e5m2,
    "FP8 E4M3": jnp.float8_e4m3fn,
}
_MOST_POINTS = 2000
_INCHES_PER_ROW = 0.14


def history(run: Monitor | Mapping[str, np.ndarray], ax: Axes | None = None) -> Axes:
    """Plots the loss and the loss scale at each step, and marks skipped steps along the bottom.

    Args:
        run: A `Monitor`, or its `history`. A long run is shown as means over blocks of steps.
        ax: Where to draw. The loss scale goes on a second y axis.
    """
    data = run.history if isinstance(run, Monitor) else run
    step, loss, scale, applied = (
        np.asarray(data[k]) for k in ("step", "loss", "loss_scale", "applied")
    )
    if not len(step):
        raise ValueError("This history has no steps. Call monitor.update(metrics) after each step.")
    ax = ax or _new_axes(3.5)
    starts = np.arange(0, len(step), math.ceil(len(step) / _MOST_POINTS))
    finite = np.isfinite(loss)
    counts = np.add.reduceat(finite.astype(int), starts)
    means = np.add.reduceat(np.where(finite, loss, 0), starts) / np.where(counts, counts, np.nan)
    lines = ax.plot(step[starts], means, color="C0", label="loss")
    skips = step[starts][np.logical_or.reduceat(~applied, starts)]
    lines += ax.plot(
        skips,
        np.full(len(skips), 0.03),
        "|",
        color="C3",
        markersize=10,
        transform=ax.get_xaxis_transform(),
        label=f"skipped ({(~applied).sum()})",
    )
    twin = ax.twinx()
    lowest = np.minimum.reduceat(scale, starts)
    lines += twin.step(step[starts], lowest, where="post", color="C1", label="loss scale")
    twin.set_yscale("log", base=2)
    twin.set(ylabel="loss scale", ylim=(lowest.min() / 2, lowest.max() * 2))
    ax.set(xlabel="step", ylabel="loss")
    _legend(ax, lines)
    return ax


def exponents(
    diagnosis: Diagnosis,
    ax: Axes | None = None,
    *,
    of: Literal["gradients", "values"] = "gradients",
) -> Axes:
    """Plots a histogram of exponents above each format's range, with subnormal ranges paler.

    Args:
        diagnosis: The result of `diagnose`.
        ax: Where to draw.
        of: The matmuls' "gradients", before and after loss scaling, or their operands' and
            results' "values".
    """
    as_choice(of, "of", "gradients", "values")
    counts: collections.Counter[int] = collections.Counter()
    for row in _checked(diagnosis).matmuls:
        for stats in _tensors(row.tensors, GRADIENTS if of == "gradients" else VALUES):
            counts.update(stats.histogram)
    if not counts:
        raise ValueError(f"The diagnosis has no matmul with {of} other than zero to plot.")
    ax = ax or _new_axes(4)
    edges = np.arange(min(counts), max(counts) + 2)
    shares = np.array([counts[int(e)] for e in edges[:-1]]) / counts.total()
    shift = math.log2(diagnosis.loss_scale) if of == "gradients" else 0
    ax.stairs(
        shares, edges, fill=True, alpha=0.6, label=f"{of}, unscaled" if of == "gradients" else of
    )
    if shift:
        ax.stairs(
            shares, edges + shift, fill=True, alpha=0.6, label=f"scaled by {diagnosis.loss_scale:g}"
        )
    bulk = edges[np.argmax(np.cumsum(shares) > 1e-3)]  # A long thin tail would squeeze the rest.
    left, right = min(bulk, bulk + shift, -26) - 2, max(edges[-1], edges[-1] + shift, 18) + 2
    height = shares.max() * 0.09
    for row_number, (name, dtype) in enumerate(_FORMATS.items(), 1):
        least, normal, most = _log2_limits(dtype)
        y = -row_number * height
        ax.barh(
            [y, y],
            [normal - least, most - normal],
            0.8 * height,
            left=[least, normal],
            color=["0.9", "0.75"],
        )
        ax.text(0, y, name, ha="center", va="center", fontsize=8)
    _mark_float16(ax)
    ax.set_yticks([tick for tick in ax.get_yticks() if tick >= 0])
    ax.set(xlim=(left, right), ylim=(-4.7 * height, 1.05 * shares.max()))
    ax.set(xlabel="log2 of magnitude", ylabel="share of values")
    _legend(ax)
    return ax


def ranges(diagnosis: Diagnosis, ax: Axes | None = None) -> Axes:
    """Plots the range of each matmul's values and of its scaled gradients.

    Each bar runs from the first percentile of the magnitudes to the largest. A cross marks an
    overflow.

    Args:
        diagnosis: The result of `diagnose`.
        ax: Where to draw. By default a figure tall enough for every name.
    """
    rows = _checked(diagnosis).matmuls
    ax = _axes_with_rows(ax, [row.info.name for row in rows], "matmul")
    ax.use_sticky_edges = False
    kinds = [
        ("values", VALUES, 0.0),
        ("scaled gradients", GRADIENTS, math.log2(diagnosis.loss_scale)),
    ]
    crosses = []
    for index, (label, roles, shift) in enumerate(kinds):
        bars = []
        for y, row in enumerate(rows):
            if tensors := [t for t in _tensors(row.tensors, roles) if t.histogram]:
                top = math.log2(max(t.largest for t in tensors)) + shift
                bars.append(
                    (y - 0.2 + 0.4 * index, min(map(_first_percentile, tensors)) + shift, top)
                )
                if any(t.overflow for t in tensors):
                    crosses.append((top, bars[-1][0]))
        ys, lows, highs = np.reshape(bars, (-1, 3)).T
        ax.barh(ys, highs - lows, 0.36, left=lows, color=f"C{index}", label=label)
    if crosses:
        ax.plot(*zip(*crosses, strict=True), "x", color="C3", label="overflow")
    _mark_float16(ax)
    ax.set_xlabel("log2 of magnitude")
    _legend(ax)
    return ax


def errors(diagnosis: Diagnosis, ax: Axes | None = None) -> Axes:
    """Plots each parameter's gradient error against float32. A cross marks a non-finite error.

    Args:
        diagnosis: The result of `diagnose`.
        ax: Where to draw. By default a figure tall enough for every name.
    """
    found = _checked(diagnosis).gradient_errors
    ax = _axes_with_rows(ax, list(found), "parameter")
    values, ys = np.array(list(found.values())), np.arange(len(found))
    finite = np.isfinite(values)
    shown = finite & (values > 0)
    ax.set_xscale("log")
    ax.set_xlim(
        min(values[shown].min(initial=1) / 3, 1e-4), max(3 * values[shown].max(initial=0), 1)
    )
    ax.barh(ys[shown], values[shown], 0.7)
    if not finite.all():
        edge = np.full((~finite).sum(), 0.98)
        ax.plot(
            edge,
            ys[~finite],
            "x",
            color="C3",
            transform=ax.get_yaxis_transform(),
            label="not finite",
        )
        _legend(ax)
    ax.set_xlabel("relative L2 error of the gradient")
    ax.grid(axis="x", alpha=0.3)
    return ax


def tuning(report: Tuning, ax: Axes | None = None) -> Axes:
    """Plots the estimated and measured error against the cost, with the budget and the choice."""
    _checked(report, Tuning, "tune(fn, candidates, max_error=...)")
    ax = ax or _new_axes(3.5)
    ax.step(*zip(*report.estimated_curve, strict=True), where="post", label="estimated")
    ax.plot(*zip(*report.curve, strict=True), "o", color="C1", markersize=4, label="measured")
    ax.plot(
        report.cost, report.error, "o", color="C3", fillstyle="none", markersize=11, label="chosen"
    )
    ax.axhline(report.max_error, color="0.2", linestyle="--", linewidth=0.8, label="budget")
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="estimated cost, relative to the model as written", ylabel="relative error")
    _legend(ax)
    return ax


def _checked(report: T, kind: type = Diagnosis, maker: str = "diagnose(fn, policy)") -> T:
    if not isinstance(report, kind):
        raise TypeError(
            f"This plot needs a {kind.__name__}, not a {type(report).__name__}. Pass the result of "
            f"{maker}(*args)."
        )
    return report


def _new_axes(height: float) -> Axes:
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def _axes_with_rows(ax: Axes | None, names: Sequence[str], kind: str) -> Axes:
    """Returns axes with a row for each name, labelled as densely as their height allows."""
    if not names:
        raise ValueError(f"The diagnosis has no {kind} to plot.")
    ax = ax or _new_axes(min(1.6 + _INCHES_PER_ROW * 1.1 * len(names), 60))
    stride = math.ceil(len(names) * _INCHES_PER_ROW * 0.8 * ax.figure.dpi / ax.bbox.height)
    labels = [name if len(name) <= 48 else "…" + name[-47:] for name in names[::stride]]
    ax.set_yticks(range(0, len(names), stride), labels, fontsize=7, parse_math=False)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax


def _tensors(tensors: Mapping[str, TensorStats], roles: Sequence[str]) -> list[TensorStats]:
    return [tensors[role] for role in roles if role in tensors]


def _first_percentile(stats: TensorStats) -> int:
    """Returns the exponent at the first percentile of the tensor's magnitudes."""
    counts = np.cumsum(list(stats.histogram.values()))
    return list(stats.histogram)[np.argmax(counts >= 0.01 * counts[-1])]


def _log2_limits(dtype: DTypeLike) -> list[float]:
    """Returns log2 of a dtype's smallest subnormal, smallest normal and largest value."""
    info = jnp.finfo(dtype)
    return [math.log2(float(x)) for x in (info.smallest_subnormal, info.tiny, info.max)]


def _mark_float16(ax: Axes) -> None:
    least, _, most = _log2_limits(jnp.float16)
    for x, label in ((least, "float16's limits"), (most, None)):
        ax.axvline(x, color="0.2", linestyle="--", linewidth=0.8, label=label)


def _legend(ax: Axes, handles: Sequence[Artist] | None = None) -> None:
    ax.legend(
        handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=8
    )
