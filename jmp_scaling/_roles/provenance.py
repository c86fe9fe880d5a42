"""Where each value comes from, and so which operand of a matmul is its weight.

This is the package's one definition of a weight. It does not depend on the order of a function's
arguments, on what the function closes over, or on the number of rows. In `tanh(x @ w1) @ w2`:

- `w2` is the second matmul's weight, because it is an input and the other operand is computed.
- The first matmul has two inputs, and the graph does not show which is the weight. Both are
  candidates, unless a train step has said which inputs are parameters.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Facts, Flow, Frame
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import matmuls, sources, traits
from jmp_scaling._jax.names import Op

_KEEP_A_GRADIENT = {Op.ADD, "add_any", *traits.REARRANGEMENTS, *traits.RESCALINGS}


class Input(NamedTuple):
    """An array that a function is given, or that it closes over.

    Attributes:
        number: Its index among the jaxpr's constants and inputs.
        path: Its name for rules, such as "layers/0/kernel". Empty if it has none.
        leaf_path: Its path in the argument, which rules match too. It differs for the arrays of a
            `Quantized`, as in "kernel/values", and in a list of weights, as "3" for "params/3".
        is_whole_argument: Whether it is an argument by itself, and so has that argument's name.
        is_parameter: Whether it is known to be a parameter. False may mean unknown.
        is_matrix: Whether it has two or more axes longer than 1.
        is_quantized: Whether it is stored in 8 bits or fewer.
        cancels: Whether it is a constant whose values look like a fixed operator's.
    """

    number: int
    path: str
    leaf_path: str
    is_whole_argument: bool
    is_parameter: bool
    is_matrix: bool
    is_quantized: bool
    cancels: bool = False


class Kind(enum.IntEnum):
    """How far a value is from the inputs. Where two paths meet, the greater kind holds."""

    COPY = 0  # A constant, or inputs that are rearranged, rescaled or combined element by element.
    PRODUCT = 1  # A dot of two copies, perhaps rearranged or rescaled, like LoRA's `a @ b`.
    ACTIVATION = 2


class Provenance(NamedTuple):
    """Where a value comes from.

    Attributes:
        kind: How it is computed.
        inputs: The inputs that it is a copy or a product of. Empty for an activation.
        parameters: The known parameters that it depends on in any way, as a bit for each number.
        others: The same for all other inputs.
        is_gradient: Whether it is a matmul of an inner `jax.grad`, perhaps rescaled or added to.
    """

    kind: Kind = Kind.COPY
    inputs: frozenset[Input] = frozenset()
    parameters: int = 0
    others: int = 0
    is_gradient: bool = False

    @classmethod
    def of_input(cls, source: Input) -> "Provenance":
        bit = 1 << source.number
        return cls(Kind.COPY, frozenset({source}), *((bit, 0) if source.is_parameter else (0, bit)))

    def join(self, other: "Provenance") -> "Provenance":
        kind = max(self.kind, other.kind)
        return Provenance(
            kind,
            frozenset() if kind == Kind.ACTIVATION else self.inputs | other.inputs,
            self.parameters | other.parameters,
            self.others | other.others,
            self.is_gradient or other.is_gradient,
        )

    @property
    def ancestors(self) -> int:
        """All the inputs that the value depends on, as a bit for each number."""
        return self.parameters | self.others

    @property
    def copy_of(self) -> list[Input]:
        """The inputs that the value is a copy of, in order."""
        return sorted(self.inputs) if self.kind == Kind.COPY else []


def find_provenance(frame: Frame, inputs: Sequence[Provenance]) -> Facts[Provenance]:
    """Finds the provenance of every value, from that of the jaxpr's constants and inputs."""
    return dataflow.forward(Flow(Provenance(), _transfer, Provenance.join), frame, inputs)


def weight_operands(node: Node, lhs: Provenance, rhs: Provenance) -> tuple[int, ...]:
    """Returns the operands of a matmul that may be its weight: one, both if in doubt, or none."""
    ranks = _rank_as_weight(lhs), _rank_as_weight(rhs)
    kinds = {lhs.kind, rhs.kind}
    if kinds == {Kind.COPY, Kind.PRODUCT} and max(ranks) == 1 and matmuls.has_batch_axes(node.eqn):
        return ()  # Linear attention on queries, keys and values that are all inputs.
    if ranks[0] != ranks[1]:
        return (ranks.index(max(ranks)),)
    if kinds == {Kind.PRODUCT, Kind.ACTIVATION} and not ranks[0]:
        # `h @ (a @ b)` may have a factorized weight, if nothing shows that `a` or `b` is data.
        product = min(lhs, rhs, key=lambda operand: operand.kind)
        is_data = product.parameters or lhs.ancestors & rhs.ancestors
        return () if is_data or matmuls.has_batch_axes(node.eqn) else (0, 1)
    is_gram_matrix = bool(lhs.inputs) and lhs.inputs == rhs.inputs
    if lhs.kind != Kind.COPY or is_gram_matrix:
        return ()
    return (0, 1) if node.op == Op.DOT else (1,)  # The other primitives take the kernel second.


def _rank_as_weight(value: Provenance) -> int:
    """Ranks, from high to low: a parameter, a function of parameters, an input, an activation."""
    if value.kind == Kind.COPY:
        return 3 if any(source.is_parameter for source in value.inputs) else 1
    return 2 if value.parameters and not value.others else 0


def _transfer(_: Frame, node: Node, operands: list[Provenance]) -> list[Provenance]:
    everything = functools.reduce(Provenance.join, operands, Provenance())
    kind, inputs = _result_of(node, operands)
    if node.op == Op.DOT:
        is_gradient = sources.is_transposed(node.eqn)
    else:
        is_gradient = everything.is_gradient and kind != Kind.COPY and node.op in _KEEP_A_GRADIENT
    result = everything._replace(kind=kind, inputs=inputs, is_gradient=is_gradient)
    return [result] * len(node.outputs)


def _result_of(node: Node, operands: list[Provenance]) -> tuple[Kind, frozenset[Input]]:
    activation = Kind.ACTIVATION, frozenset[Input]()
    if node.op == Op.DOT and operands[0].kind == operands[1].kind == Kind.COPY:
        sizes = matmuls.sizes(node.eqn)
        if 1 not in (sizes.rows, sizes.columns):  # Or one token and a bias would look like LoRA.
            return Kind.PRODUCT, operands[0].inputs | operands[1].inputs
    if node.op == Op.CUSTOM_VJP_TANGENT or matmuls.may_hold_matmul(node.eqn):
        return activation
    if node.op in (Op.ADD, Op.SUBTRACT):
        # A parameter is still a weight after a gradient step, as in MAML and SAM.
        for weight, step in (operands, operands[::-1]):
            if step.is_gradient and any(x.is_parameter and x.is_matrix for x in weight.copy_of):
                return Kind.COPY, weight.inputs
    if (positions := traits.main_operands(node.eqn)) is None:
        return activation
    main = [operands[i] for i in positions]
    joined = functools.reduce(Provenance.join, main, Provenance())
    if joined.kind != Kind.PRODUCT:
        # An activation may scale, mask or index a matrix. With a vector or an `iota` it makes a new
        # activation, even if it has so few rows that it is the smaller operand.
        is_matrix = all(sum(n != 1 for n in node.inputs[i].shape) > 1 for i in positions)
        is_copy = (is_matrix and joined.inputs) or all(x.kind == Kind.COPY for x in operands)
        return (joined.kind, joined.inputs) if is_copy else activation
    if node.op in (Op.ADD, Op.SUBTRACT) and len(main) == 2:
        # `w + a @ b` is still a weight. `x + x @ w` and `bias + x @ w` are not.
        base, update = sorted(main, key=lambda operand: operand.kind)
        reads_data = update.parameters and update.others
        is_matrix = any(x.is_matrix for x in base.copy_of)
        if is_matrix and base.inputs.isdisjoint(update.inputs) and not reads_data:
            return Kind.COPY, base.inputs
    is_linear = node.op in traits.REARRANGEMENTS or node.op in traits.RESCALINGS
    return (Kind.PRODUCT, joined.inputs) if is_linear and len(main) == 1 else activation
