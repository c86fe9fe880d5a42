"""The format that each of a matmul's tensors is held in, according to its recipe."""

import jax.numpy as jnp
import numpy as np

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.lowering import HalfMatmul
from jmp_scaling._autocast.sites import Site
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32, Format
from jmp_scaling._jaxpr import matmuls
from jmp_scaling._jaxpr.names import Op, op


def dtype_of(site: Site, choice: Choice, role: str) -> np.dtype:
    """The dtype that sets the range of one of a matmul's tensors, apart from any scale."""
    if isinstance(step := choice.step, HalfMatmul):
        wide = [("lhs_grad", "rhs_grad")[side] for side in step.wide_gradients]
        if role in wide or (role == "result" and step.wide_result):
            return FLOAT32
    if choice.step:
        return choice.step.recipe.result
    written = max((aval.dtype for aval in site.operands), key=lambda dtype: dtype.itemsize)
    return jnp.dtype(written) if written in (FLOAT16, BFLOAT16) else FLOAT32


def format_of(site: Site, choice: Choice, role: str) -> Format:
    if choice.step is None:
        return Format(dtype_of(site, choice, role))
    recipe = choice.step.recipe
    operands = {"lhs": recipe.forward.lhs, "rhs": recipe.forward.rhs}
    operands["result_grad"] = recipe.input_gradient.lhs
    return operands.get(role) or Format(dtype_of(site, choice, role))


def scale_axes(site: Site, role: str) -> tuple[int, ...]:
    """The axes of a tensor that a product contracts, along which rows share a scale."""
    if op(site.eqn) != Op.DOT:
        return ()
    (lhs_sum, rhs_sum), _ = matmuls.dimension_numbers(site.eqn)
    if role == "result_grad":  # In the product that gives the gradient of the left operand.
        return tuple(range(site.operands[0].ndim - len(lhs_sum), site.eqn.outvars[0].aval.ndim))
    return tuple(lhs_sum if role == "lhs" else rhs_sum)
