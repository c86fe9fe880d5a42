"""Values that are fixed when a function is traced, such as a causal mask."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmp_scaling._base.eager import run_now
from jmp_scaling._base.tree import is_key
from jmp_scaling._graph import indexing
from jmp_scaling._graph.graph import Graph, Value, graph_of
from jmp_scaling._graph.indexing import SubAxis
from jmp_scaling._graph.windows import Block, Window, varying_axes
from jmp_scaling._jax import calls, traits, versions
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened

_CAPACITY = 64
_results: collections.OrderedDict[str, Any] = collections.OrderedDict()


@dataclasses.dataclass(frozen=True)
class Constants:
    """What is known of one jaxpr's inputs.

    Attributes:
        arrays: The constants that it or a jaxpr around it closes over.
        aliases: For an input, the value in the jaxpr around it that it always is.
    """

    arrays: Mapping[Value, Any] = dataclasses.field(default_factory=dict)
    aliases: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    def with_closure_of(self, jaxpr: Jaxpr) -> "Constants":
        pairs = zip(graph_of(jaxpr).inputs, getattr(jaxpr, "consts", ()), strict=False)
        arrays = {v: x for v, x in pairs if _is_at_hand(x)}
        return Constants({**self.arrays, **arrays}, self.aliases) if arrays else self

    def inside(self, graph: Graph, eqn: Eqn, body: calls.Body) -> "Constants":
        """The same for a body of one of the graph's equations."""
        if op(eqn) == Op.SCAN:
            fixed = versions.scan_layout(eqn)[0]
        elif op(eqn) == Op.WHILE:
            fixed = calls.while_layout(eqn)[1]
        else:
            fixed = len(eqn.invars)
        outer, inner = (
            graph.values(eqn.invars),
            graph_of(body.jaxpr).values(opened(body.jaxpr).invars),
        )
        pairs = zip(inner, body.positions, strict=True)
        # A `shard_map` gives its body only a part of a value that it splits.
        new = {x: outer[i] for x, i in pairs if i < fixed and x.shape == outer[i].shape}
        return Constants(self.arrays, collections.ChainMap(new, self.aliases))  # type: ignore[arg-type]

    def resolved(self, value: Value) -> Value:
        while value in self.aliases:
            value = self.aliases[value]
        return value

    def is_fixed(self, value: Value) -> bool:
        """Whether a value depends on no argument."""
        seen, pending = set(), [value]
        while pending:
            value = self.resolved(pending.pop())
            if value in seen or value in self.arrays or value.literal is not None:
                continue
            node = value.maker
            if node is None or node.op == Op.DOT or not indexing.is_understood(node.eqn):
                return False
            seen.add(value)
            pending += node.inputs
        return True

    def number(self, value: Value) -> float | None:
        """The one number that all of a value's elements are fixed to be, if there is one."""
        value = self.resolved(value)
        while (node := value.maker) and node.op in (Op.BROADCAST, Op.TRANSPOSE, *traits.PLACEMENTS):
            value = self.resolved(node.inputs[0])
        if value.literal is not None and value.size == 1:
            return float(np.asarray(value.literal).item())
        if (array := self.arrays.get(value)) is not None:
            flat = np.asarray(array).ravel()
            is_uniform = flat.size and (flat[:1024] == flat[0]).all() and (flat == flat[0]).all()
            return float(flat[0]) if is_uniform else None
        if not value.size or not self.is_fixed(value) or varying_axes(value, self.aliases):
            return None
        corner: Any = {SubAxis(axis): SubAxis(axis) for axis, n in enumerate(value.shape) if n > 1}
        block = self.block(dict.fromkeys(corner, Window(0, 1)))
        return float(self.compute(lambda: block.get(value, corner)).item())

    def block(self, windows: Mapping[Any, Window]) -> Block:
        return Block(self.arrays, windows, aliases=self.aliases)

    @staticmethod
    def compute(fn: Callable[[], Any]) -> Any:
        """`fn()` as a NumPy array, now. Each layer's copy of one mask is computed only once."""
        jaxpr = run_now(lambda: jax.make_jaxpr(fn)())
        digest = hashlib.sha256(str(jaxpr).encode())
        for const in jaxpr.consts:
            digest.update(np.asarray(const).tobytes())
        if (key := digest.hexdigest()) not in _results:
            # Nothing in it is an argument, and XLA's constant folding is a slow interpreter.
            options = {"xla_disable_hlo_passes": "constant_folding"}
            compiled = jax.jit(core.jaxpr_as_fun(jaxpr), compiler_options=options)
            _results[key] = run_now(lambda: np.asarray(compiled()[0]))
            if len(_results) > _CAPACITY:
                _results.popitem(last=False)
        return _results[key]


def _is_at_hand(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return not (isinstance(x, jax.core.Tracer) or is_key(x)) and len(x.devices()) == 1
    return isinstance(x, np.ndarray)
