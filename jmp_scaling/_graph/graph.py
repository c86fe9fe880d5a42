"""A jaxpr as a graph of which operation makes each value and which ones use it.

`jnp.where`, `jax.nn.softmax` and many others are calls in a jaxpr, and which of them are differs
between versions of JAX. The graph looks through such calls, so a pattern need not know.
"""

import bisect
import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import core

from jmp_scaling._jax import calls, matmuls, traits
from jmp_scaling._jax.names import LOGSUMEXP_FUNCTION, SOFTMAX_FUNCTION, Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in a graph.

    Attributes:
        aval: Its shape and dtype.
        maker: The node that computes it. None for an input, a constant or a literal.
        literal: Its value, if the jaxpr spells it out.
        users: The nodes that read it.
        is_output: Whether the jaxpr returns it.
    """

    aval: Any
    maker: "Node | None" = None
    literal: Any = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_output: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def size(self) -> int:
        return traits.rough_size(self.shape)

    def made_by(self, *ops: str) -> "Node | None":
        return self.maker if self.maker and self.maker.op in ops else None


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An operation in a graph.

    Attributes:
        eqn: Its equation.
        position: Its place among the graph's nodes.
        index: The place in the jaxpr of its equation, or of the call that it is inside.
        inside: The calls that it is inside, outermost first.
    """

    eqn: Eqn
    position: int
    index: int
    inside: tuple[Eqn, ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def op(self) -> str:
        return op(self.eqn)


class Graph:
    """The operations of a jaxpr, in order. A loop, a branch or a call with matmuls is one."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        body = opened(jaxpr)
        self.eqns: Sequence[Eqn] = body.eqns
        self.nodes: list[Node] = []
        self.analyses: dict[Any, Any] = {}  # Results that are worth keeping as long as the graph.
        self._values = {v: Value(v.aval) for v in (*body.constvars, *body.invars)}
        self.inputs = list(self._values.values())  # With the constants first.
        for index, eqn in enumerate(body.eqns):
            self._add(eqn, self._values, index, ())
        self.outputs = self.values(body.outvars)
        for value in self.outputs:
            value.is_output = True

    def values(self, atoms: Iterable[Any]) -> list[Value]:
        """The values of the jaxpr's own variables."""
        return _read(self._values, atoms)

    def nodes_at(self, index: int) -> list[Node]:
        """The nodes of one of the jaxpr's equations."""
        start, end = (
            bisect.bisect_left(self.nodes, i, key=lambda n: n.index) for i in (index, index + 1)
        )
        return self.nodes[start:end]

    def _add(self, eqn: Eqn, known: dict[Any, Value], index: int, inside: tuple[Eqn, ...]) -> None:
        inputs = _read(known, eqn.invars)
        if _is_transparent(eqn):
            body = opened(calls.bodies(eqn)[0].jaxpr)
            inner = dict(zip(body.invars, inputs, strict=True))
            for nested in body.eqns:
                self._add(nested, inner, index, (*inside, eqn))
            known.update(zip(eqn.outvars, _read(inner, body.outvars), strict=True))
            return
        node = Node(eqn, len(self.nodes), index, inside, inputs)
        node.outputs = [Value(v.aval, node) for v in eqn.outvars]
        if node.op in traits.PLACEMENTS:  # As `shard_map` does to every literal.
            node.outputs[0].literal = inputs[0].literal
        for value in dict.fromkeys(inputs):
            value.users.append(node)
        self.nodes.append(node)
        known.update(zip(eqn.outvars, node.outputs, strict=True))


_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def graph_of(jaxpr: Jaxpr) -> Graph:
    """The graph of a jaxpr, built once."""
    body = opened(jaxpr)
    if body not in _graphs:
        _graphs[body] = Graph(body)
    return _graphs[body]


def _read(known: dict[Any, Value], atoms: Iterable[Any]) -> list[Value]:
    return [
        Value(v.aval, literal=v.val) if isinstance(v, core.Literal) else known[v] for v in atoms
    ]


def _is_transparent(eqn: Eqn) -> bool:
    """Whether a call does just what its body does, in the backward pass too."""
    if op(eqn) != Op.JIT and calls.plain_rule_name(eqn) not in (
        SOFTMAX_FUNCTION,
        LOGSUMEXP_FUNCTION,
    ):
        return False
    # With `where`, a row may be empty, and then only JAX's own rule avoids a NaN.
    if op(eqn) != Op.JIT and any(v.aval.dtype == bool for v in eqn.invars):
        return False
    body = calls.bodies(eqn)[0].jaxpr
    return not (opened(body).constvars or eqn.effects or matmuls.contains_matmul(eqn))


def depend_on_inputs(jaxpr: Jaxpr) -> list[bool]:
    """For each output, whether it is computed from any input."""
    body = opened(jaxpr)
    reached = set(body.invars)
    for eqn in body.eqns:
        if any(isinstance(v, core.Var) and v in reached for v in eqn.invars):
            reached.update(eqn.outvars)
    return [isinstance(v, core.Var) and v in reached for v in body.outvars]
