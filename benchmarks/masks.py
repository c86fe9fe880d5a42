"""One attention under each common mask, written as a model would write it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from reference_models import f32


class Given(NamedTuple):
    """What the masks are built from. These are arguments, so no compiler knows their values."""

    kept: jax.Array  # (batch, keys): False at padding.
    documents: jax.Array  # (batch, length): the document that each token belongs to.
    bias: jax.Array  # (1, heads, queries, keys)


def _where(allowed: jax.Array, scores: jax.Array) -> jax.Array:
    return jnp.where(allowed, scores, -1e9)


def _causal(scores: jax.Array) -> jax.Array:
    return jnp.tri(scores.shape[-1], dtype=bool)


def _same_document(given: Given) -> jax.Array:
    return given.documents[:, None, :, None] == given.documents[:, None, None, :]


MASKS: dict[str, Callable[[jax.Array, Given], jax.Array]] = {
    "none": lambda s, given: s,
    "causal": lambda s, given: _where(_causal(s), s),
    "key padding by where": lambda s, given: _where(given.kept[:, None, None], s),
    "key padding by adding": lambda s, given: s + (1.0 - given.kept[:, None, None]) * -1e9,
    "key padding and causal": lambda s, given: _where(given.kept[:, None, None] & _causal(s), s),
    "added key padding and causal": lambda s, given: (
        _where(_causal(s), s) - 1e9 * ~given.kept[:, None, None]
    ),
    "packed documents": lambda s, given: _where(_same_document(given) & _causal(s), s),
    "dense bias": lambda s, given: s + given.bias,
}


def attention_args(
    batch: int = 4, length: int = 8192, heads: int = 8, features: int = 64
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct, jax.ShapeDtypeStruct, Given]:
    x = f32(batch, length, heads, features)
    kept, documents = (jax.ShapeDtypeStruct((batch, length), dtype) for dtype in (bool, jnp.int32))
    return x, x, x, Given(kept, documents, f32(1, heads, length, length))


def attention_loss(mask: str, q: jax.Array, k: jax.Array, v: jax.Array, given: Given) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(MASKS[mask](scores, given))
    return jnp.sin(jnp.einsum("bhqk,bkhd->bqhd", weights, v)).sum()
