"""Finding the matmuls that carry a linear recurrence, in a loop or unrolled.

    h = h @ a + u

No nonlinearity damps the error of rounding `a` or `h` here, so it adds up from step to step. If the
state changes by 1% a step, bfloat16's rounding of 0.4% is a large part of that change. An ordinary
recurrent layer, `h = tanh(h @ a + u)`, is not such a recurrence.
"""

import collections
import functools
import operator
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op

MOST_HARMLESS_STEPS = 4  # So few roundings cost no more than those of an ordinary layer.


class Recurrences(NamedTuple):
    """Matmuls whose results reach a matmul with the same weight through linear operations alone.

    Attributes:
        looped: Those that reach themselves, in a later iteration of a loop.
        unrolled: Those in a chain of more than `MOST_HARMLESS_STEPS` such matmuls.
    """

    looped: set[Call]
    unrolled: set[Call]


def find_recurrences(frame: Frame, weight_of: Mapping[Call, Hashable]) -> Recurrences:
    """Finds the recurrences. `weight_of` identifies the weight of each matmul that has one."""
    # A set of matmuls is an integer, with one bit for each.
    bit = {call: 1 << index for index, call in enumerate(weight_of)}
    same_weight = collections.defaultdict[Hashable, int](int)
    for call, weight in weight_of.items():
        same_weight[weight] |= bit[call]

    def upstream_of(frame: Frame, node: Node, operands: list[int]) -> list[int]:
        """Transfers the matmuls that share a weight with any matmul that a value depends on."""
        own = same_weight[weight_of[call]] if (call := Call(frame, node)) in bit else 0
        return [_union(operands) | own] * len(node.outputs)

    upstream = dataflow.forward(Flow(0, upstream_of), frame)

    def linear_in(frame: Frame, node: Node, operands: list[int]) -> list[int]:
        """Transfers the matmuls whose results reach a value through linear operations alone."""
        is_additive = node.op in traits.ADDITIVE or node.op in traits.SELECTIONS
        found = _union(operands) if is_additive else 0
        if node.op in (Op.MULTIPLY, Op.DIVIDE) or matmuls.is_matmul(node.eqn):
            # A product is linear in one factor unless the other depends on the same state, as a
            # norm's scale or an LSTM's gate does.
            left, right = upstream.of(frame, node.inputs[:2])
            found = operands[0] & ~right | (0 if node.op == Op.DIVIDE else operands[1] & ~left)
        return [found | bit.get(Call(frame, node), 0)] * len(node.outputs)

    linear = dataflow.forward(Flow(0, linear_in), frame)
    looped, in_long_chains = set(), 0
    at_step = [0] * MOST_HARMLESS_STEPS  # The matmuls with at least this many before them.
    for call, weight in weight_of.items():
        before = _union(linear.of(call.frame, call.node.inputs)) & same_weight[weight]
        if before & bit[call]:
            looped.add(call)
        if before & at_step[-1]:
            in_long_chains |= before | bit[call]
        continues = [True, *(bool(before & earlier) for earlier in at_step[:-1])]
        at_step = [x | bit[call] * yes for x, yes in zip(at_step, continues, strict=True)]
    return Recurrences(looped, {call for call in bit if bit[call] & in_long_chains})


def _union(sets: list[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
