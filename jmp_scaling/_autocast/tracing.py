"""Tracing a user's function, and naming its inputs."""

import functools
import inspect
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import is_narrow, path_name, structure, widen
from jmp_scaling._graph.graph import Value, graph_of
from jmp_scaling._graph.widening import Stored, run_widened
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.trace import Traced, is_input, trace
from jmp_scaling._jax.versions import opened

_MUTATION_FIX = (
    "For a Flax NNX model use jmp_scaling.nnx.autocast or jmp_scaling.nnx.make_train_step, and "
    "pass the model as an argument. Otherwise return the new values instead."
)


class ModelPath(str):
    """A path within a function's first argument or the function itself, so likely a weight's."""


class QuantizedPath(ModelPath):
    """That of a weight which is stored in 8 bits or fewer."""


def trace_pure(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    """Traces `fn`, and raises if it changes an argument, since it works on a copy."""

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        call = args, kwargs
        objects = jax.tree.leaves(call, is_leaf=lambda x: not isinstance(x, dict | list | tuple))
        before = [(x, _contents(x)) for x in objects if not is_input(x)]
        result = fn(*args, **kwargs)
        for item, contents in before:
            if _contents(item) not in (contents, None):
                raise ValueError(
                    f"The function changes its {type(item).__name__} argument in place, and the "
                    f"change would be lost. {_MUTATION_FIX}"
                )
        return result

    try:
        return trace(watched, *args, **kwargs)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # NNX's refusal to mutate a closure.
            error.add_note(_MUTATION_FIX)
        raise


def trace_widened(
    tracer: Callable[[Sequence[Any]], Traced], args: Sequence[Any], frozen: Container[int]
) -> Traced:
    """`tracer(args)` with the first argument in float32, as a jaxpr that takes it as it is stored.

    `frozen` holds the indices of its leaves that will not be differentiated.
    """
    leaves = jax.tree.leaves(args[:1])
    shown = with_wide_params(args, lambda x: jax.typeof(x).update(dtype=jnp.float32))
    pairs = enumerate(zip(leaves, jax.tree.leaves(shown[:1]), strict=True))
    params = [(x, None if x is y else i in frozen) for i, (x, y) in pairs if is_input(x)]
    traced = tracer(shown)
    if all(is_frozen is None for _, is_frozen in params):
        return traced
    paths = [_name(p[1:]) for p, x in jax.tree.leaves_with_path(args[:1]) if is_input(x)]
    values = graph_of(traced.jaxpr).values(opened(traced.jaxpr).invars)
    for path, value, (_, is_frozen) in zip(paths, values, params, strict=False):
        if is_frozen is False and _is_looked_up_narrow(value):
            warnings.warn(
                f"The model casts {path!r} back to 16 bits and then looks up rows in it, so their "
                "gradients are summed in 16 bits, where frequent rows lose most of theirs. Remove "
                "the cast. For an nnx.Embed, pass dtype=jnp.float32.",
                stacklevel=2,
            )

    def run(*xs: Any) -> list[Any]:
        own = (x if f is None else Stored(x, f) for x, (_, f) in zip(xs, params, strict=False))
        return run_widened(traced.jaxpr, [*own, *xs[len(params) :]])

    inputs = [*(x for x, _ in params), *traced.inputs[len(params) :]]
    return Traced(jax.make_jaxpr(run)(*inputs), inputs, traced.rebuild)


def _is_looked_up_narrow(table: Value) -> bool:
    casts = (user.outputs[0] for user in table.users if user.op == Op.CONVERT)
    return any(u.op == Op.GATHER and x.aval.dtype.itemsize < 4 for x in casts for u in x.users)


def with_wide_params(args: Sequence[Any], widen: Callable[[Any], Any] = widen) -> tuple[Any, ...]:
    """The arguments with the first one's narrow arrays widened, but for quantized ones."""
    params = jax.tree.map(
        lambda x: widen(x) if is_narrow(x) else x,
        tuple(args[:1]),
        is_leaf=is_quantized,
    )
    return (*params, *args[1:])


def _contents(item: Any) -> tuple[list[int], Any] | None:
    try:
        return [*map(id, jax.tree.leaves(item))], structure(item)
    except ValueError:  # An Equinox state refuses to be read once it has given rise to a new one.
        return None


def input_paths(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], traced: Traced
) -> list[str | None]:
    """A name for each constant of a traced call, then for each input.

    It is the leaf's path within its argument, or the argument's name if that is a bare array. A
    constant has one if it is a leaf of `fn` itself, as in an Equinox model.
    """
    owners = [getattr(fn, "__self__", fn)]
    if isinstance(fn, functools.partial):
        owners = [*fn.args, *fn.keywords.values()]
    own = {id(x): _name(p) for owner in owners for p, x in jax.tree.leaves_with_path(owner)}
    paths: list[Any] = [ModelPath(own.get(id(const), "")) or None for const in traced.jaxpr.consts]
    arguments = [*zip(_positional_names(fn, len(args)), args, strict=True), *sorted(kwargs.items())]
    for index, (name, value) in enumerate(arguments):
        leaves = ((p, x) for p, x in jax.tree.leaves_with_path(value) if is_input(x))
        paths += [(str if index else _weight_path(x))(_name(p)) or name for p, x in leaves]
    return paths


def _weight_path(x: Any) -> type[ModelPath]:
    is_byte = jnp.issubdtype(x.dtype, jnp.number) and x.dtype.itemsize == 1
    return QuantizedPath if is_byte else ModelPath


def _name(path: Sequence[Any]) -> str:
    boxed = path and path[-1] == jax.tree_util.GetAttrKey("value")  # Flax's boxes add this level.
    return path_name(path[:-1] if boxed else path)


def _positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"arg{i}" for i in range(count)]
