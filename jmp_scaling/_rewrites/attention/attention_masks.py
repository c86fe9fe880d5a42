"""Passing a model's masks to an attention kernel, and correcting the rows that are fully masked.

A query that sees no key has an "empty row": a softmax over masked scores alone, which a kernel does
not compute as the model does. This file has the two cases where the model's result has a closed
form. `empty_rows.py` has the general case.

Every mask here has the axes batch, heads, queries and keys, any of which may be 1.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._rewrites.attention.attention_spec import MASKED

ABSORBING = -(2.0**50)  # Any score is lost in rounding when this, or anything lower, is added.
_SHRINK = 2.0**-7  # On both the queries and the keys. float16 still holds them.


def normalised(bias: Array) -> Array:
    """Returns a bias as `AttentionSpec` requires it: at most 0, and -inf where it masks.

    Shifting a row's largest entry to 0 changes no weight, and 16 bits are most precise near 0.
    """
    largest = lax.stop_gradient(jnp.maximum(bias.max(3, keepdims=True), MASKED))
    return jnp.where(bias <= MASKED, -jnp.inf, bias - largest)


def mean_in_empty_rows(
    out: Array, v: Array, is_empty: Array, fill: float, also_spoiled: Sequence[Array] = ()
) -> Array:
    """Corrects the empty rows of a model whose masks all replace a score by `fill`.

    The weights of such a row are equal, so it gets the mean of `v`, or NaN if `fill` is -inf.
    That NaN reaches the gradient of `v`, and those of the arrays in `also_spoiled`.
    """
    is_empty = is_empty.swapaxes(1, 2)
    mean = jnp.repeat(v.mean(1, FLOAT32, keepdims=True), out.shape[2] // v.shape[2], 2)
    if fill == -jnp.inf:
        # Only rows that are NaN read this sum, so it changes no result.
        mean += sum(x.mean((1, 2, 3), FLOAT32, keepdims=True) for x in also_spoiled)
        mean = _with_nan(mean, is_empty.any(1, keepdims=True))
    return jnp.where(is_empty, mean.astype(out.dtype), out)


def with_added_key_mask(
    attend: Callable[..., Array], q: Array, k: Array, v: Array, added: Array
) -> Array:
    """Runs `attend` with an additive mask that all queries share, and that is 0 or `ABSORBING`.

    A row is then empty only if all rows of its head are. In such a head the mask absorbs the
    scores, and the keys where the mask is highest get equal weights. To reproduce that, the kernel
    is shown only those keys, with `q` and `k` shrunk so that the scores are nearly 0.
    """
    largest = added.max(3, keepdims=True)
    if added.shape[1] > k.shape[2]:
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    q, k = (_shrunk(x, (largest < 0).swapaxes(1, 2)) for x in (q, k))
    return _with_nan(attend(q, k, v, added == largest), (largest == -jnp.inf).swapaxes(1, 2))


def _shrunk(x: Array, where: Array) -> Array:
    """Shrinks `q` or `k`, and enlarges its gradient to make up for the other being shrunk."""
    factor, fixed = jnp.where(where, _SHRINK, 1).astype(x.dtype), lax.stop_gradient(x)
    return jnp.where(where, fixed * factor + (x - fixed) / factor, x)


def _with_nan(x: Array, where: Array) -> Array:
    """Puts NaNs in by multiplying, so that the gradient is NaN too and the step is skipped."""
    return x * jnp.where(where, jnp.nan, 1).astype(x.dtype)
