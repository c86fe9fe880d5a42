"""Rematerialization: `jax.checkpoint` with our own barrier.

XLA merges a checkpoint's recomputation with the original, and so keeps the float32 values after
all, unless an optimization barrier hides the saved values from it. JAX's own barrier covers all of
them or none. On a TPU that is slower than float32, and around sharded weights it makes GPUs gather
them a second time.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._base.tree import PyTree, split
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._jax import versions
from jmp_scaling._jax.derivatives import nonzero, of_arguments
from jmp_scaling._jax.trace import trace
from jmp_scaling._jax.types import FlatFunction, Params
from jmp_scaling._jax.wrapper import wrapper_primitive

# From a primitive's name, its operands' types and its parameters, whether to save its results.
Policy: TypeAlias = Callable[[str, Sequence[ShapedArray], Params], bool]


def checkpoint(
    fn: FlatFunction, args: Sequence[Array], saves: Policy, hides: Callable[[ShapedArray], bool]
) -> Sequence[Array]:
    """Returns `fn(*args)`, whose backward pass recomputes every value that is not saved.

    Args:
        fn: A pure function of arrays.
        args: Its arguments.
        saves: The policy.
        hides: Whether a saved value of this type goes behind the barrier.
    """
    fn = jax.checkpoint(fn, policy=_JaxPolicy(saves), prevent_cse=False)

    def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        active = nonzero(tangents)
        of_active, active_primals = of_arguments(fn, active, primals)
        results, linear = jax.linearize(of_active, *active_primals)
        active_tangents = list(active.values())

        def behind_barrier(linear: FlatFunction, tangents: list[Array]) -> Sequence[Array]:
            saved, rebuild = split(
                linear, lambda x: isinstance(x, jax.core.Tracer) and hides(jax.typeof(x))
            )
            return rebuild(_barrier_p.bind(*saved))(*tangents)

        # `linearize` writes out zero tangents, which would undo a `stop_gradient` for what follows.
        is_nonzero = depend_on_inputs(jax.make_jaxpr(linear)(*active_tangents))
        # In the forward pass, the barrier would make a scan stack a copy of each argument that it
        # could otherwise read in place.
        out_tangents = in_backward_pass(behind_barrier, linear, active_tangents)
        return results, [
            tangent if flag else zero_from_primal(result, symbolic_zeros=True)
            for result, tangent, flag in zip(results, out_tangents, is_nonzero, strict=True)
        ]

    return with_derivative(fn, derivative)(*args)


@dataclasses.dataclass(frozen=True)
class _JaxPolicy:
    """A `Policy` as `jax.checkpoint` takes it.

    JAX caches the halves of each jitted function, such as `jnp.where`, by policy. A new lambda for
    each checkpoint would add entries at every trace.
    """

    saves: Policy

    def __call__(self, primitive: core.Primitive, *avals: ShapedArray, **params: object) -> bool:
        return self.saves(primitive.name, avals, params)


_SAVE_NOTHING = _JaxPolicy(lambda *_: False)


def in_backward_pass(fn: FlatFunction, *args: PyTree) -> Sequence[Array]:
    """Calls `fn` so that all of it runs in the backward pass, and not only its linear part."""
    if not versions.checkpoint_policies_see_primitives():  # Its checkpoints cannot be transposed.
        traced = trace(fn, *args)
        return _backward_only_p.bind(*traced.inputs, call=traced.jaxpr)
    arrays, rebuild = split(args, lambda x: isinstance(x, jax.core.Tracer))
    flat = lambda xs: fn(*rebuild(xs))
    return jax.checkpoint(flat, policy=_SAVE_NOTHING, prevent_cse=False)(arrays)


_backward_only_p = wrapper_primitive("backward_only")

BARRIER = "barrier_except_on_tpu"
_barrier_p = core.Primitive(BARRIER)
_barrier_p.multiple_results = True
_barrier_p.def_impl(lambda *xs: xs)
_barrier_p.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier_p, mlir.lower_fun(lambda *xs: lax.optimization_barrier(xs)))
mlir.register_lowering(_barrier_p, lambda _, *xs: xs, platform="tpu")
batching.primitive_batchers[_barrier_p] = lambda xs, axes: (_barrier_p.bind(*xs), axes)
ad.primitive_jvps[_barrier_p] = lambda xs, tangents: (_barrier_p.bind(*xs), tangents)


def barrier(x: Array) -> Array:
    """Returns `x`, which XLA must write to memory as it is, except on a TPU."""
    return _barrier_p.bind(x)[0]


def barrier_around(tree: PyTree) -> PyTree:
    """Returns a tree of arrays, with one barrier around all that are traced."""
    arrays, rebuild = split(tree, lambda x: isinstance(x, jax.core.Tracer))
    return rebuild(_barrier_p.bind(*arrays) if arrays else [])
