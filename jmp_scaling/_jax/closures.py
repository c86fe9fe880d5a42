"""Running a call, a loop or a branch again, with a Python function in place of each body.

`calls.bind` keeps the number of an equation's operands. Here an operand may become a pytree of
several arrays, because the call goes through JAX's public function for it.
"""

import functools
from collections.abc import Callable, Sequence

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


def takes_pytree(eqn: Eqn, position: int) -> bool:
    """Whether an operand may be a pytree. A carry may not, nor what a `shard_map` splits."""
    if op(eqn) == Op.SCAN:
        consts, carry = versions.scan_layout(eqn)
        return not consts <= position < consts + carry
    if op(eqn) == Op.WHILE:
        return position < calls.while_layout(eqn)[1]
    return op(eqn) != Op.SHARD_MAP or not any(eqn.params["in_specs"][position])


def is_scanned(eqn: Eqn, position: int) -> bool:
    """Whether an operand is one that a scan slices along its first axis."""
    return op(eqn) == Op.SCAN and position >= sum(versions.scan_layout(eqn))


def call_again(
    eqn: Eqn, operands: Sequence[PyTree], run_body: Callable[[int, Sequence[PyTree]], list[Array]]
) -> Sequence[Array]:
    """Applies an equation with `run_body(number, inputs)` in place of each of its bodies."""
    params, bodies = eqn.params, calls.bodies(eqn)

    def closure(number: int = 0) -> list[Array]:
        return run_body(number, [operands[i] for i in bodies[number].positions])

    if op(eqn) == Op.JIT:
        closure.__name__ = params["name"]
        return jax.jit(closure)()
    if op(eqn) == Op.CHECKPOINT:
        return calls.checkpoint_like(eqn, closure)
    if op(eqn) == Op.COND:
        return lax.switch(operands[0], [functools.partial(closure, n) for n in range(len(bodies))])
    if op(eqn) == Op.SHARD_MAP:
        return jax.shard_map(
            lambda *shards: tuple(run_body(0, shards)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)
    if op(eqn) == Op.WHILE:
        first, last = calls.while_layout(eqn)
        return lax.while_loop(
            lambda carry: run_body(0, [*operands[:first], *carry])[0],
            lambda carry: run_body(1, [*operands[first:last], *carry]),
            list(operands[last:]),
        )
    start, count = versions.scan_layout(eqn)

    def step(carry: list[Array], xs: list[PyTree]) -> tuple[list[Array], list[Array]]:
        results = run_body(0, [*operands[:start], *carry, *xs])
        return results[:count], results[count:]

    carry, xs = list(operands[start : start + count]), list(operands[start + count :])
    carry, ys = calls.scan_like(eqn, step, carry, xs)
    return [*carry, *ys]
