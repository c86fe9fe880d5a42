"""Stacks a scan's weight gradients in bfloat16 while it reads float32 weights, on a GPU.

    lax.scan(jax.checkpoint(layer), x, stacked_weights)

A gradient has the dtype of its operand. So the scan takes each stack twice: in float32 for the
values, and in bfloat16 for the derivative. Nothing reads the second, so it is never computed.

Conditions: those of "scan_weights", the layer is checkpointed, and the optimizer's state is
quantized, which shows that memory is short.

Gain: no 16-bit copy of the stacks is made. That takes about 1% more time than "scan_weights".
"""

from collections.abc import Sequence

import jax
from jax import Array

from jmp_scaling._base.tree import PyTree
from jmp_scaling._formats.format import BFLOAT16
from jmp_scaling._graph.graph import graph_of
from jmp_scaling._jax import calls, closures, versions
from jmp_scaling._jax.names import Op
from jmp_scaling._jax.types import Eqn, FlatFunction


def are_checkpointed(scan: Eqn, stacks: Sequence[int]) -> bool:
    """Whether a scan's body passes these operands straight to checkpoints."""
    body = calls.bodies(scan)[0].jaxpr
    weights = graph_of(body).values([versions.opened(body).invars[i] for i in stacks])
    return all(user.op == Op.CHECKPOINT for x in weights for user in x.users)


def scan_with_narrow_gradients(
    scan: Eqn, body: FlatFunction, args: Sequence[Array], stacks: Sequence[int]
) -> list[Array]:
    """Runs a scan with a new body, and with bfloat16 gradients for the operands at `stacks`."""

    def step(*inputs: PyTree) -> Sequence[Array]:
        return body(*(_derived_via(*x) if i in stacks else x for i, x in enumerate(inputs)))

    operands = [(x, x.astype(BFLOAT16)) if i in stacks else x for i, x in enumerate(args)]
    return closures.call_again(scan, operands, [step])


# Unlike `with_tangent_of`, its rule does not read the second array, so the scan can drop that.
_derived_via = jax.custom_jvp(lambda wide, narrow: wide)
_derived_via.defjvp(lambda arrays, tangents: (arrays[0], tangents[1].astype(arrays[0].dtype)))
