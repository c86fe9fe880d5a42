"""Tracing the user's function: refusing lost mutations, and showing it float32 parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._autocast.containers import call_checking_containers, has_tracers
from jmp_scaling._autocast.options import Options
from jmp_scaling._base.blame import blaming
from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import PyTree, is_narrow, replaced, structure, widen
from jmp_scaling._graph.deferred import run_deferred
from jmp_scaling._jax.trace import Traced, is_input, trace
from jmp_scaling._jax.types import Jaxpr
from jmp_scaling._rewrites.weights.cast_after_lookup import with_casts_after_lookups
from jmp_scaling._rewrites.weights.late_upcast import Upcast

ModelPath = QuantizedPath = str  # Pickled reports look for these two names in this module.

_MUTATION_FIX = (
    "For a Flax NNX model use jmp_scaling.nnx.autocast or jmp_scaling.nnx.make_train_step, and "
    "pass the model as an argument. Otherwise return the new values instead."
)


def trace_pure(
    fn: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> Traced:
    """Traces `fn`. It works on a copy of its arguments, so changing one in place is an error."""
    is_traced = has_tracers((args, kwargs))

    @functools.wraps(fn, updated=())
    def checked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        with refusing_mutation((args, kwargs)):
            return call_checking_containers(fn, args, kwargs, is_traced)

    try:
        return trace(checked, *args, **kwargs)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # NNX refuses to mutate a closure.
            error.add_note(_MUTATION_FIX)
        raise


@contextlib.contextmanager
def refusing_mutation(copies: PyTree) -> Iterator[None]:
    """Raises if an object among `copies` is changed in place, since its original would not be."""
    objects = jax.tree.leaves(copies, is_leaf=lambda x: not isinstance(x, dict | list | tuple))
    before = [(x, _snapshot(x)) for x in objects if not is_input(x)]
    yield
    for item, snapshot in before:
        if _snapshot(item) not in (snapshot, None):
            raise ValueError(
                f"The function changes its {type(item).__name__} argument in place, and the "
                f"change would be lost. {_MUTATION_FIX}"
            )


def _snapshot(item: PyTree) -> tuple[list[int], object] | None:
    """Returns the ids of an object's leaves and its structure, or None if it is unreadable."""
    try:
        return [*map(id, jax.tree.leaves(item))], structure(item)
    except ValueError:  # An Equinox state cannot be read once a new one has been made from it.
        return None


def trace_widened(
    tracer: Callable[[Sequence[PyTree]], Traced],
    args: Sequence[PyTree],
    options: Options,
    fired: list[str],
) -> Traced:
    """Traces a call with its first argument in float32. The jaxpr takes that argument as stored.

    Args:
        tracer: Traces the function on some arguments.
        args: The arguments.
        options: Those of `autocast`.
        fired: Receives the names of the rewrites that change the jaxpr.
    """
    shown = with_wide_params(args, lambda x: jax.typeof(x).update(dtype=jnp.float32))
    traced, frozen = tracer(shown), options.frozen
    leaves = zip(jax.tree.leaves(args[:1]), jax.tree.leaves(shown[:1]), strict=True)
    params = [(i, x, x is not y) for i, (x, y) in enumerate(leaves) if is_input(x)]
    trained = [n for n, (i, _, _) in enumerate(params) if i not in frozen]
    move_casts = functools.partial(with_casts_after_lookups, parameters=trained)
    traced = rewritten(traced, "cast_after_lookup", move_casts, options, fired)
    is_frozen = {n: i in frozen for n, (i, _, is_widened) in enumerate(params) if is_widened}
    if not is_frozen:
        return traced

    names = options.rewrites & {"late_upcast"}
    fired += names

    @blaming(*names)
    def run(*xs: Array) -> list[Array]:
        casts = [Upcast(xs[n], flag) if names else widen(xs[n]) for n, flag in is_frozen.items()]
        return run_deferred(traced.jaxpr, replaced(xs, is_frozen, casts))

    inputs = [*(x for _, x, _ in params), *traced.inputs[len(params) :]]
    return Traced(jax.make_jaxpr(run)(*inputs), inputs, traced.rebuild)


def rewritten(
    traced: Traced, name: str, rewrite: Callable[[Jaxpr], Jaxpr], options: Options, fired: list[str]
) -> Traced:
    """Applies a rewrite of a whole jaxpr if it is on, and adds its name to `fired` if it fires."""
    with blaming(name):
        jaxpr = rewrite(traced.jaxpr) if name in options.rewrites else traced.jaxpr
    if jaxpr is not traced.jaxpr:
        fired.append(name)
    return traced._replace(jaxpr=jaxpr)


def with_wide_params(
    args: Sequence[PyTree], widen: Callable[[Array], object] = widen
) -> tuple[PyTree, ...]:
    """Returns the arguments with the first one's 16-bit arrays widened. A `Quantized` is left."""
    params = jax.tree.map(
        lambda x: widen(x) if is_narrow(x) else x, tuple(args[:1]), is_leaf=is_quantized
    )
    return (*params, *args[1:])
