"""The 8-bit and 4-bit formats in float64 NumPy, by search in a table of each type's values."""

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
E5M2 = np.arange(124, dtype=np.uint8).view(ml_dtypes.float8_e5m2).astype(np.float64)


def nearest(x, table):
    """With ties to the even code."""
    above = np.clip(np.searchsorted(table, np.abs(x)), 1, len(table) - 1)
    margin = (np.abs(x) - table[above - 1]) - (table[above] - np.abs(x))
    return np.sign(x) * table[above - ((margin < 0) | ((margin == 0) & (above % 2 == 1)))]


def block_maxima(x, axis, length):
    parts = np.split(np.abs(x), range(length, x.shape[axis], length), axis)
    return np.concatenate([p.max(axis, keepdims=True) + 0 * p for p in parts], axis)


def scales(x, name, axis, square=False, table=E4M3):
    if name in ("int8", "fp8 tensor", "fp8 row"):
        largest = np.abs(x).max(None if name == "fp8 tensor" else axis, keepdims=True)
        return np.maximum(largest / (127 if name == "int8" else table[-1]), 2.0**-126)
    if name != "nvfp4":
        return 2 ** np.ceil(np.log2(block_maxima(x, axis, 32) / (448 if name == "mxfp8" else 6)))
    largest, overall = block_maxima(x, axis, 16), np.abs(x).max() / (448 * 6)
    largest = block_maxima(largest, 1 - axis, 16) if square else largest
    return overall * nearest(np.maximum(largest / 6 / overall, 2**-6), E4M3)


def rounded(x, name, axis, square=False, is_cotangent=False):
    x = np.asarray(x, np.float64)
    table = {"int8": np.arange(128.0), "mxfp4": E2M1, "nvfp4": E2M1}.get(name, E4M3)
    table = E5M2 if is_cotangent and name.startswith("fp8") else table
    scale = scales(x, name, axis, square, table)
    return nearest(x / scale, table) * scale


def bfloat16(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float64)


def rotation(size):
    """Returns NVFP4's Hadamard transform of an axis, which it pads to whole blocks of 16."""
    signs = [1, -1, -1, 1, 1, 1, -1, 1, -1, 1, 1, 1, -1, -1, -1, 1]
    block = [[signs[j] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]
    return np.kron(np.eye(-(-size // 16)), block)[:, :size]


def _contracted(name, x, letters, out):
    """Returns the contracted axes, or for a block format the one with the fullest blocks."""
    axes = tuple(i for i, letter in enumerate(letters) if letter not in out)
    if length := {"mxfp8": 32, "nvfp4": 16}.get(name):
        return max(axes, key=lambda i: x.shape[i] / (x.shape[i] + -x.shape[i] % length))
    return axes


def product(name, layout, a, b, *, is_backward=False, square=False):
    """Returns an einsum that quantizes both operands along the contraction.

    In a backward product `a` is the cotangent, and NVFP4's result is the mean over its random bits.
    `square` says that `b` is known to be a weight matrix.
    """
    left, right, out = layout.replace("->", ",").split(",")
    a, b = np.float64(a), np.float64(b)
    i, j = _contracted(name, a, left, out), _contracted(name, b, right, out)
    if name == "nvfp4" and is_backward:
        if not square:
            turn = lambda x: rotation(len(x)) @ x
            a, b = (bfloat16(np.apply_along_axis(turn, k, x)) for x, k in [(a, i), (b, j)])
        a = np.clip(a, -6 * scales(a, name, i), 6 * scales(a, name, i))
    else:
        a = rounded(a, name, i, is_cotangent=is_backward)
    return np.einsum(layout, a, rounded(b, name, j, square))


def products(name, layout, x, w, g, square=False):
    """Returns `einsum(layout, x, w)`, and the gradients of `x` and `w` for the cotangent `g`."""
    left, right, out = layout.replace("->", ",").split(",")

    def gradient(letters, other, other_letters, square):
        backward = f"{out},{other_letters}->{letters}"
        if not name.startswith("fp8"):
            return product(name, backward, g, other, is_backward=True, square=square)
        # FP8 reuses the forward pass's operand, and moves its scales into the cotangent.
        axes = _contracted(name, other, other_letters, out)
        scale = scales(np.float64(other), name, axes)
        scaled = np.einsum(f"{out},{other_letters}->{out}", g, scale)
        scaled = rounded(scaled, name, _contracted(name, g, out, letters), is_cotangent=True)
        return np.einsum(backward, scaled, rounded(other, name, axes) / scale)

    y = product(name, layout, x, w, square=square)
    return y, gradient(left, w, right, square), gradient(right, x, left, False)
