"""Picks each row's label by comparison instead of a gather, in a block of logits.

    jnp.take_along_axis(logits, labels[..., None], -1)

Conditions: the logits are float32, and have at most 2**22 columns.

Gain: a masked sum fuses with the other sums over the row, and its gradient with the kernel that
reads it. A gather's gradient is a scatter into zeros, which XLA writes out whole.
"""

import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._base.axes import vary, varying
from jmp_scaling._graph import indexing
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._jax.types import Eqn
from jmp_scaling._rewrites.blocks.downstream import Downstream
from jmp_scaling._rewrites.interface import Context


def applies(context: Context, downstream: Downstream) -> bool:
    """Whether this rewrite is on, and one of the operations picks a label."""
    picks = (indexing.axis_of_one_pick(node.eqn) for node in downstream.nodes)
    return context.is_on("label_comparison") and any(axis is not None for axis in picks)


def pick_by_comparison(gather: Eqn, axis: int, x: Array, indices: Array) -> Array:
    """Returns the result of a gather that picks one element along `axis`."""
    # Gathering the columns' numbers treats an index that is out of range as the model does. The
    # half tells them from the gather's fill value.
    columns = vary(lax.broadcasted_iota(x.dtype, x.shape, axis) + 0.5, varying(x))
    (picked,) = indexing.bind_part(gather, [columns, indices], (), {})
    is_picked = columns == picked.reshape(SubAxis(axis).resized(x.shape, 1))
    found = jnp.where(is_picked, x, 0).sum(axis).reshape(picked.shape)
    if gather.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return indexing.with_bounds(gather, indices, found)
    return jnp.where(picked % 1 == 0.5, found, picked)
