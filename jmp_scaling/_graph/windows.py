"""Computing a part of a value from parts of what it is made of, and never the whole."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._base.tree import PyTree
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._jax import calls, sources, traits
from jmp_scaling._jax.names import SOFTMAX_FUNCTION, Op

# For each kind of position, such as "rows", where it lies in one value.
Cuts: TypeAlias = Mapping[Hashable, SubAxis]


class Window(NamedTuple):
    start: Any  # It may be traced.
    size: int


@dataclasses.dataclass
class Block:
    """Computes values on one window of each kind of position.

    Attributes:
        known: The whole values that are at hand.
        windows: By kind.
        tracked: By kind, the values that are always cut, also where a reduction hides the cut.
        matmul: Runs a dot on parts of its operands.
        aliases: For an input of a body, the value outside that it is. These are computed anew, and
            then nothing is placed on a mesh.
    """

    known: Mapping[Value, Any]
    windows: Mapping[Hashable, Window]
    tracked: Mapping[Hashable, Mapping[Value, SubAxis]] = dataclasses.field(default_factory=dict)
    matmul: Callable[[Node, Sequence[Any]], Sequence[Any]] | None = None
    aliases: Mapping[Value, Value] | None = None
    _done: dict[Any, Sequence[Any]] = dataclasses.field(default_factory=dict)

    def get(self, value: Value, wanted: Cuts | None = None) -> Any:
        """The part of a value that lies in the windows."""
        wanted = {**(wanted or {}), **self._tracked(value)}
        if value in self.known:
            known = self.known[value]
            return (
                known(self._shape(value, wanted)) if callable(known) else self._take(known, wanted)
            )
        if self.aliases and value in self.aliases:
            return self.get(self.aliases[value], wanted)
        if (node := value.maker) is None:
            return self._take(value.literal, wanted)
        key = node, frozenset(wanted.items())
        if key not in self._done:
            self._done[key] = self._compute(node, wanted)
        return self._done[key][node.outputs.index(value)]

    def _tracked(self, value: Value) -> dict[Hashable, SubAxis]:
        return {kind: found[value] for kind, found in self.tracked.items() if value in found}

    def _shape(self, value: Value, wanted: Cuts) -> tuple[int, ...]:
        shape = value.shape
        for kind, cut in wanted.items():
            shape = cut.resized(shape, self.windows[kind].size)
        return shape

    def _compute(self, node: Node, wanted: Cuts) -> Sequence[Any]:
        needs = _operand_cuts(node, wanted)
        if needs is None:
            return [self._take(self.get(x), wanted) for x in node.outputs]
        for position, x in enumerate(node.inputs):
            for kind, cut in self._tracked(x).items():
                if (component := indexing.indexed_component(node.eqn, cut)) is not None:
                    return [self._gather_own(node, self.windows[kind], cut, component)]
                for need, found in zip(
                    needs, indexing.sideways(node.eqn, position, cut) or (), strict=False
                ):
                    if found:
                        need[kind] = found
        args = [self.get(x, need) for x, need in zip(node.inputs, needs, strict=True)]
        if self.aliases is not None and node.op in traits.PLACEMENTS:
            return args
        with sources.line_of((*node.inside, node.eqn)[0]):
            if node.op == Op.DOT and self.matmul:
                return self.matmul(node, args)
            starts = {
                cut.axis: self.windows[kind].start + cut.shift for kind, cut in wanted.items()
            }
            results = indexing.bind_part(
                node.eqn, args, self._shape(node.outputs[0], wanted), starts
            )
        # Softmax's own rule knows that its shift has no derivative. Its body does not say so.
        in_softmax = SOFTMAX_FUNCTION in map(calls.plain_rule_name, node.inside)
        return lax.stop_gradient(results) if in_softmax and node.op == Op.REDUCE_MAX else results

    def _gather_own(self, node: Node, window: Window, cut: SubAxis, component: int) -> Any:
        """The values that a gather finds in this block, with zeros for the others."""
        block, indices = map(self.get, node.inputs)
        last = node.inputs[0].shape[cut.axis] - 1
        row = jnp.clip(indices[..., component], 0, last) - (window.start + cut.shift)
        inside = jnp.clip(row, 0, window.size - 1)
        moved = indices.at[..., component].set(inside.astype(indices.dtype))
        (found,) = indexing.bind_part(node.eqn, [block, moved], (), {})
        return jnp.where(row == inside, found, jnp.zeros_like(found))

    def _take(self, x: Any, wanted: Cuts) -> Any:
        for kind, cut in wanted.items():
            start, size = self.windows[kind]
            if cut.outer == cut.inner == 1:
                x = lax.dynamic_slice_in_dim(x, start + cut.shift, size, cut.axis)
            else:
                parts = jnp.reshape(x, cut.unmerged(jnp.shape(x)))
                part = lax.dynamic_slice_in_dim(parts, start + cut.shift, size, cut.axis + 1)
                x = part.reshape(cut.resized(jnp.shape(x), size))
        return x


def _operand_cuts(node: Node, wanted: Cuts) -> list[dict[Hashable, SubAxis]] | None:
    needs: list[dict[Hashable, SubAxis]] = [{} for _ in node.inputs]
    for kind, cut in wanted.items():
        is_merged_count = indexing.counts_along(node.eqn) == cut.axis and cut.outer * cut.inner > 1
        if (found := indexing.backward(node.eqn, cut)) is None or is_merged_count:
            return None
        for need, source in zip(needs, found, strict=True):
            if source and source.axis in [other.axis for other in need.values()]:
                return None
            need.update({kind: source} if source else {})
    return needs


def varying_axes(
    value: Value, aliases: Mapping[Value, Value], constant: Value | None = None
) -> set[int]:
    """The axes along which a value may differ, if `constant` does along none."""
    seen: dict[tuple[Value, SubAxis], bool] = {}

    def varies(value: Value, cut: SubAxis, depth: int) -> bool:
        while value in aliases:
            value = aliases[value]
        if value is constant:
            return False
        if (value, cut) not in seen:
            node = value.maker
            found = indexing.backward(node.eqn, cut) if node and depth else None
            seen[value, cut] = (
                node is None
                or found is None
                or indexing.counts_along(node.eqn) == cut.axis
                or any(
                    varies(x, c, depth - 1) for x, c in zip(node.inputs, found, strict=True) if c
                )
            )
        return seen[value, cut]

    return {
        axis for axis, n in enumerate(value.shape) if n > 1 and varies(value, SubAxis(axis), 32)
    }


def without_explicit_axes(fn: Callable[..., Any], shardings: PyTree) -> Callable[..., Any]:
    """`fn`, free to reshape and slice as on an Auto mesh. Its results get these shardings."""
    mesh = next((s.mesh for s in jax.tree.leaves(shardings) if s.mesh.explicit_axes), None)
    if mesh is None:
        return fn

    def wrapped(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            specs = jax.tree.map(lambda s: s.spec, shardings)
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    return wrapped
