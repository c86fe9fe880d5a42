"""Evaluates a program while reading or replacing the results of some of its nodes.

The nodes may be inside `jit`, `checkpoint` and `scan`. In a scan, a node's result has a leading
axis of iterations.
"""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Call, Facts, Flow, Frame
from jmp_scaling._graph.graph import Node, Value
from jmp_scaling._jax import calls, sources, versions
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Eqn

_Arrays: TypeAlias = Sequence[Any]  # None stands for an array that is not needed.
_Results: TypeAlias = dict[int, Array]  # By a node's number, since the keys of a pytree must sort.


def find_needed(
    frame: Frame, outputs: Sequence[bool], given: Collection[Call], taps: Collection[Call]
) -> Facts[bool]:
    """Finds the values that some outputs and the `taps` need, if the `given` results are known."""

    def transfer(frame: Frame, node: Node, results: list[bool]) -> list[bool]:
        call = Call(frame, node)
        return [call in taps or (any(results) and call not in given)] * len(node.inputs)

    return dataflow.backward(Flow(False, operator.or_, transfer, True), frame, outputs)


def can_tap(frame: Frame, nodes: Collection[Call]) -> bool:
    """Whether `run_tapped` can reach all of these nodes."""
    return all(
        can_tap(body, nodes)
        if node.op in (Op.JIT, Op.CHECKPOINT, Op.SCAN)
        else not any(call in nodes for call in body.primitives())
        for node, bodies in frame.bodies.items()
        for body in bodies
    )


def run_tapped(
    frame: Frame,
    inputs: _Arrays,
    given: Mapping[Call, Array],
    taps: Sequence[Call],
    outputs: Sequence[bool] | None = None,
) -> tuple[_Arrays, list[Array]]:
    """Returns a program's outputs, and the results of the nodes in `taps`.

    Args:
        frame: The program.
        inputs: Its inputs. One that is not needed may be None.
        given: Results to use in place of those of some nodes.
        taps: The nodes to read. Their gradients flow only through the results returned here.
        outputs: Which outputs are needed. Nothing else is then computed. None runs everything.
    """
    numbers = {call: i for i, call in enumerate([*taps, *given])}
    needed = None if outputs is None else find_needed(frame, outputs, given, taps)
    known = {numbers[call]: x for call, x in given.items()}
    results, tapped = _Evaluation(numbers, needed).run(frame, inputs, known)
    return results, [tapped[i] for i in range(len(taps))]


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    numbers: Mapping[Call, int]
    needed: Facts[bool] | None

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

        return evaluate(frame.jaxpr, inputs, apply), tapped

    def _apply(
        self, frame: Frame, node: Node, args: _Arrays, given: _Results
    ) -> tuple[_Arrays, _Results]:
        if (number := self.numbers.get(Call(frame, node))) is not None:
            if number in given:
                return [given[number]], {}
            (result,) = calls.bind(node.eqn, args)
            # Otherwise a zero cotangent could meet a division by this slice's count of zero.
            return [lax.stop_gradient(result)], {number: result}
        if node.op not in (Op.JIT, Op.CHECKPOINT, Op.SCAN):
            return calls.bind(node.eqn, _filled(args, node.inputs)), {}
        (body,) = frame.bodies[node]
        given = {i: given[i] for i in self._marks(frame, node) if i in given}
        if node.op == Op.SCAN:
            return self._scan(node.eqn, body, args, given)
        if node.op == Op.JIT:
            return self.run(body, args, given)
        return calls.checkpoint_like(node.eqn, lambda: self.run(body, args, given))

    def _scan(
        self, eqn: Eqn, body: Frame, args: _Arrays, given: _Results
    ) -> tuple[_Arrays, _Results]:
        start, count = versions.scan_layout(eqn)
        end, is_live = start + count, self._are_needed(body, body.graph.outputs)

        def live(arrays: _Arrays) -> _Arrays:
            return [x if keep else None for x, keep in zip(arrays, is_live, strict=False)]

        def step(carry: _Arrays, xs: tuple[_Arrays, _Results]) -> tuple[_Arrays, Any]:
            results, tapped = self.run(body, [*args[:start], *carry, *xs[0]], xs[1])
            return live(results)[:count], (live(results)[count:], tapped)

        first = live(_filled(args[start:end], body.inputs[start:end]))
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        last, (stacked, tapped) = lax.scan(step, first, (args[end:], given), **options)
        return [*last, *stacked], tapped

    def _marks(self, frame: Frame, node: Node) -> list[int]:
        """Returns the numbers of the tapped and given nodes among a node and its bodies."""
        inside = (call for body in frame.bodies.get(node, ()) for call in body.primitives())
        return [self.numbers[c] for c in (Call(frame, node), *inside) if c in self.numbers]

    def _is_needed(self, frame: Frame, node: Node) -> bool:
        is_read = self.needed is None or any(self.needed.of(frame, node.outputs))
        return is_read or bool(self._marks(frame, node))

    def _are_needed(self, frame: Frame, values: Sequence[Value]) -> list[bool]:
        return [True] * len(values) if self.needed is None else self.needed.of(frame, values)


def _filled(arrays: _Arrays, values: Sequence[Value]) -> _Arrays:
    """Puts zeros in place of the operands that a loop or a branch takes and does not need."""
    pairs = zip(arrays, values, strict=True)
    return [jnp.zeros(value.shape, value.aval.dtype) if x is None else x for x, value in pairs]
