"""Running a jaxpr eagerly, one operation at a time, with its loops and branches in Python.

`diagnose` and `tune` use this to see every intermediate value, including those inside `jit` and
`scan`. Each kind and shape of operation is compiled once, however deep the model is.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr

Value: TypeAlias = Any  # An array, or whatever a subclass of `Stepper` wraps arrays in.


class Stepper:
    """Runs jaxprs eagerly.

    To observe the run, override `equation` or `operation`. A subclass that wraps the arrays in
    its own type must also override `array`, `row` and `stack`.
    """

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        return evaluate(jaxpr, args, self.equation)

    def equation(self, eqn: Eqn, args: list[Value]) -> list[Value]:
        """Runs an equation. Steps into calls, loops and branches, but not into a `shard_map`."""
        bodies = [body.jaxpr for body in calls.bodies(eqn)]
        if not bodies or op(eqn) == Op.SHARD_MAP or calls.repeats(eqn) == 0:
            return self.operation(eqn, args)
        if op(eqn) == Op.COND:
            return self.run(bodies[int(self.array(args[0]))], args[1:])
        if op(eqn) == Op.SCAN:
            return self._scan(eqn, bodies[0], args)
        if op(eqn) == Op.WHILE:
            first, last = calls.while_layout(eqn)
            carry = args[last:]
            while self.array(self.run(bodies[0], args[:first] + carry)[0]):
                carry = self.run(bodies[1], args[first:last] + carry)
            return carry
        return self.run(bodies[0], args)

    def operation(self, eqn: Eqn, args: list[Value]) -> list[Value]:
        """Runs an equation as a single operation."""
        apply = functools.partial(calls.bind, eqn)
        return (jax.jit(apply) if op(eqn) == Op.SHARD_MAP else apply)(args)

    def array(self, x: Value) -> jax.Array:
        """Returns the array in a value, such as a loop's predicate."""
        return x

    def row(self, x: Value, index: int) -> Value:
        """Returns one iteration's slice of a scan's input."""
        return x[index]

    def stack(self, rows: Sequence[Value]) -> Value:
        """Returns a scan's output, given that of each iteration."""
        return jnp.stack(rows)

    def _scan(self, eqn: Eqn, body: Jaxpr, args: list[Value]) -> list[Value]:
        consts, carried = versions.scan_layout(eqn)
        carry, xs, rows = args[consts : consts + carried], args[consts + carried :], {}
        for i in range(calls.repeats(eqn))[:: -1 if eqn.params["reverse"] else 1]:
            out = self.run(body, args[:consts] + carry + [self.row(x, i) for x in xs])
            carry, rows[i] = out[:carried], out[carried:]
        return carry + list(map(self.stack, zip(*(rows[i] for i in sorted(rows)), strict=True)))
