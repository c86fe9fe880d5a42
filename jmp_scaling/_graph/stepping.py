"""Running a jaxpr one operation at a time, with its loops and branches in Python.

Each kind and shape of operation is compiled once, however deep the model is.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.evaluate import Values
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import opened


class Stepper:
    """Runs jaxprs eagerly. A subclass can watch each equation, and wrap the values."""

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        body, values = opened(jaxpr), Values.of(jaxpr, args)
        for index, eqn in enumerate(body.eqns):
            values.advance(index, eqn.invars, eqn.outvars, functools.partial(self.equation, eqn))
        return values.read(body.outvars)

    def equation(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        bodies = [body.jaxpr for body in calls.bodies(eqn)]
        if not bodies or op(eqn) == Op.SHARD_MAP or not calls.iterations(eqn):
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

    def operation(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        """Runs an equation whole."""
        apply = functools.partial(calls.bind, eqn)
        with eqn.ctx.manager:
            return (jax.jit(apply) if op(eqn) == Op.SHARD_MAP else apply)(args)

    def array(self, x: Any) -> Any:
        return x

    def row(self, x: Any, index: int) -> Any:
        return x[index]

    def stack(self, rows: Sequence[Any]) -> Any:
        return jnp.stack(rows)

    def _scan(self, eqn: Eqn, body: Jaxpr, args: list[Any]) -> list[Any]:
        consts, carried = versions.scan_layout(eqn)
        carry, xs, rows = args[consts : consts + carried], args[consts + carried :], {}
        for i in calls.iterations(eqn):
            out = self.run(body, args[:consts] + carry + [self.row(x, i) for x in xs])
            carry, rows[i] = out[:carried], out[carried:]
        return carry + list(map(self.stack, zip(*(rows[i] for i in sorted(rows)), strict=True)))
