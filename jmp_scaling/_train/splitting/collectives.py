"""Finds the mesh axes along which a loss function combines the devices' data by itself."""

from collections.abc import Hashable, Sequence

from jmp_scaling._base.axes import as_axes
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.axis_labels import ACROSS_DEVICES
from jmp_scaling._train.splitting.two_sizes import PLUMBING

_COLLECTIVES = ACROSS_DEVICES | {
    *("all_gather", "all_gather_invariant", "all_to_all", "ppermute", "ragged_all_to_all"),
    "reduce_scatter",
}
_LOSS, _LAYER = 1, 2  # What a value goes on to.


def axes_with_own_collectives(frame: Frame, is_batch: Sequence[bool]) -> set[Hashable]:
    """Returns the axes of the collectives between the batch and the first output.

    A gather of sharded parameters does not count, nor does the mean of a batch norm's statistics.
    """

    def transfer(_: Frame, node: Node, results: list[int]) -> list[int]:
        reach = max(results, default=0)
        return [_LAYER if reach and matmuls.is_matmul_like(node.eqn) else reach] * len(node.inputs)

    reach = dataflow.backward(Flow(0, transfer, max, through_conditions=True), frame, [_LOSS])
    from_batch, axes = dataflow.reached(frame, is_batch), set[Hashable]()
    for inner, node in frame.primitives():
        if node.op in _COLLECTIVES and any(from_batch.of(inner, node.inputs)):
            goal = max(reach.of(inner, node.outputs))
            if goal == _LOSS or (goal == _LAYER and not all(map(_is_statistic, node.inputs))):
                axes.update(as_axes(node.eqn.params.get("axes", node.eqn.params.get("axis_name"))))
    return axes


def _is_statistic(value: Value) -> bool:
    """Whether a value is a sum or a mean over the rows, with an element for each channel."""
    node = value.before(*PLUMBING, Op.DIVIDE, Op.CONVERT).made_by(Op.REDUCE_SUM)
    return bool(node and 0 in traits.reduced_axes(node.eqn)) or bool(value.made_by("psum"))
