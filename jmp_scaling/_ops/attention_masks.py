"""Giving a model's masks to a kernel, and the model's own result to a query that sees no key.

The softmax of such a row is over the mask's values alone. If they are all -1e9, say, the row gets
the mean of the values, and if they are all -inf it gets NaN. A kernel knows nothing of that.

Every mask here has the axes batch, heads, queries and keys, any of which may be 1.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._jaxpr.blocks import Window
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.linear import linear
from jmp_scaling._ops.attention_form import CAUSAL, MASKED, Band, has_keys
from jmp_scaling._ops.rows import ATTENTION_BLOCK, map_rows

Attend: TypeAlias = Callable[..., Array]  # Computes a `Form` from `q`, `k`, `v` and its extra.


def with_one_fill(
    attend: Attend,
    band: Band,
    fill: float,
    q: Array,
    k: Array,
    v: Array,
    kept_rows: Array,
    *mask: Array,
) -> Array:
    """Attention in which `band`, `kept_rows` and `mask` all set a masked score to `fill`."""
    for x in mask:
        kept_rows &= has_keys(band, x, q.shape[1])
    is_empty = ~kept_rows.swapaxes(1, 2)
    out = attend(q, k, v, *mask)
    if fill == -jnp.inf:
        return _with_nan(out, is_empty)
    mean = v.mean(1, FLOAT32, keepdims=True).astype(out.dtype)
    return jnp.where(is_empty, _for_each_head(mean, q), out)


def with_bias(attend: Attend, as_mask: bool, q: Array, k: Array, v: Array, bias: Array) -> Array:
    """Attention whose masks and biases add up to `bias`. With `as_mask` there are only masks."""
    largest = lax.stop_gradient(bias.max(3, keepdims=True))
    # In an empty row the bias alone decides the weights, as it does in a kernel if the query is 0.
    q = jnp.where((largest <= MASKED).swapaxes(1, 2), jnp.zeros_like(q), q)
    is_seen = ~(bias <= MASKED).all(2, keepdims=True)
    k = jnp.where(_in_any_head_of_a_group(is_seen, k), k, jnp.zeros_like(k))  # As 0 * NaN is NaN.
    # The shift changes no weight, and puts the largest entries where 16 bits are finest.
    is_undefined = largest == -jnp.inf
    shifted = jnp.where(is_undefined, 0, bias - largest)
    out = attend(q, k, v, shifted == 0 if as_mask else _with_inf(shifted, shifted <= MASKED))
    return _with_nan(out, is_undefined.swapaxes(1, 2))


def with_causal_bias(
    attend: Attend, as_mask: bool, q: Array, k: Array, v: Array, past: Array, future: Array
) -> Array:
    """Causal attention whose other masks and biases are the same for all queries.

    Args:
        attend: The attention, with a causal band.
        as_mask: Whether there are only masks, and no bias.
        q: The queries.
        k: The keys.
        v: The values.
        past: What all masks and biases add up to for each key, if it is not after the query.
        future: The same if it is after the query.
    """
    is_masked = past <= MASKED
    largest = lax.stop_gradient(jnp.maximum(past.max(3, keepdims=True), MASKED))
    out = attend(q, k, v, ~is_masked if as_mask else _with_inf(past - largest, is_masked))
    is_empty = ~has_keys(CAUSAL, ~is_masked, q.shape[1])

    def forward(values: list[Array], *masks: Array) -> Array:
        return _average_in_empty_rows(*values, *masks)

    def transpose(cotangent: Array, *masks: Array) -> tuple[Array]:
        return jax.vjp(lambda x: _average_in_empty_rows(x, *masks), cotangent)[1](cotangent)

    # As one linear operation, so that no checkpoint around it keeps the blocks' weights.
    masks = lax.stop_gradient([is_empty, past, future])
    average = linear(forward, transpose, [_for_each_head(v, q)], masks, like=out)
    return jnp.where(is_empty.swapaxes(1, 2), average, out)


def _average_in_empty_rows(v: Array, is_empty: Array, past: Array, future: Array) -> Array:
    """The values, weighted by the softmax of the masks alone. Skipped if no row is empty."""
    length = v.shape[1]

    def block(wide: Array, rows: Window, _: Window | None) -> list[Array]:
        is_past = CAUSAL.mask(rows.size, length, (rows.start, 0))[None, None]
        weights = jax.nn.softmax(jnp.where(is_past, past, future))
        return [jnp.einsum("bhqk,bkhd->bqhd", weights, wide).astype(v.dtype)]

    def average(v: Array) -> Array:
        each = functools.partial(block, v.astype(FLOAT32))
        return map_rows(each, range(length), ATTENTION_BLOCK, [Cut(1)])[0]

    return lax.cond(is_empty.any(), average, jnp.zeros_like, v)


def _with_inf(bias: Array, is_masked: Array) -> Array:
    return jnp.where(is_masked, -jnp.inf, bias)


def _with_nan(x: Array, where: Array) -> Array:
    """By multiplying, so that the gradient is NaN too and the step is skipped."""
    return x * jnp.where(where, jnp.nan, 1).astype(x.dtype)


def _for_each_head(v: Array, q: Array) -> Array:
    return jnp.repeat(v, q.shape[2] // v.shape[2], 2)


def _in_any_head_of_a_group(key_mask: Array, k: Array) -> Array:
    """A mask of keys, with the axes of `k`."""
    batch, heads, _, keys = key_mask.shape
    grouped = key_mask.reshape(batch, min(heads, k.shape[2]), -1, keys).any(2)
    return grouped.swapaxes(1, 2)[..., None]
