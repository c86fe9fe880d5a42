"""Finds and computes the values in a jaxpr that depend on no argument, such as a causal mask.

The attention pattern needs their contents while it plans, before anything runs.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.extend import core

from jmp_scaling._base.eager import run_now
from jmp_scaling._base.tree import is_key
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Value, walk
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Window, slice_of, varying_axes
from jmp_scaling._jax import cache, traits
from jmp_scaling._jax.names import Op


@dataclasses.dataclass(frozen=True)
class Constants:
    """What is known about one jaxpr's inputs at trace time.

    Attributes:
        arrays: The concrete arrays that the jaxpr, or an enclosing jaxpr, closes over.
        aliases: Maps an input to the value in the enclosing jaxpr that is always passed for it.
    """

    arrays: Mapping[Value, jax.Array | np.ndarray] = dataclasses.field(default_factory=dict)
    aliases: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    def resolved(self, value: Value) -> Value:
        """Returns the outermost value that `value` is an alias of, or else `value`."""
        while value in self.aliases:
            value = self.aliases[value]
        return value

    def is_fixed(self, value: Value) -> bool:
        """Whether a value depends on no argument."""
        found = walk([self.resolved(value)], lambda x: map(self.resolved, x.operands))
        makers = (x.maker for x in found if x not in self.arrays and x.literal is None)
        return all(
            node and node.op != Op.DOT and indexing.is_understood(node.eqn) for node in makers
        )

    def number(self, value: Value) -> float | None:
        """Returns the constant that every element of a value equals, or None if there is none."""
        value = self.resolved(value)
        while (node := value.maker) and node.op in (Op.BROADCAST, Op.TRANSPOSE, *traits.PLACEMENTS):
            value = self.resolved(node.inputs[0])
        if value.literal is not None and value.size == 1:
            return float(np.asarray(value.literal).item())
        if (array := self.arrays.get(value)) is not None:
            flat = np.asarray(array).ravel()
            # Testing the start first rejects most large arrays quickly.
            is_uniform = flat.size and (flat[:1024] == flat[0]).all() and (flat == flat[0]).all()
            return float(flat[0]) if is_uniform else None
        if not value.size or not self.is_fixed(value) or varying_axes(value, self.aliases):
            return None
        corner = {SubAxis(axis): Window(0, 1) for axis, n in enumerate(value.shape) if n > 1}
        return float(self.compute(lambda: self.slice_of(value, corner)).item())

    def slice_of(self, value: Value, windows: Mapping[SubAxis, Window]) -> jax.Array:
        """Returns a slice of a value that depends on no argument. Call this inside `compute`."""
        return slice_of(value, windows, self.arrays, self.aliases)

    @staticmethod
    def compute(fn: Callable[[], jax.Array]) -> np.ndarray:
        """Runs `fn` now, even in a trace. A cache lets layers with equal masks share one run."""
        jaxpr = run_now(lambda: jax.make_jaxpr(fn)())
        if not (slot := _result(cache.digest(jaxpr))):
            # With no arguments, XLA would constant-fold it all, which is far slower than running.
            options = {"xla_disable_hlo_passes": "constant_folding"}
            compiled = jax.jit(core.jaxpr_as_fun(jaxpr), compiler_options=options)
            slot.append(run_now(lambda: np.asarray(compiled()[0])))
        return slot[0]


def is_concrete(x: object) -> bool:
    """Whether `x` is a concrete array of numbers that can be read from a single device."""
    if isinstance(x, jax.Array):
        return not (isinstance(x, jax.core.Tracer) or is_key(x)) and len(x.devices()) == 1
    return isinstance(x, np.ndarray)


@functools.lru_cache(64)
def _result(digest: str) -> list[np.ndarray]:
    """Returns the list that holds a computation's result, once there is one."""
    return []
