"""Measuring the range of a tensor's values for `diagnose`, and the loss scales that it allows.

The reductions run on the device, so only a histogram and a few numbers reach the host.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._formats.format import Format
from jmp_scaling._quantized.quantize import to_format

_EXPONENTS = np.arange(-127, 129)  # Of float32's 256 exponent fields.
_CHUNK = 2**18  # Elements reduced at a time.


@dataclasses.dataclass(frozen=True, eq=False)
class TensorStats:
    """Statistics of a tensor's values in the float32 pass, over all the iterations of any loop.

    Attributes:
        size: How many values there are.
        largest: The largest finite magnitude. For a gradient, before loss scaling.
        overflow: The share of the values that are too large for the matmul's dtype. For a gradient,
            after loss scaling.
        underflow: The share that are not zero but round to zero in that dtype. For a gradient,
            after loss scaling.
        histogram: For each exponent `e` that occurs, how many magnitudes are from `2**e` up to
            `2**(e + 1)`. For a gradient, before loss scaling. Zeros are left out.
    """

    size: int
    largest: float
    overflow: float
    underflow: float
    histogram: dict[int, int]

    def merged(self, other: "TensorStats") -> "TensorStats":
        """Returns the statistics of both tensors together."""
        size = self.size + other.size
        exponents = sorted(self.histogram | other.histogram)
        return TensorStats(
            size,
            max(self.largest, other.largest),
            (self.overflow * self.size + other.overflow * other.size) / size,
            (self.underflow * self.size + other.underflow * other.size) / size,
            {e: self.histogram.get(e, 0) + other.histogram.get(e, 0) for e in exponents},
        )


def measure_tensor(
    x: jax.Array, format: Format, contracted: tuple[int, ...], loss_scale: float
) -> TensorStats:
    """Returns the statistics of a non-empty `x`, if `x * loss_scale` is to be held in `format`.

    `contracted` are the axes that the matmul sums over, which decide what shares a scale.
    """
    if format.is_scaled:  # Quantization scales cancel the loss scale, and only an inf overflows.
        over, under = np.float32(np.inf), np.float32(0)
    else:
        limits = [overflow_at(format.dtype), float(jnp.finfo(format.dtype).smallest_subnormal) / 2]
        with np.errstate(over="ignore"):
            over, under = (np.array(limits) / loss_scale).astype(np.float32)
    largest, *parts = jax.device_get(_count(x, over, under))
    counts, above, below = (part.sum(0) for part in parts)
    if format.is_scaled:
        below = count_zeroed(x, format, contracted)
    histogram = {int(e): int(n) for e, n in zip(_EXPONENTS[1:-1], counts[1:-1], strict=True) if n}
    return TensorStats(
        x.size, float(largest.max()), int(above) / x.size, int(below) / x.size, histogram
    )


def overflow_at(dtype: np.dtype) -> float:
    """Returns the least magnitude that rounds to more than the largest value of `dtype`."""
    info = jnp.finfo(dtype)
    return float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def count_zeroed(
    x: jax.Array, format: Format, contracted: tuple[int, ...], along: tuple[int, ...] | None = None
) -> jax.Array:
    """Counts, `along` some axes, the nonzero values that `format` rounds to zero."""
    values = to_format(x.astype(jnp.float32), format, contracted).values
    return jnp.sum((x != 0) & (values.astype(jnp.float32) == 0), along)


@jax.jit
def _count(x: jax.Array, over: jax.Array, under: jax.Array) -> list[jax.Array]:
    """Returns each chunk's maximum, exponent histogram, overflow count and underflow count."""

    def count(m: jax.Array) -> list[jax.Array]:
        fields = lax.bitcast_convert_type(m, jnp.int32) >> 23  # The exponent, as the sign is 0.
        return [
            jnp.max(jnp.where(jnp.isfinite(m), m, 0)),
            jnp.bincount(fields, length=256),
            jnp.sum(m >= over),
            jnp.sum((m > 0) & (m <= under)),
        ]

    return _map_chunks(x, count)


def _map_chunks(x: jax.Array, fn: Callable[[jax.Array], list[jax.Array]]) -> list[jax.Array]:
    """Stacks `fn(abs(chunk))` over the chunks of `x`, without making a copy of all of `x`."""
    if jax.typeof(x).sharding.mesh.explicit_axes:
        x = jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P()))
    flat, size = x.ravel(), min(x.size, _CHUNK)

    def of_chunk(start: jax.Array) -> list[jax.Array]:
        shifted = jnp.minimum(start, x.size - size)  # The last chunk overlaps the one before it.
        chunk = lax.dynamic_slice_in_dim(flat, shifted, size).astype(jnp.float32)
        return fn(jnp.where(shifted + jnp.arange(size) >= start, jnp.abs(chunk), 0))

    return lax.map(of_chunk, jnp.arange(0, x.size, size))


def safe_scales(gradients: Iterable[tuple[TensorStats, np.dtype]]) -> tuple[float, float]:
    """Returns the least and the greatest loss scale, as powers of two, that suit every gradient.

    Above the greatest, a value overflows. Below the least, underflow costs some tensor more than
    0.1% of its L2 norm, which is about what float16's rounding costs.
    """
    powers = np.arange(-126, 127)
    low, high = int(powers[0]), int(powers[-1])
    for stats, dtype in gradients:
        if not stats.histogram:
            continue
        high = min(high, math.ceil(math.log2(overflow_at(dtype) / stats.largest)) - 1)
        squares = 4.0 ** (np.array(list(stats.histogram)) + 0.5)
        counts = np.array(list(stats.histogram.values()))
        spacing = float(jnp.finfo(dtype).smallest_subnormal) / 2.0**powers
        # At each scale, a value's squared error is that of rounding to the subnormals' spacing,
        # and at most its own square.
        lost = np.minimum(squares, spacing[:, None] ** 2 / 12) @ counts
        low = max(low, int(powers[np.argmax(lost <= 1e-6 * (squares @ counts))]))
    return 2.0**low, 2.0**high
