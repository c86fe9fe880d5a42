"""Casts each 16-bit parameter to float32 as late as possible, where the model sees float32.

    lax.scan(layer, x, stacked_weights)  # Stored in bfloat16.

A 16-bit array stays so through calls, loops, reshapes and transposes. A dot takes it directly, so
that its gradient comes out in 16 bits too.

Conditions: the cast comes before any point where the gradient is a sum, because that sum needs
float32: a value with several uses, a scan's constant, a gather or a broadcast. A frozen value has
no gradient, so it can stay in 16 bits for longer.

Gain: if the parameters were cast at the start, all of a scan's stacked weights would be in memory
in float32, and so would their gradients.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scaling._jax import cache, calls, matmuls, traits, versions
from jmp_scaling._jax.evaluate import evaluate, variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened


class Stored(NamedTuple):
    """A narrow array in place of a float32 value, and whether it is frozen (has no gradient)."""

    array: jax.Array
    frozen: bool


Value: TypeAlias = jax.Array | Stored


def run_widened(jaxpr: Jaxpr, args: Sequence[Value]) -> list[jax.Array]:
    """Returns the results of a jaxpr, some of whose float32 inputs are given as `Stored`."""
    body = opened(jaxpr)
    uses = collections.Counter(variables(v for eqn in body.eqns for v in eqn.invars))
    uses.update(variables(body.outvars))

    def widen_if_reused(values: Sequence[Value], atoms: Sequence[Atom]) -> list[Value]:
        pairs = zip(values, atoms, strict=True)
        return [_widened(x) if uses[v] > 1 and not _is_frozen(x) else x for x, v in pairs]

    def apply(eqn: Eqn, operands: list[Value]) -> Sequence[Value]:
        if any(isinstance(x, Stored) for x in operands):
            return widen_if_reused(_bind(eqn, operands), eqn.outvars)
        return calls.bind(eqn, list(map(_unwrapped, operands)))

    return list(map(_widened, evaluate(jaxpr, widen_if_reused(args, body.invars), apply)))


def _widened(x: Value) -> jax.Array:
    return lax.convert_element_type(x.array, jnp.float32) if isinstance(x, Stored) else x


def _unwrapped(x: Value) -> jax.Array:
    return x.array if isinstance(x, Stored) else x


def _is_frozen(x: Value) -> bool:
    return isinstance(x, Stored) and x.frozen


def _bind(eqn: Eqn, operands: list[Value]) -> Sequence[Value]:
    """Runs an equation that has a `Stored` operand, and casts only the operands that need it."""
    kind, is_frozen = op(eqn), _is_frozen(operands[0])
    if kind in traits.REARRANGEMENTS or (kind == Op.GATHER and is_frozen):
        results = calls.bind(eqn, list(map(_unwrapped, operands)))
        return [Stored(x, is_frozen or kind == Op.STOP_GRADIENT) for x in results]
    if kind in (Op.DOT, Op.RAGGED_DOT) and (narrow := _narrow_operand(eqn, operands)) is not None:
        args = [_unwrapped(x) if i == narrow else _widened(x) for i, x in enumerate(operands)]
        return [matmuls.Product.of(eqn)(*args, dtype=eqn.outvars[0].aval.dtype)]
    if kind in (Op.JIT, Op.CHECKPOINT, Op.SCAN, Op.COND, Op.SHARD_MAP) and not is_hijax_call(eqn):
        inputs = [x if _can_pass_narrow(eqn, i, x) else _widened(x) for i, x in enumerate(operands)]
        return _bind_call(eqn, inputs)
    return calls.bind(eqn, list(map(_widened, operands)))


def _narrow_operand(eqn: Eqn, operands: list[Value]) -> int | None:
    """Returns the position of the operand that a dot can take in 16 bits, if there is one.

    The other operand stays float32, so the result does too.
    """
    if matmuls.requested_precision(eqn) or any(v.aval.dtype != jnp.float32 for v in eqn.invars[:2]):
        return None
    stored = (i for i in (1, 0) if isinstance(operands[i], Stored))
    return next((i for i in stored if _unwrapped(operands[i]).dtype.itemsize == 2), None)


def _can_pass_narrow(eqn: Eqn, position: int, x: Value) -> bool:
    """Whether a call's operand can stay narrow inside the call."""
    if op(eqn) == Op.SCAN:
        consts, carry = versions.scan_layout(eqn)
        return position >= consts + carry or (position < consts and _is_frozen(x))
    return op(eqn) != Op.SHARD_MAP or _is_frozen(x)  # Its devices would add up narrow gradients.


def _bind_call(eqn: Eqn, operands: list[Value]) -> list[jax.Array]:
    """Runs a call, a scan or a branch, with its bodies traced again for the narrow operands."""

    def retraced(body: calls.Body) -> Jaxpr:
        given = [operands[i] for i in body.positions]
        kinds = tuple((x.array.dtype, x.frozen) if isinstance(x, Stored) else None for x in given)

        def run(*xs: jax.Array) -> list[jax.Array]:
            pairs = zip(xs, kinds, strict=True)
            return run_widened(body.jaxpr, [Stored(x, k[1]) if k else x for x, k in pairs])

        dtypes = [k and k[0] for k in kinds]
        return cache.rewritten(body.jaxpr, kinds, lambda: calls.retrace(run, body.jaxpr, dtypes))

    args, bodies = list(map(_unwrapped, operands)), calls.bodies(eqn)
    if op(eqn) == Op.SHARD_MAP:
        return calls.bind_shard_map(eqn, args, lambda: retraced(bodies[0]))
    return calls.bind(eqn, args, calls.with_bodies(eqn, list(map(retraced, bodies))))
