"""Compiles a program with float32 in place of every 16-bit type.

The rewrites are all still there, but nothing is rounded. So the result must match plain JAX's to
several digits, where bfloat16's own error would hide a fault of a few percent.
"""

import copy
import re

import ml_dtypes
import numpy as np
from jax.interpreters.mlir import ir

_DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}


def without_rounding(lowered):
    """Returns a copy of a lowered function, whose arguments and results must not be 16-bit."""
    text = re.sub(r'dense<("?)0x(\w+)"?> : (tensor<(?:\d+x)*(b?f16)>)', _widened, lowered.as_text())
    text = re.sub(r"(?<=[<x])b?f16>", "f32>", text)
    text = re.sub(r"format = e\dm\d+", "format = e8m23", text)  # In `reduce_precision`.
    result = copy.copy(lowered)
    result._lowering = copy.copy(lowered._lowering)  # JAX has no public way to edit a module.
    result._lowering._hlo = ir.Module.parse(text, lowered.compiler_ir().context)
    result._lowering._executable = None
    return result


def _widened(constant):
    """Rewrites a constant in hexadecimal: a number such as inf, or in quotes an array's bytes."""
    quote, digits, tensor, dtype = constant.groups()
    order = slice(None, None, 1 if quote else -1)
    wide = np.frombuffer(bytes.fromhex(digits)[order], _DTYPES[dtype]).astype(np.float32)
    return f"dense<{quote}0x{wide.tobytes()[order].hex()}{quote}> : {tensor}"
