"""What stands in for a matmul."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._autocast import jaxprs
from jmp_scaling._autocast.jaxprs import Eqn
from jmp_scaling._fp8.matmul import fp8_dot_general


@dataclasses.dataclass(frozen=True)
class HalfMatmul:
    """Casts the operands down and the result back up."""

    dtype: np.dtype
    weights: tuple[int, ...]  # Which of the two operands are weights.
    wide_result: bool = False

    def __call__(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        operands = [lax.convert_element_type(x, self.dtype) for x in args[:2]]
        # `x @ y` asks for a float32 result, which would double the bytes written.
        result_dtype = np.dtype(np.float32) if self.wide_result else self.dtype
        params = {**eqn.params, "preferred_element_type": result_dtype}
        (result,) = jaxprs.bind(eqn, [*operands, *args[2:]], params)
        return [lax.convert_element_type(result, eqn.outvars[0].aval.dtype)]


@dataclasses.dataclass(frozen=True)
class Fp8Matmul:
    """Scales the operands into FP8 and the result back."""

    scaling: str
    backward: bool
    weights: tuple[int, ...]
    accumulates: bool
    dtype: np.dtype = np.dtype(jnp.float8_e4m3fn)

    def __call__(self, eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        result = fp8_dot_general(
            args[0],
            args[1],
            eqn.params["dimension_numbers"],
            by_row=self.scaling == "row",
            # JAX puts the cotangent on the left in both products of a backward pass.
            lhs_is_gradient=self.backward,
            out_sharding=eqn.params["out_sharding"],
            accumulated=self.weights if self.accumulates else (),
        )
        return [lax.convert_element_type(result, eqn.outvars[0].aval.dtype)]
