"""Reading what is done to attention's scores before the softmax, and which of that is fixed."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._jaxpr import cuts, traits
from jmp_scaling._jaxpr.blocks import Window, varying_axes
from jmp_scaling._jaxpr.constants import Constants
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.graph import Node, Value
from jmp_scaling._jaxpr.names import Op
from jmp_scaling._ops.attention_form import Band
from jmp_scaling._ops.rows import ATTENTION_BLOCK

# A score this low is a mask. Real ones are taken to be nowhere near it, and are lost when added to
# it.
MASKED = -(2.0**26)
LAYOUT = (Op.TRANSPOSE, Op.RESHAPE, Op.SQUEEZE, Op.BROADCAST, Op.CONVERT, *traits.PLACEMENTS)


class Term(NamedTuple):
    """A mask or a bias.

    Attributes:
        value: Booleans, or what is added.
        rows: Where the queries lie in it, if it differs along them.
        keys: The same for the keys.
        visible: For booleans, which of the two leaves a score alone. None for a bias.
        amount: The score that a mask puts in, or the factor on a bias, as the softmax sees them.
    """

    value: Value
    rows: Cut | None
    keys: Cut | None
    visible: bool | None
    amount: float


class Treatment(NamedTuple):
    """The last things done to the scores, as far back as they are scales, masks and biases.

    Attributes:
        terms: Last first.
        scale: The product of the scales.
        stop: The node before them that is something else, or None if they start at the dot.
    """

    terms: list[Term]
    scale: float
    stop: Node | None


def treatment(attention: Attention, value: Value, constants: Constants) -> Treatment:
    terms, scale = [], 1.0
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
            if number * scale > MASKED or others[0].aval.dtype != bool:
                break
            terms.append(_term(attention, node, 0, own == [2], number * scale))
        elif node.op not in LAYOUT or node.inputs[0].size != value.size:
            break
        value = node.inputs[own[0]]
    return Treatment(terms, scale, None if node is attention.first else node)


def _term(
    attention: Attention, node: Node, operand: int, visible: bool | None, amount: float
) -> Term:
    def place(axis: int) -> Cut | None:
        cut = attention.cuts[axis].get(node.outputs[0])
        return (cuts.backward(node.eqn, cut) or [None] * 3)[operand] if cut else None

    return Term(
        node.inputs[operand],
        place(attention.query_axis),
        place(attention.key_axis),
        visible,
        amount,
    )


class FixedMask(NamedTuple):
    """What the fixed terms rule out.

    Attributes:
        first: For each query, the first key that it sees.
        end: And one past the last.
        fill: The highest score that a key outside those gets.
        band: The band that all the terms together amount to, if they are no more than one.
    """

    first: np.ndarray
    end: np.ndarray
    fill: float
    band: Band | None


def fixed_mask(attention: Attention, terms: list[Term], constants: Constants) -> FixedMask | None:
    """None if the fixed terms leave some query with no key."""
    rows, keys = attention.lengths
    parts = [part for term in terms for part in _conjuncts(term, constants)]
    fixed = [part for part in parts if _is_fixed_matrix(part, constants)]
    if not fixed:
        return FixedMask(
            np.zeros(rows, int), np.full(rows, keys), -math.inf, None if parts else Band()
        )
    size = min(rows, ATTENTION_BLOCK)

    def summary(start: Any) -> Any:
        block = constants.block({"rows": Window(start, size), "keys": Window(0, keys)})
        seen, is_bare, fill = jnp.ones((size, keys), bool), jnp.array(True), jnp.float32(-jnp.inf)
        for part in fixed:
            x = _as_matrix(block, part)
            if part.visible is None:
                x = x.astype(jnp.float32) * part.amount
                own, is_bare = x > MASKED, is_bare & jnp.all((x == 0) | (x <= MASKED))
                fill = jnp.maximum(fill, jnp.where(own, -jnp.inf, x).max())
            else:
                own, fill = (x != 0) == part.visible, jnp.maximum(fill, part.amount)
            seen &= own
        columns = [seen.argmax(1), keys - seen[:, ::-1].argmax(1), seen.sum(1), is_bare, fill]
        return jnp.stack([jnp.broadcast_to(x, size).astype(jnp.float32) for x in columns], 1)

    starts = np.minimum(np.arange(0, rows, size), rows - size)  # The last may overlap.
    table = np.empty((rows, 5))
    table[(starts[:, None] + np.arange(size)).ravel()] = constants.compute(
        lambda: lax.map(summary, jnp.asarray(starts, jnp.int32))
    ).reshape(-1, 5)
    first, end, count = table[:, :3].T.astype(int)
    if not count.all():
        return None
    is_all = len(fixed) == len(parts) and table[:, 3].all() and (count == end - first).all()
    return FixedMask(
        first, end, float(table[:, 4].max()), _as_band(first, end, keys) if is_all else None
    )


def _as_band(first: np.ndarray, end: np.ndarray, keys: int) -> Band | None:
    rows = np.arange(len(first))
    left = int((rows - first).max()) if first.any() else None
    right = int((end - 1 - rows).max()) if (end < keys).any() else None
    band = Band(left, right)
    expected = np.array([band.span(range(i, i + 1), keys) for i in rows]).T
    return (
        band if np.array_equal(expected, [first, end]) and min(left or 0, right or 0) >= 0 else None
    )


def _conjuncts(term: Term, constants: Constants) -> Iterator[Term]:
    """Masks that together are this one, so that a causal mask is found beside a padding mask."""
    value = constants.resolved(term.value)
    node = value.maker
    if term.visible is None or node is None or constants.is_fixed(value):
        yield term
        return
    # Flax holds its masks as zeros and ones.
    is_test = node.op == Op.NOT_EQUAL and constants.number(node.inputs[1]) == 0
    is_cast = node.op == Op.CONVERT and bool in (value.aval.dtype, node.inputs[0].aval.dtype)
    splits = value.aval.dtype == bool and node.op == (Op.AND if term.visible else Op.OR)
    is_layout = node.op in LAYOUT and (node.op != Op.CONVERT or is_cast)
    found = [cuts.backward(node.eqn, c) if c else [None] * 2 for c in (term.rows, term.keys)]
    if (
        not (splits or is_test or is_layout or node.op == Op.NOT)
        or found[0] is None
        or found[1] is None
    ):
        yield term
        return
    visible = term.visible != (node.op == Op.NOT)
    for i in range(2 if splits else 1):
        yield from _conjuncts(
            Term(node.inputs[i], found[0][i], found[1][i], visible, term.amount), constants
        )


def _is_fixed_matrix(term: Term, constants: Constants) -> bool:
    """Whether a term is fixed, and is the same for every example and head."""
    own = [cut for cut in (term.rows, term.keys) if cut]
    if any(cut.outer * cut.inner > 1 for cut in own) or not constants.is_fixed(term.value):
        return False
    return varying_axes(term.value, constants.aliases) <= {cut.axis for cut in own}


def _as_matrix(block: Any, term: Term) -> Any:
    """A block of a term, as queries by keys. Either may have length 1."""
    wanted: dict[Any, Cut] = {
        k: cut for k, cut in [("rows", term.rows), ("keys", term.keys)] if cut
    }
    order = [cut.axis for cut in wanted.values()]
    others = [axis for axis in range(len(term.value.shape)) if axis not in order]
    for axis in others:
        if term.value.shape[axis] > 1:
            block.windows[axis], wanted[axis] = Window(0, 1), Cut(axis)
    x = jnp.transpose(block.get(term.value, wanted), order + others)
    return x.reshape(x.shape[0] if term.rows else 1, -1)
