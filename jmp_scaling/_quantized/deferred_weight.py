"""A quantized weight that is expanded only where it is used."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._graph import parts
from jmp_scaling._graph.deferred import Deferred, Value, as_array
from jmp_scaling._jax import calls
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn
from jmp_scaling._quantized.quantize import dequantize


@jax.tree_util.register_dataclass
class QuantizedWeight(Deferred):
    """Stands for `dequantize(stored).astype(dtype)`."""

    stored: Quantized
    dtype: np.dtype = dataclasses.field(default=FLOAT32, metadata={"static": True})

    @classmethod
    def of(cls, stored: Quantized) -> "QuantizedWeight":
        rank = jnp.ndim(stored.values)
        return cls(jax.tree.map(lambda x: jnp.expand_dims(x, range(jnp.ndim(x), rank)), stored))

    def compute(self) -> Array:
        return dequantize(self.stored).astype(self.dtype)

    def astype(self, dtype: np.dtype) -> Value:
        if self.dtype not in (FLOAT32, dtype):  # The first cast's rounding must not be lost.
            return self.compute().astype(dtype)
        return dataclasses.replace(self, dtype=dtype)

    def moved(self, eqn: Eqn, indices: Sequence[Array], reaches_call: bool) -> Sequence[Value]:
        if reaches_call or op(eqn) in (*parts.SLICES, Op.SQUEEZE, Op.STOP_GRADIENT, Op.VARY):
            return super().moved(eqn, indices, reaches_call)
        # XLA folds a transpose of the expanded weight into the matmul, at no cost.
        return calls.bind(eqn, [as_array(self, eqn.invars[0].aval), *indices])
