"""The 8-bit and 4-bit formats in float64 NumPy, by search in a table of each type's values."""

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)


def nearest(x, table):
    """With ties to the even code."""
    above = np.clip(np.searchsorted(table, np.abs(x)), 1, len(table) - 1)
    margin = (np.abs(x) - table[above - 1]) - (table[above] - np.abs(x))
    return np.sign(x) * table[above - ((margin < 0) | ((margin == 0) & (above % 2 == 1)))]


def block_maxima(x, axis, length):
    parts = np.split(np.abs(x), range(length, x.shape[axis], length), axis)
    return np.concatenate([p.max(axis, keepdims=True) + 0 * p for p in parts], axis)


def scales(x, name, axis, square=False):
    if name == "int8":
        return np.abs(x).max(axis, keepdims=True) / 127
    if name != "nvfp4":
        return 2 ** np.ceil(np.log2(block_maxima(x, axis, 32) / (448 if name == "mxfp8" else 6)))
    largest, overall = block_maxima(x, axis, 16), np.abs(x).max() / (448 * 6)
    largest = block_maxima(largest, 1 - axis, 16) if square else largest
    return overall * nearest(np.maximum(largest / 6 / overall, 2**-6), E4M3)


def rounded(x, name, axis, square=False):
    x = np.asarray(x, np.float64)
    table = {"int8": np.arange(128.0), "mxfp8": E4M3}.get(name, E2M1)
    scale = scales(x, name, axis, square)
    return nearest(x / scale, table) * scale
