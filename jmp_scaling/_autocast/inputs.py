"""Describing the inputs of a traced call: their paths, which rules match, and their kinds."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import PyTree, path_name
from jmp_scaling._jax.trace import Traced, is_input
from jmp_scaling._roles.operators import cancels
from jmp_scaling._roles.provenance import Input


def describe_inputs(
    fn: Callable[..., object],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    traced: Traced,
    params_come_first: bool,
) -> list[Input]:
    """Describes each constant of a traced call, and then each input.

    An input's path starts within its argument. A bare array gets the argument's name. A constant
    has a path only if it is a leaf of `fn` itself, as in an Equinox model.
    """
    owners = [getattr(fn, "__self__", fn)]
    if isinstance(fn, functools.partial):
        owners = [*fn.args, *fn.keywords.values()]
    own = {id(x): (path, leaf) for owner in owners for x, path, leaf in _named_leaves(owner)}
    found = [(x, *own.get(id(x), ("", "")), "", False) for x in traced.jaxpr.consts]
    arguments = [*zip(positional_names(fn, len(args)), args, strict=True), *sorted(kwargs.items())]
    for index, (name, value) in enumerate(arguments):
        is_parameter = params_come_first and index == 0
        found += [(*leaf, name, is_parameter) for leaf in _named_leaves(value) if is_input(leaf[0])]
    return [
        Input(
            number,
            # A bare index, as in Keras's list of weights, would look like a matmul's number.
            f"{name or 'weights'}/{path}" if path.isdigit() else path or name,
            leaf_path or name,
            is_whole_argument=not path,
            is_parameter=is_parameter,
            is_matrix=sum(n != 1 for n in getattr(x, "shape", ())) > 1,
            is_quantized=_is_one_byte(x),
            cancels=number < len(traced.jaxpr.consts) and not path and cancels(x),
        )
        for number, (x, path, leaf_path, name, is_parameter) in enumerate(found)
    ]


def _named_leaves(tree: PyTree) -> Iterator[tuple[Array, str, str]]:
    """Yields each leaf, its weight's path and its own. The two differ inside a `Quantized`."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_quantized):
        for rest, leaf in jax.tree.leaves_with_path(node) if is_quantized(node) else [((), node)]:
            yield leaf, leaf_name(path), leaf_name((*path, *rest))


def leaf_name(path: KeyPath) -> str:
    """Returns a key path as `layers/0/kernel`, without the level that Flax's boxes add."""
    is_boxed = path and path[-1] == jax.tree_util.GetAttrKey("value")
    return path_name(path[:-1] if is_boxed else path)


def _is_one_byte(x: Array) -> bool:
    dtype = getattr(x, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.number) and dtype.itemsize == 1


def positional_names(fn: Callable[..., object], count: int) -> list[str]:
    """Returns the names of a function's first `count` arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"arg{i}" for i in range(count)]
