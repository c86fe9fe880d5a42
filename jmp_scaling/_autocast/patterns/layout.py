"""Moving an attention's arrays between the model's axes and a kernel's."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._autocast.patterns.blockwise import Unsupported
from jmp_scaling._autocast.patterns.masks import LAYOUT
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._base.axes import Axes, as_axes
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import varying_axes
from jmp_scaling._jax.names import Op

# Where the axes of the scores lie in one array. An axis is known by its `SubAxis` in the scores.
Places: TypeAlias = Mapping[SubAxis, SubAxis]
Groups: TypeAlias = Sequence[Sequence[SubAxis]]
_FEATURES = SubAxis(-1)  # Stands for the features, which the scores do not have.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The roles of the scores' axes, and where they lie in each array.

    Attributes:
        sizes: Of the axes that are longer than 1.
        features: How many the queries and the keys have, and how many the values have.
        batch: The axes that become a kernel's batch.
        heads: The axes that become its heads, in the keys and the values too.
        groups: The axes that become further heads of the queries alone.
    """

    sizes: Mapping[SubAxis, int]
    features: tuple[int, int]
    batch: Sequence[SubAxis]
    heads: Sequence[SubAxis]
    groups: Sequence[SubAxis]
    rows: SubAxis
    keys: SubAxis
    q: Places
    k: Places
    v: Places
    scores: Places
    out: Places

    @classmethod
    def of(cls, attention: Attention, scores: Value) -> "Layout":
        """Raises `Unsupported` if an axis cannot be followed, or has no place in a kernel."""
        first, second, side = attention.first, attention.second, attention.weights_side
        weights, rows, keys = second.inputs[side], attention.rows, attention.keys
        if not all(
            scores in at and weights in at and not at[weights].shift
            for at in attention.cuts.values()
        ):
            raise Unsupported("its scores are reshaped in a way that mixes their axes")
        q, k, v, out = (dict[SubAxis, SubAxis]() for _ in range(4))
        for axis, at in attention.cuts.items():
            operands = indexing.backward(first.eqn, axis) or ()
            partner = (indexing.sideways(second.eqn, side, at[weights]) or [None] * 2)[1 - side]
            own = (operands[1 - attention.key_side], operands[attention.key_side], partner)
            for places, cut in zip((q, k, v, out), (*own, at.get(second.outputs[0])), strict=True):
                places.update({axis: cut} if cut else {})
        features = []
        for places, x in zip((q, k, v, out), (*attention.operands, second.outputs[0]), strict=True):
            taken = {cut.axis for cut in places.values()}
            rest = [a for a, n in enumerate(x.shape) if n > 1 and a not in taken]
            if len(rest) != 1:
                raise Unsupported("its features are not one axis")
            places[_FEATURES] = SubAxis(rest[0])
            features.append(x.shape[rest[0]])
        if rows in v or set(out) != {*attention.cuts, _FEATURES} - {keys}:
            raise Unsupported("its second product sums over more than the keys")
        others = [axis for axis in attention.cuts if axis not in (rows, keys)]
        shared = [axis for axis in others if axis in k or axis in v]
        batch, heads = (shared[:-1], shared[-1:]) if len(shared) > 1 else (shared, [])
        return cls(
            sizes={axis: axis.length(attention.scores.shape) for axis in attention.cuts},
            features=(features[0], features[2]),
            batch=batch,
            heads=heads,
            groups=[axis for axis in others if axis not in shared],
            rows=rows,
            keys=keys,
            q=q,
            k=k,
            v=v,
            scores={axis: at[scores] for axis, at in attention.cuts.items()},
            out=out,
        )

    @property
    def query_groups(self) -> Groups:
        return [self.batch, [self.rows], [*self.heads, *self.groups]]

    @property
    def key_groups(self) -> Groups:
        return [self.batch, [self.keys], self.heads]

    def lengths(self, groups: Groups) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in groups)

    def _score_groups(self, axes: Collection[SubAxis]) -> Groups:
        """The kernel's axes of the scores. Those that hold none of `axes` are empty."""
        groups = [self.batch, [*self.heads, *self.groups], [self.rows], [self.keys]]
        return [group if any(axis in axes for axis in group) else [] for group in groups]

    def broadcast_shape(self, axes: Collection[SubAxis]) -> tuple[int, ...]:
        """The shape that `scores_to_kernel` gives an array with these axes."""
        return self.lengths(self._score_groups(axes))

    def to_kernel(self, q: Array, k: Array, v: Array) -> list[Array]:
        each = [
            (q, self.q, self.query_groups),
            (k, self.k, self.key_groups),
            (v, self.v, self.key_groups),
        ]
        return [self._regrouped(x, places, [*groups, [_FEATURES]]) for x, places, groups in each]

    def scores_to_kernel(self, x: Array, places: Places) -> Array:
        """An array with some of the scores' axes, as batch, heads, queries and keys."""
        return self._regrouped(x, places, self._score_groups(places))

    def scores_from_kernel(self, x: Array, shape: Sequence[int]) -> Array:
        """Scores by batch, heads, queries and keys, as the first dot gives them."""
        order = [axis for group in self._score_groups(self.sizes) for axis in group]
        wanted = _in_order({axis: axis for axis in order})
        parts = x.reshape([self.sizes[axis] for axis in order])
        return parts.transpose([order.index(axis) for axis in wanted]).reshape(shape)

    def from_kernel(self, out: Array, shape: Sequence[int]) -> Array:
        order = [axis for group in self.query_groups for axis in group]
        parts, order = out.reshape(*map(self.sizes.get, order), -1), [*order, _FEATURES]
        return parts.transpose([order.index(axis) for axis in _in_order(self.out)]).reshape(shape)

    def _regrouped(self, x: Array, places: Places, groups: Groups) -> Array:
        sizes = dict(self.sizes)
        if _FEATURES in places:
            sizes[_FEATURES] = x.shape[places[_FEATURES].axis]
        present, order = _in_order(places), [axis for group in groups for axis in group]
        parts = jnp.reshape(x, [sizes[axis] for axis in present])
        parts = parts.transpose([present.index(axis) for axis in order if axis in present])
        parts = jnp.expand_dims(parts, [i for i, axis in enumerate(order) if axis not in present])
        whole = jnp.broadcast_to(parts, [sizes[axis] for axis in order])
        return whole.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    def is_split_within_a_head(self, spec: jax.P) -> bool:
        """Whether scores with this explicit sharding are split in a way that no kernel takes."""
        whole = self.rows, self.keys, *self.groups, *self.batch[1:]
        return any(_mesh_axes(spec, [axis]) for axis in whole)

    def spec(self, spec: jax.P) -> jax.P:
        """The sharding of a kernel's `q`, `k` and `v`, given that of the scores."""
        return jax.P(_mesh_axes(spec, self.batch), None, _mesh_axes(spec, self.heads))


def _mesh_axes(spec: jax.P, axes: Sequence[SubAxis]) -> Axes | None:
    """Where several axes are merged into one, only the first can be sharded."""
    return tuple(name for a in axes if a.outer == 1 for name in as_axes(spec[a.axis])) or None


def _in_order(places: Places) -> list[SubAxis]:
    return sorted(places, key=lambda axis: (places[axis].axis, places[axis].outer))


def repeats_along(value: Value, cut: SubAxis | None) -> int:
    """How often `jnp.repeat` has repeated each element along an axis."""
    while cut and (node := value.maker) and node.op in LAYOUT:
        source = node.inputs[0]
        if (found := indexing.backward(node.eqn, cut)) is not None:
            value, cut = source, found[0]
        elif node.op == Op.RESHAPE:
            for axis in set(range(len(source.shape))) - varying_axes(source, {}):
                merged = (
                    indexing.forward(node.eqn, 0, SubAxis(axis)) if source.shape[axis] > 1 else None
                )
                if merged and (merged.axis, merged.inner) == (cut.axis, cut.inner):
                    return math.gcd(source.shape[axis], cut.length(value.shape))
            break
        else:
            break
    return 1
