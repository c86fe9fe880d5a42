"""Running a computation on a device at once, even in the middle of tracing or lowering."""

import concurrent.futures
from collections.abc import Callable

import jax

from jmp_scaling._base.tree import T


def run_now(fn: Callable[[], T]) -> T:
    """Returns `fn()`, run in a new thread to escape the caller's trace, mesh and JAX settings."""
    x64 = jax.config.values["jax_enable_x64"]

    def run() -> T:
        with (
            jax.enable_x64(x64),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),  # Masks hold -inf, and kernel checks overflow on purpose.
            jax.debug_infs(False),
        ):
            return fn()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
