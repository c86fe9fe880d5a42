"""The user's own optimizer state, from under our wrappers."""

from typing import Any

import jax
import optax

from jmp_scaling._optax.quantized import QuantizedState, unpacked
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._optax.weights import WEIGHT_STATES


def inner_state(opt_state: optax.OptState) -> optax.OptState:
    """The state that an optimizer would have without this package's wrappers, under any policy.

    It is for reading. To change a value, use `optax.tree.set` on the whole state.

    Examples:
        >>> tx = js.mixed_precision(optax.scale_by_adam(), "bfloat16")
        >>> print(js.inner_state(tx.init(jnp.ones(2, jnp.bfloat16))).mu)
        [0. 0.]
    """

    def is_wrapper(node: Any) -> bool:
        return isinstance(node, (LossScalingState, QuantizedState, *WEIGHT_STATES))

    def inside(node: Any) -> optax.OptState:
        return inner_state(unpacked(node) if isinstance(node, QuantizedState) else node.inner_state)

    return jax.tree.map(lambda x: inside(x) if is_wrapper(x) else x, opt_state, is_leaf=is_wrapper)
