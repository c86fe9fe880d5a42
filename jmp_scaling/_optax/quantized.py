"""The state of `with_quantized_state`. Pickles name this module."""

from typing import NamedTuple

import jax
import optax


class QuantizedState(NamedTuple):
    """The state of `with_quantized_state`. `inner_state(opt_state)` gives it in float32.

    Attributes:
        updates: The number of updates so far, as `uint32`. It seeds the stochastic rounding.
        scales: For each leaf of `inner_state`, its blocks' scales, or None if it is not quantized.
            An array that is unsafe in 8 bits has float32 zeros here, and stays as it is.
        inner_state: The state of the wrapped transformation, with int8 codes in place of each
            quantized array.
    """

    updates: jax.Array
    scales: list[jax.Array | None]
    inner_state: optax.OptState
