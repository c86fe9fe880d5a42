"""Computes a slice of a value in a graph from slices of its operands, never forming the whole.

Asked for rows 0 to 127 of `exp(x @ w)`, `BlockEvaluator` computes `exp(x[:128] @ w)`. This is how
attention and logits run in blocks, and how a large mask is inspected a piece at a time.
"""

import dataclasses
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmp_scaling._base.tree import PyTree, T
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._jax import calls, sources, traits
from jmp_scaling._jax.names import SOFTMAX_FUNCTION, Op
from jmp_scaling._jax.types import Shape

Name = TypeVar("Name", bound=Hashable)  # Of a logical axis, such as "rows".
# A whole array, or a function that returns the requested slice when given that slice's shape.
Known: TypeAlias = Array | np.ndarray | Callable[[Shape], Array]
_Request: TypeAlias = tuple[
    Value, Mapping[Any, SubAxis]
]  # A value, and the axes to slice it along.
_Steps: TypeAlias = Generator[_Request, Array, T]  # Yields requests, and is sent their arrays.


def as_known(block: Array) -> Known:
    """Marks an array as already being the slice that will be asked for."""
    return lambda _: block


class Window(NamedTuple):
    """A range of positions along an axis."""

    start: int | Array
    size: int


@dataclasses.dataclass
class BlockEvaluator(Generic[Name]):
    """Computes values on one window of each of some named logical axes.

    Attributes:
        known: The values at which evaluation stops, such as the inputs.
        windows: The window of each logical axis.
        tracked: For a logical axis, where it lies in the values that must always be sliced along
            it, even if the value that is asked for has reduced that axis away.
        override: Given a node and the slices of its operands, returns its results, or None to run
            it as written.
        aliases: Maps an input of a body to its value in the enclosing jaxpr, which is then
            recomputed. If this is given, sharding constraints and other placements are skipped.
    """

    known: Mapping[Value, Known]
    windows: Mapping[Name, Window]
    tracked: Mapping[Name, Mapping[Value, SubAxis]] = dataclasses.field(default_factory=dict)
    override: Callable[[Node, Sequence[Array]], Sequence[Array] | None] | None = None
    aliases: Mapping[Value, Value] | None = None
    _results: dict[Hashable, Sequence[Array]] = dataclasses.field(default_factory=dict)

    def get(self, value: Value, axes: Mapping[Name, SubAxis] | None = None) -> Array:
        """Returns a value, sliced along its tracked axes and along `axes`."""
        # A chain of operations may be longer than Python's stack, so this keeps its own.
        stack, answer = [self._evaluate(value, axes or {})], cast(Array, None)
        while stack:
            try:
                stack.append(self._evaluate(*stack[-1].send(answer)))
                answer = cast(Array, None)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
        return answer

    def _evaluate(self, value: Value, axes: Mapping[Name, SubAxis]) -> _Steps[Array]:
        axes = {**axes, **self._tracked_axes(value)}
        if value in self.known:
            known = self.known[value]
            return known(self._shape(value, axes)) if callable(known) else self._slice(known, axes)
        if self.aliases and value in self.aliases:
            return (yield self.aliases[value], axes)
        if (node := value.maker) is None:
            return self._slice(value.literal, axes)
        key = node, frozenset(axes.items())
        if key not in self._results:
            self._results[key] = yield from self._compute(node, axes)
        return self._results[key][node.outputs.index(value)]

    def _tracked_axes(self, value: Value) -> dict[Name, SubAxis]:
        return {name: found[value] for name, found in self.tracked.items() if value in found}

    def _shape(self, value: Value, axes: Mapping[Name, SubAxis]) -> Shape:
        shape = value.shape
        for name, sub in axes.items():
            shape = sub.resized(shape, self.windows[name].size)
        return shape

    def _compute(self, node: Node, axes: Mapping[Name, SubAxis]) -> _Steps[Sequence[Array]]:
        """Returns a node's results, sliced along `axes`."""
        operand_axes = _operand_axes(node, axes)
        if operand_axes is None:  # The operation needs whole operands, so slice afterwards.
            whole = yield from _all_of((x, {}) for x in node.outputs)
            return [self._slice(x, axes) for x in whole]
        # A tracked operand arrives sliced, so the other operands must be sliced to match.
        for position, x in enumerate(node.inputs):
            for name, sub in self._tracked_axes(x).items():
                if (component := indexing.indexed_component(node.eqn, sub)) is not None:
                    args = yield from _all_of((x, {}) for x in node.inputs)
                    return [_gather_in_window(node, self.windows[name], sub, component, *args)]
                matching = indexing.sideways(node.eqn, position, sub) or ()
                for each, found in zip(operand_axes, matching, strict=False):
                    if found:
                        each[name] = found
        args = yield from _all_of(zip(node.inputs, operand_axes, strict=True))
        if self.aliases is not None and node.op in traits.PLACEMENTS:
            return args
        with sources.line_of((*node.inside, node.eqn)[0]):
            if self.override and (replaced := self.override(node, args)):
                return replaced
            if (mask := mask_operand(node)) is not None:
                return [jnp.where(args[mask] != 0, args[1 - mask], jnp.zeros_like(args[mask]))]
            starts = {sub.axis: self.windows[name].start + sub.shift for name, sub in axes.items()}
            results = indexing.bind_part(node.eqn, args, self._shape(node.outputs[0], axes), starts)
        # The graph inlines softmax without its custom derivative, which treats the maximum that is
        # subtracted as a constant.
        in_softmax = SOFTMAX_FUNCTION in map(calls.plain_rule_name, node.inside)
        return lax.stop_gradient(results) if in_softmax and node.op == Op.REDUCE_MAX else results

    def _slice(self, x: Any, axes: Mapping[Name, SubAxis]) -> Array:
        for name, sub in axes.items():
            start, size = self.windows[name]
            if sub.is_merged:
                parts = jnp.reshape(x, sub.unmerged(jnp.shape(x)))
                part = lax.dynamic_slice_in_dim(parts, start + sub.shift, size, sub.axis + 1)
                x = part.reshape(sub.resized(jnp.shape(x), size))
            else:
                x = lax.dynamic_slice_in_dim(x, start + sub.shift, size, sub.axis)
        return x


def mask_operand(node: Node) -> int | None:
    """For a product with a boolean mask, returns the mask's position.

    XLA turns that product into a `where`, so a masked NaN does no harm under `jit`. It could not do
    so for a slice of a mask that was cast outside a loop.
    """
    if node.op == Op.MULTIPLY and node.outputs[0].is_float and not node.eqn.params.get("out_dtype"):
        for position, x in enumerate(node.inputs):
            convert = x.before(*traits.PLACEMENTS).made_by(Op.CONVERT)
            if convert and convert.inputs[0].aval.dtype == bool:
                return position
    return None


def _all_of(requests: Iterable[_Request]) -> _Steps[list[Array]]:
    arrays = []
    for request in requests:
        arrays.append((yield request))
    return arrays


def _gather_in_window(
    node: Node, window: Window, sub: SubAxis, component: int, block: Array, indices: Array
) -> Array:
    """Returns a gather's result, with zeros for the indices that point outside the window."""
    shape = node.inputs[0].shape
    index = jnp.clip(indices[..., component], 0, shape[sub.axis] - 1)
    outer, rest = divmod(index, sub.length(shape) * sub.inner)
    row = rest // sub.inner - (window.start + sub.shift)
    inside = jnp.clip(row, 0, window.size - 1)
    index = (outer * window.size + inside) * sub.inner + rest % sub.inner
    moved = indices.at[..., component].set(index.astype(indices.dtype))
    (found,) = indexing.bind_part(node.eqn, [block, moved], (), {})
    found = indexing.with_bounds(node.eqn, indices, found)
    return jnp.where(row == inside, found, jnp.zeros_like(found))


def slice_of(
    value: Value,
    windows: Mapping[SubAxis, Window],
    known: Mapping[Value, Known],
    aliases: Mapping[Value, Value] | None = None,
) -> Array:
    """Returns one value, sliced to `windows` along its sub-axes. See `BlockEvaluator`."""
    return BlockEvaluator(known, windows, aliases=aliases).get(value, {sub: sub for sub in windows})


def _operand_axes(node: Node, axes: Mapping[Name, SubAxis]) -> list[dict[Name, SubAxis]] | None:
    """Returns how to slice each operand to slice the results along `axes`, or None if no way."""
    operand_axes: list[dict[Name, SubAxis]] = [{} for _ in node.inputs]
    for name, sub in axes.items():
        is_merged_iota = indexing.iota_axis(node.eqn) == sub.axis and sub.is_merged
        if (found := indexing.backward(node.eqn, sub)) is None or is_merged_iota:
            return None
        for each, source in zip(operand_axes, found, strict=True):
            if source and source.axis in [other.axis for other in each.values()]:
                return None
            each.update({name: source} if source else {})
    return operand_axes


def varying_axes(
    value: Value, aliases: Mapping[Value, Value], constant: Value | None = None
) -> set[int]:
    """Returns the axes along which a value's elements may differ. It is broadcast along the rest.

    The value `constant` is assumed to be the same everywhere.
    """
    seen: dict[tuple[Value, SubAxis], bool] = {}

    def varies(value: Value, sub: SubAxis, depth: int = 32) -> bool:
        while value in aliases:
            value = aliases[value]
        if value is constant:
            return False
        if (value, sub) not in seen:
            node = value.maker
            found = indexing.backward(node.eqn, sub) if node and depth else None
            seen[value, sub] = (
                node is None
                or found is None
                or indexing.iota_axis(node.eqn) == sub.axis
                or any(
                    varies(x, s, depth - 1) for x, s in zip(node.inputs, found, strict=True) if s
                )
            )
        return seen[value, sub]

    return {axis for axis, n in enumerate(value.shape) if n > 1 and varies(value, SubAxis(axis))}


def without_explicit_axes(fn: Callable[..., T], shardings: PyTree) -> Callable[..., T]:
    """Wraps `fn` to reshape and slice freely, as on an Auto mesh. Its results get `shardings`."""
    mesh = next((s.mesh for s in jax.tree.leaves(shardings) if s.mesh.explicit_axes), None)
    if mesh is None:
        return fn

    def wrapped(*args: PyTree) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            specs = jax.tree.map(lambda s: s.spec, shardings)
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    return wrapped
