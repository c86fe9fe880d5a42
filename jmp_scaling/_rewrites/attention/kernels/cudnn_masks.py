"""Three encodings of a mask or a bias for cuDNN: as lengths, as features, or as a dense array.

cuDNN's own mask and bias are arrays of queries by keys. The first two encodings avoid such arrays,
and so take linear memory. They need a mask or a bias that all queries share, like padding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax.linear import linear
from jmp_scaling._rewrites.attention.attention_spec import (
    CAUSAL,
    AttentionSpec,
    Band,
    has_keys,
    visible,
)

# `as_features` writes a key's float32 bias as `sum(factor * part)`, with three 16-bit parts. In
# bfloat16 and float16, that sum has float32's precision and a range of 2**30.
_FACTORS = 2.0**15, 2.0**5, 2.0**-5
# A masked key's first part. Its score is then exactly -2**30 before scaling, and a power of two is
# not rounded when the kernel scales it and subtracts the row's maximum.
_MASKED_PART = -(2.0**15)
_LOWEST_BIAS = -(2.0**29)  # Before scaling.
_MASKED_BIAS = -(2.0**41)  # What JAX adds for a boolean mask in bfloat16.


class CudnnArguments(NamedTuple):
    """Arguments for `jax.nn.dot_product_attention`."""

    q: Array
    k: Array
    v: Array
    mask: Array | None = None
    bias: Array | None = None
    key_lengths: Array | None = None


def has_native_band(spec: AttentionSpec) -> bool:
    """Whether cuDNN has an option for the band: none, or causal or a causal window on a square."""
    return spec.band == Band() or (spec.band.right == 0 and spec.queries[1] == spec.keys[1])


def encoding(spec: AttentionSpec, most_features: int) -> Callable[..., CudnnArguments] | None:
    """Returns the cheapest exact encoding, or None if there is nothing to encode."""
    if spec.is_dense or not has_native_band(spec):
        return as_dense_array
    if spec.extra is None:
        return None
    if spec.extra_is_mask and spec.band == Band() and spec.extra[1] == 1:
        return as_lengths
    if spec.is_right_padding and spec.band == CAUSAL and spec.extra[1] == 1:
        return as_lengths
    added = 1 if spec.extra_is_mask else len(_FACTORS) + 1
    return as_features if spec.queries[3] + added <= most_features else as_dense_array


def as_lengths(spec: AttentionSpec, q: Array, k: Array, v: Array, mask: Array) -> CudnnArguments:
    """Passes the number of visible keys, after moving them to the front if they may be elsewhere.

    With no band, their order is free.
    """

    def orders(is_visible: Array) -> tuple[Array, Array]:
        count, index = is_visible.sum(), jnp.arange(len(is_visible))
        destinations = (
            jnp.where(is_visible, jnp.cumsum(is_visible), count + jnp.cumsum(~is_visible)) - 1
        )
        return jnp.zeros_like(index).at[destinations].set(index, unique_indices=True), destinations

    is_visible = jnp.broadcast_to(mask[:, 0, 0], k.shape[:2])
    # The select also discards whatever cuDNN leaves in the gradients beyond the length.
    k, v = (jnp.where(is_visible[..., None, None], x, jnp.zeros_like(x)) for x in (k, v))
    if not spec.is_right_padding:
        order, inverse = jax.vmap(orders)(is_visible)
        k, v = (_permuted(x, order, inverse) for x in (k, v))
    return CudnnArguments(q, k, v, key_lengths=jnp.maximum(is_visible.sum(1, dtype=jnp.int32), 1))


def _permuted(x: Array, order: Array, inverse: Array) -> Array:
    """Reorders each example's keys. The gradient is a gather too, where JAX's would scatter."""
    take = jax.vmap(lambda x, order: x.at[order].get(unique_indices=True, mode="promise_in_bounds"))
    return linear(
        lambda xs, order, _: take(xs[0], order),
        lambda cotangent, _, inverse: [take(cotangent, inverse)],
        [x],
        [order, inverse],
        like=x,
    )


def as_features(spec: AttentionSpec, q: Array, k: Array, v: Array, extra: Array) -> CudnnArguments:
    """Adds features to each query and each key, whose products add up to the key's bias."""
    if extra.shape[1] > k.shape[2]:  # The heads of a group have different biases.
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    by_key = extra.transpose(0, 3, 1, 2)
    is_visible = visible(by_key)
    factors, parts = [_FACTORS[0]], [jnp.zeros(by_key.shape, FLOAT32)]
    if not spec.extra_is_mask:
        factors, parts = [*_FACTORS, 1.0], _split_bias(by_key / spec.scale, jnp.finfo(spec.dtype))
    parts[0] = jnp.where(is_visible, parts[0], _MASKED_PART)
    parts[1:] = [jnp.where(is_visible, part, 0) for part in parts[1:]]
    # A query that sees no key is left unmasked, or its logsumexp would be too coarse for gradients.
    is_masked = has_keys(spec.band, visible(extra), q.shape[1]).swapaxes(1, 2)
    of_queries = jnp.where(is_masked, jnp.array(factors)[None, None, None], 0)
    k = jnp.where(is_visible, k, jnp.zeros_like(k))
    return CudnnArguments(
        _append_features(q, of_queries), _append_features(k, jnp.concatenate(parts, 3)), v
    )


def _split_bias(bias: Array, dtype: jnp.finfo) -> list[Array]:
    """Splits a bias into a part for each of `_FACTORS`, and a zero that carries its gradient."""
    bias = jnp.maximum(bias, _LOWEST_BIAS)
    rest, parts = lax.stop_gradient(bias), []
    for factor in _FACTORS:
        parts.append(lax.reduce_precision(rest / factor, dtype.nexp, dtype.nmant))
        rest -= parts[-1] * factor
    return [*parts, bias - lax.stop_gradient(bias)]


def _append_features(x: Array, features: Array) -> Array:
    features = jnp.broadcast_to(features.astype(x.dtype), (*x.shape[:3], features.shape[3]))
    return jnp.concatenate([x, features], 3)


def as_dense_array(
    spec: AttentionSpec, q: Array, k: Array, v: Array, *extra: Array
) -> CudnnArguments:
    """Passes an array of queries by keys, which cuDNN adds to the scores."""
    is_visible = spec.band.mask(q.shape[1], k.shape[1])[None, None]
    for x in extra:
        is_visible &= visible(x)
    q, k = _with_finite_keys(q, k, is_visible)
    allowed = is_visible | ~is_visible.any(3, keepdims=True)
    bias = jnp.zeros((), FLOAT32)
    if extra and not spec.extra_is_mask:
        bias = jnp.where(is_visible, extra[0], 0)
        if spec.band != Band():  # Each row's largest entry goes to 0, where 16 bits are finest.
            bias -= lax.stop_gradient(jnp.where(allowed, bias, -jnp.inf).max(3, keepdims=True))
    elif spec.dtype == BFLOAT16:  # For a bias, cuDNN would also allocate its gradient.
        return CudnnArguments(q, k, v, mask=allowed)
    # In float16, JAX adds only -32768 for a boolean mask, and a large score would get past that.
    masked = _MASKED_BIAS if spec.dtype == BFLOAT16 else -jnp.inf
    return CudnnArguments(q, k, v, bias=jnp.where(allowed, bias, masked).astype(spec.dtype))


def _with_finite_keys(q: Array, k: Array, is_visible: Array) -> tuple[Array, Array]:
    """Moves each inf or NaN from a key to the queries that see that key.

    cuDNN masks by adding, which cannot hide a NaN. A bad key would otherwise reach every query.
    """
    is_bad = ~jnp.isfinite(k).all(3)
    # One bit for each head, so that a mask that all heads share is read once and not once for each.
    bits = jnp.uint32(1) << jnp.arange(k.shape[2], dtype=jnp.uint32) % 32
    of_keys = lax.reduce_or(jnp.where(is_bad, bits[None, None], 0), (2,))
    of_queries = lax.reduce_or(jnp.where(is_visible, of_keys[:, None, None], 0), (3,))
    of_heads = jnp.repeat(bits, q.shape[2] // k.shape[2])[None, None]
    sees_bad_key = of_queries.swapaxes(1, 2) & of_heads != 0
    q_with_nans = q * jnp.where(sees_bad_key, jnp.nan, 1).astype(q.dtype)[..., None]
    return q_with_nans, jnp.where(is_bad[..., None], jnp.zeros_like(k), k)
