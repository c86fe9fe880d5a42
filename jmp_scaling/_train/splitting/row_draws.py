"""Finds where a loss draws random numbers for each row, from a key that all slices would share.

Each slice would then repeat the same dropout mask. That happens with a key that is made inside the
function, as in `fold_in(key(0), step)`, and on devices with any replicated key.
"""

from collections.abc import Sequence

from jmp_scaling._base.axes import Axes
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call
from jmp_scaling._jax import traits
from jmp_scaling._train.splitting.taps import can_tap, find_needed
from jmp_scaling._train.splitting.two_sizes import JoinsRows, TwoSizes


def shared_draws(traces: TwoSizes, is_fresh: Sequence[bool] | None, axes: Axes) -> list[Call]:
    """Returns such nodes of the slice's trace.

    Args:
        traces: The loss function.
        is_fresh: For each input, whether it may give each slice a new key. None with one slice.
        axes: The mesh axes along which devices have other rows.
    """
    whole, part, found = traces.whole, traces.part, []
    draws = [
        (call, twin)
        for call, twin in traces.in_part.items()
        if call.node.op in traits.RANDOM_DRAWS
        and call.node.outputs[0].shape != twin.node.outputs[0].shape
        if call.node.inputs[0].shape == twin.node.inputs[0].shape
    ]
    if not draws:
        return []
    needed = find_needed(whole, [True])
    fresh = dataflow.reached(part, is_fresh or ())
    for call, twin in draws:
        key = twin.node.inputs[0]
        is_new = is_fresh is None or fresh.of(twin.frame, [key])[0]
        is_shared = not is_new or not key.aval.manual_axis_type.varying.issuperset(axes)
        if is_shared and needed.of(call.frame, call.node.outputs)[0]:
            if not can_tap(twin):
                where = "a branch, a while loop or a custom derivative rule"
                raise JoinsRows(call, f"would draw the same numbers for each part, in {where}")
            found.append(twin)
    return found
