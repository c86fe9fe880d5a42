"""`microbatched`: runs a part of a model in slices, for a loss that needs the whole batch."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax

from jmp_scaling._base.checks import as_count, check_callable
from jmp_scaling._base.tree import PyTree, is_array, path_name, split
from jmp_scaling._jax.markers import keep_nothing
from jmp_scaling._train.splitting.batch import join_slices, slice_call


def microbatched(
    fn: Callable[..., PyTree], n: int, *, batch_argnums: int | Sequence[int] | None = None
) -> Callable[..., PyTree]:
    """Returns `fn`, run on `n` slices of the batch in turn and recomputed in the backward pass.

    Use it for a loss that compares rows, such as a contrastive, ranking or Dice loss. The loss
    around it sees the whole batch, while `fn` holds the activations of one slice. That costs one
    more forward pass.

    Args:
        fn: `fn(params, *batch)`. It must treat each row on its own, and each array that it returns
            must have a row for each row of the batch. A batch norm uses its slice's statistics.
        n: The number of slices, which must divide the batch.
        batch_argnums: Which arguments after `params`, counting from 0, are sliced. By default every
            array with at least one dimension is. Each slice gets its own split of any random key.

    Examples:
        >>> encode = js.microbatched(lambda w, x: jnp.tanh(x @ w), 4)
        >>> print(encode(jnp.ones((3, 2)), jnp.ones((8, 3))).shape)
        (8, 2)
    """
    check_callable(fn)
    count = as_count(n, "n", least=1)

    @functools.wraps(fn, updated=())
    def in_slices(params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def forward(args: PyTree, kwargs: PyTree) -> PyTree:
            return fn(params, *args, **kwargs)

        slices, rebuilds = slice_call((args, kwargs), count, batch_argnums, (), forward), []
        rows = slices.arrays[0].shape[1]

        def of_slice(arrays: list[jax.Array]) -> list[jax.Array]:
            result = forward(*slices.rebuild(arrays))
            _check_rows(result, rows)
            outputs, rebuild = split(result)
            rebuilds.append(rebuild)
            return outputs

        recomputed = jax.checkpoint(of_slice, prevent_cse=False, policy=keep_nothing)
        stacked = lax.map(recomputed, slices.arrays)
        return rebuilds[0](list(map(join_slices, stacked)))

    return in_slices


def _check_rows(result: PyTree, rows: int) -> None:
    for path, x in jax.tree.leaves_with_path(result):
        if is_array(x) and x.shape[:1] != (rows,):
            raise ValueError(
                f"microbatched needs a result for each row, but for a slice of {rows} rows the "
                f"function returns {path_name(path) or 'an array'} of shape {x.shape}. Return the "
                "values of the rows, and reduce them outside."
            )
