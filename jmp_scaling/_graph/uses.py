"""What becomes of each value, through calls, loops and branches."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from jmp_scaling._graph.graph import Node, Value, graph_of
from jmp_scaling._jax import calls, matmuls, traits, versions
from jmp_scaling._jax.names import LOGSUMEXP_FUNCTION, MATMULS, SOFTMAX_FUNCTION, Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened


class Use(enum.Flag):
    """Where a value goes before it meets a matmul."""

    NONE = 0
    EXPONENTIAL = enum.auto()  # As in a softmax, where an absolute error becomes a relative one.
    ORDERING = enum.auto()  # Where values that round alike change places.
    PERIODIC = enum.auto()  # Where only the low bits of a large value count.
    OUTPUT = enum.auto()
    MATMUL = enum.auto()


_OWN_USES = {
    name: use
    for use, names in [
        (Use.EXPONENTIAL, traits.EXPONENTIALS),
        (Use.ORDERING, traits.ORDERINGS),
        (Use.PERIODIC, traits.PERIODIC),
    ]
    for name in names
}


def uses_in(jaxpr: Jaxpr, of_outputs: Sequence[Use]) -> dict[Value, Use]:
    """The uses of the values in a jaxpr's graph, given those of its outputs."""
    graph, key = graph_of(jaxpr), tuple(of_outputs)
    if key not in graph.analyses:
        uses: dict[Value, Use] = {}
        _spread(uses, graph.outputs, of_outputs)
        for node in reversed(graph.nodes):
            _spread(
                uses, node.inputs, _of_operands(node, [uses.get(x, Use.NONE) for x in node.outputs])
            )
        graph.analyses[key] = uses
    return graph.analyses[key]


def of_body_outputs(eqn: Eqn, of_results: Sequence[Use]) -> list[list[Use]]:
    """The uses of the outputs of each of an equation's bodies, given those of its results."""
    bodies = [body.jaxpr for body in calls.bodies(eqn)]
    if op(eqn) not in (Op.SCAN, Op.WHILE):
        return [list(of_results) for _ in bodies]
    if op(eqn) == Op.SCAN:
        start, count = versions.scan_layout(eqn)
        uses, tests = list(of_results), []
    else:
        count = len(of_results)
        start, tests = len(opened(bodies[1]).invars) - count, [[Use.OUTPUT]]
        tested = _of_inputs(bodies[0], tests[0])
        uses = list(map(operator.or_, of_results, tested[len(tested) - count :]))
    while True:  # The next iteration uses the carry too.
        again = _of_inputs(bodies[-1], uses)[start : start + count]
        more = [*map(operator.or_, uses, again), *uses[count:]]
        if more == uses:
            return [*tests, uses]
        uses = more


def _of_inputs(jaxpr: Jaxpr, of_outputs: Sequence[Use]) -> list[Use]:
    uses = uses_in(jaxpr, of_outputs)
    return [uses.get(x, Use.NONE) for x in graph_of(jaxpr).values(opened(jaxpr).invars)]


def _of_operands(node: Node, of_results: list[Use]) -> list[Use]:
    eqn, together = node.eqn, functools.reduce(operator.or_, of_results, Use.NONE)
    if node.op in MATMULS:
        together = Use.MATMUL
    elif node.op == Op.POWER:
        return [together, together | Use.EXPONENTIAL]
    elif name := calls.plain_rule_name(eqn):  # An activation's own `exp` does no harm.
        together |= Use.EXPONENTIAL if name in (LOGSUMEXP_FUNCTION, SOFTMAX_FUNCTION) else Use.NONE
    elif bodies := calls.bodies(eqn):
        found = [Use.NONE] * len(node.inputs)
        for body, uses in zip(bodies, of_body_outputs(eqn, of_results), strict=True):
            for position, use in zip(body.positions, _of_inputs(body.jaxpr, uses), strict=True):
                found[position] |= use
        return found
    else:
        together |= Use.MATMUL if matmuls.may_hold_matmul(eqn) else _OWN_USES.get(node.op, Use.NONE)
    return [together] * len(node.inputs)


def _spread(uses: dict[Value, Use], values: Iterable[Value], more: Iterable[Use]) -> None:
    for value, use in zip(values, more, strict=True):
        uses[value] = uses.get(value, Use.NONE) | use


def is_read_as_data(jaxpr: Jaxpr) -> list[bool]:
    """For each input, whether something reads it and nothing makes a random key of it."""
    graph = graph_of(jaxpr)
    inputs = graph.values(opened(jaxpr).invars)
    return [bool(x.users or x.is_output) and not _becomes_key(x) for x in inputs]


def _becomes_key(start: Value) -> bool:
    seen, pending = {start}, [start]
    while pending:
        for user in (value := pending.pop()).users:
            if user.op in traits.MAKE_RANDOM_BITS:
                return True
            for body in calls.bodies(user.eqn):
                inner = graph_of(body.jaxpr).values(opened(body.jaxpr).invars)
                given = zip(inner, body.positions, strict=True)
                if any(_becomes_key(x) for x, i in given if user.inputs[i] is value):
                    return True
            # A key's words stay integers until they are one.
            new = {x for x in user.outputs if jnp.issubdtype(x.aval.dtype, jnp.integer)} - seen
            seen |= new
            pending += new
    return False
