"""Finding the matmuls that make up softmax attention, anywhere in a program.

    q, k, v = x @ wq, x @ wk, x @ wv     # Projections.
    weights = softmax(q @ k.T)           # Scores.
    y = weights @ v                      # Average.
    x + y @ wo                           # Projection.

The parts may be in different calls, or in different iterations of a loop. This only names them.
Whether a kernel can run an attention is decided in `_rewrites/attention`.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.residual_stream import residual_adds
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._roles.provenance import Provenance

_MOST_AXES = 3  # Of a point. No attention has so few features in a head.
_ATTENTION_KERNEL = re.compile("attention|attn|mha|mqa", re.IGNORECASE)
_KEEP_PROBABILITIES = traits.REARRANGEMENTS | traits.RESCALINGS | {Op.CONCATENATE, Op.PAD}


class AttentionMatmuls(NamedTuple):
    scores: set[Call]
    averages: set[Call]
    projections: set[Call]
    of_coordinates: set[Call]  # The products around a softmax that averages positions instead.


class _Sources(NamedTuple):
    """The matmuls and kernels that reach a value with no other matmul on the way.

    Attributes:
        every: All of them.
        after_exp: Those whose result went through an `exp`.
        probabilities: Those whose result went through an `exp`, and since then through nothing but
            scaling, masking and changes of layout.
        shifted: Those whose result had a function of itself subtracted, such as its maximum.
        divided: Those whose result was divided by a function of itself, such as its sum.
    """

    every: frozenset[Call] = frozenset()
    after_exp: frozenset[Call] = frozenset()
    probabilities: frozenset[Call] = frozenset()
    shifted: frozenset[Call] = frozenset()
    divided: frozenset[Call] = frozenset()

    def join(self, other: "_Sources") -> "_Sources":
        return _Sources(*map(frozenset.union, self, other)) if other.every else self


def find_attention(
    frame: Frame, weights: Mapping[Call, tuple[int, ...]], provenance: Facts[Provenance]
) -> AttentionMatmuls:
    """Finds the parts of every attention. `weights` has each matmul's weight operands."""
    facts = dataflow.forward(Flow(_Sources(), _transfer, _Sources.join), frame)

    def sources_of(call: Call) -> _Sources:
        return facts.joined(call.frame, call.node.inputs)

    primitives = list(frame.primitives())
    sums = (call for call in primitives if call.node.op == Op.REDUCE_SUM)
    normalised = {source for call in sums for source in sources_of(call).probabilities}

    def is_attention(first: Call, second: Call) -> bool:
        are_probabilities = first in sources_of(second).probabilities
        if not weights[first]:
            return are_probabilities or not weights[second]
        # The queries or the keys are an input. Then a softmax tells attention from an MLP with
        # `exp` in its activation, and the batch axes tell it from a soft mixture of experts.
        before, after = (matmuls.has_batch_axes(call.node.eqn) for call in (first, second))
        is_mixture = after and not before
        return are_probabilities and first in normalised and not is_mixture

    def is_bounded(first: Call, second: Call) -> bool:
        """Whether the weights are at most 1. Those of linear attention with an `exp` are not."""
        may_be_features = weights[first] and not weights[second]
        found = sources_of(second)
        return first in found.divided or (first in found.shifted and not may_be_features)

    def averages_coordinates(first: Call, second: Call) -> bool:
        """Whether the values are given points, or a grid. Their differences are what counts."""
        operands = facts.of(second.frame, second.node.inputs)
        position = int(first in operands[0].probabilities)
        (values,) = provenance.of(second.frame, [second.node.inputs[position]])
        sizes = matmuls.sizes(second.node.eqn)
        is_point = traits.rough_size([sizes.columns if position else sizes.rows]) <= _MOST_AXES
        is_softmax = first in sources_of(second).probabilities and first in normalised
        return is_softmax and (not values.ancestors or (is_point and not operands[position].every))

    dots = {call for call in weights if call.node.op == Op.DOT}
    # A kernel stands for both of an attention's products.
    scores, averages = set[Call](), {call for call in primitives if _is_attention_kernel(call.node)}
    bounded, of_coordinates = set[Call](), set[Call]()
    for second in dots:
        for first in sources_of(second).after_exp & dots:
            if averages_coordinates(first, second):
                of_coordinates |= {second} if len(weights[first]) == 1 else {first, second}
            elif is_attention(first, second):
                scores.add(first)
                averages.add(second)
                bounded |= {second} if is_bounded(first, second) else set()
    projections = {source for call in scores | averages for source in sources_of(call).every}
    for call in weights:
        sources = sources_of(call).every
        # Another kernel after the attention may itself be the output projection.
        if sources & averages and all(x in weights or x in averages for x in sources):
            projections.add(call)
    return AttentionMatmuls(scores, bounded, projections - scores - averages, of_coordinates)


def _transfer(frame: Frame, node: Node, operands: list[_Sources]) -> list[_Sources]:
    return [_sources_of_result(Call(frame, node), operands)] * len(node.outputs)


def _sources_of_result(call: Call, operands: list[_Sources]) -> _Sources:
    node = call.node
    if matmuls.is_matmul(node.eqn) or _is_attention_kernel(node):
        return _Sources(frozenset({call}))
    if node in residual_adds(call.frame.graph):  # The stream belongs to no one layer.
        return _Sources()
    joined = functools.reduce(_Sources.join, operands, _Sources())
    result = joined._replace(probabilities=frozenset())
    if matmuls.may_hold_matmul(node.eqn):  # It may be no more than a rotary embedding.
        return _Sources(joined.every | {call})
    if node.op in traits.EXPONENTIALS:
        return joined._replace(after_exp=joined.every, probabilities=joined.every)
    if node.op == Op.SUBTRACT:
        return result._replace(shifted=joined.shifted | operands[0].every & operands[1].every)
    if node.op == Op.DIVIDE:
        divided = joined.divided | operands[0].after_exp & operands[1].after_exp
        return result._replace(probabilities=operands[0].probabilities, divided=divided)
    if node.op == Op.MULTIPLY:  # By `1 / sum`, or by `exp(-logsumexp)`.
        result = result._replace(
            divided=joined.divided | operands[0].after_exp & operands[1].after_exp
        )
    if not joined.probabilities or node.op not in _KEEP_PROBABILITIES:
        return result
    main = [operands[i] for i in traits.main_operands(node.eqn) or []]
    if any(x.every and not x.probabilities for x in main):  # They gate another activation.
        return result
    return result._replace(probabilities=frozenset().union(*(x.probabilities for x in main)))


def _is_attention_kernel(node: Node) -> bool:
    is_kernel = matmuls.may_hold_matmul(node.eqn) and not matmuls.is_matmul(node.eqn)
    return is_kernel and _ATTENTION_KERNEL.search(matmuls.kernel_name(node.eqn)) is not None
