"""Matches attention that is written in plain JAX, and runs it in a fused kernel or in blocks.

    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale + bias
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e9))
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, v)

`recognition` finds the two dots, and `dispatch` chooses between the rewrites in `fused` and
`in_blocks`. Both rewrites read the scales, masks and biases with `score_mods`, and evaluate
constant masks with `fixed_masks`. `layout` and `masking` prepare a kernel's arguments.
"""

from jmp_scaling._autocast.patterns.attention.dispatch import find_blockwise, find_fused, outcomes

__all__ = ["find_blockwise", "find_fused", "outcomes"]
