"""Products with axes labelled as in an einsum, so that one function runs a matmul's three."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._graph.indexing import dot_labels

ROWS, GROUPS = -2, -3  # The labels of a ragged dot's ragged axis, and of its axis of groups.


class Side(NamedTuple):
    """An operand or a result."""

    labels: tuple[int, ...]
    sharding: Any  # None unless the mesh has explicit axes.

    def missing_from(self, other: "Side") -> tuple[int, ...]:
        """The axes that `other` lacks. If that is the product's result, they are summed away."""
        return tuple(axis for axis, label in enumerate(self.labels) if label not in other.labels)


def label(
    lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, out_sharding: Any
) -> tuple[Side, Side, Side]:
    """The sides of a dot, or of a ragged dot of a matrix with a stack of matrices."""
    if isinstance(dimension_numbers, lax.RaggedDotDimensionNumbers):
        (left, right), out = dot_labels(2, 3, dimension_numbers.dot_dimension_numbers)
        (rows,), (groups,) = (
            dimension_numbers.lhs_ragged_dimensions,
            dimension_numbers.rhs_group_dimensions,
        )
        names = {left[rows]: ROWS, right[groups]: GROUPS}
        left, right, out = (tuple(names.get(x, x) for x in side) for side in (left, right, out))
        out = tuple(x for x in out if x != GROUPS)
    else:
        (left, right), out = dot_labels(lhs.ndim, rhs.ndim, dimension_numbers)
    shardings = (jax.typeof(x).sharding for x in (lhs, rhs))
    first, second = (s if s.mesh.explicit_axes else None for s in shardings)
    return Side(left, first), Side(right, second), Side(out, out_sharding)


def batch_and_summed(left: Side, right: Side, out: Side) -> tuple[list[int], list[int]]:
    """The labels that both operands have: those that the result has too, and the others."""
    shared = [x for x in left.labels if x in right.labels]
    return [x for x in shared if x in out.labels], [x for x in shared if x not in out.labels]


def contract(
    a: jax.Array,
    b: jax.Array,
    *sizes: jax.Array,
    sides: tuple[Side, Side, Side],
    precision: Any = lax.Precision.DEFAULT,
    dtype: Any = jnp.bfloat16,
) -> jax.Array:
    """The product of two unscaled operands, ragged if the groups' `sizes` are given.

    It is bfloat16 by default, which has its range.
    """
    left, right, out = sides
    if GROUPS in left.labels:
        a, b, left, right = b, a, right, left
    batch, summed = batch_and_summed(left, right, out)
    free = [x for x in left.labels + right.labels if x not in (*batch, *summed, GROUPS)]
    labels = ([GROUPS] if GROUPS in out.labels else batch) + free
    sharding = out.sharding
    if sharding is not None and tuple(labels) != out.labels:
        spec = dict(zip(out.labels, sharding.spec, strict=False))
        sharding = sharding.update(spec=jax.P(*map(spec.get, labels)))

    def axes(group: list[int]) -> tuple[list[int], list[int]]:
        return [left.labels.index(i) for i in group], [right.labels.index(i) for i in group]

    numbers = axes(summed), axes(batch)
    options = {"precision": precision, "preferred_element_type": dtype, "out_sharding": sharding}
    if sizes:
        groups = [axis for axis, x in enumerate(right.labels) if x == GROUPS]
        ragged = lax.RaggedDotDimensionNumbers(numbers, [left.labels.index(ROWS)], groups)
        product = lax.ragged_dot_general(a, b, sizes[0], ragged, **options)
    else:
        product = lax.dot_general(a, b, numbers, **options)
    return product.transpose([labels.index(x) for x in out.labels])


def cut(x: jax.Array, side: Side, label: int, count: int) -> tuple[jax.Array, Side]:
    """An operand with one axis cut into `count` parts, along a new axis that is labelled -1."""
    at = side.labels.index(label)
    parts = x.reshape(*x.shape[:at], count, -1, *x.shape[at + 1 :])
    return parts, side._replace(labels=(*side.labels[:at], -1, *side.labels[at:]))


def align(scale: jax.Array, source: Side, target: Side) -> jax.Array:
    """An operand's scale, laid out to broadcast against a product that the operand is part of."""
    if scale.ndim == 0:
        return scale
    if jax.typeof(scale).sharding.mesh.explicit_axes:
        # The product may be sharded otherwise, and scales are small.
        scale = jax.sharding.reshard(scale, jax.typeof(scale).sharding.update(spec=jax.P()))
    kept = [source.labels.index(label) for label in target.labels if label in source.labels]
    summed = [axis for axis in range(scale.ndim) if axis not in kept]
    scale = scale.transpose(kept + summed).squeeze(tuple(range(len(kept), scale.ndim)))
    return jnp.expand_dims(
        scale, [i for i, x in enumerate(target.labels) if x not in source.labels]
    )
