"""Splitting a step's arguments into micro-batches, which are called slices here.

Batch arrays are split by rows, random keys by `jax.random.split`, and other arguments are shared.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jmp_scaling._base.tree import PyTree, is_array, is_key, path_name
from jmp_scaling._graph.uses import is_read_as_data
from jmp_scaling._jax.trace import trace
from jmp_scaling._train.slices import stack_slices

Call: TypeAlias = tuple[tuple[PyTree, ...], dict[str, PyTree]]  # `(args, kwargs)`.


class Slices(NamedTuple):
    """Arrays with a leading axis of slices, and a function from one slice of each to a call."""

    arrays: list[jax.Array]
    rebuild: Callable[[Sequence[jax.Array]], Call]


def slice_call(
    call: Call, count: int, argnums: Sequence[int] | None, forward: Callable[..., PyTree]
) -> Slices:
    """Splits the arguments at `argnums`, or all arguments if that is None, into `count` slices.

    `forward(args, kwargs)` is the loss function. It is traced only to recognize raw random keys.
    """
    chosen = range(len(call[0])) if argnums is None else argnums
    if not set(chosen) <= set(range(len(call[0]))):
        raise ValueError(
            f"batch_argnums={argnums} does not fit the {len(call[0])} arguments after the state, "
            "which count from 0."
        )
    named, treedef = jax.tree.flatten_with_path(call)
    leaves = dict(enumerate(x for _, x in named))

    def rebuild(new: dict[int, jax.Array]) -> Call:
        return jax.tree.unflatten(treedef, (leaves | new).values())

    # A leaf's path starts with 0 for `args` or 1 for `kwargs`, and then has the argument's index.
    batch = {
        index: x
        for index, (path, x) in enumerate(named)
        if is_array(x) and x.ndim > 0
        if (path[1].idx in chosen if path[0].idx == 0 else argnums is None)
    }
    keys = {i: x for i, x in leaves.items() if is_key(x) and x.ndim == 0}
    raw_keys = {i: x for i, x in leaves.items() if _may_be_raw_key(x)}
    # A uint32[2] array may be a key or data. Only its use in the loss function tells which.
    if raw_keys:
        first = {i: x[: x.shape[0] // count or 1] for i, x in batch.items() if i not in raw_keys}
        traced = trace(lambda keys: forward(*rebuild(first | keys)), raw_keys)
        is_data = dict(zip(raw_keys, is_read_as_data(traced.jaxpr), strict=True))
        raw_keys = {i: x for i, x in raw_keys.items() if not is_data[i]}
    rows = {i: x for i, x in batch.items() if i not in raw_keys}
    sizes = {path_name(named[i][0][1:]): x.shape[0] for i, x in rows.items()}
    _check_sizes(sizes, count, has_raw_key=len(rows) < len(batch))
    sliced = {i: stack_slices(x, count) for i, x in rows.items()}
    for i, key in (keys | raw_keys).items():
        sliced[i] = jax.random.split(key, count) if count > 1 else key[None]
    return Slices(list(sliced.values()), lambda xs: rebuild(dict(zip(sliced, xs, strict=True))))


def _check_sizes(sizes: dict[str, int], count: int, has_raw_key: bool) -> None:
    if not sizes:
        raise ValueError("microbatches needs a batch to slice. Pass one to step after the state.")
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The arrays to slice differ in their first dimension: {sizes}. Put the batch "
            "first in each, or name the arguments that hold the batch with batch_argnums."
        )
    size = next(iter(sizes.values()))
    if size % count or size == 0:
        raise ValueError(
            f"microbatches={count} does not divide the batch of {size}. Use a divisor of "
            "it, or pad the batch and mask the padding in the loss."
        )
    if size == 2 and has_raw_key:
        raise ValueError(
            "A uint32 array of shape (2,) could be a random key or part of this batch of 2. "
            "Make keys with jax.random.key, and give data another dtype."
        )


def _may_be_raw_key(x: object) -> bool:
    return is_array(x) and (x.shape, x.dtype) == ((2,), jnp.uint32)
