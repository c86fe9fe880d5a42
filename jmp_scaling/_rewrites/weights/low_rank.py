"""Multiplying by `w + a @ b` without computing that sum, as `x @ w + (x @ a) @ b`.

A sum that is rounded to 16 bits loses most of a small update, and its gradient has the size of the
weight. The classes here are `Deferred`, so the model may receive the sum in any layout.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._graph import indexing
from jmp_scaling._graph.deferred import Deferred, Value, as_array, like, move
from jmp_scaling._jax import calls, matmuls, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn
from jmp_scaling._quantized.dot_axes import Axes, DotAxes, contract
from jmp_scaling._rewrites.weights.late_upcast import Upcast

_RANK = -1  # The label of the axis that the two factors share.
SCALINGS = frozenset({Op.MULTIPLY, Op.DIVIDE, "neg"})

_Labelled: TypeAlias = tuple[Array, Sequence[int]]  # An array, and a label for each axis.


class _Update(Deferred):
    """A low-rank update, alone or added to a weight."""

    def apply(self, eqn: Eqn, operands: Sequence[Value]) -> Value | None:
        if traits.has_partial_sums(eqn):
            return None
        position = max(i for i, x in enumerate(operands) if x is self)
        shapes = [v.aval.shape for v in (*eqn.invars, *eqn.outvars)]
        if op(eqn) == Op.DOT or (matmuls.is_matmul(eqn) and position == 1):
            pairs = enumerate(zip(operands, eqn.invars, strict=True))
            others = [as_array(x, v.aval) for i, (x, v) in pairs if i != position]
            return _product(eqn, self, position, others)
        if shapes[position] != shapes[-1] or eqn.invars[0].aval.dtype != eqn.outvars[0].aval.dtype:
            return None
        if op(eqn) in traits.SUMS and shapes[0] == shapes[1]:
            left, right = operands
            if op(eqn) != Op.SUBTRACT:
                return Sum(left, right)
            negated = right.times(-1) if isinstance(right, _Update) else -_computed(right)
            return None if negated is None else Sum(left, negated)
        if op(eqn) == "neg":
            return self.times(-1)
        if op(eqn) in SCALINGS and not isinstance(factor := operands[1 - position], Deferred):
            if op(eqn) == Op.MULTIPLY:
                return self.times(factor)
            return None if position else self.times(1 / factor)
        return self.placed(eqn) if op(eqn) in traits.PLACEMENTS else None

    @abc.abstractmethod
    def times(self, factor: jax.typing.ArrayLike) -> Value | None:
        """Returns the array times `factor`, or None if the factors cannot take that on."""

    def placed(self, eqn: Eqn) -> Value:
        """Applies a sharding constraint, which is meant for the weight and not for the factors."""
        return self


@jax.tree_util.register_dataclass
class LowRank(_Update):
    """Stands for `(scale * (a * b).sum(-1)).astype(dtype)`.

    Each axis of the result belongs to one factor, and has size 1 in the other. The axis of a stack
    of layers belongs to both.
    """

    a: Array
    b: Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    @classmethod
    def of_dot(cls, eqn: Eqn, operands: Sequence[Array]) -> "LowRank":
        """Returns the result of a dot that contracts one axis."""
        labels, result = _labels(eqn)
        factors = []
        for x, own in zip(operands, labels, strict=True):
            if any((sharding := jax.typeof(x).sharding).spec):  # Factors are small.
                x = jax.sharding.reshard(x, sharding.update(spec=jax.P()))
            x = x.transpose(sorted(range(x.ndim), key=own.__getitem__))  # The contracted axis last.
            factors.append(jnp.expand_dims(x, [i for i in result if i not in own]))
        return cls(factors[0], factors[1], eqn.outvars[0].aval.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.a.shape, self.b.shape)[:-1]

    def compute(self) -> Array:
        axes = range(len(self.shape))
        a, b = (self._labelled(x.astype(jnp.float32), axes) for x in (self.a, self.b))
        return self._scaled(_einsum(a, b, axes)).astype(self.dtype)

    def astype(self, dtype: np.dtype) -> "LowRank":
        return dataclasses.replace(self, dtype=dtype)

    def times(self, factor: jax.typing.ArrayLike) -> "LowRank | None":
        if not isinstance(factor, jax.core.Tracer) and np.size(factor) == 1:
            return dataclasses.replace(self, scale=self.scale * float(np.reshape(factor, ())))
        gain = jnp.expand_dims(factor, -1) if jnp.ndim(factor) else factor
        if jnp.broadcast_shapes(jnp.shape(gain), self.b.shape) == self.b.shape:
            return dataclasses.replace(self, b=self.b * gain)
        if jnp.broadcast_shapes(jnp.shape(gain), self.a.shape) == self.a.shape:
            return dataclasses.replace(self, a=self.a * gain)
        return None

    def product(self, eqn: Eqn, position: int, others: Sequence[Array]) -> Array | None:
        """Applies a matmul to the factors in turn, or returns None if their axes do not fit it."""
        factors, found = [x.astype(self.dtype) for x in (self.a, self.b)], None
        if op(eqn) == Op.DOT:
            found = self._dot(eqn, others[0], position, factors)
        elif not eqn.params["out_sharding"]:
            found = self._convolution_or_ragged_dot(eqn, others, factors)
        return None if found is None else like(self._scaled(found), eqn.outvars[0].aval)

    def _dot(self, eqn: Eqn, x: Array, position: int, factors: list[Array]) -> Array:
        labels, result = _labels(eqn)
        contracted = matmuls.dimension_numbers(eqn)[0][position]
        factors.sort(key=lambda f: -traits.rough_size(f.shape[i] for i in contracted))
        first, second = (self._labelled(f, labels[position]) for f in factors)
        of_x, precision = labels[1 - position], eqn.params["precision"]
        kept = [i for i in dict.fromkeys([*of_x, *first[1]]) if i in result or i in second[1]]
        inner = _einsum((x, of_x), first, kept, precision), kept
        left, right = (inner, second) if position else (second, inner)
        return _einsum(left, right, result, precision, eqn.outvars[0].aval.dtype)

    def _convolution_or_ragged_dot(
        self, eqn: Eqn, others: Sequence[Array], factors: list[Array]
    ) -> Array | None:
        """Runs the matmul on one factor, with the rank as its features, and then on the other."""
        (x, *rest), params, shape = others, eqn.params, self.shape
        if op(eqn) == Op.CONVOLUTION:
            if params["feature_group_count"] != 1 or params["batch_group_count"] != 1:
                return None
            features, shared = params["dimension_numbers"].rhs_spec[0], ()
        elif matmuls.is_by_experts(eqn):
            (summed,) = matmuls.dimension_numbers(eqn)[0][1]
            shared = tuple(params["ragged_dot_dimension_numbers"].rhs_group_dimensions)
            (features,) = {0, 1, 2} - {summed, *shared}
        else:
            return None
        first, second = sorted(factors, key=lambda f: f.shape[features])
        expected = (
            tuple(1 if i == features else n for i, n in enumerate(shape)),
            tuple(n if i in (features, *shared) else 1 for i, n in enumerate(shape)),
        )
        if (first.shape[:-1], second.shape[:-1]) != expected:
            return None
        (inner,) = calls.bind_varying_alike(eqn, [x, first.swapaxes(features, -1)[..., 0], *rest])
        if op(eqn) == Op.RAGGED_DOT:
            second = second.swapaxes(summed, -1)[..., 0].astype(inner.dtype)
            if matmuls.dimension_numbers(eqn)[0][0] == (0,):
                inner = inner.T
            return calls.bind_varying_alike(eqn, [inner, second, *rest])[0]
        channel, axes = params["dimension_numbers"].out_spec[1], range(inner.ndim)
        inputs = inner, [_RANK if i == channel else i for i in axes]
        weight = second.reshape(-1, second.shape[-1]), [channel, _RANK]
        return _einsum(inputs, weight, axes, params["precision"], inner.dtype)

    def _labelled(self, factor: Array, labels: Sequence[int]) -> _Labelled:
        """Drops the axes that belong to the other factor. `labels` are those of the result."""
        others = [i for i, size in enumerate(self.shape) if factor.shape[i] != size]
        own = [label for i, label in enumerate(labels) if i not in others]
        return lax.squeeze(factor, others), [*own, _RANK]

    def _scaled(self, x: Array) -> Array:
        return x if self.scale == 1 else x * self.scale


@jax.tree_util.register_dataclass
class Sum(_Update):
    """Stands for `left + right`, of which one is an update. A matmul takes each by itself."""

    left: Value
    right: Value

    def compute(self) -> Array:
        left, right = map(_computed, (self.left, self.right))
        if any((aval := jax.typeof(left)).sharding.spec):
            right = like(right, aval)
        return left + right

    def astype(self, dtype: np.dtype) -> "Sum":
        return Sum(self.left.astype(dtype), self.right.astype(dtype))

    def moved(self, eqn: Eqn, indices: Sequence[Array], reaches_call: bool) -> list["Sum"]:
        return list(
            map(Sum, *(move(x, eqn, indices, reaches_call) for x in (self.left, self.right)))
        )

    def times(self, factor: jax.typing.ArrayLike) -> "Sum | None":
        terms = self.left, self.right
        left, right = (
            x.times(factor) if isinstance(x, _Update) else _computed(x) * factor for x in terms
        )
        return None if left is None or right is None else Sum(left, right)

    def placed(self, eqn: Eqn) -> "Sum":
        def term(x: Value) -> Value:
            if isinstance(x, _Update):
                return x.placed(eqn)
            return calls.bind(eqn, [as_array(x, eqn.invars[0].aval)])[0]

        return Sum(term(self.left), term(self.right))


def _computed(x: Value) -> Array:
    return x.compute() if isinstance(x, Deferred) else x


def _product(eqn: Eqn, weight: Value, position: int, others: Sequence[Array]) -> Array:
    """Applies a matmul to `weight`, which is its operand at `position`, and to `others`."""
    if isinstance(weight, Sum):
        left, right = (_product(eqn, x, position, others) for x in (weight.left, weight.right))
        return left + right
    if isinstance(weight, LowRank) and (found := weight.product(eqn, position, others)) is not None:
        return found
    if isinstance(weight, Upcast):
        product = weight.apply(eqn, [*others[:position], weight, *others[position:]])
        if product is not None:
            return product
    whole = like(_computed(weight), eqn.invars[position].aval)
    return calls.bind(eqn, [*others[:position], whole, *others[position:]])[0]


def _labels(dot: Eqn) -> tuple[list[list[int]], range]:
    """Labels the axes of a dot's operands by their places in its result. Contracted axes follow."""
    lhs, rhs = (v.aval.ndim for v in dot.invars)
    operands, result = indexing.dot_labels(lhs, rhs, matmuls.dimension_numbers(dot))
    order = [*result, *(label for label in operands[0] if label not in result)]
    return [list(map(order.index, each)) for each in operands], range(len(result))


def _einsum(
    x: _Labelled,
    y: _Labelled,
    result: Sequence[int],
    precision: lax.PrecisionLike = None,
    dtype: np.dtype | None = None,
) -> Array:
    """Multiplies two arrays. `jnp.einsum` would add a named scope, which rules would see."""
    axes = DotAxes(*(Axes(tuple(labels)) for labels in (x[1], y[1], result)))
    return contract(axes, x[0], y[0], precision=precision, dtype=dtype)
