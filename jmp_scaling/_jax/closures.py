"""Running a call, a loop or a branch again, with a Python function in place of each body.

`calls.bind` keeps the number of an equation's operands. Here an operand may become a pytree of
several arrays, because the call goes through JAX's public function for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jmp_scaling._base.tree import PyTree
from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn


def can_call_again(eqn: Eqn) -> bool:
    """Whether `call_again` can reproduce all the settings of this equation."""
    if not calls.bodies(eqn):
        return False
    if op(eqn) == Op.JIT:
        return not calls.has_own_shardings(eqn)
    if op(eqn) == Op.CHECKPOINT:
        return not eqn.params.get("differentiated")
    if op(eqn) == Op.COND:
        return not eqn.params.get("branches_platforms")
    if op(eqn) == Op.WHILE:  # `vmap` can give the condition a value for each example.
        return not versions.opened(calls.bodies(eqn)[0].jaxpr).outvars[0].aval.shape
    return op(eqn) in (Op.SCAN, Op.SHARD_MAP)


def is_carried(eqn: Eqn, position: int) -> bool:
    """Whether an operand is the first value of a loop's carry, which must stay an array."""
    return position >= calls.fixed_operands(eqn) and not is_scanned(eqn, position)


def is_split(eqn: Eqn, position: int) -> bool:
    """Whether an operand is one that a `shard_map` splits over devices."""
    return op(eqn) == Op.SHARD_MAP and any(eqn.params["in_specs"][position])


def is_scanned(eqn: Eqn, position: int) -> bool:
    """Whether an operand is one that a scan slices along its first axis."""
    return op(eqn) == Op.SCAN and position >= sum(versions.scan_layout(eqn))


def call_again(
    eqn: Eqn, operands: Sequence[PyTree], bodies: Sequence[Callable[..., PyTree]]
) -> Any:
    """Applies an equation with these functions in place of its bodies.

    JAX traces the body of a `jit` or a checkpoint once for each function object.
    """
    params, first = eqn.params, bodies[0]
    if op(eqn) == Op.JIT:
        first.__name__ = params["name"]
        return jax.jit(first)(*operands)
    if op(eqn) == Op.CHECKPOINT:
        if versions.is_hijax_call(eqn):
            return versions.bind_hijax_checkpoint(eqn, operands, first)
        prevent_cse = params["prevent_cse"] is not False  # It may be a flag for each operand.
        return jax.checkpoint(first, policy=params["policy"], prevent_cse=prevent_cse)(*operands)
    if op(eqn) == Op.COND:
        return lax.switch(operands[0], bodies, *operands[1:])
    if op(eqn) == Op.SHARD_MAP:
        return jax.shard_map(
            lambda *shards: tuple(first(*shards)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)
    if op(eqn) == Op.WHILE:
        start, end = calls.while_layout(eqn)
        return lax.while_loop(
            lambda carry: first(*operands[:start], *carry)[0],
            lambda carry: bodies[1](*operands[start:end], *carry),
            list(operands[end:]),
        )
    start, count = versions.scan_layout(eqn)

    def step(carry: list[Array], xs: list[PyTree]) -> tuple[list[Array], list[PyTree]]:
        results = list(first(*operands[:start], *carry, *xs))
        return results[:count], results[count:]

    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, xs = list(operands[start : start + count]), list(operands[start + count :])
    carry, ys = lax.scan(step, carry, xs, **settings)
    return [*carry, *ys]
