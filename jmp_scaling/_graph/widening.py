"""Giving a float32 jaxpr narrow inputs, and widening each as late as possible.

Widened at the start, a scan's stacked weights would all be in memory in float32, and so would
their gradients. Here each goes narrow into calls and loops and through changes of layout. A dot
takes it as it is, so that its gradient comes out narrow too.

That stops where a gradient is a sum, which must be taken in float32: at a value with several uses,
a scan's constant, a gather and a broadcast. A frozen value has no gradient, and goes on.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jmp_scaling._jax import cache, calls, matmuls, traits, versions
from jmp_scaling._jax.evaluate import evaluate, variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened


class Stored(NamedTuple):
    """A narrow array that stands for its float32 copy."""

    array: Any
    frozen: bool


def run_widened(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr, some of whose float32 inputs are given as `Stored`."""
    body = opened(jaxpr)
    uses = collections.Counter(variables(v for eqn in body.eqns for v in eqn.invars))
    uses.update(variables(body.outvars))

    def held(values: Sequence[Any], names: Sequence[Any]) -> list[Any]:
        pairs = zip(values, names, strict=True)
        return [_wide(x) if uses[v] > 1 and not _is_frozen(x) else x for x, v in pairs]

    def apply(eqn: Eqn, operands: list[Any]) -> list[Any]:
        if any(isinstance(x, Stored) for x in operands):
            return held(_bind(eqn, operands), eqn.outvars)
        return calls.bind(eqn, operands)

    return list(map(_wide, evaluate(jaxpr, held(args, body.invars), apply)))


def _wide(x: Any) -> Any:
    return lax.convert_element_type(x.array, jnp.float32) if isinstance(x, Stored) else x


def _bare(x: Any) -> Any:
    return x.array if isinstance(x, Stored) else x


def _is_frozen(x: Any) -> bool:
    return isinstance(x, Stored) and x.frozen


def _bind(eqn: Eqn, operands: list[Any]) -> list[Any]:
    kind, first = op(eqn), operands[0]
    if kind in traits.REARRANGEMENTS or (kind == Op.GATHER and _is_frozen(first)):
        frozen = first.frozen or kind == Op.STOP_GRADIENT
        return [Stored(x, frozen) for x in calls.bind(eqn, list(map(_bare, operands)))]
    if kind in (Op.DOT, Op.RAGGED_DOT) and (side := _narrow_side(eqn, operands)) is not None:
        args = [x.array if i == side else _wide(x) for i, x in enumerate(operands)]
        return [matmuls.Product.of(eqn)(*args, dtype=eqn.outvars[0].aval.dtype)]
    if kind in (Op.JIT, Op.CHECKPOINT, Op.SCAN, Op.COND, Op.SHARD_MAP) and not is_hijax_call(eqn):
        return _call(
            eqn, [x if _may_enter(eqn, i, x) else _wide(x) for i, x in enumerate(operands)]
        )
    return calls.bind(eqn, list(map(_wide, operands)))


def _narrow_side(eqn: Eqn, operands: list[Any]) -> int | None:
    """The operand that a dot can take as stored. The other stays float32, and so the result."""
    if matmuls.requested_precision(eqn) or any(v.aval.dtype != jnp.float32 for v in eqn.invars[:2]):
        return None
    stored = (i for i in (1, 0) if isinstance(operands[i], Stored))
    return next((i for i in stored if operands[i].array.dtype.itemsize == 2), None)


def _may_enter(eqn: Eqn, position: int, x: Any) -> bool:
    if op(eqn) == Op.SCAN:
        consts, carry = versions.scan_layout(eqn)
        return position >= consts + carry or (position < consts and _is_frozen(x))
    return op(eqn) != Op.SHARD_MAP or _is_frozen(x)  # Its devices would add up narrow gradients.


def _call(eqn: Eqn, operands: list[Any]) -> list[Any]:
    def remake(body: calls.Body) -> Jaxpr:
        given = [operands[i] for i in body.positions]
        kinds = tuple((x.array.dtype, x.frozen) if isinstance(x, Stored) else None for x in given)

        def run(*xs: Any) -> list[Any]:
            pairs = zip(xs, kinds, strict=True)
            return run_widened(body.jaxpr, [Stored(x, k[1]) if k else x for x, k in pairs])

        dtypes = [k and k[0] for k in kinds]
        return cache.rewritten(body.jaxpr, kinds, lambda: calls.retrace(run, body.jaxpr, dtypes))

    args, bodies = list(map(_bare, operands)), calls.bodies(eqn)
    if op(eqn) == Op.SHARD_MAP:
        return calls.bind_shard_map(eqn, args, lambda: remake(bodies[0]))
    return calls.bind(eqn, args, calls.with_bodies(eqn, list(map(remake, bodies))))
