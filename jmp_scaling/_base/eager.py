"""Running something on a device now, in the middle of tracing or lowering."""

import concurrent.futures
from collections.abc import Callable

import jax

from jmp_scaling._base.tree import T


def run_now(fn: Callable[[], T]) -> T:
    """`fn()` in a thread of its own, which has no trace, no mesh and no local settings."""
    x64 = jax.config.values["jax_enable_x64"]

    def run() -> T:
        with (
            jax.enable_x64(x64),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),  # Masks hold -inf, and a kernel is tried on an overflow.
            jax.debug_infs(False),
        ):
            return fn()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
