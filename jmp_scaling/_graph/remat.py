"""Rematerialization: `jax.checkpoint` with our own barrier.

XLA merges a checkpoint's recomputation with the original, and so keeps the float32 values after
all, unless an optimization barrier hides the saved values from it. JAX's own barrier covers all of
them or none. On a TPU that is slower than float32, and around sharded weights it makes GPUs gather
them a second time.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, T, replaced, split
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._jax.derivatives import nonzero, of_arguments
from jmp_scaling._jax.types import FlatFunction


def checkpoint(
    fn: FlatFunction,
    args: Sequence[Array],
    saves: Callable[..., bool],
    hides: Callable[[ShapedArray], bool],
) -> Sequence[Array]:
    """Returns `fn(*args)`, whose backward pass recomputes every value that is not saved.

    Args:
        fn: A pure function of arrays.
        args: Its arguments.
        saves: The policy. JAX caches the halves of each jitted function, such as `jnp.where`, by
            policy. So it must compare by value, or every trace would add entries.
        hides: Whether a saved value of this type goes behind the barrier.
    """
    fn = jax.checkpoint(fn, policy=saves, prevent_cse=False)

    def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        active = nonzero(tangents)
        of_active, active_primals = of_arguments(fn, active, primals)
        results, linear = jax.linearize(of_active, *active_primals)
        active_tangents = list(active.values())
        saved, rebuild = split(linear, lambda x: isinstance(x, jax.core.Tracer))

        # In the forward pass, the barrier would make a scan stack a copy of each argument that it
        # could otherwise read in place. A checkpoint that saves nothing keeps it out of there.
        @functools.partial(
            jax.checkpoint, policy=jax.checkpoint_policies.nothing_saveable, prevent_cse=False
        )
        def behind_barrier(saved: list[Array], tangents: list[Array]) -> Sequence[Array]:
            hidden = [i for i, x in enumerate(saved) if hides(jax.typeof(x))]
            return rebuild(replaced(saved, hidden, barrier([saved[i] for i in hidden])))(*tangents)

        # `linearize` writes out zero tangents, which would undo a `stop_gradient` for what follows.
        is_nonzero = depend_on_inputs(jax.make_jaxpr(linear)(*active_tangents))
        out_tangents = behind_barrier(saved, active_tangents)
        return results, [
            tangent if flag else zero_from_primal(result, symbolic_zeros=True)
            for result, tangent, flag in zip(results, out_tangents, is_nonzero, strict=True)
        ]

    return with_derivative(fn, derivative)(*args)


BARRIER = "barrier_except_on_tpu"
_barrier_p = core.Primitive(BARRIER)
_barrier_p.multiple_results = True
_barrier_p.def_impl(lambda *xs: xs)
_barrier_p.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier_p, mlir.lower_fun(lambda *xs: lax.optimization_barrier(xs)))
mlir.register_lowering(_barrier_p, lambda _, *xs: xs, platform="tpu")
batching.primitive_batchers[_barrier_p] = lambda xs, axes: (_barrier_p.bind(*xs), axes)
ad.primitive_jvps[_barrier_p] = lambda xs, tangents: (_barrier_p.bind(*xs), tangents)


def barrier(tree: T) -> T:
    """Returns a tree whose arrays XLA must write to memory as they are, except on a TPU."""
    arrays, rebuild = split(tree, lambda x: isinstance(x, jax.core.Tracer))
    return rebuild(_barrier_p.bind(*arrays) if arrays else [])
