"""Finding the matmuls that make up softmax attention, anywhere in a program.

    q, k, v = x @ wq, x @ wk, x @ wv     # Projections.
    weights = softmax(q @ k.T)           # Scores.
    y = weights @ v                      # Average.
    x + y @ wo                           # Projection.

The parts may be in different calls, or in different iterations of a loop. This only names them.
Whether a kernel can run an attention is decided in `_autocast/patterns`.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._roles.residual_stream import residual_adds

_ATTENTION_KERNEL = re.compile("attention|attn|mha|mqa", re.IGNORECASE)
_KEEP_PROBABILITIES = traits.REARRANGEMENTS | traits.RESCALINGS | {Op.CONCATENATE, Op.PAD}


class AttentionMatmuls(NamedTuple):
    scores: set[Call]
    averages: set[Call]  # Attention kernels are among them.
    projections: set[Call]


class _Sources(NamedTuple):
    """The matmuls and kernels that reach a value with no other matmul on the way.

    Attributes:
        every: All of them.
        after_exp: Those whose result went through an `exp`.
        probabilities: Those whose result went through an `exp`, and since then through nothing but
            scaling, masking and changes of layout.
    """

    every: frozenset[Call] = frozenset()
    after_exp: frozenset[Call] = frozenset()
    probabilities: frozenset[Call] = frozenset()

    def join(self, other: "_Sources") -> "_Sources":
        return _Sources(*map(frozenset.union, self, other)) if other.every else self


def find_attention(frame: Frame, weights: Mapping[Call, tuple[int, ...]]) -> AttentionMatmuls:
    """Finds the parts of every attention. `weights` has each matmul's weight operands."""
    facts = dataflow.forward(Flow(_Sources(), _Sources.join, _transfer), frame)

    def sources_of(call: Call) -> _Sources:
        return functools.reduce(_Sources.join, facts.of(call.frame, call.node.inputs), _Sources())

    primitives = list(frame.primitives())
    sums = (call for call in primitives if call.node.op == Op.REDUCE_SUM)
    normalised = {source for call in sums for source in sources_of(call).probabilities}

    def is_attention(first: Call, second: Call) -> bool:
        are_probabilities = first in sources_of(second).probabilities
        if not weights[first]:
            return are_probabilities or not weights[second]
        # The queries or the keys are an input. Then a softmax tells attention from an MLP with
        # `exp` in its activation, and the batch axes tell it from a soft mixture of experts.
        is_mixture = matmuls.has_batch_axes(second.node.eqn) > matmuls.has_batch_axes(
            first.node.eqn
        )
        return are_probabilities and first in normalised and not is_mixture

    dots = {call for call in weights if call.node.op == Op.DOT}
    scores, averages = set[Call](), {call for call in primitives if _is_attention_kernel(call.node)}
    for second in dots:
        for first in sources_of(second).after_exp & dots:
            if is_attention(first, second):
                scores.add(first)
                averages.add(second)
    projections = {source for call in scores | averages for source in sources_of(call).every}
    for call in weights:
        sources = sources_of(call).every
        # Another kernel after the attention may itself be the output projection.
        if sources & averages and all(x in weights or x in averages for x in sources):
            projections.add(call)
    return AttentionMatmuls(scores, averages, projections - scores - averages)


def _transfer(frame: Frame, node: Node, operands: list[_Sources]) -> list[_Sources]:
    return [_sources_of_result(Call(frame, node), operands)] * len(node.outputs)


def _sources_of_result(call: Call, operands: list[_Sources]) -> _Sources:
    node = call.node
    if matmuls.is_matmul(node.eqn) or _is_attention_kernel(node):
        return _Sources(frozenset({call}))
    if node in residual_adds(call.frame.graph):  # The stream belongs to no one layer.
        return _Sources()
    every, after_exp, _ = functools.reduce(_Sources.join, operands, _Sources())
    if matmuls.may_hold_matmul(node.eqn):  # It may be no more than a rotary embedding.
        return _Sources(every | {call})
    if node.op in traits.EXPONENTIALS:
        return _Sources(every, every, every)
    if not after_exp or node.op not in _KEEP_PROBABILITIES:
        return _Sources(every, after_exp)
    positions = [0] if node.op == Op.DIVIDE else traits.main_operands(node.eqn) or []
    main = [operands[i] for i in positions]
    if any(x.every and not x.probabilities for x in main):  # They gate another activation.
        return _Sources(every, after_exp)
    return _Sources(every, after_exp, frozenset().union(*(x.probabilities for x in main)))


def _is_attention_kernel(node: Node) -> bool:
    is_kernel = matmuls.may_hold_matmul(node.eqn) and not matmuls.is_matmul(node.eqn)
    return is_kernel and _ATTENTION_KERNEL.search(matmuls.kernel_name(node.eqn)) is not None
