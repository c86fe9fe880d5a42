"""Evaluates a program while reading or replacing the results or operands of some nodes.

The nodes may be inside `jit`, `checkpoint` and `scan`. In a scan, a node's result has a leading
axis of iterations.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._base.axes import vary
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import calls, closures, sources, versions
from jmp_scaling._jax.evaluate import inputs_of, run_equations
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Eqn

_OPENED = (Op.JIT, Op.CHECKPOINT, Op.SCAN)
_Arrays: TypeAlias = Sequence[Any]  # None stands for an array that is not needed.
_Results: TypeAlias = dict[int, Array]  # By a tap's number, since the keys of a pytree must sort.


class Operand(NamedTuple):
    """One operand of a node. Replacing it leaves the value's other readers as they are."""

    call: Call
    position: int


@dataclasses.dataclass(frozen=True)
class Salt:
    """The key of a node that draws random numbers. The integer given for it is folded into that."""

    call: Call


_SALT = -2  # Its place among a node's marks.
Tap: TypeAlias = Call | Operand | Salt  # A `Call` stands for the node's only result.


def call_of(tap: Tap) -> Call:
    return tap if isinstance(tap, Call) else tap.call


def find_needed(
    frame: Frame, outputs: Sequence[bool], given: Collection[Tap] = (), taps: Collection[Tap] = ()
) -> Facts[bool]:
    """Finds the values that some outputs and the `taps` need, if those in `given` are known."""
    given, taps = set(given), set(taps)

    def transfer(frame: Frame, node: Node, results: list[bool]) -> list[bool]:
        call = Call(frame, node)
        runs = call in taps or (any(results) and call not in given)
        operands = (Operand(call, i) for i in range(len(node.inputs)))
        return [x in taps or (runs and x not in given) for x in operands]

    return dataflow.backward(Flow(False, transfer, predicate=True), frame, outputs)


def can_tap(call: Call) -> bool:
    """Whether `run_tapped` can read and replace a node."""
    return all(caller.node.op in _OPENED for caller in call.frame.callers)


def scan_lengths(call: Call) -> list[int]:
    """Returns the lengths of the scans that a node is inside."""
    return [calls.repeats(node.eqn) for _, node in call.frame.callers if node.op == Op.SCAN]


def run_tapped(
    frame: Frame,
    inputs: _Arrays,
    given: Mapping[Tap, Array],
    taps: Sequence[Tap],
    outputs: Sequence[bool] | None = None,
) -> tuple[_Arrays, list[Array]]:
    """Returns a program's outputs, and the values of `taps`.

    Args:
        frame: The program.
        inputs: Its inputs. One that is not needed may be None.
        given: Arrays to use in place of some results and operands.
        taps: What to read. Differentiate the values returned for these, and not the outputs.
        outputs: Which of the first outputs to compute, with what they need. None runs everything.
    """
    numbers = {tap: i for i, tap in enumerate([*taps, *given])}
    marks: dict[Call, dict[int | None, int]] = {}
    for tap, number in numbers.items():
        position = tap.position if isinstance(tap, Operand) else None
        marks.setdefault(call_of(tap), {})[_SALT if isinstance(tap, Salt) else position] = number
    needed = None if outputs is None else find_needed(frame, outputs, given, taps)
    feeds_tap = find_needed(frame, [], given, taps)
    known = {numbers[tap]: x for tap, x in given.items()}
    results, tapped = _Evaluation(marks, needed, feeds_tap).run(frame, inputs, known)
    return results, [tapped[i] for i in range(len(taps))]


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    marks: Mapping[Call, Mapping[int | None, int]]  # Taps' numbers by operand. None is the result.
    needed: Facts[bool] | None
    feeds_tap: Facts[bool]

    def run(self, frame: Frame, inputs: _Arrays, given: _Results) -> tuple[_Arrays, _Results]:
        tapped: _Results = {}
        graph, indices = frame.graph, itertools.count()

        def apply(eqn: Eqn, operands: _Arrays) -> _Arrays:
            nodes = graph.nodes_at(next(indices))
            if self.needed is None and not any(self._marks(frame, node) for node in nodes):
                return calls.bind(eqn, operands)
            values = dict(zip(graph.values(eqn.invars), operands, strict=True))
            for node in nodes:  # More than one if the equation is an inlined call.
                if self._is_needed(frame, node):
                    with contextlib.ExitStack() as stack:
                        for inner in (*node.inside, node.eqn)[1:]:
                            stack.enter_context(sources.context_of(inner))
                        args = [values.get(x, x.literal) for x in node.inputs]
                        results, new = self._apply(frame, node, args, given)
                    values.update(zip(node.outputs, results, strict=True))
                    tapped.update(new)
            return [values.get(x, x.literal) for x in graph.values(eqn.outvars)]

        known, outputs = inputs_of(frame.jaxpr, inputs), versions.opened(frame.jaxpr).outvars
        return run_equations(graph.eqns, known, outputs, apply), tapped

    def _apply(
        self, frame: Frame, node: Node, args: _Arrays, given: _Results
    ) -> tuple[_Arrays, _Results]:
        marks = self.marks.get(Call(frame, node), {})
        if (number := marks.get(None)) is not None:
            if number in given:
                return [given[number]], {}
            (result,) = calls.bind(node.eqn, args)
            # Otherwise a zero cotangent could meet a division by this slice's count of zero.
            is_last = not any(self.feeds_tap.of(frame, node.outputs))
            return [lax.stop_gradient(result) if is_last else result], {number: result}
        args = [given.get(marks.get(i, -1), x) for i, x in enumerate(args)]
        read = {n: args[i] for i, n in marks.items() if i is not None and n not in given}
        if node.op in _OPENED:
            results, tapped = self._open(frame, node, args, given)
            return results, tapped | read
        if self.needed and not any(self.needed.of(frame, node.outputs)):
            return [None] * len(node.outputs), read
        if _SALT in marks:
            args[0] = _salted(args[0], given[marks[_SALT]])
        return calls.bind(node.eqn, _filled(args, node.inputs)), read

    def _open(
        self, frame: Frame, node: Node, args: _Arrays, given: _Results
    ) -> tuple[_Arrays, _Results]:
        (body,) = frame.bodies[node]
        inner = (i for call in body.calls() for i in self.marks.get(call, {}).values())
        given = {i: given[i] for i in inner if i in given}
        if node.op == Op.SCAN:
            return self._scan(node.eqn, body, args, given)
        if node.op == Op.JIT:
            return self.run(body, args, given)
        return closures.call_again(node.eqn, [], [lambda: self.run(body, args, given)])

    def _scan(
        self, eqn: Eqn, body: Frame, args: _Arrays, given: _Results
    ) -> tuple[_Arrays, _Results]:
        start, count = versions.scan_layout(eqn)
        end, is_live = start + count, self._are_needed(body, body.graph.outputs)

        def live(arrays: _Arrays) -> _Arrays:
            return [x if keep else None for x, keep in zip(arrays, is_live, strict=False)]

        def step(*inputs: Any) -> list[Any]:
            results, tapped = self.run(body, inputs[:-1], inputs[-1])
            return [*live(results), tapped]

        first = live(_filled(args[start:end], body.inputs[start:end]))
        operands = [*args[:start], *first, *args[end:], given]
        *results, tapped = closures.call_again(eqn, operands, [step])
        return results, tapped

    def _marks(self, frame: Frame, node: Node) -> list[int]:
        """Returns the numbers of the tapped and given nodes among a node and its bodies."""
        inside = (call for body in frame.bodies.get(node, ()) for call in body.calls())
        return [
            n for call in (Call(frame, node), *inside) for n in self.marks.get(call, {}).values()
        ]

    def _is_needed(self, frame: Frame, node: Node) -> bool:
        is_read = self.needed is None or any(self.needed.of(frame, node.outputs))
        return is_read or bool(self._marks(frame, node))

    def _are_needed(self, frame: Frame, values: Sequence[Value]) -> list[bool]:
        return [True] * len(values) if self.needed is None else self.needed.of(frame, values)


def _filled(arrays: _Arrays, values: Sequence[Value]) -> _Arrays:
    """Puts zeros in place of the operands that a loop or a branch takes and does not need."""

    def zeros(value: Value) -> Array:
        return vary(jnp.zeros(value.shape, value.aval.dtype), value.aval.manual_axis_type.varying)

    return [zeros(value) if x is None else x for x, value in zip(arrays, values, strict=True)]


def _salted(keys: Array, salt: Array) -> Array:
    folded = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), salt)
    return folded.reshape(keys.shape)
