"""`jax.checkpoint` with a barrier of our own.

XLA merges the work that a checkpoint repeats with the original, and so keeps the float32 values
after all, unless a barrier hides what was kept. JAX's barrier is all or nothing. On a TPU it is
slower than not casting at all, and around sharded weights it makes GPUs gather them a second time.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._base.tree import replaced, split
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._jax.traits import UNKEPT_CAST
from jmp_scaling._jax.wrapper import wrapper_primitive


def checkpoint(
    fn: Callable[..., list[Any]],
    args: Sequence[Any],
    keep: Callable[..., bool],
    spared: Container[Any],
) -> list[Any]:
    """`fn(*args)`, whose backward pass recomputes all that the policy `keep` does not save.

    Args:
        fn: A pure function of arrays.
        args: Its arguments.
        keep: A policy for `jax.checkpoint`.
        spared: The shapes of the narrow values, such as copies of weights, that stay outside the
            barrier.
    """
    inner = jax.checkpoint(fn, policy=keep, prevent_cse=False)
    outer = jax.custom_jvp(inner)

    def is_hidden(x: Any) -> bool:
        return isinstance(x, jax.core.Tracer) and not (x.dtype.itemsize < 4 and x.shape in spared)

    @functools.partial(outer.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def of_moving(*values: Any) -> list[Any]:
            return inner(*replaced(primals, moving, values))

        results, linear = jax.linearize(of_moving, *(primals[i] for i in moving))
        hidden, rebuild = split(linear, is_hidden)
        moved = [tangents[i] for i in moving]

        # Without this second checkpoint the barrier would be part of the forward pass. A scan
        # around it would then stack a copy of each argument that it could have read in place.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def behind_barrier(hidden: list[Any], moved: list[Any]) -> list[Any]:
            return rebuild(_barrier_p.bind(*hidden))(*moved)

        # `linearize` writes out zero tangents, which would undo a `stop_gradient` for what follows.
        varies = depend_on_inputs(jax.make_jaxpr(linear)(*moved))
        outputs = zip(results, behind_barrier(hidden, moved), varies, strict=True)
        return results, [
            t if v else zero_from_primal(y, symbolic_zeros=True) for y, t, v in outputs
        ]

    return outer(*args)


_barrier_p = core.Primitive("barrier_except_on_tpu")
_barrier_p.multiple_results = True
_barrier_p.def_impl(lambda *xs: xs)
_barrier_p.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier_p, mlir.lower_fun(lambda *xs: lax.optimization_barrier(xs)))
mlir.register_lowering(_barrier_p, lambda _, *xs: xs, platform="tpu")
batching.primitive_batchers[_barrier_p] = lambda xs, axes: (_barrier_p.bind(*xs), axes)
ad.primitive_jvps[_barrier_p] = lambda xs, tangents: (_barrier_p.bind(*xs), tangents)


_cast_p = wrapper_primitive(UNKEPT_CAST)


def cast_unkept(x: Any, dtype: Any) -> Any:
    """A cast that our checkpoints repeat in the backward pass, where they keep any other."""
    cast = jax.make_jaxpr(lambda x: [lax.convert_element_type(x, dtype)])(x)
    return _cast_p.bind(x, call=cast)[0]
