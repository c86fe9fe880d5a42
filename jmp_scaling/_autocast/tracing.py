"""Tracing the user's function: refusing lost mutations, and showing it float32 parameters."""

import functools
import warnings
from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._autocast.inputs import leaf_name
from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import PyTree, is_narrow, structure, widen
from jmp_scaling._graph.graph import Value, graph_of
from jmp_scaling._graph.widening import Stored, run_widened
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.trace import Traced, is_input, trace
from jmp_scaling._jax.versions import opened

ModelPath = QuantizedPath = str  # Pickled reports look for these two names in this module.

_MUTATION_FIX = (
    "For a Flax NNX model use jmp_scaling.nnx.autocast or jmp_scaling.nnx.make_train_step, and "
    "pass the model as an argument. Otherwise return the new values instead."
)


def trace_pure(
    fn: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> Traced:
    """Traces `fn`. It works on a copy of its arguments, so changing one in place is an error."""

    @functools.wraps(fn, updated=())
    def checked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        call = args, kwargs
        objects = jax.tree.leaves(call, is_leaf=lambda x: not isinstance(x, dict | list | tuple))
        before = [(x, _snapshot(x)) for x in objects if not is_input(x)]
        result = fn(*args, **kwargs)
        for item, snapshot in before:
            if _snapshot(item) not in (snapshot, None):
                raise ValueError(
                    f"The function changes its {type(item).__name__} argument in place, and the "
                    f"change would be lost. {_MUTATION_FIX}"
                )
        return result

    try:
        return trace(checked, *args, **kwargs)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # NNX refuses to mutate a closure.
            error.add_note(_MUTATION_FIX)
        raise


def _snapshot(item: PyTree) -> tuple[list[int], object] | None:
    """Returns the ids of an object's leaves and its structure, or None if it is unreadable."""
    try:
        return [*map(id, jax.tree.leaves(item))], structure(item)
    except ValueError:  # An Equinox state cannot be read once a new one has been made from it.
        return None


def trace_widened(
    tracer: Callable[[Sequence[PyTree]], Traced], args: Sequence[PyTree], frozen: Container[int]
) -> Traced:
    """Traces a call with its first argument in float32. The jaxpr takes that argument as stored.

    Args:
        tracer: Traces the function on some arguments.
        args: The arguments.
        frozen: The indices of the first argument's leaves that will not be differentiated.
    """
    shown = with_wide_params(args, lambda x: jax.typeof(x).update(dtype=jnp.float32))
    traced = tracer(shown)
    leaves = zip(jax.tree.leaves_with_path(args[:1]), jax.tree.leaves(shown[:1]), strict=True)
    params = [(i, p, x, x is not y) for i, ((p, x), y) in enumerate(leaves) if is_input(x)]
    is_frozen = {n: i in frozen for n, (i, _, _, is_widened) in enumerate(params) if is_widened}
    if not is_frozen:
        return traced
    values = graph_of(traced.jaxpr).values(opened(traced.jaxpr).invars)
    for n in is_frozen:
        if not is_frozen[n] and _is_looked_up_in_16_bits(values[n]):
            warnings.warn(
                f"The model casts {leaf_name(params[n][1][1:])!r} back to 16 bits and then looks "
                "up rows in it, so their gradients are summed in 16 bits, where frequent rows lose "
                "most of theirs. Remove the cast. For an nnx.Embed, pass dtype=jnp.float32.",
                stacklevel=2,
            )

    def run(*xs: Array) -> list[Array]:
        stored = [Stored(x, is_frozen[n]) if n in is_frozen else x for n, x in enumerate(xs)]
        return run_widened(traced.jaxpr, stored)

    inputs = [*(x for _, _, x, _ in params), *traced.inputs[len(params) :]]
    return Traced(jax.make_jaxpr(run)(*inputs), inputs, traced.rebuild)


def _is_looked_up_in_16_bits(table: Value) -> bool:
    casts = (user.outputs[0] for user in table.users if user.op == Op.CONVERT)
    return any(u.op == Op.GATHER and x.aval.dtype.itemsize < 4 for x in casts for u in x.users)


def with_wide_params(
    args: Sequence[PyTree], widen: Callable[[Array], object] = widen
) -> tuple[PyTree, ...]:
    """Returns the arguments with the first one's 16-bit arrays widened. A `Quantized` is left."""
    params = jax.tree.map(
        lambda x: widen(x) if is_narrow(x) else x, tuple(args[:1]), is_leaf=is_quantized
    )
    return (*params, *args[1:])
