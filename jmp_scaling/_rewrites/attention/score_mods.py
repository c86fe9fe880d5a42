"""Parses the score modifications of an attention: the scales, masks and biases before its softmax.

    scores = jnp.where(causal & padding, (q @ k.mT) * scale + bias, -1e9)

Each mask or bias is a *term*. `ScoreMods.of` finds two here, `causal & padding` and `bias`.
`Splitter` then splits the first into `causal` and `padding`, each of which is cheap for a kernel.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._graph import indexing
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import varying_axes
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.names import Op
from jmp_scaling._rewrites.attention.attention_spec import MASKED
from jmp_scaling._rewrites.attention.recognition import Attention
from jmp_scaling._rewrites.blocks.downstream import MOST_DEPTH

AxisMap: TypeAlias = Mapping[SubAxis, SubAxis]  # From axes of the scores to those of another array.


class Term(NamedTuple):
    """A mask or a bias, identified as one operand of a node.

    Attributes:
        node: The node that reads the term.
        operand: The term's index among that node's operands.
        axis_map: Where each axis of the scores lies in the term. Axes that it lacks are left out.
        visible: True for a mask that is nonzero at the visible keys, False for a mask that is zero
            there, and None for a bias.
        amount: The score that a mask gives to hidden keys, or the factor on a bias. Either
            includes the scales that are applied later.
        is_added: Whether the term is added to the scores, and is not a mask that replaces them.
        path: The nodes that `Splitter` looked through to reach the term.
    """

    node: Node
    operand: int
    axis_map: AxisMap
    visible: bool | None
    amount: float
    is_added: bool
    path: tuple[Node, ...] = ()

    @property
    def value(self) -> Value:
        return self.node.inputs[self.operand]

    def varying(self, constants: Constants) -> dict[SubAxis, SubAxis]:
        """Returns the items of `axis_map` along which the term's elements may differ."""
        axes = varying_axes(self.value, constants.aliases)
        return {axis: sub for axis, sub in self.axis_map.items() if sub.axis in axes}

    def from_operand(self, maker: Node, operand: int) -> "Term | None":
        """Returns the term moved to an operand of `maker`, or None if its axes are lost there."""
        found = {axis: indexing.backward(maker.eqn, sub) for axis, sub in self.axis_map.items()}
        if None in found.values():
            return None
        axis_map = {axis: sub for axis, each in found.items() if each and (sub := each[operand])}
        return self._replace(
            node=maker, operand=operand, axis_map=axis_map, path=(*self.path, maker)
        )


class ScoreMods(NamedTuple):
    """The scales, masks and biases that come directly before an attention's softmax.

    Attributes:
        terms: The masks and biases, the last one applied first.
        scale: The product of the scales.
        stop: The node of another kind at which parsing stopped, or None if it reached the dot.
        is_clamped: Whether a `maximum` raises the masked scores to some floor.
        soft_cap: The scale after a `tanh`, if only scales lie between that and the dot.
    """

    terms: list[Term]
    scale: float
    stop: Node | None
    is_clamped: bool
    soft_cap: float | None = None

    @classmethod
    def of(cls, attention: Attention, constants: Constants) -> "ScoreMods":
        """Parses backwards from the softmax. Raises `Unsupported` if there is no plain softmax."""
        outer = cls._before(attention.softmax().scores, attention, constants)
        if not outer.stop or outer.stop.op != "tanh":
            return outer
        inner = cls._before(outer.stop.inputs[0], attention, constants)
        if inner.terms or inner.stop or inner.is_clamped:
            return outer
        return outer._replace(scale=inner.scale * outer.scale, stop=None, soft_cap=outer.scale)

    @classmethod
    def _before(cls, value: Value, attention: Attention, constants: Constants) -> "ScoreMods":
        terms, scale, is_clamped = [], 1.0, False
        while (node := value.maker) and node is not attention.first:
            from_scores = [i for i, x in enumerate(node.inputs) if x in attention.dependents]
            if len(from_scores) != 1 or not jnp.issubdtype(value.aval.dtype, jnp.floating):
                break
            (operand,) = from_scores
            others = [x for i, x in enumerate(node.inputs) if i != operand]
            number = constants.number(others[-1]) if others and node.op != Op.ADD else None
            if node.op in (Op.MULTIPLY, Op.DIVIDE) and number and 0 < number < math.inf:
                if node.op == Op.DIVIDE and operand != 0:
                    break
                scale *= number if node.op == Op.MULTIPLY else 1 / number
            elif node.op == Op.ADD or (node.op == Op.SUBTRACT and operand == 0):
                sign = 1 if node.op == Op.ADD else -1
                terms.append(_term(attention, node, 1 - operand, None, sign * scale))
            elif node.op == Op.SELECT and len(others) == 2 and operand != 0 and number is not None:
                if not number * scale <= MASKED or others[0].aval.dtype != bool:
                    break
                terms.append(_term(attention, node, 0, operand == 2, number * scale))
            elif node.op == Op.MAXIMUM and number is not None and number * scale <= MASKED:
                is_clamped = True
            elif node.op not in traits.LAYOUT_OR_CAST or node.inputs[0].size != value.size:
                break
            value = node.inputs[operand]
        return cls(terms, scale, None if node is attention.first else node, is_clamped)


def _term(
    attention: Attention, node: Node, operand: int, visible: bool | None, amount: float
) -> Term:
    """Returns the term for an operand of a node that modifies the scores."""
    result = node.outputs[0]
    axis_map = {
        axis: sub
        for axis, at in attention.axes.items()
        if result in at
        and (sub := (indexing.backward(node.eqn, at[result]) or [None] * 3)[operand])
    }
    return Term(node, operand, axis_map, visible, amount, is_added=visible is None)


class Splitter(NamedTuple):
    """Splits combined masks and biases, such as `causal & padding`, into separate terms.

    Attributes:
        attention: The attention that the terms belong to.
        constants: What is known about the jaxpr's inputs.
        follows_aliases: Whether to follow a term into the enclosing jaxprs.
    """

    attention: Attention
    constants: Constants
    follows_aliases: bool = False

    def split(self, terms: list[Term]) -> list[Term]:
        """Returns simpler terms with the same total effect, leaving out any that do nothing."""
        return [part for term in terms for part in self._split(term)]

    def _split(self, term: Term) -> Iterator[Term]:
        number = self.constants.number(term.value)
        if number is not None and (number != 0) == bool(term.visible):
            return
        pieces, node = None, self._maker(term.value)
        if node and len(term.path) < MOST_DEPTH and not self.constants.is_fixed(term.value):
            pieces = (self._split_bias if term.visible is None else self._split_mask)(term, node)
        if pieces is None or None in pieces:
            yield term
        else:
            yield from self.split([piece for piece in pieces if piece])

    def _maker(self, value: Value) -> Node | None:
        return (self.constants.resolved(value) if self.follows_aliases else value).maker

    def _split_mask(self, term: Term, node: Node) -> list[Term | None] | None:
        """Returns the pieces of a mask that `node` computes, or None if it does not split."""
        if not term.axis_map.keys() >= {self.attention.rows, self.attention.keys}:
            return None  # A mask that lacks either axis is already small.
        joining = (Op.AND, Op.MINIMUM) if term.visible else (Op.OR, Op.MAXIMUM)
        is_product = node.op == Op.MULTIPLY and term.visible  # Flax combines masks by multiplying.
        if is_product or (node.op in joining and self._is_binary(node.outputs[0])):
            return [term.from_operand(node, 0), term.from_operand(node, 1)]
        if node.op == Op.SELECT and len(node.inputs) == 3 and node.inputs[0].aval.dtype == bool:
            for i in (1, 2):  # As in `jnp.tril(mask)`, one branch may hide every key.
                number = self.constants.number(node.inputs[i])
                if number is not None and (number != 0) != term.visible:
                    condition = term._replace(visible=i == 1).from_operand(node, 0)
                    return [condition, term.from_operand(node, 3 - i)]
        is_test = node.op in (Op.EQUAL, Op.NOT_EQUAL) and self.constants.number(node.inputs[1]) == 0
        if is_test or (node.op in traits.LAYOUT_OR_CAST and _preserves_nonzero(node)):
            visible = term.visible != (node.op == Op.EQUAL)
            return [term._replace(visible=visible).from_operand(node, 0)]
        found = self._as_function_of_booleans(term)
        if found is None:
            return None
        booleans, if_false, if_true = found
        if bool(if_false) == bool(if_true):
            return None
        return [booleans._replace(visible=bool(if_true) == term.visible)]

    def _split_bias(self, term: Term, node: Node) -> list[Term | None] | None:
        """Returns the pieces of a bias that `node` computes, or None if it does not split."""
        if not jnp.issubdtype(term.value.aval.dtype, jnp.floating):
            return None
        if found := self._as_function_of_booleans(term):
            booleans, if_false, if_true = found
            masked, unmasked = sorted([if_false * term.amount, if_true * term.amount])
            if masked <= MASKED and unmasked == 0:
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
        if node.op in traits.LAYOUT_OR_CAST and _preserves_nonzero(node):
            return [term.from_operand(node, 0)]
        return None

    def _is_binary(self, value: Value, depth: int = 8) -> bool:
        """Whether a value is known to hold only zeros and ones."""
        if value.aval.dtype == bool or self.constants.number(value) in (0, 1):
            return True
        if not depth or (node := self.constants.resolved(value).maker) is None:
            return False
        if node.op == Op.SUBTRACT:
            is_negation = self.constants.number(node.inputs[0]) == 1
            return is_negation and self._is_binary(node.inputs[1], depth - 1)
        preserving = (
            *traits.LAYOUT_OR_CAST,
            Op.MULTIPLY,
            Op.MINIMUM,
            Op.MAXIMUM,
            Op.AND,
            Op.OR,
            Op.SELECT,
        )
        return node.op in preserving and all(self._is_binary(x, depth - 1) for x in node.inputs)

    def _as_function_of_booleans(self, term: Term) -> tuple[Term, float, float] | None:
        """Matches an elementwise function of one boolean array, such as `(1 - mask) * -1e9`.

        Returns the term moved to `mask`, and the function's values at False and at True.
        """
        chain: list[Term] = []
        while not chain or not self._is_binary(term.value):
            node = self._maker(term.value)
            if node is None or not (
                node.op in traits.ELEMENTWISE or node.op in traits.LAYOUT_OR_CAST
            ):
                return None
            unknown = [i for i, x in enumerate(node.inputs) if self.constants.number(x) is None]
            if len(unknown) != 1 or (moved := term.from_operand(node, unknown[0])) is None:
                return None
            chain.append(term := moved)
        if_false, if_true = self.constants.compute(lambda: self._truth_table(chain))
        return term, float(if_false), float(if_true)

    def _truth_table(self, chain: list[Term]) -> Array:
        """Applies the nodes of `chain`, which are listed last first, to `[0, 1]`."""
        x = jnp.array([0, 1], chain[-1].value.aval.dtype)
        for node, operand, *_ in reversed(chain):
            if node.op == Op.CONVERT or node.op not in traits.LAYOUT_OR_CAST:
                args = [
                    x if i == operand else jnp.array([self.constants.number(y)] * 2, y.aval.dtype)
                    for i, y in enumerate(node.inputs)
                ]
                (x,) = calls.bind(indexing.unsharded(node.eqn), args)
        return x


def _preserves_nonzero(layout: Node) -> bool:
    """Whether a reshape or a cast keeps nonzero values nonzero. A cast of 0.5 to int does not."""
    before, after = (x.aval.dtype for x in (layout.inputs[0], layout.outputs[0]))
    is_widening = jnp.issubdtype(after, jnp.floating) and after.itemsize >= before.itemsize
    return before == after or np.bool_ in (before, after) or is_widening
