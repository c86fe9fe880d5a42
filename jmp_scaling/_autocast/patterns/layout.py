"""Moving an attention's arrays between the model's axes and a kernel's."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jmp_scaling._autocast.patterns.masks import LAYOUT
from jmp_scaling._autocast.patterns.recognition import Attention
from jmp_scaling._autocast.patterns.rows import Unfit
from jmp_scaling._base.axes import as_axes
from jmp_scaling._jaxpr import cuts
from jmp_scaling._jaxpr.blocks import varying_axes
from jmp_scaling._jaxpr.cuts import Cut
from jmp_scaling._jaxpr.graph import Value
from jmp_scaling._jaxpr.names import Op

# Where the axes of the first dot's result lie in one array, by their numbers in that result.
Places: TypeAlias = Mapping[int, Cut]
Groups: TypeAlias = Sequence[Sequence[int]]
_FEATURES = -1  # Stands for the features, which the scores do not have.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The roles of the scores' axes, and where they lie in each array.

    Attributes:
        sizes: Of the axes that are longer than 1, and of the features.
        batch: The axes that become a kernel's batch.
        heads: Those that become its heads, in the keys and the values too.
        groups: Those that become further heads of the queries alone.
    """

    sizes: Mapping[int, int]
    batch: Sequence[int]
    heads: Sequence[int]
    groups: Sequence[int]
    query_axis: int
    key_axis: int
    q: Places
    k: Places
    v: Places
    scores: Places
    out: Places

    @classmethod
    def of(cls, attention: Attention, scores: Value) -> "Layout":
        """Raises `Unfit` if the axes cannot be followed, or if a kernel has no place for one."""
        first, second, side = attention.first, attention.second, attention.weights_side
        weights = second.inputs[side]
        if not all(
            scores in at and weights in at and not at[weights].shift
            for at in attention.cuts.values()
        ):
            raise Unfit("its scores are reshaped in a way that splits an axis")
        q, k, v, out = (dict[int, Cut]() for _ in range(4))
        for axis, at in attention.cuts.items():
            operands = cuts.backward(first.eqn, Cut(axis)) or ()
            partner = (cuts.sideways(second.eqn, side, at[weights]) or [None] * 2)[1 - side]
            own = (operands[1 - attention.key_side], operands[attention.key_side], partner)
            for places, cut in zip((q, k, v, out), (*own, at.get(second.outputs[0])), strict=True):
                places.update({axis: cut} if cut else {})
        arrays = [first.inputs[1 - attention.key_side], first.inputs[attention.key_side]]
        arrays += [second.inputs[1 - side], second.outputs[0]]
        features = set()
        for places, x in zip((q, k, v, out), arrays, strict=True):
            rest = [
                a
                for a, n in enumerate(x.shape)
                if n > 1 and a not in {c.axis for c in places.values()}
            ]
            if len(rest) != 1:
                raise Unfit("its features are not one axis")
            places[_FEATURES] = Cut(rest[0])
            features.add(x.shape[rest[0]])
        if len(features) > 1:
            raise Unfit("its values and its keys differ in width")
        if attention.query_axis in v or set(out) != {*attention.cuts, _FEATURES} - {
            attention.key_axis
        }:
            raise Unfit("its second product sums over more than the keys")
        others = [a for a in attention.cuts if a not in (attention.query_axis, attention.key_axis)]
        shared, groups = (
            [a for a in others if a in k or a in v],
            [a for a in others if a not in k and a not in v],
        )
        batch, heads = (shared[:-1], shared[-1:]) if len(shared) > 1 else (shared, [])
        sizes = {a: attention.scores.shape[a] for a in attention.cuts} | {_FEATURES: features.pop()}
        places = {axis: at[scores] for axis, at in attention.cuts.items()}
        return cls(
            sizes,
            batch,
            heads,
            groups,
            attention.query_axis,
            attention.key_axis,
            q,
            k,
            v,
            places,
            out,
        )

    @property
    def features(self) -> int:
        return self.sizes[_FEATURES]

    @property
    def query_groups(self) -> Groups:
        return [self.batch, [self.query_axis], [*self.heads, *self.groups]]

    @property
    def key_groups(self) -> Groups:
        return [self.batch, [self.key_axis], self.heads]

    @property
    def score_groups(self) -> Groups:
        return [self.batch, [*self.heads, *self.groups], [self.query_axis], [self.key_axis]]

    def lengths(self, groups: Groups) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in groups)

    def to_kernel(self, q: Any, k: Any, v: Any) -> list[jax.Array]:
        each = [
            (q, self.q, self.query_groups),
            (k, self.k, self.key_groups),
            (v, self.v, self.key_groups),
        ]
        return [self._regrouped(x, places, [*groups, [_FEATURES]]) for x, places, groups in each]

    def scores_to_kernel(self, x: Any, shape: Sequence[int]) -> jax.Array:
        """An array that broadcasts to the softmax's operand, in `shape`."""
        places = {axis: cut for axis, cut in self.scores.items() if x.shape[cut.axis] > 1}
        groups = [group if n > 1 else [] for group, n in zip(self.score_groups, shape, strict=True)]
        return self._regrouped(x, places, groups)

    def from_kernel(self, out: Any, shape: Sequence[int]) -> jax.Array:
        order = [*(axis for group in self.query_groups for axis in group), _FEATURES]
        parts = out.reshape([self.sizes[axis] for axis in order])
        return parts.transpose([order.index(axis) for axis in _in_order(self.out)]).reshape(shape)

    def _regrouped(self, x: Any, places: Places, groups: Groups) -> jax.Array:
        present, order = _in_order(places), [axis for group in groups for axis in group]
        parts = jnp.reshape(x, [self.sizes[axis] for axis in present])
        parts = parts.transpose([present.index(axis) for axis in order if axis in present])
        parts = jnp.expand_dims(parts, [i for i, axis in enumerate(order) if axis not in present])
        return jnp.broadcast_to(parts, [self.sizes[axis] for axis in order]).reshape(
            self.lengths(groups)
        )

    def is_split_within_a_head(self, spec: jax.P) -> bool:
        """Whether scores with this explicit sharding are split in a way that no kernel takes."""
        return any(
            spec[axis] for axis in (self.query_axis, self.key_axis, *self.groups, *self.batch[1:])
        )

    def specs(self, spec: jax.P, extra: Sequence[int] | None) -> list[jax.P]:
        """The shardings of a kernel's arguments, given that of the scores."""
        batch, heads = (
            tuple(n for a in g for n in as_axes(spec[a])) or None for g in (self.batch, self.heads)
        )
        dense = (
            [jax.P(batch if extra[0] > 1 else None, heads if extra[1] > 1 else None)]
            if extra
            else []
        )
        return [jax.P(batch, None, heads)] * 3 + dense


def _in_order(places: Places) -> list[int]:
    return sorted(places, key=lambda axis: (places[axis].axis, places[axis].outer))


def repeats_along(value: Value, cut: Cut | None) -> int:
    """How often `jnp.repeat` has repeated each element along an axis."""
    while cut and cut == Cut(cut.axis) and (node := value.maker) and node.op in LAYOUT:
        source = node.inputs[0]
        if (found := cuts.backward(node.eqn, cut)) is not None:
            value, cut = source, found[0]
        elif node.op == Op.RESHAPE:
            for axis in set(range(len(source.shape))) - varying_axes(source, {}):
                merged = cuts.forward(node.eqn, 0, Cut(axis)) if source.shape[axis] > 1 else None
                if merged and (merged.axis, merged.inner) == (cut.axis, 1):
                    return source.shape[axis]
            break
        else:
            break
    return 1
