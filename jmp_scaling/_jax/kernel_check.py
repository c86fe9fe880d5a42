"""Running a kernel's check once in a process, and warning when plain JAX runs in its place."""

import gc
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jmp_scaling._base.eager import run_now
from jmp_scaling._jax.target import Target

_TOLERANCE = 0.05  # Rounding to bfloat16 gives a tenth of this, and a wrong mask or scale far more.
# XLA reports CUDA's and cuDNN's failed allocations as INTERNAL, so only the text tells them apart.
_TRANSIENT = re.compile(
    r"^(RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED)\b"
    r"|(?i:out.of.memory|alloc(ation)?_failed)"
)
_ON_CHIP_MEMORY = re.compile(r"(?i)\b[sv]mem\b|shared memory")  # Too small on a retry as well.

_verdicts: dict[Hashable, str | None] = {}  # For each kernel and variant, its problem or None.
_warned: set[str] = set()


class KernelFallbackWarning(RuntimeWarning):
    """A kernel that should have run could not, and slower code runs in its place."""


def warn_of_fallback(reason: str) -> None:
    """Warns once for each reason."""
    if reason not in _warned:
        warnings.warn(
            f"{reason[0].upper()}{reason[1:]}. The plain form runs in its place. Results are "
            "right, but slower.",
            KernelFallbackWarning,
            stacklevel=2,
        )
        _warned.add(reason)


def find_problem(name: str, variant: Hashable, trial: Callable[[], str | None]) -> str | None:
    """Returns what is wrong with a kernel, or None. Each variant is tried only once.

    A transient failure, such as a full memory, says nothing about the kernel. Falling back then
    would give the processes of one job different programs. So the trial is repeated once, and a
    second transient failure is raised.

    Args:
        name: The kernel's name.
        variant: Everything that may select different code in the kernel, such as shapes.
        trial: Runs the kernel. It raises, or returns what is wrong, or returns None.
    """
    for is_retry in (False, True):
        if (name, variant) in _verdicts:
            break
        try:
            _verdicts[name, variant] = run_now(trial)
        except Exception as error:
            if not _is_transient(error):
                message = " ".join(str(error).split())[:200]
                _verdicts[name, variant] = f"fails ({type(error).__name__}: {message})"
            elif is_retry:
                error.add_note(
                    f"This happened while jmp_scaling tried the {name} kernel, which needs a few "
                    "MiB on the device. Free some memory and call the function again."
                )
                raise
            else:
                gc.collect()
    problem = _verdicts[name, variant]
    return problem and f"the {name} kernel {problem}"


def _is_transient(error: Exception) -> bool:
    if isinstance(error, MemoryError | OSError):
        return True
    return bool(_TRANSIENT.search(str(error))) and not _ON_CHIP_MEMORY.search(str(error))


def disagreement(results: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """Returns a message if a kernel's results differ from the reference by more than rounding."""
    for pair in zip(results, expected, strict=True):
        ours, exact = (np.asarray(x).astype(np.float64) for x in pair)
        if not np.linalg.norm(ours - exact) <= _TOLERANCE * np.linalg.norm(exact):
            return f"gives wrong results on this {jax.devices()[0].device_kind}"
    return None


def compile_for(target: Target, fn: Any, *args: jax.ShapeDtypeStruct) -> None:
    """Compiles a jitted function as a trial. Without a live device, it can only be lowered."""
    if not target.is_live:
        fn.trace(*args).lower(lowering_platforms=(target.platform,))
    else:  # Autotuning would allocate the arrays.
        fn.lower(*args).compile({"xla_gpu_autotune_level": 0} if target.capability else None)
