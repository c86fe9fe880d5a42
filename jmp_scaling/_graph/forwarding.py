"""Finding the outputs of a jaxpr that are its inputs, handed back through calls unchanged."""

from jax.extend import core

from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr


def forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """Returns, for each output, the index of the input that it equals, or None."""
    body = versions.opened(jaxpr)
    origins: dict[Atom, int | None] = {v: i for i, v in enumerate(body.invars)}

    def origin(v: Atom) -> int | None:
        return None if isinstance(v, core.Literal) else origins.get(v)

    for eqn in body.eqns:
        if op(eqn) in (Op.JIT, Op.CHECKPOINT, Op.SCAN) and (bodies := calls.bodies(eqn)):
            for result, operand in enumerate(forwarded_inputs(bodies[0].jaxpr)):
                if operand is not None and _equals_operand(eqn, result, operand):
                    origins[eqn.outvars[result]] = origin(eqn.invars[operand])
    return list(map(origin, body.outvars))


def _equals_operand(call: Eqn, result: int, operand: int) -> bool:
    """Whether a call's result equals an operand, given that its body hands that operand back."""
    if op(call) != Op.SCAN:
        return True
    consts, carry = versions.scan_layout(call)
    return operand == consts + result if result < carry else operand >= consts + carry
