"""Compares two traces of one function, on a whole batch and on a slice of its rows.

One trace cannot tell `x.sum() / 32` from `x.sum() / len(x)`, or the batch axis from any other. Two
can: whatever differs between them depends on the size of the batch.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jmp_scaling._base.tree import is_inexact
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import calls, traits, versions
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn

# A value has degree `d` if it is proportional to `rows ** d`. So a sum over the batch has degree 1,
# and a mean has degree 0. Zero fits any degree, and has None.
Degree = float | None
UNKNOWN = math.inf

# JAX leaves these out where they would do nothing, as on a slice of one row.
LAYOUT = traits.PLACEMENTS | {Op.BROADCAST, Op.RESHAPE, Op.SQUEEZE, Op.TRANSPOSE, Op.SLICE, "rev"}
# These are linear in all their operands together.
LINEAR = LAYOUT | frozenset(
    """
    add add_any concatenate convert_element_type cumsum name neg pad psum psum_invariant reduce_sum
    split stack stop_gradient sub unstack
    """.split()
)
# These are linear in the operands given here. Their other operands are indices or predicates.
SELECTIONS: dict[str, slice] = {
    Op.SELECT: slice(1, None),
    Op.GATHER: slice(1),
    Op.DYNAMIC_SLICE: slice(1),
    Op.DYNAMIC_UPDATE_SLICE: slice(2),
    Op.SCATTER: slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
}
_EXTREMES = frozenset({Op.MAXIMUM, Op.MINIMUM, Op.REDUCE_MAX, "reduce_min"})


class UnclearGraphError(Exception):
    """The graphs do not show how the result depends on the rows of the batch."""


class TwoSizes:
    """Two traces with their nodes paired. The batch of `whole` is `count` times that of `part`.

    Attributes:
        has_rows: For each input, whether it is part of the batch.
        in_part: The node of `part` for each node of `whole`, except those that change layout.
        sums: The nodes of `whole` that sum over all rows. An `any` counts as a sum of booleans.
    """

    def __init__(self, whole: Frame, part: Frame, count: int) -> None:
        self.whole, self.part, self.count = whole, part, count
        self.has_rows = [a.shape != b.shape for a, b in zip(whole.inputs, part.inputs, strict=True)]
        self.in_part: dict[Call, Call] = {}
        self._constants: dict[tuple[Frame, Value], Degree] = {}
        self._scalars: dict[tuple[Frame, Value], list[tuple[Constants, Value]]] = {}
        self._pair(whole, part, [Constants(), Constants()])
        self.sums = [
            a
            for a, b in self.in_part.items()
            if any(n(a.node) == count * n(b.node) > 0 for n in (_terms, _scattered_terms))
            and a.node.outputs[0].shape == b.node.outputs[0].shape
        ]

    def degrees(self, assumed: Mapping[Call, Degree]) -> Facts[Degree]:
        """Returns each value's degree, given the degrees of some nodes' results."""

        def transfer(frame: Frame, node: Node, operands: list[Degree]) -> list[Degree]:
            if (call := Call(frame, node)) in assumed:
                return [assumed[call]]
            degree = _degree_of_result(node, operands)
            if degree is not None and call in self.in_part:
                degree += self._growth(node, self.in_part[call].node)
            return [self._by_value(frame, x) if degree == UNKNOWN else degree for x in node.outputs]

        inputs = [0] * len(self.whole.inputs)
        return dataflow.forward(Flow(None, _join, transfer), self.whole, inputs, self._constants)

    def _by_value(self, frame: Frame, value: Value) -> Degree:
        """Returns the degree of a scalar that only constants make, as in `jnp.prod(shape)`."""
        numbers = [known.number(x) for known, x in self._scalars.get((frame, value), ())]
        return self._degree_of_constant(*numbers) if numbers else UNKNOWN

    def _growth(self, a: Node, b: Node) -> float:
        """Returns the degree that a node adds by combining rows, or by reading their number."""
        if _terms(a) != _terms(b):
            return 1 if _terms(a) == self.count * _terms(b) > 0 else UNKNOWN
        if a.op == Op.IOTA:  # A row's index in a slice is not its index in the batch.
            axis = a.eqn.params["dimension"]
            return 0 if a.outputs[0].shape[axis] == b.outputs[0].shape[axis] else UNKNOWN
        if a.op == "dim_as_value":  # A symbolic size, under `jax.export`.
            whole, part = (node.eqn.params["dim"] for node in (a, b))
            return 0 if whole == part else 1 if whole == self.count * part else UNKNOWN
        if _numbers_inside(a.eqn) != _numbers_inside(b.eqn):
            return UNKNOWN
        pools = _sizes(a.inputs) != _sizes(b.inputs) and _sizes(a.outputs) == _sizes(b.outputs)
        return UNKNOWN if pools and a.op not in _EXTREMES else 0

    def _pair(self, whole: Frame, part: Frame, known: list[Constants]) -> None:
        known = [k.with_closure_of(f.jaxpr) for k, f in zip(known, (whole, part), strict=True)]
        ours, theirs = ([n for n in f.graph.nodes if n.op not in LAYOUT] for f in (whole, part))
        if list(map(_signature, ours)) != list(map(_signature, theirs)):
            raise UnclearGraphError
        twins = dict(zip(whole.inputs, part.inputs, strict=True))
        operands = list(zip(whole.graph.outputs, part.graph.outputs, strict=True))
        for a, b in zip(ours, theirs, strict=True):
            if calls.repeats(a.eqn) != calls.repeats(b.eqn) and versions.scan_layout(a.eqn)[1]:
                raise UnclearGraphError  # A loop carries something from row to row.
            self.in_part[Call(whole, a)] = Call(part, b)
            twins.update(zip(a.outputs, b.outputs, strict=True))
            operands += zip(a.inputs, b.inputs, strict=True)
            bodies = zip(whole.bodies.get(a, ()), part.bodies.get(b, ()), strict=True)
            for i, (first, second) in enumerate(bodies):
                inside = [
                    k.inside(frame.graph, node.eqn, calls.bodies(node.eqn)[i])
                    for k, frame, node in zip(known, (whole, part), (a, b), strict=True)
                ]
                self._pair(first, second, inside)
        for pair in (*twins.items(), *operands):
            if pair[0].size == pair[1].size == 1:
                self._scalars[whole, pair[0]] = list(zip(known, pair, strict=True))
        closures = {
            value: array
            for frame in (whole, part)
            for value, array in zip(
                frame.graph.inputs, versions.consts_of(frame.jaxpr), strict=False
            )
        }
        for x, y in (map(_before_layout, pair) for pair in operands):
            if x not in twins:
                arrays = (closures.get(value, value.literal) for value in (x, y))
                degree = self._degree_of_constant(*arrays)
                self._constants[whole, x] = _join(self._constants.get((whole, x)), degree)
            elif twins[x] is not y:
                raise UnclearGraphError

    def _degree_of_constant(self, whole: object, part: object) -> Degree:
        if whole is part and isinstance(whole, jax.Array):
            return 0
        if any(x is None or isinstance(x, jax.core.Tracer) for x in (whole, part)):
            return UNKNOWN
        if jax.dtypes.issubdtype(jax.typeof(whole).dtype, jax.dtypes.prng_key):
            return 0
        a, b = np.asarray(whole), np.asarray(part)
        if a.shape != b.shape:  # As from `np.ones(len(x))`. They must repeat one number.
            a, b = np.unique(a), np.unique(b)
            if a.size != 1 or b.size != 1:
                return UNKNOWN
        if np.array_equal(a, b, equal_nan=True):
            return 0 if np.any(np.isfinite(a) & (a != 0)) else None
        a, b = a.astype(float), b.astype(float)
        fits = (d for d in (1, -1) if np.allclose(a, b * self.count**d, rtol=1e-6, atol=0))
        return next(fits, UNKNOWN)


def _degree_of_result(node: Node, operands: list[Degree]) -> Degree:
    if node.op in traits.MAKE_RANDOM_BITS:
        return 0
    if node.op == Op.SELECT and operands[0] == UNKNOWN:
        return UNKNOWN
    if node.op in (Op.MULTIPLY, Op.DIVIDE, Op.DOT, Op.RAGGED_DOT):
        a, b = operands[:2]
        if a is None or b is None:
            return None
        return UNKNOWN if UNKNOWN in (a, b) else a - b if node.op == Op.DIVIDE else a + b
    degree = None
    for operand in operands[SELECTIONS.get(node.op, slice(None))]:
        degree = _join(degree, operand)
    if all(map(_is_bool, node.outputs)):  # Comparing values of one degree cancels it.
        return UNKNOWN if degree == UNKNOWN else 0
    if node.op in LINEAR or node.op in SELECTIONS or node.op in _EXTREMES:
        return degree
    return UNKNOWN if degree else 0


def _join(a: Degree, b: Degree) -> Degree:
    return b if a is None else a if b is None or a == b else UNKNOWN


def _terms(node: Node) -> int:
    """Returns how many terms a node adds up for one element of its result, or 0 if it is no sum."""
    if node.op in (Op.REDUCE_SUM, "reduce_or"):
        axes = traits.reduced_axes(node.eqn)
    elif node.op == Op.DOT:
        axes = node.eqn.params["dimension_numbers"][0][0]
    elif node.op == "cumsum":
        return -node.inputs[0].shape[node.eqn.params["axis"]]  # Negative, as it is no whole sum.
    else:
        return 0
    return math.prod(node.inputs[0].shape[axis] for axis in axes)


def _scattered_terms(node: Node) -> int:
    """Returns how many numbers a node adds into zeros, as `segment_sum` and `bincount` do.

    The result has no known degree, because each row may have a segment of its own.
    """
    is_sum = node.op == "scatter-add" and Constants().number(node.inputs[0]) == 0
    return math.prod(node.inputs[2].shape) if is_sum else 0


def _numbers_inside(eqn: Eqn) -> list[object]:
    """Returns the numbers that are built into a primitive: an exponent, or a kernel's floats."""
    numbers = [eqn.params["y"]] if op(eqn) == "integer_pow" else []
    for inner in (e for jaxpr in calls.inner_jaxprs(eqn) for e in versions.opened(jaxpr).eqns):
        literals = (getattr(x, "val", None) for x in inner.invars)
        numbers += [str(x) for x in literals if is_inexact(x)] + _numbers_inside(inner)
    return numbers


def _before_layout(value: Value) -> Value:
    while node := value.made_by(*LAYOUT):
        value = node.inputs[0]
    return value


def _signature(node: Node) -> tuple[str, int, int]:
    return node.op, len(node.inputs), len(node.outputs)


def _sizes(values: Sequence[Value]) -> list[int]:
    return [value.size for value in values]


def _is_bool(value: Value) -> bool:
    return getattr(value.aval, "dtype", None) == np.dtype(bool)
