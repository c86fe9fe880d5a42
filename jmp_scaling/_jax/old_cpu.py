"""A way around a fault of the CPU compiler before jax 0.12.

It accepts a dot from bfloat16 to float32, then folds transposes into it, and in some layouts finds
at run time that it has no such kernel. Float32 operands give the same numbers. The cost is that a
checkpoint policy which saves dots does not see this one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from jmp_scaling._jax import versions, wrapper

_widened_p = wrapper.wrapper_primitive("widened_on_cpu")


def wide_dot(dot: Callable[..., Any], *args: Any) -> Any:
    """`dot(*args)`, whose result is float32."""
    is_old_cpu = versions.cpu_may_lack_bfloat16_dots()
    return _bind(dot, *args) if is_old_cpu and args[0].dtype == jnp.bfloat16 else dot(*args)


def _bind(dot: Callable[..., Any], *args: Any) -> Any:
    return _widened_p.bind(*args, call=jax.make_jaxpr(lambda *xs: [dot(*xs)])(*args), dot=dot)[0]


def _widened(lhs: Any, rhs: Any, *rest: Any, dot: Callable[..., Any], call: Any) -> list[Any]:
    return [dot(lhs.astype(jnp.float32), rhs.astype(jnp.float32), *rest)]


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, dot: Any, call: Any) -> Any:
    return [_bind(jax.vmap(dot, tuple(axes)), *args)], [0]


_widened_p.def_impl(_widened)
mlir.register_lowering(_widened_p, mlir.lower_fun(_widened), platform="cpu")
batching.primitive_batchers[_widened_p] = _batch
