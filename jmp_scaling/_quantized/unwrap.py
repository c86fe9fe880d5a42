"""`inner_state`, which removes this package's wrappers from an optimizer state."""

import optax

from jmp_scaling._base.tree import map_nodes
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._optax.scaling import LossScalingState
from jmp_scaling._optax.weights import WEIGHT_STATES
from jmp_scaling._quantized.optimizer_state import unpacked


def inner_state(opt_state: optax.OptState) -> optax.OptState:
    """Returns the state that an optimizer would have without this package's wrappers.

    The result is the same under any policy, and is for reading only. To change a value, use
    `optax.tree.set` on the whole state.

    Examples:
        >>> tx = js.mixed_precision(optax.scale_by_adam(), "bfloat16")
        >>> print(js.inner_state(tx.init(jnp.ones(2, jnp.bfloat16))).mu)
        [0. 0.]
    """

    def unwrap(node: optax.OptState) -> optax.OptState:
        return inner_state(unpacked(node) if isinstance(node, QuantizedState) else node.inner_state)

    return map_nodes(unwrap, opt_state, (LossScalingState, QuantizedState, *WEIGHT_STATES))
