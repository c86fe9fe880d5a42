"""Estimating how long a matmul takes in each format, with the work of scaling.

Times are in bytes of memory traffic. A product takes the longer of its arithmetic and its traffic,
and a format with scales adds passes over each operand. Casts to 16 bits count as fused.
"""

import dataclasses
from collections.abc import Iterable

from jmp_scaling._jax.traits import rough_size
from jmp_scaling._policy import Policy, recipe_of
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul
from jmp_scaling._roles.matmul import Matmul

# The 16-bit FLOPs that a chip does while it moves one byte, at 78% and 92% of its published peaks.
# Half the bits give twice the rate. A B200 has nearly the ratio of an H100.
H100_FLOPS_PER_BYTE = 250  # 989 TFLOP/s and 3.35 TB/s
A100_FLOPS_PER_BYTE = 130  # 312 TFLOP/s and 2.04 TB/s
# Each value is read for the maximum, and again to quantize it, in 16 bits or for a weight in 32.
# This number fits the compiled programs best: see `make plans ARGS=tune_costs`.
SCALING_READ_BYTES = 5


@dataclasses.dataclass(frozen=True)
class Costs:
    """The estimated times of a call's matmuls.

    Attributes:
        flops_per_byte: That of the chip.
        trained: A bit for the number of each input that gets a gradient.
        batch_factor: How many times larger the real batch is than the traced one.
    """

    flops_per_byte: float
    trained: int
    batch_factor: float

    @classmethod
    def create(
        cls, candidates: Iterable[Policy], trained: Iterable[int], batch_factor: float
    ) -> "Costs":
        """Assumes an A100 if int8 is the only scaled format among the candidates."""
        scaled = {recipe.name for recipe in map(recipe_of, candidates) if recipe.is_scaled}
        rate = A100_FLOPS_PER_BYTE if scaled == {"int8"} else H100_FLOPS_PER_BYTE
        return cls(rate, sum(1 << number for number in trained), batch_factor)

    def of(self, matmul: Matmul, rewrite: DowncastMatmul | None) -> float:
        """Returns the time of a matmul and of the backward products that it needs."""
        # Each product reads two of `(lhs, rhs, result)`, listed by position, and writes the third.
        products = [(0, 1)]
        products += [(1 - i, 2) for i in (0, 1) if matmul.provenance[i].ancestors & self.trained]
        sizes, written = self._values(matmul), matmul.written_dtype.itemsize
        operand_bytes = rewrite.recipe.forward.lhs.bits / 8 if rewrite else written
        result_bytes = rewrite.recipe.result.itemsize if rewrite else written
        flops = 2 * rough_size(matmul.sizes) * self._growth(matmul)
        arithmetic = flops / self.flops_per_byte * operand_bytes / 2
        time = 0.0
        for a, b in products:
            read, write = sizes[a] + sizes[b], sizes[3 - a - b]
            time += max(arithmetic, read * operand_bytes + write * result_bytes)
        if rewrite and rewrite.recipe.is_scaled:
            # Each product needs its operands in a layout of its own. FP8 writes both layouts of an
            # array in one pass. The other formats have separate scales for each layout.
            layouts = [i for product in products for i in product]
            passes = set(layouts) if rewrite.recipe.is_fp8 else layouts
            time += SCALING_READ_BYTES * sum(sizes[i] for i in passes)
            time += operand_bytes * sum(sizes[i] for i in layouts)
        return time * rough_size([matmul.location.repeats])

    def _values(self, matmul: Matmul) -> list[float]:
        """Returns the sizes of the two operands and of the result, at the real batch size."""
        arrays = enumerate([*matmul.operands, matmul.eqn.outvars[0].aval])
        growth, weight = self._growth(matmul), matmul.weights[-1:]
        return [rough_size(x.shape) * (1 if i in weight else growth) for i, x in arrays]

    def _growth(self, matmul: Matmul) -> float:
        """A product of parameters alone, such as a weight's factors, ignores the batch."""
        return self.batch_factor if any(x.others for x in matmul.provenance) else 1
