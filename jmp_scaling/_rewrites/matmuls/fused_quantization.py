"""Quantizes a matmul's operands in the form for which a GPU moves the fewest bytes.

    norm(x) @ w  # In FP8, MXFP8, NVFP4 or int8.

Conditions: a computed operand is rounded to bfloat16 before it is quantized, and an FP8 product
is written in bfloat16. Both roundings are far finer than the format's own.

Gain: the kernel that computes an operand also finds its maximum, and writes half the bytes.
"""

import dataclasses

from jmp_scaling._rewrites.matmuls.downcast import ScaledMatmul


def in_gpu_form(dot: ScaledMatmul) -> ScaledMatmul:
    """Returns the matmul with this rewrite applied."""
    return dataclasses.replace(dot, in_gpu_form=True)
