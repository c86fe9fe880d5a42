"""Which values of a forward pass the gradient needs exactly, and which it can take in 8 bits.

Rounding to 8 bits adds an error that is small beside a value's neighbours, but not beside the value
itself. Sums, products and smooth bounded functions keep such an error small. Every operation that
is not known to do so, such as a division or a logarithm, needs its operands exactly.
"""

import enum
import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jmp_scaling._graph import dataflow, remat
from jmp_scaling._graph.dataflow import Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import calls, matmuls, sources, traits
from jmp_scaling._jax.markers import AUTOCAST_SCOPE, RECOMPUTED_CAST, UNROUNDED, label_of
from jmp_scaling._jax.names import RELU_FUNCTION, Op
from jmp_scaling._jax.types import Atom, Eqn
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.memory.linearization import Linearization, is_matmul
from jmp_scaling._roles.provenance import Kind, Provenance, find_provenance

_TOLERANT = (
    traits.REARRANGEMENTS
    | {RECOMPUTED_CAST, remat.BARRIER, Op.CHECKPOINT_NAME}
    | frozenset(
        """
        abs add add_any broadcast_in_dim clamp concatenate convert_element_type erf erfc gather
        is_finite logistic mark max min mul neg one_minus_square optimization_barrier pad psum
        psum_invariant reduce_precision select_n square stack sub tanh tile
        """.split()
    )
)


class Origin(NamedTuple):
    """Where a value comes from.

    Attributes:
        provenance: Tells weights from activations.
        has_even_range: False for statistics, finished gradients and the results of an exponential,
            such as probabilities. Their small elements matter as much as their large ones.
    """

    provenance: Provenance = Provenance()
    has_even_range: bool = True

    def join(self, other: "Origin") -> "Origin":
        even = self.has_even_range or other.has_even_range
        return Origin(self.provenance.join(other.provenance), even)

    @property
    def is_weight(self) -> bool:
        """Whether it is a copy of inputs and constants, or a function of parameters alone."""
        source = self.provenance
        return source.kind == Kind.COPY or bool(source.parameters and not source.others)


class Origins:
    """The origin of every value in a frame, from those of its last inputs."""

    def __init__(self, frame: Frame, inputs: Sequence[Origin]) -> None:
        self._provenance = find_provenance(frame, [x.provenance for x in inputs])
        flow = Flow(False, _has_even_range)
        self._even = dataflow.forward(flow, frame, [x.has_even_range for x in inputs])

    def of(self, frame: Frame, values: Sequence[Value]) -> list[Origin]:
        return list(map(Origin, self._provenance.of(frame, values), self._even.of(frame, values)))


def _has_even_range(_: Frame, node: Node, operands: list[bool]) -> list[bool]:
    if matmuls.may_hold_matmul(node.eqn):
        return [True] * len(node.outputs)
    if node.op in traits.REDUCTIONS | traits.EXPONENTIALS or label_of(node.eqn) == UNROUNDED:
        return [False] * len(node.outputs)
    pairs = zip(node.inputs, operands, strict=True)
    even = any(flag and x.is_float and not _is_repeated(x, node) for x, flag in pairs)
    return [even] * len(node.outputs)


class Need(enum.Flag):
    """What the backward pass needs of a value."""

    NONE = 0
    EXACT = enum.auto()
    EXPONENT = enum.auto()  # Exact, and so are the operands of a matmul that recomputes it.
    CHOICE = enum.auto()  # It decides a comparison or an order, through any number of matmuls.
    OWN_CHANNELS = enum.auto()  # Each channel is rescaled, as in BatchNorm, so blocks go down rows.


def find_needs(
    whole: Linearization, frame: Frame, origins: Origins, recomputable: Collection[Atom]
) -> Facts[Need]:
    """Finds what the backward pass needs of each value, if it recomputes all that it can.

    Args:
        whole: The function and its derivative. The user's checkpoints are among its linear calls.
        frame: The frame of its jaxpr.
        origins: Those of the frame's values.
        recomputable: The variables that the backward pass could recompute.
    """
    tangents = dataflow.reached(frame, [v in whole.tangents for v in opened(whole.jaxpr).invars])
    in_backward = {
        index
        for index, eqn in enumerate(frame.graph.eqns)
        if whole.is_linear(eqn) or any(v in recomputable for v in eqn.outvars)
    }

    def transfer(inner: Frame, node: Node, of_results: list[Need]) -> list[Need]:
        if inner is frame and node.index not in in_backward:
            return [Need.NONE] * len(node.inputs)
        need = functools.reduce(operator.or_, of_results, Need.NONE)
        needs = _of_operands(node, need, origins.of(inner, node.inputs))
        pairs = zip(needs, tangents.of(inner, node.inputs), strict=True)
        return [Need.NONE if is_tangent else need for need, is_tangent in pairs]

    frame.bodies = {
        node: bodies
        for node, bodies in frame.bodies.items()
        if node.index in in_backward and not is_in_inner_autocast(node.eqn)
    }
    return dataflow.backward(Flow(Need.NONE, transfer), frame)


def is_in_inner_autocast(eqn: Eqn) -> bool:
    """Whether an inner `autocast` has already decided what an equation keeps."""
    return AUTOCAST_SCOPE in sources.scope_names(eqn)


def _of_operands(node: Node, need: Need, origins: Sequence[Origin]) -> list[Need]:
    """Returns what is needed of an operation's operands, given what is needed of its results."""
    choice, count = need & Need.CHOICE, len(node.inputs)
    if is_in_inner_autocast(node.eqn):
        return [need | Need.EXACT] * count
    if is_matmul(node.eqn):
        need = choice | (Need.EXACT if Need.EXPONENT in need else Need.NONE)
        # A product of two inputs may be a weight, as LoRA's is.
        return [need if x.provenance.kind == Kind.ACTIVATION else Need.EXACT for x in origins]
    if node.op in traits.COMPARISONS or node.op in traits.ORDERINGS:
        return [Need.CHOICE] * count
    if node.op in (Op.REDUCE_SUM, Op.REDUCE_MAX):  # A statistic is as accurate as the large values.
        return [Need.NONE]
    if node.op in traits.EXPONENTIALS and not _is_gaussian(node):
        return [choice | Need.EXPONENT]
    if node.op == Op.CONVERT and (cast := node.outputs[0]).is_float:
        if cast.aval.dtype.itemsize == 1:  # FP8 rounds more than int8 does.
            return [choice]
    if node.op in (Op.MULTIPLY, Op.DIVIDE):
        for x, origin in zip(node.inputs, origins, strict=True):
            is_by_channel = _is_repeated(x, node) and x.shape[-1:] not in ((), (1,))
            if is_by_channel and origin.provenance.kind == Kind.ACTIVATION:
                need |= Need.OWN_CHANNELS
    return [
        need if _tolerates(node, i) and not _is_repeated(x, node) else need | Need.EXACT
        for i, x in enumerate(node.inputs)
    ]


def _tolerates(node: Node, operand: int) -> bool:
    if node.op == Op.SUBTRACT:  # A prediction and its target cancel, and their errors do not.
        return any(_is_repeated(x, node) for x in node.inputs)
    if node.op == Op.CONVERT:
        return node.outputs[0].is_float
    if powers := traits.operand_powers(node.eqn):
        return powers[operand] >= 1
    if node.op in _TOLERANT or _is_gaussian(node):
        return True
    inner = calls.inner_jaxprs(node.eqn)
    is_identity = len(inner) == 1 and not opened(inner[0]).eqns and len(node.inputs) == 1
    return is_identity or calls.plain_rule_name(node.eqn) in (RELU_FUNCTION, "relu6")


def _is_gaussian(node: Node) -> bool:
    """Whether a node is `exp(-x**2)`, which is smooth and bounded. The exact GELU's gradient is."""
    negation = node.inputs[0].made_by("neg") if node.op == Op.EXP else None
    square = negation.inputs[0].maker if negation else None
    return square is not None and traits.operand_powers(square.eqn) == (2,)


def _is_repeated(x: Value, node: Node) -> bool:
    """Whether a node broadcasts `x`, so that one rounding error would reach many elements."""
    can_broadcast = node.op in traits.ELEMENTWISE or node.op == Op.BROADCAST
    return can_broadcast and x.size < node.outputs[0].size
