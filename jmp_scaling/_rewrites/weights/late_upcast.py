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

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax

from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph.deferred import Deferred, Value, as_array
from jmp_scaling._jax import calls, closures, matmuls, traits
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn


@jax.tree_util.register_dataclass
class Upcast(Deferred):
    """Stands for `array.astype(float32)`. It is `frozen` if it gets no gradient."""

    array: Array
    frozen: bool = dataclasses.field(metadata={"static": True})

    def compute(self) -> Array:
        return lax.convert_element_type(self.array, FLOAT32)

    def astype(self, dtype: np.dtype) -> Value:
        return self if dtype == FLOAT32 else lax.convert_element_type(self.array, dtype)

    def apply_to_first(
        self, eqn: Eqn, others: Sequence[Array], reaches_call: bool
    ) -> list["Upcast"] | None:
        is_move = op(eqn) in traits.REARRANGEMENTS or traits.only_adds_or_drops_unit_axes(eqn)
        if not is_move and not (op(eqn) == Op.GATHER and self.frozen):
            return None
        frozen = self.frozen or op(eqn) == Op.STOP_GRADIENT
        return [Upcast(x, frozen) for x in calls.bind_varying_alike(eqn, [self.array, *others])]

    def apply(self, eqn: Eqn, operands: Sequence[Value]) -> Array | None:
        """Gives a dot the 16-bit array. Its other operand stays float32, so the result does too."""
        if op(eqn) not in (Op.DOT, Op.RAGGED_DOT) or matmuls.requested_precision(eqn):
            return None
        position = 1 if operands[1] is self else 0
        if eqn.invars[1 - position].aval.dtype != FLOAT32 or self.array.dtype.itemsize != 2:
            return None
        if position == 0 and isinstance(operands[1], Deferred):
            return None  # The right operand is more likely to be the weight.
        pairs = enumerate(zip(operands, eqn.invars, strict=True))
        args = [self.array if i == position else as_array(x, v.aval) for i, (x, v) in pairs]
        return matmuls.Product.of(eqn)(*args, dtype=eqn.outvars[0].aval.dtype)

    def passed_to(self, call: Eqn, position: int) -> "Upcast | None":
        # The iterations of a loop, or the devices of a `shard_map`, add up its gradient.
        is_summed = op(call) in (Op.SCAN, Op.WHILE, Op.SHARD_MAP)
        is_safe = self.frozen or not is_summed or closures.is_scanned(call, position)
        return self if is_safe and not closures.is_carried(call, position) else None

    @property
    def can_be_shared(self) -> bool:
        return self.frozen
