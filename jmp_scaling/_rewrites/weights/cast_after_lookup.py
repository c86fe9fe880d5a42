"""Casts a table after a lookup in it, instead of before.

    table.astype(bfloat16)[ids]  # As written, for instance by Flax's embeddings.
    table[ids].astype(bfloat16)  # As run.

Conditions: the table is a trained float32 parameter. Both forms give the same rows.

Gain: accuracy. The gradient of a lookup is a sum over equal ids, which is taken in the dtype of the
table. In bfloat16, a sum stops growing after a few hundred equal terms, so frequent rows would lose
most of their gradient.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._jax import cache, calls, traits
from jmp_scaling._jax.evaluate import evaluate, variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened, scan_layout


class _Table(NamedTuple):
    """A float32 parameter in place of a value of `dtype`. Its cast has been put off."""

    array: jax.Array
    dtype: np.dtype


_Value: TypeAlias = jax.Array | _Table


def with_casts_after_lookups(jaxpr: Jaxpr, parameters: Iterable[int]) -> Jaxpr:
    """Moves each cast of the inputs at `parameters` past the lookups that follow it."""
    inputs, tables = opened(jaxpr).invars, _narrowly_looked_up(jaxpr)
    chosen = {i for i in parameters if inputs[i] in tables and inputs[i].aval.dtype == jnp.float32}
    return _retraced(jaxpr, chosen) if chosen else jaxpr


def _narrowly_looked_up(jaxpr: Jaxpr) -> set[Atom]:
    """Returns the variables that reach a 16-bit lookup through nothing but casts and moves."""
    found: set[Atom] = set()
    for eqn in reversed(opened(jaxpr).eqns):
        if op(eqn) == Op.GATHER:
            dtype = eqn.invars[0].aval.dtype
            found.update(variables(eqn.invars[:1]) if dtype in (jnp.bfloat16, jnp.float16) else ())
        elif _moves_or_casts(eqn) and not found.isdisjoint(eqn.outvars):
            found.update(variables(eqn.invars[:1]))
        for body in _bodies(eqn):
            inner = _narrowly_looked_up(body.jaxpr)
            pairs = zip(body.positions, opened(body.jaxpr).invars, strict=True)
            found.update(
                variables(eqn.invars[i] for i, v in pairs if v in inner and _enters(eqn, i))
            )
    return found


def _moves_or_casts(eqn: Eqn) -> bool:
    if op(eqn) == Op.CONVERT:
        return all(jnp.issubdtype(v.aval.dtype, jnp.floating) for v in (*eqn.invars, *eqn.outvars))
    return op(eqn) in traits.REARRANGEMENTS


def _bodies(eqn: Eqn) -> list[calls.Body]:
    """Returns the bodies of a call whose operands may change their dtype."""
    can_retrace = op(eqn) in (Op.JIT, Op.CHECKPOINT, Op.SCAN, Op.COND, Op.SHARD_MAP)
    return calls.bodies(eqn) if can_retrace and not is_hijax_call(eqn) else []


def _enters(call: Eqn, position: int) -> bool:
    """Whether a call's operand may change its dtype. A scan's carry may not."""
    consts, carry = scan_layout(call) if op(call) == Op.SCAN else (0, 0)
    return not consts <= position < consts + carry


def _retraced(jaxpr: Jaxpr, positions: set[int]) -> Jaxpr:
    """Returns a jaxpr that takes the inputs at `positions` in float32, and casts them late."""
    inputs, tables = opened(jaxpr).invars, _narrowly_looked_up(jaxpr)

    def apply(eqn: Eqn, operands: list[_Value]) -> Sequence[_Value]:
        pairs = enumerate(zip(operands, eqn.invars, strict=True))
        taken = {i for i, (x, v) in pairs if isinstance(x, _Table) and v in tables}
        if taken and _bodies(eqn):
            return _bind_call(eqn, operands, taken)
        if 0 in taken and isinstance(table := operands[0], _Table):
            dtype, is_on_path = eqn.outvars[0].aval.dtype, not tables.isdisjoint(eqn.outvars)
            args = [table.array, *map(_cast, operands[1:])]
            if op(eqn) == Op.GATHER:
                return [_cast(_Table(calls.bind(eqn, args)[0], dtype))]
            if is_on_path and op(eqn) in traits.REARRANGEMENTS:
                return [_Table(x, dtype) for x in calls.bind(eqn, args)]
            # A second cast to another dtype would round twice, and so cannot be put off too.
            if is_on_path and op(eqn) == Op.CONVERT and table.dtype in (jnp.float32, dtype):
                return [_Table(table.array, dtype)]
        return calls.bind(eqn, list(map(_cast, operands)))

    def run(*xs: jax.Array) -> list[jax.Array]:
        args = [_Table(x, inputs[i].aval.dtype) if i in positions else x for i, x in enumerate(xs)]
        return list(map(_cast, evaluate(jaxpr, args, apply)))

    dtypes = [np.dtype(np.float32) if i in positions else None for i in range(len(inputs))]
    return calls.retrace(run, jaxpr, dtypes)


def _bind_call(eqn: Eqn, operands: list[_Value], tables: set[int]) -> list[jax.Array]:
    """Runs a call with the operands at `tables` in float32, to be cast inside its bodies."""
    wide = {i: x.array for i, x in enumerate(operands) if isinstance(x, _Table)}
    wide = {i: x for i, x in wide.items() if i in tables and _enters(eqn, i)}

    def retraced(body: calls.Body) -> Jaxpr:
        inner = {n for n, i in enumerate(body.positions) if i in wide}
        how = "lookups", frozenset(inner)
        return cache.rewritten(body.jaxpr, how, lambda: _retraced(body.jaxpr, inner))

    args = [wide[i] if i in wide else _cast(x) for i, x in enumerate(operands)]
    bodies = _bodies(eqn)
    if op(eqn) == Op.SHARD_MAP:
        return calls.bind_shard_map(eqn, args, lambda: retraced(bodies[0]))
    return calls.bind(eqn, args, calls.with_bodies(eqn, list(map(retraced, bodies))))


def _cast(x: _Value) -> jax.Array:
    return lax.convert_element_type(x.array, x.dtype) if isinstance(x, _Table) else x
