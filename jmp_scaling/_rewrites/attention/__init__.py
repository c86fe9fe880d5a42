"""Rewrites of attention that is written in plain JAX.

    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale + bias
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e9))
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, v)

`recognition` finds the two dots. `score_mods` reads the scales, masks and biases between them, and
`fixed_masks` evaluates constant masks. `layout` and `masking` prepare a kernel's arguments, and
`operation` calls it.
"""
