"""Converts an attention's arrays between the model's layout and a kernel's.

A model may order, merge and split its axes in any way. A kernel takes `q`, `k` and `v` as
`[batch, length, heads, features]`, and masks and biases as `[batch, heads, queries, keys]`.
Throughout, a logical axis is named by the `SubAxis` that it has in the first dot's result.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._base.axes import Axes, as_axes
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import varying_axes
from jmp_scaling._jax import traits
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Shape
from jmp_scaling._rewrites.attention.recognition import Attention
from jmp_scaling._rewrites.attention.score_mods import AxisMap
from jmp_scaling._rewrites.interface import Unsupported

Groups: TypeAlias = Sequence[Sequence[SubAxis]]  # The logical axes merged into each kernel axis.
_FEATURES = SubAxis(-1)  # Names the feature axis, which the scores do not have.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The role of each logical axis of an attention, and where it lies in each array.

    Attributes:
        sizes: The length of each logical axis. Axes of length 1 are left out.
        features: The number of features of the queries and keys, and that of the values.
        batch: The axes that become the kernel's batch.
        heads: The axes that become the kernel's heads, in the keys and the values too.
        groups: The axes that become further heads of the queries alone.
        rows, keys: The axes that run over the queries and over the keys.
        q, k, v, scores, out: Where the axes lie in the three operands, in the softmax's operand
            and in the second dot's result.
    """

    sizes: Mapping[SubAxis, int]
    features: tuple[int, int]
    batch: Sequence[SubAxis]
    heads: Sequence[SubAxis]
    groups: Sequence[SubAxis]
    rows: SubAxis
    keys: SubAxis
    q: AxisMap
    k: AxisMap
    v: AxisMap
    scores: AxisMap
    out: AxisMap

    @classmethod
    def of(cls, attention: Attention) -> "Layout":
        """Returns an attention's layout. Raises `Unsupported` if a kernel cannot express it."""
        first, second, operand = attention.first, attention.second, attention.weights_operand
        scores, weights = attention.softmax().scores, second.inputs[operand]
        rows, keys = attention.rows, attention.keys
        q, k, v, out = (dict[SubAxis, SubAxis]() for _ in range(4))
        for axis, at in attention.axes.items():
            if scores not in at or weights not in at or at[weights].shift:
                raise Unsupported("its scores are reshaped in a way that mixes their axes")
            in_first = indexing.backward(first.eqn, axis) or ()
            in_q, in_k = in_first[1 - attention.key_operand], in_first[attention.key_operand]
            in_v = (indexing.sideways(second.eqn, operand, at[weights]) or [None] * 2)[1 - operand]
            for axis_map, sub in [
                (q, in_q),
                (k, in_k),
                (v, in_v),
                (out, at.get(second.outputs[0])),
            ]:
                if sub:
                    axis_map[axis] = sub
        features = []
        for axis_map, x in zip(
            (q, k, v, out), (*attention.operands, second.outputs[0]), strict=True
        ):
            taken = {sub.axis for sub in axis_map.values()}
            rest = [a for a, n in enumerate(x.shape) if n > 1 and a not in taken]
            if len(rest) != 1:
                raise Unsupported("its features are not one axis")
            axis_map[_FEATURES] = SubAxis(rest[0])
            features.append(x.shape[rest[0]])
        if rows in v or set(out) != {*attention.axes, _FEATURES} - {keys}:
            raise Unsupported("its second product sums over more than the keys")
        others = [axis for axis in attention.axes if axis not in (rows, keys)]
        shared = [axis for axis in others if axis in k or axis in v]
        batch, heads = (shared[:-1], shared[-1:]) if len(shared) > 1 else (shared, [])
        return cls(
            sizes={axis: axis.length(attention.scores.shape) for axis in attention.axes},
            features=(features[0], features[2]),
            batch=batch,
            heads=heads,
            groups=[axis for axis in others if axis not in shared],
            rows=rows,
            keys=keys,
            q=q,
            k=k,
            v=v,
            scores={axis: at[scores] for axis, at in attention.axes.items()},
            out=out,
        )

    @property
    def query_groups(self) -> Groups:
        return [self.batch, [self.rows], [*self.heads, *self.groups]]

    @property
    def key_groups(self) -> Groups:
        return [self.batch, [self.keys], self.heads]

    def lengths(self, groups: Groups) -> Shape:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in groups)

    def _score_groups(self, axes: Collection[SubAxis]) -> Groups:
        """Returns the groups for a mask that has `axes`. A group with none of them is empty."""
        groups = [self.batch, [*self.heads, *self.groups], [self.rows], [self.keys]]
        return [group if any(axis in axes for axis in group) else [] for group in groups]

    def broadcast_shape(self, axes: Collection[SubAxis]) -> Shape:
        """Returns the shape that `scores_to_kernel` gives to an array with these axes."""
        return self.lengths(self._score_groups(axes))

    def to_kernel(self, q: Array, k: Array, v: Array) -> list[Array]:
        """Converts the model's operands to `[batch, length, heads, features]`."""
        each = [
            (q, self.q, self.query_groups),
            (k, self.k, self.key_groups),
            (v, self.v, self.key_groups),
        ]
        return [
            self._regrouped(x, axis_map, [*groups, [_FEATURES]]) for x, axis_map, groups in each
        ]

    def scores_to_kernel(self, x: Array, axis_map: AxisMap) -> Array:
        """Converts an array with some of the scores' axes to `[batch, heads, queries, keys]`."""
        return self._regrouped(x, axis_map, self._score_groups(axis_map))

    def scores_from_kernel(self, x: Array, shape: Sequence[int]) -> Array:
        """Converts `[batch, heads, queries, keys]` to the layout of the first dot's result."""
        order = [axis for group in self._score_groups(self.sizes) for axis in group]
        wanted = _in_order({axis: axis for axis in order})
        parts = x.reshape([self.sizes[axis] for axis in order])
        return parts.transpose([order.index(axis) for axis in wanted]).reshape(shape)

    def from_kernel(self, out: Array, shape: Sequence[int]) -> Array:
        """Converts a kernel's result to the layout of the second dot's result."""
        order = [axis for group in self.query_groups for axis in group]
        parts, order = out.reshape(*map(self.sizes.get, order), -1), [*order, _FEATURES]
        return parts.transpose([order.index(axis) for axis in _in_order(self.out)]).reshape(shape)

    def _regrouped(self, x: Array, axis_map: AxisMap, groups: Groups) -> Array:
        """Returns `x` with one axis for each group, broadcast along the axes that it lacks."""
        sizes = dict(self.sizes)
        if _FEATURES in axis_map:
            sizes[_FEATURES] = x.shape[axis_map[_FEATURES].axis]
        present, order = _in_order(axis_map), [axis for group in groups for axis in group]
        parts = jnp.reshape(x, [sizes[axis] for axis in present])
        parts = parts.transpose([present.index(axis) for axis in order if axis in present])
        parts = jnp.expand_dims(parts, [i for i, axis in enumerate(order) if axis not in present])
        whole = jnp.broadcast_to(parts, [sizes[axis] for axis in order])
        return whole.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    def is_split_within_a_head(self, spec: jax.P) -> bool:
        """Whether scores with this explicit sharding are split in a way no kernel supports."""
        whole = self.rows, self.keys, *self.groups, *self.batch[1:]
        return any(_mesh_axes(spec, [axis]) for axis in whole)

    def partition_spec(self, spec: jax.P) -> jax.P:
        """Returns the sharding of a kernel's `q`, `k` and `v`, given that of the scores."""
        return jax.P(_mesh_axes(spec, self.batch), None, _mesh_axes(spec, self.heads))


def _mesh_axes(spec: jax.P, axes: Sequence[SubAxis]) -> Axes | None:
    """Returns the mesh axes that shard `axes`. Of merged axes, only the first is sharded."""
    return tuple(name for a in axes if a.outer == 1 for name in as_axes(spec[a.axis])) or None


def _in_order(axis_map: AxisMap) -> list[SubAxis]:
    """Returns an array's logical axes, from major to minor."""
    return sorted(axis_map, key=lambda axis: (axis_map[axis].axis, axis_map[axis].outer))


def repeats_along(value: Value, sub: SubAxis | None) -> int:
    """Returns how often `jnp.repeat` has repeated each element along a sub-axis of a value."""
    while sub and (node := value.maker) and node.op in traits.LAYOUT_OR_CAST:
        source = node.inputs[0]
        if (found := indexing.backward(node.eqn, sub)) is not None:
            value, sub = source, found[0]
        elif node.op == Op.RESHAPE:  # `jnp.repeat` broadcasts along a new axis, then merges it.
            for axis in set(range(len(source.shape))) - varying_axes(source, {}):
                merged = (
                    indexing.forward(node.eqn, 0, SubAxis(axis)) if source.shape[axis] > 1 else None
                )
                if merged and (merged.axis, merged.inner) == (sub.axis, sub.inner):
                    return math.gcd(source.shape[axis], sub.length(value.shape))
            break
        else:
            break
    return 1
