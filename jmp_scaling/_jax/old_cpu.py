"""A workaround for a bug in the CPU compiler before jax 0.12.

That compiler accepts a dot from bfloat16 to float32, folds transposes into it, and in some layouts
finds at run time that it has no such kernel. Float32 operands give the same numbers. The cost is
that a checkpoint policy which saves dots does not see this dot.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import batching, mlir

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax import versions, wrapper
from jmp_scaling._jax.matmuls import Product
from jmp_scaling._jax.types import Jaxpr

_WIDENING = BFLOAT16, FLOAT32
_widened_p = wrapper.wrapper_primitive("widened_on_cpu")


def multiply(product: Product, *args: Array, dtype: np.dtype) -> Array:
    """Returns `product(*args, dtype=dtype)`, for a matmul with 16-bit operands."""
    dot, is_widening = lambda *xs: product(*xs, dtype=dtype), (args[0].dtype, dtype) == _WIDENING
    return (
        _bind(dot, *args) if is_widening and versions.cpu_may_lack_bfloat16_dots() else dot(*args)
    )


def _bind(dot: Callable[..., Array], *args: Array) -> Array:
    return _widened_p.bind(*args, call=jax.make_jaxpr(lambda *xs: [dot(*xs)])(*args), dot=dot)[0]


def _widened(
    lhs: Array, rhs: Array, *rest: Array, dot: Callable[..., Array], call: Jaxpr
) -> list[Array]:
    return [dot(lhs.astype(jnp.float32), rhs.astype(jnp.float32), *rest)]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, dot: Callable[..., Array], call: Jaxpr
) -> tuple[list[Array], list[int]]:
    return [_bind(jax.vmap(dot, tuple(axes)), *args)], [0]


_widened_p.def_impl(_widened)
mlir.register_lowering(_widened_p, mlir.lower_fun(_widened), platform="cpu")
batching.primitive_batchers[_widened_p] = _batch
