"""Giving a model's masks to a kernel, and the model's own result to a query that sees no key.

A kernel cannot compute such an empty row, whose softmax is over masked scores alone. This file has
the two cases with a closed form. `empty_rows.py` has the general one.

Every mask here has the axes batch, heads, queries and keys, any of which may be 1.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._ops.attention_spec import MASKED

ABSORBING = -(2.0**50)  # Any score is lost in rounding when this, or anything lower, is added.
_SHRINK = 2.0**-7  # On both the queries and the keys. float16 still holds them.


def normalised(bias: Array) -> Array:
    """A bias as a `AttentionSpec` takes it.

    Each row's largest entry goes to 0, which changes no weight, and is where 16 bits are finest.
    """
    largest = lax.stop_gradient(jnp.maximum(bias.max(3, keepdims=True), MASKED))
    return jnp.where(bias <= MASKED, -jnp.inf, bias - largest)


def mean_in_empty_rows(out: Array, v: Array, is_empty: Array, fill: float) -> Array:
    """For masks that all replace a score by `fill`: the mean of the values, or NaN for -inf."""
    is_empty = is_empty.swapaxes(1, 2)
    mean = jnp.repeat(v.mean(1, FLOAT32, keepdims=True), out.shape[2] // v.shape[2], 2)
    if fill == -jnp.inf:
        mean = _with_nan(mean, is_empty.any(1, keepdims=True))
    return jnp.where(is_empty, mean.astype(out.dtype), out)


def with_added_key_mask(
    attend: Callable[..., Array], q: Array, k: Array, v: Array, added: Array
) -> Array:
    """Attention with an added mask that is the same for all queries, and is 0 or `ABSORBING`.

    A row is then empty only if all of its head's rows are. The mask alone decides their weights,
    so the kernel is given the keys where it is highest, and scores of nearly 0.
    """
    largest = added.max(3, keepdims=True)
    if added.shape[1] > k.shape[2]:
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    q, k = (_shrunk(x, (largest < 0).swapaxes(1, 2)) for x in (q, k))
    return _with_nan(attend(q, k, v, added == largest), (largest == -jnp.inf).swapaxes(1, 2))


def _shrunk(x: Array, where: Array) -> Array:
    """A smaller factor of the scores. Its gradient is larger, as the other factor shrinks too."""
    factor, fixed = jnp.where(where, _SHRINK, 1).astype(x.dtype), lax.stop_gradient(x)
    return jnp.where(where, fixed * factor + (x - fixed) / factor, x)


def _with_nan(x: Array, where: Array) -> Array:
    """By multiplying, so that the gradient is NaN too and the step is skipped."""
    return x * jnp.where(where, jnp.nan, 1).astype(x.dtype)
