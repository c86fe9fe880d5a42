"""The format in which each of a matmul's tensors is held, given the precision chosen for it.

A tensor's `name` is "lhs", "rhs" or "result", or for their gradients "lhs_grad", "rhs_grad" or
"result_grad".
"""

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._diagnosis.stats import count_zeroed
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32, Format
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.names import Op, op
from jmp_scaling._rewrites.matmuls.downcast import HalfMatmul
from jmp_scaling._roles.matmul import Matmul


def dtype_of(matmul: Matmul, choice: Choice, name: str) -> np.dtype:
    """Returns the dtype that limits a tensor's range, ignoring any 8- or 4-bit quantization."""
    if isinstance(rewrite := choice.rewrite, HalfMatmul):
        wide = [("lhs_grad", "rhs_grad")[i] for i in rewrite.wide_gradients]
        if name in wide or (name == "result" and rewrite.wide_result):
            return FLOAT32
    if choice.rewrite:
        return choice.rewrite.recipe.result
    written = matmul.written_dtype
    return jnp.dtype(written) if written in (FLOAT16, BFLOAT16) else FLOAT32


def format_of(matmul: Matmul, choice: Choice, name: str) -> Format:
    """Returns a tensor's format, which for an operand of an 8- or 4-bit product has scales."""
    if choice.rewrite is None:
        return Format(dtype_of(matmul, choice, name))
    recipe = choice.rewrite.effective_recipe
    operands = {"lhs": recipe.forward.lhs, "rhs": recipe.forward.rhs}
    operands["result_grad"] = recipe.input_gradient.lhs
    return operands.get(name) or Format(dtype_of(matmul, choice, name))


def scale_axes(matmul: Matmul, name: str) -> tuple[int, ...]:
    """Returns the axes of a tensor that its product contracts. A row along them shares a scale."""
    if op(matmul.eqn) == Op.CONVOLUTION:
        return ()
    (lhs_contracted, rhs_contracted), _ = matmuls.dimension_numbers(matmul.eqn)
    if ragged := matmuls.ragged_numbers(matmul.eqn):
        rhs_contracted = (*rhs_contracted, *ragged.rhs_group_dimensions)
    if name == "result_grad":  # In the product that gives the gradient of the left operand.
        from_lhs = matmul.operands[0].ndim - len(lhs_contracted)
        return tuple(range(from_lhs, matmul.eqn.outvars[0].aval.ndim))
    return tuple(lhs_contracted if name == "lhs" else rhs_contracted)


def has_zeroed_rows(x: jax.Array, matmul: Matmul, choice: Choice, name: str) -> bool:
    """Whether over 5% of an input's rows round to zero because larger rows set their scale."""
    if name not in ("lhs", "rhs") or matmul.weights == (("lhs", "rhs").index(name),):
        return False
    if choice.rewrite is None or not (recipe := choice.rewrite.recipe).is_scaled:
        return False
    rows = scale_axes(matmul, name)
    across = tuple(axis for axis in range(x.ndim) if axis not in rows)
    # Block formats quantize the input again for the weight's gradient, along the other axes.
    contractions = [rows] if recipe.is_fp8 else [rows, across]
    zeroed = (count_zeroed(x, recipe.forward.lhs, axes, rows) for axes in contractions)
    most = 0.9 * jnp.sum(x != 0, rows)  # A row counts if it loses more of its values than this.
    return any(jnp.mean(counts > most) > 0.05 for counts in zeroed)
