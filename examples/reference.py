"""How the examples measure a loss and a step's memory."""

from collections.abc import Callable
from typing import Any

import jax

import jmp_scaling as js


def in_float32(loss_fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The loss in true float32. By default a GPU multiplies in TF32, and a TPU in bfloat16."""

    def exact(params: Any, *args: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return js.autocast(loss_fn, "float32", widen_params=True, enabled=False)(params, *args)

    return exact


def peak_mib(executable: Any) -> float:
    """All that XLA allocates for a call: arguments, temporaries, and results that reuse neither."""
    m = executable.memory_analysis()
    total = m.argument_size_in_bytes + m.temp_size_in_bytes + m.output_size_in_bytes
    return (total - m.alias_size_in_bytes) / 2**20
