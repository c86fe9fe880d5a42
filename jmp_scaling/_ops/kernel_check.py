"""Trying a kernel once on its device, before any program relies on it."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jmp_scaling._base.eager import run_now

_TOLERANCE = 0.05  # Rounding to bfloat16 gives a tenth of this, and a wrong mask or scale far more.
_verdicts: dict[Hashable, bool] = {}


def passes_check(
    name: str,
    variant: Hashable,
    kernel: Callable[[], Sequence[Any]],
    plain: Callable[[], Sequence[Any]],
) -> bool:
    """Whether a kernel compiles on the default device and agrees with its plain form. Warns if not.

    Args:
        name: The kernel's.
        variant: All that may select other code in it. Each variant is tried once.
        kernel: Runs it on a small input.
        plain: Gives what it should.
    """
    if (name, variant) not in _verdicts:
        problem = run_now(lambda: _find_problem(kernel, plain))
        _verdicts[name, variant] = problem is None
        if problem:
            warnings.warn(
                f"The {name} kernel {problem} on this {jax.devices()[0].device_kind}, so the plain "
                "form runs in its place. Results are right, but slower.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _verdicts[name, variant]


def _find_problem(
    kernel: Callable[[], Sequence[Any]], plain: Callable[[], Sequence[Any]]
) -> str | None:
    try:
        results = [np.asarray(x).astype(np.float64) for x in kernel()]
    except Exception as error:
        return f"fails ({type(error).__name__}: {str(error).strip()[:200]})"
    for ours, expected in zip(
        results, (np.asarray(x).astype(np.float64) for x in plain()), strict=True
    ):
        if not np.linalg.norm(ours - expected) <= _TOLERANCE * np.linalg.norm(expected):
            return "gives wrong results"
    return None
