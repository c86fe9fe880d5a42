"""Dots whose axes are labelled as in an einsum, with integers for letters.

One set of labels describes a matmul and both of its backward products:

    x, w, y = Axes((0, 1)), Axes((1, 2)), Axes((0, 2))
    contract(DotAxes(x, w, y), inputs, weight)     # The result.
    contract(DotAxes(y, w, x), cotangent, weight)  # The gradient of the inputs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jmp_scaling._graph.indexing import dot_labels

# The labels of the axis that `split_contraction` adds, a ragged dot's ragged axis, and its groups.
PARTS, ROWS, GROUPS = -1, -2, -3


class Axes(NamedTuple):
    """The labels of one array's axes, and its sharding if the mesh has explicit axes."""

    labels: tuple[int, ...]
    sharding: jax.NamedSharding | None = None

    def missing_from(self, other: "Axes") -> tuple[int, ...]:
        """Returns the axes that `other` lacks. If `other` is the result, they are contracted."""
        return tuple(axis for axis, label in enumerate(self.labels) if label not in other.labels)


class DotAxes(NamedTuple):
    """The axes of a dot's two operands and of its result."""

    lhs: Axes
    rhs: Axes
    out: Axes

    @property
    def is_ragged(self) -> bool:
        return any(GROUPS in axes.labels for axes in self)

    @property
    def is_sharded(self) -> bool:
        return any(axes.sharding is not None for axes in self)

    def swapped(self) -> "DotAxes":
        return DotAxes(self.rhs, self.lhs, self.out)

    def batch_and_summed(self) -> tuple[list[int], list[int]]:
        """Returns the labels of the batch axes and of the contracted axes."""
        shared, out = [x for x in self.lhs.labels if x in self.rhs.labels], self.out.labels
        return [x for x in shared if x in out], [x for x in shared if x not in out]


def label_axes(
    lhs: Array,
    rhs: Array,
    numbers: lax.DotDimensionNumbers | lax.RaggedDotDimensionNumbers,
    out_sharding: jax.NamedSharding | None,
) -> DotAxes:
    """Labels the axes of a dot, or of a ragged dot of a matrix with a stack of matrices."""
    if isinstance(numbers, lax.RaggedDotDimensionNumbers):
        (left, right), out = dot_labels(2, 3, numbers.dot_dimension_numbers)
        (rows,), (groups,) = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
        names = {left[rows]: ROWS, right[groups]: GROUPS}
        left, right, out = (tuple(names.get(x, x) for x in axes) for axes in (left, right, out))
        out = tuple(x for x in out if x != GROUPS)
    else:
        (left, right), out = dot_labels(lhs.ndim, rhs.ndim, numbers)
    shardings = (jax.typeof(x).sharding for x in (lhs, rhs))
    first, second = (s if s.mesh.explicit_axes else None for s in shardings)
    return DotAxes(Axes(left, first), Axes(right, second), Axes(out, out_sharding))


def contract(
    axes: DotAxes,
    *arrays: Array,
    precision: lax.PrecisionLike = lax.Precision.DEFAULT,
    dtype: DTypeLike | None = jnp.bfloat16,
) -> Array:
    """Returns the dot of two operands, which is ragged if a third array gives the group sizes.

    The default dtype is bfloat16, because a product of unscaled operands needs float32's range.
    """
    a, b, *sizes = arrays
    if GROUPS in axes.lhs.labels:  # JAX takes the stack of matrices on the right.
        a, b, axes = b, a, axes.swapped()
    (lhs, rhs, out), (batch, summed) = axes, axes.batch_and_summed()
    free = [x for x in lhs.labels + rhs.labels if x not in (*batch, *summed, GROUPS)]
    labels = ([GROUPS] if GROUPS in out.labels else batch) + free  # The order that JAX returns.
    sharding = out.sharding
    if sharding is not None and tuple(labels) != out.labels:
        spec = dict(zip(out.labels, sharding.spec, strict=False))
        sharding = sharding.update(spec=jax.P(*map(spec.get, labels)))

    def positions(group: list[int]) -> tuple[list[int], list[int]]:
        return [lhs.labels.index(i) for i in group], [rhs.labels.index(i) for i in group]

    numbers = positions(summed), positions(batch)
    if sizes:
        groups = [axis for axis, x in enumerate(rhs.labels) if x == GROUPS]
        ragged = lax.RaggedDotDimensionNumbers(numbers, [lhs.labels.index(ROWS)], groups)
        product = lax.ragged_dot_general(
            a, b, sizes[0], ragged, precision, dtype, out_sharding=sharding
        )
    else:
        product = lax.dot_general(a, b, numbers, precision, dtype, out_sharding=sharding)
    return product.transpose([labels.index(x) for x in out.labels])


def split_contraction(
    axes: DotAxes,
    a: Array,
    b: Array,
    label: int,
    count: int,
    out_sharding: jax.NamedSharding | None = None,
) -> tuple[DotAxes, Array, Array]:
    """Splits a contracted axis into `count` parts. The new dot stacks their sums along axis 0."""

    def split(x: Array, old: Axes) -> tuple[Array, Axes]:
        at = old.labels.index(label)
        parts = x.reshape(*x.shape[:at], count, -1, *x.shape[at + 1 :])
        return parts, old._replace(labels=(*old.labels[:at], PARTS, *old.labels[at:]))

    (a, lhs), (b, rhs) = split(a, axes.lhs), split(b, axes.rhs)
    return DotAxes(lhs, rhs, Axes((PARTS, *axes.out.labels), out_sharding)), a, b


def align(scale: Array, operand: Axes, product: Axes) -> Array:
    """Lays an operand's scale out so that it broadcasts against a product of that operand."""
    if scale.ndim == 0:
        return scale
    if jax.typeof(scale).sharding.mesh.explicit_axes:
        # The product may be sharded differently, and replicating a scale is cheap.
        scale = jax.sharding.reshard(scale, jax.typeof(scale).sharding.update(spec=jax.P()))
    shared = [operand.labels.index(label) for label in product.labels if label in operand.labels]
    summed = [axis for axis in range(scale.ndim) if axis not in shared]
    scale = scale.transpose(shared + summed).squeeze(tuple(range(len(shared), scale.ndim)))
    return jnp.expand_dims(scale, product.missing_from(operand))
