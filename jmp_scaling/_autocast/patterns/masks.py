"""Reading what is done to attention's scores before the softmax: scales, masks and biases.

    scores = jnp.where(causal & padding, (q @ k.mT) * scale + bias, -1e9)

has three terms: the masks `causal` and `padding`, and `bias`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._graph import indexing
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import varying_axes
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._ops.attention_spec import MASKED

LAYOUT = (Op.TRANSPOSE, Op.RESHAPE, Op.SQUEEZE, Op.BROADCAST, Op.CONVERT, *traits.PLACEMENTS)


class Term(NamedTuple):
    """A mask or a bias: one operand of a node.

    Attributes:
        node: The node that reads it.
        operand: Its index among that node's operands.
        places: Where each axis of the scores lies in it, unless it is broadcast along that axis.
        visible: For a mask, whether it leaves a score alone where it is nonzero, or where it is
            zero. None for a bias.
        amount: The score that a mask puts in, or the factor on a bias, as the softmax sees them.
        is_added: Whether it is added to the scores. Otherwise it is a mask that replaces them.
        path: The nodes between it and the scores.
    """

    node: Node
    operand: int
    places: Mapping[SubAxis, SubAxis]
    visible: bool | None
    amount: float
    is_added: bool
    path: tuple[Node, ...] = ()

    @property
    def value(self) -> Value:
        return self.node.inputs[self.operand]

    def varying(self, constants: Constants) -> dict[SubAxis, SubAxis]:
        """Those of its `places` along which its values may differ."""
        axes = varying_axes(self.value, constants.aliases)
        return {axis: cut for axis, cut in self.places.items() if cut.axis in axes}

    def from_operand(self, maker: Node, operand: int) -> "Term | None":
        """The term moved to an operand of its maker. None if the axes cannot be followed there."""
        found = {axis: indexing.backward(maker.eqn, cut) for axis, cut in self.places.items()}
        if None in found.values():
            return None
        places = {axis: cut for axis, each in found.items() if each and (cut := each[operand])}
        return self._replace(node=maker, operand=operand, places=places, path=(*self.path, maker))


class ScoreMods(NamedTuple):
    """The last things done to the scores, as far back as they are scales, masks and biases.

    Attributes:
        terms: Last first.
        scale: The product of the scales.
        stop: The node before them that is something else, or None if they start at the dot.
        is_clamped: Whether a `maximum` raises the lowest masks to some floor.
    """

    terms: list[Term]
    scale: float
    stop: Node | None
    is_clamped: bool


def treatment(attention: Attention, value: Value, constants: Constants) -> ScoreMods:
    terms, scale, is_clamped = [], 1.0, False
    while (node := value.maker) and node is not attention.first:
        own = [i for i, x in enumerate(node.inputs) if x in attention.dependents]
        if len(own) != 1 or not jnp.issubdtype(value.aval.dtype, jnp.floating):
            break
        others = [x for i, x in enumerate(node.inputs) if i != own[0]]
        number = constants.number(others[-1]) if others and node.op != Op.ADD else None
        if node.op in (Op.MULTIPLY, Op.DIVIDE) and number and 0 < number < math.inf:
            if node.op == Op.DIVIDE and own != [0]:
                break
            scale *= number if node.op == Op.MULTIPLY else 1 / number
        elif node.op == Op.ADD or (node.op == Op.SUBTRACT and own == [0]):
            sign = 1 if node.op == Op.ADD else -1
            terms.append(_term(attention, node, 1 - own[0], None, sign * scale))
        elif node.op == Op.SELECT and len(others) == 2 and own != [0] and number is not None:
            if not number * scale <= MASKED or others[0].aval.dtype != bool:
                break
            terms.append(_term(attention, node, 0, own == [2], number * scale))
        elif node.op == Op.MAXIMUM and number is not None and number * scale <= MASKED:
            is_clamped = True
        elif node.op not in LAYOUT or node.inputs[0].size != value.size:
            break
        value = node.inputs[own[0]]
    return ScoreMods(terms, scale, None if node is attention.first else node, is_clamped)


def _term(
    attention: Attention, node: Node, operand: int, visible: bool | None, amount: float
) -> Term:
    result = node.outputs[0]
    found = {axis: at[result] for axis, at in attention.cuts.items() if result in at}
    places = {
        axis: place
        for axis, cut in found.items()
        if (place := (indexing.backward(node.eqn, cut) or [None] * 3)[operand])
    }
    return Term(node, operand, places, visible, amount, is_added=visible is None)


class Splitter(NamedTuple):
    """Takes terms apart, so that a causal mask is found beside padding, however they were combined.

    Attributes:
        attention: The attention whose terms they are.
        constants: What is known of the jaxpr's inputs.
        leaves_jaxpr: Whether to follow a term into the jaxprs around this one.
    """

    attention: Attention
    constants: Constants
    leaves_jaxpr: bool = False

    def parts(self, terms: list[Term]) -> list[Term]:
        """Terms that together do the same, without those that do nothing."""
        return [part for term in terms for part in self._parts(term)]

    def _parts(self, term: Term) -> Iterator[Term]:
        number = self.constants.number(term.value)
        if number is not None and (number != 0) == bool(term.visible):
            return
        pieces = None
        if (node := self._maker(term.value)) and not self.constants.is_fixed(term.value):
            pieces = (self._of_bias if term.visible is None else self._of_mask)(term, node)
        if pieces is None or None in pieces:
            yield term
        else:
            yield from self.parts([piece for piece in pieces if piece])

    def _maker(self, value: Value) -> Node | None:
        return (self.constants.resolved(value) if self.leaves_jaxpr else value).maker

    def _of_mask(self, term: Term, node: Node) -> list[Term | None] | None:
        if not term.places.keys() >= {self.attention.rows, self.attention.keys}:
            return None  # It is small already.
        joining = (Op.AND, Op.MINIMUM) if term.visible else (Op.OR, Op.MAXIMUM)
        is_product = node.op == Op.MULTIPLY and term.visible  # As Flax joins masks.
        if is_product or (node.op in joining and self._is_binary(node.outputs[0])):
            return [term.from_operand(node, 0), term.from_operand(node, 1)]
        if node.op == Op.SELECT and len(node.inputs) == 3 and node.inputs[0].aval.dtype == bool:
            for i in (1, 2):  # As in `jnp.tril(mask)`, one branch may hide every key.
                number = self.constants.number(node.inputs[i])
                if number is not None and (number != 0) != term.visible:
                    condition = term._replace(visible=i == 1).from_operand(node, 0)
                    return [condition, term.from_operand(node, 3 - i)]
        is_test = node.op in (Op.EQUAL, Op.NOT_EQUAL) and self.constants.number(node.inputs[1]) == 0
        if is_test or (node.op in LAYOUT and _keeps_zeros(node)):
            visible = term.visible != (node.op == Op.EQUAL)
            return [term._replace(visible=visible).from_operand(node, 0)]
        found = self._as_function_of_booleans(term)
        if found is None or bool(found[1]) == bool(found[2]):
            return None
        return [found[0]._replace(visible=bool(found[2]) == term.visible)]

    def _of_bias(self, term: Term, node: Node) -> list[Term | None] | None:
        if not jnp.issubdtype(term.value.aval.dtype, jnp.floating):
            return None
        if found := self._as_function_of_booleans(term):
            booleans, if_false, if_true = found
            masked, kept = sorted([if_false * term.amount, if_true * term.amount])
            if masked <= MASKED and kept == 0:
                return [booleans._replace(visible=if_true == 0, amount=masked)]
        numbers = [self.constants.number(x) for x in node.inputs]
        if node.op in (Op.ADD, Op.SUBTRACT):
            amounts = term.amount, term.amount if node.op == Op.ADD else -term.amount
            return [
                term._replace(amount=amount).from_operand(node, i)
                for i, amount in enumerate(amounts)
            ]
        if node.op == Op.SELECT and len(numbers) == 3 and node.inputs[0].aval.dtype == bool:
            for i in (1, 2):
                if (number := numbers[i]) is not None and number * term.amount <= MASKED:
                    mask = term._replace(visible=i == 1, amount=number * term.amount)
                    return [mask.from_operand(node, 0), term.from_operand(node, 3 - i)]
        if node.op in LAYOUT and _keeps_zeros(node):
            return [term.from_operand(node, 0)]
        return None

    def _is_binary(self, value: Value, depth: int = 8) -> bool:
        """Whether it is known to hold only zeros and ones."""
        if value.aval.dtype == bool or self.constants.number(value) in (0, 1):
            return True
        if not depth or (node := self.constants.resolved(value).maker) is None:
            return False
        if node.op == Op.SUBTRACT:
            is_negation = self.constants.number(node.inputs[0]) == 1
            return is_negation and self._is_binary(node.inputs[1], depth - 1)
        closed = *LAYOUT, Op.MULTIPLY, Op.MINIMUM, Op.MAXIMUM, Op.AND, Op.OR, Op.SELECT
        return node.op in closed and all(self._is_binary(x, depth - 1) for x in node.inputs)

    def _as_function_of_booleans(self, term: Term) -> tuple[Term, float, float] | None:
        """For `(1 - mask) * -1e9`, say: the term moved to `mask`, and its two values."""
        steps: list[Term] = []
        while not steps or not self._is_binary(term.value):
            node = self._maker(term.value)
            if node is None or not (node.op in traits.ELEMENTWISE or node.op in LAYOUT):
                return None
            unknown = [i for i, x in enumerate(node.inputs) if self.constants.number(x) is None]
            if len(unknown) != 1 or (moved := term.from_operand(node, unknown[0])) is None:
                return None
            steps.append(term := moved)
        if_false, if_true = self.constants.compute(lambda: self._of_both_booleans(steps))
        return term, float(if_false), float(if_true)

    def _of_both_booleans(self, steps: list[Term]) -> Array:
        x = jnp.array([0, 1], steps[-1].value.aval.dtype)
        for node, operand, *_ in reversed(steps):
            if node.op == Op.CONVERT or node.op not in LAYOUT:
                args = [
                    x if i == operand else jnp.array([self.constants.number(y)] * 2, y.aval.dtype)
                    for i, y in enumerate(node.inputs)
                ]
                (x,) = calls.bind(indexing.unsharded(node.eqn), args)
        return x


def _keeps_zeros(layout: Node) -> bool:
    """Whether it turns no nonzero value into zero, as a cast of 0.5 to an integer would."""
    before, after = (x.aval.dtype for x in (layout.inputs[0], layout.outputs[0]))
    is_widening = jnp.issubdtype(after, jnp.floating) and after.itemsize >= before.itemsize
    return before == after or np.bool_ in (before, after) or is_widening
