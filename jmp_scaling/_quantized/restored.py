"""Recognizing arrays that were saved in one format and restored in another.

orbax casts each stored array to the dtype of the template, and drops the arrays that the template
lacks. The result has the template's types, so only its values show what happened. These checks read
a small corner of an array. They pass over a tracer, which has no values.
"""

import jax
import numpy as np

from jmp_scaling._base.eager import run_now
from jmp_scaling._base.quantized import Quantized
from jmp_scaling._base.tree import is_array
from jmp_scaling._formats.format import E2M1, E4M3, E8M0, INT8
from jmp_scaling._quantized import blocks
from jmp_scaling._quantized.packing import BLOCK

_SAMPLE_SIZE = 4096
# `pack` maps a block's largest value to at least half of its scale, which is code 86 or more.
_LEAST_TOP_CODE = 86


def check_format(q: Quantized, name: str = "This Quantized") -> None:
    """Raises if the values of `q` were cast from a format with a wider range."""
    # `flax.serialization` leaves NVFP4's scale as a dict if the template has a single array there.
    if isinstance(q.scale, dict) or _was_cast(q):
        raise ValueError(
            f"{name} was saved in another format than the one that it was restored in, which "
            "corrupts its values. Restore it into a template of the saved format. To change the "
            "format after that, use quantize(dequantize(q), new_format)."
        )


def _was_cast(q: Quantized) -> bool:
    dtype, scale_dtype = (getattr(x, "dtype", None) for x in q)
    is_mxfp4 = dtype == E2M1 and scale_dtype == E8M0
    if not (is_mxfp4 or dtype == INT8 or (dtype == E4M3 and scale_dtype == np.float32)):
        return False
    if (values := _corner(q.values)) is None:
        return False
    if dtype == E4M3:  # Most of E5M2 overflows to NaN. `quantize` would have a NaN scale too.
        scale = _corner(q.scale) if np.isnan(values).sum() > values.size / 8 else None
        return scale is not None and bool(np.isfinite(scale).all())
    # FP8 values are mostly beyond the range of int8 or FP4, so the cast saturates them.
    magnitudes = np.abs(values[values != 0])
    if dtype == INT8:  # `quantize` never gives -128.
        return bool(np.count_nonzero(values == -128) > magnitudes.size / 32)
    # Binary or constant weights can be all 6 too, but they do not have most other values as well.
    return len(np.unique(magnitudes)) > 4 and bool(np.mean(magnitudes == 6) > 0.75)


def holds_codes(x: jax.Array) -> bool:
    """Whether a floating array holds the int8 codes of `pack` as its values."""
    if not isinstance(x.size, int) or x.size < BLOCK // 2:  # Too few values to tell.
        return False
    axis = blocks.best_axis(x.shape, range(x.ndim), BLOCK)
    if (values := _corner(x, axis)) is None:
        return False
    is_int8 = (values == np.round(values)) & (values >= -128) & (values <= 127)
    tops = np.abs(values).take(range(min(BLOCK, values.shape[axis])), axis).max(axis)
    # A true moment can be a constant such as 100. A constant -128 is how zeros are packed.
    is_constant = values.min() == values.max() != -128
    return bool(is_int8.all() and np.mean(tops >= _LEAST_TOP_CODE) > 0.5 and not is_constant)


def _corner(x: object, axis: int = -1) -> np.ndarray | None:
    """Returns a few thousand values of `x` in float32, preferring whole runs along `axis`."""
    if not is_array(x) or isinstance(x, jax.core.Tracer):
        return None
    if isinstance(x, jax.Array):
        if x.is_deleted() or not x.addressable_shards:
            return None
        x = x.addressable_shards[0].data
    if x.size <= _SAMPLE_SIZE:
        return np.asarray(jax.device_get(x)).astype(np.float32)
    sizes, room = list(x.shape), _SAMPLE_SIZE
    for i in sorted(range(x.ndim), key=lambda i: i != axis % x.ndim):
        sizes[i] = min(sizes[i], room)
        room //= sizes[i] or 1
    return run_now(lambda: np.asarray(x[tuple(map(slice, sizes))]).astype(np.float32))
