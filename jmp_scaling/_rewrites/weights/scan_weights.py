"""Casts a scan's stacked weights to bfloat16 before the loop, on a GPU.

    lax.scan(lambda x, w: (layer(x, w), None), x, stacked_weights)

Conditions: those of "bfloat16_gradients", and the weights are known to be trained.

Gain: the loop stacks their gradients in bfloat16, and the backward pass casts nothing again.
"""

from collections.abc import Sequence

from jax import Array

from jmp_scaling._formats.format import BFLOAT16


def cast_stacks(args: Sequence[Array], stacks: Sequence[int]) -> list[Array]:
    """Returns a scan's operands, with those at the positions `stacks` in bfloat16."""
    return [x.astype(BFLOAT16) if i in stacks else x for i, x in enumerate(args)]
