"""An output layer and its loss, evaluated a block of rows at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jmp_scaling._autocast.patterns.blockwise import (
    Blockwise,
    Downstream,
    Rows,
    Unsupported,
    free_axes,
    has_static_shape,
)
from jmp_scaling._autocast.patterns.pattern import Context
from jmp_scaling._autocast.rewrites import Match, Rewrite
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.uses import Use
from jmp_scaling._jax.names import Op, op
from jmp_scaling._roles.matmul import Matmul

# For each device. Every block reads the weight and adds to its gradient, so few large ones are
# best.
_ROWS_IN_A_BLOCK = 1024
_LEAST_BLOCKS = 4
_NAME = "an output layer runs"


class Outcome(NamedTuple):
    site: Matmul
    placed: Match | None
    objection: str = ""


def is_output_layer(step: Rewrite) -> bool:
    return isinstance(step, Blockwise) and step.name == _NAME


def find(context: Context) -> Iterator[Match]:
    return (outcome.placed for outcome in outcomes(context) if outcome.placed)


def outcomes(context: Context) -> Iterator[Outcome]:
    """What becomes of each output layer."""
    if context.options.logits != "blockwise":
        return
    for index, site in context.sites.items():
        if op(site.eqn) == Op.DOT and Use.EXPONENTIAL in site.uses and Use.MATMUL not in site.uses:
            try:
                yield Outcome(site, _place(context, context.graph.nodes_at(index)[0], site))
            except Unsupported as why:
                yield Outcome(site, None, str(why))


def _place(context: Context, dot: Node, site: Matmul) -> Match:
    if not has_static_shape(dot):
        raise Unsupported("its shape is symbolic")
    result, objection = dot.outputs[0], Unsupported("it has one row")
    mesh = result.aval.sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))
    # The rows come from the operand that is no weight. Whichever that is, the other will not do.
    for side in (0, 1):
        axes, columns = (
            free_axes(dot, side),
            math.prod(result.shape[a] for a in free_axes(dot, 1 - side)),
        )
        reach = Downstream.of(context.graph, dot, columns)
        for cut in _cuts_to_try(reach, axes, devices):
            try:
                rows = Rows.of(reach, cut).rows
            except Unsupported as why:
                objection = why if side == 0 or str(objection) == "it has one row" else objection
                continue
            together = result.size // columns // cut.length(result.shape)
            size = min(
                max(_ROWS_IN_A_BLOCK * devices // together, 1), math.ceil(len(rows) / _LEAST_BLOCKS)
            )
            step = Blockwise(
                _NAME,
                dot.index,
                columns,
                cut,
                size,
                context.steps_of(reach.indices),
            )
            return step.placed(context.graph, reach)
    raise objection


def _cuts_to_try(reach: Downstream, axes: list[int], devices: int) -> Iterator[SubAxis]:
    """The last axis first, since it is the first that is usually split over devices."""
    shape = reach.first.outputs[0].shape
    for axis in reversed(axes):
        # If there is one axis, a block takes some rows from each device's part of it. It may also
        # be a batch and a length merged, which a reshape then takes apart.
        outers = [devices, 1] if len(axes) == 1 else [1]
        outers += [
            n.outputs[0].shape[0] for n in reach.nodes if n.op == Op.RESHAPE and n.outputs[0].shape
        ]
        yield from (
            SubAxis(axis, n)
            for n in dict.fromkeys(outers)
            if shape[axis] % n == 0 and shape[axis] > n
        )
