"""What each value is used for: backward analyses on the dataflow engine."""

import enum
import functools
import operator
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value, graph_of
from jmp_scaling._graph.residual_stream import residual_adds
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Jaxpr


class Use(enum.Flag):
    """What a value reaches, along any path that has no other matmul on it.

    A path counts only if it goes on to an output. So a value that is only printed has no use.
    """

    NONE = 0
    EXPONENTIAL = enum.auto()  # As in a softmax, where an absolute error becomes a relative one.
    ORDERING = enum.auto()  # A sort, `top_k` or `argmax`, where rounding creates ties.
    ROUTING = enum.auto()  # An ordering whose result goes on to a matmul, as in expert selection.
    PERIODIC = enum.auto()  # Such as `sin`, where only the low bits of a large value count.
    MATMUL = enum.auto()
    WEIGHT = enum.auto()  # The weight operand of a matmul.
    NO_WEIGHT = enum.auto()  # An operand of a matmul that has no weight.
    OUTPUT = enum.auto()
    RETURNED = enum.auto()  # An output, by way of nothing but biases, scales and changes of layout.
    RESIDUAL = enum.auto()  # An addition to a residual stream, by way of the same.


AS_OUTPUT = Use.OUTPUT | Use.RETURNED
_USE_BY_OP = (
    dict.fromkeys(traits.EXPONENTIALS, Use.EXPONENTIAL)
    | dict.fromkeys(traits.ORDERINGS, Use.ORDERING)
    | dict.fromkeys(traits.PERIODIC, Use.PERIODIC)
)
_KEEP_MAGNITUDE = (
    traits.REARRANGEMENTS
    | traits.RESCALINGS
    | {Op.ADD, Op.CHECKPOINT_NAME, "psum", "psum_invariant"}
)


def find_uses(
    frame: Frame, outputs: Sequence[Use], weights: Mapping[Call, tuple[int, ...]]
) -> Facts[Use]:
    """Finds the uses of every value.

    Args:
        frame: The program.
        outputs: The uses of its outputs.
        weights: For any of its matmuls, the operands that may be the weight.
    """

    def transfer(frame: Frame, node: Node, of_results: list[Use]) -> list[Use]:
        use = functools.reduce(operator.or_, of_results, Use.NONE)
        if not use:
            return [use] * len(node.inputs)
        if matmuls.is_matmul(node.eqn):
            weight = weights.get(Call(frame, node))
            if weight == ():
                return [Use.MATMUL | Use.NO_WEIGHT] * len(node.inputs)
            of_weight = Use.MATMUL | Use.WEIGHT
            return [of_weight if weight == (i,) else Use.MATMUL for i in range(len(node.inputs))]
        if node.op == "tanh":  # It may cap logits, and it bounds what it adds to a stream.
            use &= ~Use.RESIDUAL
        elif node.op not in _KEEP_MAGNITUDE:
            use &= ~(Use.RETURNED | Use.RESIDUAL)
        if node in residual_adds(frame.graph):
            use |= Use.RESIDUAL
        if node.op == Op.POWER:
            return [use, use | Use.EXPONENTIAL]
        if node.op in traits.ORDERINGS and Use.MATMUL in use:
            use |= Use.ROUTING
        use |= Use.MATMUL if matmuls.may_hold_matmul(node.eqn) else _USE_BY_OP.get(node.op, use)
        return [use] * len(node.inputs)

    return dataflow.backward(Flow(Use.NONE, transfer, predicate=Use.OUTPUT), frame, outputs)


def uses_of_inputs(jaxpr: Jaxpr) -> list[Use]:
    """Returns the uses of a jaxpr's inputs, if all its outputs are needed."""
    graph = graph_of(jaxpr)
    if Use not in graph.analyses:
        frame = Frame(jaxpr)
        uses = find_uses(frame, [Use.OUTPUT] * len(graph.outputs), {})
        graph.analyses[Use] = uses.of(frame, frame.inputs)
    return graph.analyses[Use]


def is_read_as_data(jaxpr: Jaxpr) -> list[bool]:
    """Returns, for each input, whether it is used and is never turned into a random key."""

    def is_integer(value: Value) -> bool:
        return jnp.issubdtype(value.aval.dtype, jnp.integer)

    def transfer(_: Frame, node: Node, become_keys: list[bool]) -> list[bool]:
        # A raw key's words stay integers until they become a key.
        results = zip(node.outputs, become_keys, strict=True)
        is_key = node.op in traits.MAKE_RANDOM_BITS or any(k and is_integer(x) for x, k in results)
        return [is_key] * len(node.inputs)

    frame = Frame(jaxpr)
    keys = dataflow.backward(Flow(False, transfer), frame).of(frame, frame.inputs)
    return [bool(x.users or x.is_output) and not k for x, k in zip(frame.inputs, keys, strict=True)]
