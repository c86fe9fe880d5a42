"""Reading the equation of a max pool."""

from typing import NamedTuple

from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn


class Window(NamedTuple):
    """The arguments of `lax.reduce_window`, each with an entry for every axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


def max_pool_window(eqn: Eqn) -> Window | None:
    """Returns the window of a max pool. None for a dilated pool, and for any other equation."""
    if op(eqn) != Op.MAX_POOL:
        return None
    params = eqn.params
    if any(n != 1 for n in (*params["base_dilation"], *params["window_dilation"])):
        return None
    return Window(params["window_dimensions"], params["window_strides"], params["padding"])
