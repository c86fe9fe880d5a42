"""A jaxpr as a graph, in which each value knows the operation that makes it and those that use it.

`jnp.where`, `jax.nn.softmax` and many other functions appear in a jaxpr as calls, and the set
differs between versions of JAX. The graph inlines such calls, so that no analysis depends on them.
"""

import bisect
import dataclasses
import functools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jmp_scaling._base.tree import T
from jmp_scaling._jax import calls, matmuls, traits
from jmp_scaling._jax.evaluate import reached_from, variables
from jmp_scaling._jax.names import LOGSUMEXP_FUNCTION, SOFTMAX_FUNCTION, Op, op
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr, OpenJaxpr, Shape
from jmp_scaling._jax.versions import opened


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in a graph.

    Attributes:
        aval: Its shape and dtype.
        maker: The node that computes it. None for an input, a constant or a literal.
        literal: Its value, if it is a literal.
        users: The nodes that read it.
        is_output: Whether the jaxpr returns it.
    """

    aval: ShapedArray
    maker: "Node | None" = None
    literal: ArrayLike | None = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_output: bool = False

    @property
    def shape(self) -> Shape:
        return getattr(self.aval, "shape", ())  # A token has none.

    @property
    def size(self) -> int:
        return traits.rough_size(self.shape)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(getattr(self.aval, "dtype", bool), jnp.floating)

    @property
    def is_inexact(self) -> bool:
        return jnp.issubdtype(getattr(self.aval, "dtype", bool), jnp.inexact)

    @property
    def only_user(self) -> "Node | None":
        """The node that reads it, if there is just one and the jaxpr does not return it."""
        return self.users[0] if len(self.users) == 1 and not self.is_output else None

    @property
    def operands(self) -> Sequence["Value"]:
        """The inputs of its maker, if it has one."""
        return self.maker.inputs if self.maker else ()

    def made_by(self, *ops: str) -> "Node | None":
        """Returns its maker, if that is one of these operations."""
        return self.maker if self.maker and self.maker.op in ops else None

    def before(self, *ops: str) -> "Value":
        """Walks back along first operands for as long as it meets these operations."""
        value = self
        while node := value.made_by(*ops):
            value = node.inputs[0]
        return value


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An operation in a graph.

    Attributes:
        eqn: Its equation.
        op: The name of the equation's primitive.
        position: Its index among the graph's nodes.
        index: The index in the graph of its equation, or of the inlined call that it came from.
        inside: The inlined calls that it came from, outermost first.
    """

    eqn: Eqn
    op: str
    position: int
    index: int
    inside: tuple[Eqn, ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)


class Graph:
    """The operations of a jaxpr, in order. A loop, a branch or a call with matmuls is one node.

    Attributes:
        eqns: The jaxpr's equations, after `_flattened`. An index refers to these.
        inputs: The jaxpr's constants, and then its inputs.
        analyses: A cache for results that are computed from this graph alone.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        body = opened(jaxpr)
        self.eqns = list(_flattened(body.eqns))
        self.nodes: list[Node] = []
        self.analyses: dict[Hashable, Any] = {}
        self._values = {v: Value(v.aval) for v in (*body.constvars, *body.invars)}
        self.inputs = list(self._values.values())
        for index, eqn in enumerate(self.eqns):
            self._add(eqn, self._values, index, ())
        self.outputs = self.values(body.outvars)
        for value in self.outputs:
            value.is_output = True

    @functools.cached_property
    def mesh(self) -> AbstractMesh:
        """The mesh that its arrays are on. It is empty if their types show none."""
        values = (*self.inputs, *(x for node in self.nodes for x in node.outputs))
        meshes = (x.aval.sharding.mesh for x in values if isinstance(x.aval, ShapedArray))
        return next((mesh for mesh in meshes if not mesh.empty), AbstractMesh((), ()))

    def values(self, atoms: Iterable[Atom]) -> list[Value]:
        """Returns the values for some of the jaxpr's variables and literals."""
        return _read(self._values, atoms)

    def nodes_at(self, index: int) -> list[Node]:
        """Returns the nodes that came from the jaxpr's equation at `index`."""
        start, end = (
            bisect.bisect_left(self.nodes, i, key=lambda n: n.index) for i in (index, index + 1)
        )
        return self.nodes[start:end]

    def _add(self, eqn: Eqn, known: dict[Atom, Value], index: int, inside: tuple[Eqn, ...]) -> None:
        inputs = _read(known, eqn.invars)
        if _is_inlined(eqn):
            body = opened(calls.bodies(eqn)[0].jaxpr)
            inner = dict(zip(body.invars, inputs, strict=True))
            for nested in body.eqns:
                self._add(nested, inner, index, (*inside, eqn))
            known.update(zip(eqn.outvars, _read(inner, body.outvars), strict=True))
            return
        node = Node(eqn, op(eqn), len(self.nodes), index, inside, inputs)
        node.outputs = [Value(v.aval, node) for v in eqn.outvars]
        if node.op in traits.PLACEMENTS:  # `shard_map` puts a `pvary` on every literal.
            node.outputs[0].literal = inputs[0].literal
        for value in dict.fromkeys(inputs):
            value.users.append(node)
        self.nodes.append(node)
        known.update(zip(eqn.outvars, node.outputs, strict=True))


_graphs: weakref.WeakKeyDictionary[OpenJaxpr, Graph] = weakref.WeakKeyDictionary()


def graph_of(jaxpr: Jaxpr) -> Graph:
    """Returns the graph of a jaxpr, which is built once."""
    if (body := opened(jaxpr)) not in _graphs:
        _graphs[body] = Graph(jaxpr)
    return _graphs[body]


def _read(known: dict[Atom, Value], atoms: Iterable[Atom]) -> list[Value]:
    return [
        Value(v.aval, literal=v.val) if isinstance(v, core.Literal) else known[v] for v in atoms
    ]


def walk(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yields each item of `start`, and each that `neighbours` leads to, once and depth first."""
    seen, pending = set(), list(start)
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            yield item
            pending += neighbours(item)


def upstream(values: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """Returns `values` and all that they are computed from, but nothing behind `stop`."""
    return list(walk(values, lambda x: x.operands if x not in stop else ()))


def _flattened(eqns: Iterable[Eqn]) -> Iterator[Eqn]:
    """Yields the equations, with a body's own in place of each inlined call that is irregular.

    A rewrite finds nodes, but replaces whole equations. The two agree only if a call has one result
    that depends on all its operands. Otherwise, replacing the call for the sake of one result would
    lose the others, and an unread operand would keep a value alive that no node reads.
    """
    for eqn in eqns:
        if op(eqn) != Op.JIT or not _is_inlined(eqn) or _is_regular(eqn):
            yield eqn
        else:
            yield from _flattened(calls.equations_of(eqn))


def _is_regular(call: Eqn) -> bool:
    graph = graph_of(calls.bodies(call)[0].jaxpr)
    if _is_regular not in graph.analyses:
        has_one_result = len(graph.outputs) == 1 and graph.outputs[0].maker is not None
        reads_all = set(upstream(graph.outputs)).issuperset(graph.inputs)
        graph.analyses[_is_regular] = has_one_result and reads_all
    return graph.analyses[_is_regular]


def _is_inlined(eqn: Eqn) -> bool:
    """Whether a call equals its body, gradient included, and has nothing in it to downcast."""
    if op(eqn) != Op.JIT:
        is_softmax = calls.plain_rule_name(eqn) in (SOFTMAX_FUNCTION, LOGSUMEXP_FUNCTION)
        # With `where`, a row may be empty, and then only JAX's own rule avoids a NaN.
        if not is_softmax or any(v.aval.dtype == bool for v in eqn.invars):
            return False
    if opened(calls.bodies(eqn)[0].jaxpr).constvars or eqn.effects:
        return False
    if calls.contains(eqn, lambda e: matmuls.is_matmul_like(e) or calls.has_user_rule(e)):
        return False
    return op(eqn) != Op.JIT or not calls.has_own_shardings(eqn) or _is_regular(eqn)


def depend_on_inputs(jaxpr: Jaxpr) -> list[bool]:
    """Returns, for each output, whether it may be computed from an input.

    Every result of a call counts as depending on every operand. The layout of stored 8-bit
    optimizer states follows from this answer, so it must not become more precise.
    """
    body = opened(jaxpr)
    reached = reached_from(body.eqns, body.invars)
    return [not reached.isdisjoint(variables([v])) for v in body.outvars]
