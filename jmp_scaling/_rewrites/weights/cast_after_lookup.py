"""Casts a table after a lookup in it, instead of before.

    table.astype(bfloat16)[ids]  # As written, for instance by Flax's embeddings.
    table[ids].astype(bfloat16)  # As run.

Conditions: the table is a trained float32 parameter. Both forms give the same rows.

Gain: accuracy. The gradient of a lookup is a sum over equal ids, which is taken in the dtype of the
table. In bfloat16, a sum stops growing after a few hundred equal terms, so frequent rows would lose
most of their gradient.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array, lax

from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32
from jmp_scaling._graph import dataflow
from jmp_scaling._graph.dataflow import Flow, Frame
from jmp_scaling._graph.deferred import Deferred, Value, run_deferred
from jmp_scaling._graph.graph import Node
from jmp_scaling._jax import calls, closures, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr


@jax.tree_util.register_dataclass
class _Table(Deferred):
    """Stands for `array.astype(dtype)`, where `array` is a float32 parameter."""

    array: Array
    dtype: np.dtype = dataclasses.field(default=FLOAT32, metadata={"static": True})

    def compute(self) -> Array:
        return lax.convert_element_type(self.array, self.dtype)

    def astype(self, dtype: np.dtype) -> Value:
        if self.dtype not in (FLOAT32, dtype):  # The first cast's rounding must not be lost.
            return self.compute().astype(dtype)
        return _Table(self.array, dtype)

    def apply_to_first(
        self, eqn: Eqn, others: Sequence[Array], reaches_call: bool
    ) -> Sequence[Value] | None:
        if op(eqn) != Op.GATHER and op(eqn) not in traits.REARRANGEMENTS:
            return None
        results = [_Table(x, self.dtype) for x in calls.bind(eqn, [self.array, *others])]
        return [x.compute() for x in results] if op(eqn) == Op.GATHER else results

    def passed_to(self, call: Eqn, position: int) -> "_Table | None":
        return None if closures.is_carried(call, position) else self


def with_casts_after_lookups(jaxpr: Jaxpr, parameters: Iterable[int]) -> Jaxpr:
    """Moves each cast of the inputs at `parameters` past the lookups that follow it."""
    frame = Frame(jaxpr)
    is_table = dataflow.backward(Flow(False, _reaches_16_bit_lookup), frame).of(frame, frame.inputs)
    tables = {i for i in parameters if is_table[i] and frame.inputs[i].aval.dtype == FLOAT32}

    def run(*xs: Array) -> list[Array]:
        return run_deferred(jaxpr, [_Table(x) if i in tables else x for i, x in enumerate(xs)])

    return calls.retrace(run, jaxpr) if tables else jaxpr


def _reaches_16_bit_lookup(_: Frame, node: Node, of_results: list[bool]) -> list[bool]:
    if node.op == Op.GATHER:
        reaches = node.inputs[0].aval.dtype in (BFLOAT16, FLOAT16)
    else:
        reaches = any(of_results) and node.op in (Op.CONVERT, *traits.REARRANGEMENTS)
    return [reaches and i == 0 and x.is_float for i, x in enumerate(node.inputs)]
