"""Dataflow analysis over a whole program, through its calls, branches and loops.

An analysis gives each value a *fact*, such as "this reaches a softmax". It says only how facts
cross one primitive, and how two facts combine. This engine carries them into and out of bodies, and
repeats a loop's body until they stop changing. This finds what depends on the first input:

    tainted = Flow(False, lambda frame, node, xs: [any(xs)] * len(node.outputs))
    facts = forward(tainted, Frame(jaxpr), [True, False, False])
"""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Self, TypeAlias, TypeVar

from jmp_scaling._graph.constants import Constants, is_concrete
from jmp_scaling._graph.graph import Node, Value, graph_of
from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.names import ACTIVATION_FUNCTIONS, Op
from jmp_scaling._jax.types import Eqn, Jaxpr

Fact = TypeVar("Fact")


class Frame:
    """One call of a jaxpr. A layer that is called twice has one graph, and two frames.

    Attributes:
        inputs: The values that a caller passes. The graph's constants are not among them.
        callers: The calls, loops and branches around it, innermost first.
        bodies: For each call, loop or branch in the graph, the frames of its bodies. An activation
            function such as `relu` counts as a primitive.
    """

    def __init__(self, jaxpr: Jaxpr, callers: tuple["Call", ...] = ()) -> None:
        self.jaxpr, self.graph, self.callers = jaxpr, graph_of(jaxpr), callers
        self.inputs = self.graph.values(versions.opened(jaxpr).invars)
        self.bodies = {
            node: [Frame(body.jaxpr, (Call(self, node), *callers)) for body in bodies]
            for node in self.graph.nodes
            if (bodies := calls.bodies(node.eqn))
            and calls.plain_rule_name(node.eqn) not in ACTIVATION_FUNCTIONS
        }

    def calls(self) -> Iterator["Call"]:
        """Yields the nodes at any depth, in program order. A call comes after its bodies' nodes."""
        for node in self.graph.nodes:
            for body in self.bodies.get(node, ()):
                yield from body.calls()
            yield Call(self, node)

    def primitives(self) -> Iterator["Call"]:
        """Yields those of `calls` that have no body."""
        return (call for call in self.calls() if call.node not in call.frame.bodies)

    @functools.cached_property
    def aliases(self) -> dict[Value, Value]:
        """The caller's value for each input that always equals one. A loop's carry does not."""
        if not self.callers:
            return {}
        outer, node = self.callers[0]
        body = calls.bodies(node.eqn)[outer.bodies[node].index(self)]
        pairs, fixed = zip(self.inputs, body.positions, strict=True), calls.fixed_operands(node.eqn)
        # A `shard_map` gives its body only a part of a value that it splits.
        return {
            x: node.inputs[i] for x, i in pairs if i < fixed and x.shape == node.inputs[i].shape
        }

    @functools.cached_property
    def constants(self) -> Constants:
        """What is known of its inputs while tracing."""
        outer = self.callers[0].frame.constants if self.callers else Constants()
        pairs = zip(self.graph.inputs, versions.consts_of(self.jaxpr), strict=False)
        arrays = {value: x for value, x in pairs if is_concrete(x)}
        return Constants({**outer.arrays, **arrays}, {**outer.aliases, **self.aliases})


class Call(NamedTuple):
    """A node in one particular frame."""

    frame: Frame
    node: Node

    @property
    def eqns(self) -> list[Eqn]:
        """Its equation, and then those of the calls around it, innermost first."""
        return [self.node.eqn, *self.node.inside[::-1], *(x.node.eqn for x in self.frame.callers)]


@dataclasses.dataclass(frozen=True)
class Flow(Generic[Fact]):
    """An analysis.

    Attributes:
        empty: The fact of a value about which nothing is known yet.
        transfer: Going forward, maps the facts of a primitive's operands to those of its results.
            Going backward, the reverse.
        join: Combines two facts. It must be able to grow a fact only a finite number of times.
        predicate: Going backward, the fact for the condition of a branch or a loop whose results
            have any fact.
        through_conditions: Whether facts also pass between that condition and those results.
    """

    empty: Fact
    transfer: Callable[[Frame, Node, list[Fact]], Sequence[Fact]]
    join: Callable[[Fact, Fact], Fact] = operator.or_
    predicate: Fact | None = None
    through_conditions: bool = False


_Slot: TypeAlias = tuple[Frame, Value]
_Edges: TypeAlias = list[tuple[_Slot, _Slot]]  # From where a value is made to where it is read.


class Facts(Generic[Fact]):
    """The result of an analysis."""

    def __init__(self, flow: Flow[Fact], is_backward: bool) -> None:
        self._flow, self._is_backward = flow, is_backward
        self._known = collections.defaultdict[Frame, dict[Value, Fact]](dict)

    def of(self, frame: Frame, values: Iterable[Value]) -> list[Fact]:
        """Returns the facts of some of a frame's values."""
        known = self._known[frame]
        return [known.get(value, self._flow.empty) for value in values]

    def joined(self, frame: Frame, values: Iterable[Value]) -> Fact:
        """Returns the fact of some values together."""
        return functools.reduce(self._flow.join, self.of(frame, values), self._flow.empty)

    def _run(
        self, frame: Frame, ends: Iterable[tuple[Value, Fact]], others: Mapping[_Slot, Fact]
    ) -> Self:
        for (owner, value), fact in (*others.items(), *(((frame, x), y) for x, y in ends)):
            self._add(owner, [value], [fact])
        self._visit(frame)
        return self

    def _add(self, frame: Frame, values: Iterable[Value], facts: Iterable[Fact]) -> bool:
        """Joins new facts into the known ones, and returns whether any changed."""
        known, changed = self._known[frame], False
        for value, fact in zip(values, facts, strict=True):
            old = known.get(value, self._flow.empty)
            known[value] = self._flow.join(old, fact)
            changed |= known[value] != old
        return changed

    def _visit(self, frame: Frame) -> None:
        for node in frame.graph.nodes[:: -1 if self._is_backward else 1]:
            if node in frame.bodies:
                self._visit_bodies(frame, node)
                continue
            source, target = (node.inputs, node.outputs)[:: -1 if self._is_backward else 1]
            self._add(frame, target, self._flow.transfer(frame, node, self.of(frame, source)))

    def _visit_bodies(self, frame: Frame, node: Node) -> None:
        entries, carries, exits = _edges(frame, node)
        if self._flow.through_conditions and (test := condition(frame, node)):
            exits += [(test, (frame, result)) for result in node.outputs]
        self._cross(exits if self._is_backward else entries)
        if self._flow.predicate is not None and (test := condition(frame, node)):
            if self.joined(frame, node.outputs) != self._flow.empty:
                self._add(test[0], [test[1]], [self._flow.predicate])
        changed = True
        while changed:
            for body in frame.bodies[node]:
                self._visit(body)
            changed = self._cross(carries)
        self._cross(entries if self._is_backward else exits)

    def _cross(self, edges: _Edges) -> bool:
        """Carries facts along edges, and returns whether any changed."""
        changed = False
        for edge in edges:
            (frame, value), (other_frame, other) = edge[::-1] if self._is_backward else edge
            changed |= self._add(other_frame, [other], self.of(frame, [value]))
        return changed


def forward(
    flow: Flow[Fact], frame: Frame, inputs: Sequence[Fact] = (), others: Mapping[_Slot, Fact] = {}
) -> Facts[Fact]:
    """Runs an analysis from facts about the graph's last inputs, and about any `others`."""
    last = zip(frame.graph.inputs[::-1], inputs[::-1], strict=False)
    return Facts(flow, is_backward=False)._run(frame, last, others)


def backward(
    flow: Flow[Fact], frame: Frame, outputs: Sequence[Fact] = (), others: Mapping[_Slot, Fact] = {}
) -> Facts[Fact]:
    """Runs an analysis from facts about the graph's first outputs, and about any `others`."""
    first = zip(frame.graph.outputs, outputs, strict=False)
    return Facts(flow, is_backward=True)._run(frame, first, others)


def reached(frame: Frame, inputs: Sequence[bool], sources: Iterable[_Slot] = ()) -> Facts[bool]:
    """Finds the values that depend in any way on the flagged inputs, or on `sources`."""

    def transfer(_: Frame, node: Node, operands: list[bool]) -> list[bool]:
        return [any(operands)] * len(node.outputs)

    flow = Flow(False, transfer, through_conditions=True)
    return forward(flow, frame, inputs, dict.fromkeys(sources, True))


def _edges(frame: Frame, node: Node) -> tuple[_Edges, _Edges, _Edges]:
    """Returns the edges into a call's bodies, from one iteration to the next, and out again."""
    bodies = frame.bodies[node]
    entries: _Edges = [
        ((frame, node.inputs[position]), (inner, value))
        for inner, body in zip(bodies, calls.bodies(node.eqn), strict=True)
        for value, position in zip(inner.inputs, body.positions, strict=True)
    ]
    exits: _Edges = [
        ((inner, value), (frame, result))
        for inner in (bodies[1:] if node.op == Op.WHILE else bodies)  # Not the loop's condition.
        for value, result in zip(inner.graph.outputs, node.outputs, strict=True)
    ]
    if node.op == Op.WHILE:  # It may run no iteration.
        pairs = zip(node.inputs[::-1], node.outputs[::-1], strict=False)
        exits += [((frame, value), (frame, result)) for value, result in pairs]
    carries: _Edges = []
    for inner in bodies if node.op in (Op.SCAN, Op.WHILE) else ():
        start, count = len(inner.inputs) - len(node.outputs), len(node.outputs)
        if node.op == Op.SCAN:
            start, count = versions.scan_layout(node.eqn)
        pairs = zip(bodies[-1].graph.outputs, inner.inputs[start : start + count], strict=False)
        carries += [((bodies[-1], result), (inner, value)) for result, value in pairs]
    return entries, carries, exits


def condition(frame: Frame, node: Node) -> _Slot | None:
    """Returns the value that selects a branch, or that ends a while loop."""
    if node.op == Op.WHILE:
        test = frame.bodies[node][0]
        return test, test.graph.outputs[0]
    return (frame, node.inputs[0]) if node.op == Op.COND else None
