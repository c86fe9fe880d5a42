"""The format that each of a matmul's tensors is held in, according to its recipe."""

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.matmul_rewrites import HalfMatmul
from jmp_scaling._diagnosis.stats import drowned_rows
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32, Format
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.names import Op, op
from jmp_scaling._roles.matmul import Matmul


def dtype_of(site: Matmul, choice: Choice, role: str) -> np.dtype:
    """The dtype that sets the range of one of a matmul's tensors, apart from any scale."""
    if isinstance(step := choice.step, HalfMatmul):
        wide = [("lhs_grad", "rhs_grad")[side] for side in step.wide_gradients]
        if role in wide or (role == "result" and step.wide_result):
            return FLOAT32
    if choice.step:
        return choice.step.recipe.result
    written = site.written_dtype
    return jnp.dtype(written) if written in (FLOAT16, BFLOAT16) else FLOAT32


def format_of(site: Matmul, choice: Choice, role: str) -> Format:
    if choice.step is None:
        return Format(dtype_of(site, choice, role))
    recipe = choice.step.recipe
    operands = {"lhs": recipe.forward.lhs, "rhs": recipe.forward.rhs}
    operands["result_grad"] = recipe.input_gradient.lhs
    return operands.get(role) or Format(dtype_of(site, choice, role))


def scale_axes(site: Matmul, role: str) -> tuple[int, ...]:
    """The axes of a tensor that a product contracts, along which rows share a scale."""
    if op(site.eqn) == Op.CONVOLUTION:
        return ()
    (lhs_sum, rhs_sum), _ = matmuls.dimension_numbers(site.eqn)
    if ragged := matmuls.ragged_numbers(site.eqn):
        rhs_sum = (*rhs_sum, *ragged.rhs_group_dimensions)
    if role == "result_grad":  # In the product that gives the gradient of the left operand.
        return tuple(range(site.operands[0].ndim - len(lhs_sum), site.eqn.outvars[0].aval.ndim))
    return tuple(lhs_sum if role == "lhs" else rhs_sum)


def is_drowned(x: jax.Array, site: Matmul, choice: Choice, role: str) -> bool:
    """Whether rows of an activation vanish in some product, beside larger ones with their scale."""
    if role not in ("lhs", "rhs") or ("lhs", "rhs").index(role) in site.weights:
        return False
    if choice.step is None or not (recipe := choice.step.recipe).is_scaled:
        return False
    rows = scale_axes(site, role)
    across = tuple(axis for axis in range(x.ndim) if axis not in rows)
    products = [rows] if recipe.is_fp8 else [rows, across]  # The weight's gradient rounds it anew.
    return any(drowned_rows(x, recipe.forward.lhs, axes, rows) > 0.05 for axes in products)
