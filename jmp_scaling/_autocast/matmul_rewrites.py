"""The steps that stand in for a matmul."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from jmp_scaling._autocast.rewrites import Rewrite, Subgraph
from jmp_scaling._formats.format import FLOAT32
from jmp_scaling._formats.recipe import Recipe
from jmp_scaling._graph.remat import cast_unkept
from jmp_scaling._jax import matmuls, traits
from jmp_scaling._ops.block_dot import block_dot_general
from jmp_scaling._ops.fp8_dot import fp8_dot_general
from jmp_scaling._ops.half_dot import HalfDot


@dataclasses.dataclass(frozen=True)
class LoweredMatmul(Rewrite):
    """A matmul in a recipe.

    Attributes:
        recipe: Its formats.
        weights: Which of its two operands are weights.
    """

    recipe: Recipe
    weights: tuple[int, ...]

    def shared_shapes(self, region: Subgraph) -> list[tuple[int, ...]]:
        # Then a sharded weight is gathered only once. One that is stored in another narrow type is
        # cast again instead, or it would be in memory twice.
        weights = (region.invars[side].aval for side in self.weights)
        return [x.shape for x in weights if x.dtype in (FLOAT32, self.recipe.result)]


@dataclasses.dataclass(frozen=True)
class HalfMatmul(LoweredMatmul):
    """Casts the operands down and the result back up. See `HalfDot`.

    Attributes:
        expanded: The operands that are made from quantized weights. The backward pass makes them
            again, or it would keep a 16-bit copy of every layer.
    """

    wide_result: bool
    wide_gradients: tuple[int, ...]
    in_jvp_rule: bool
    expanded: tuple[int, ...]

    def shared_shapes(self, region: Subgraph) -> list[tuple[int, ...]]:
        return [] if self.expanded else super().shared_shapes(region)

    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        dtype = self.recipe.result
        args = [cast_unkept(x, dtype) if i in self.expanded else x for i, x in enumerate(args)]
        product = matmuls.Product.of(region.eqn)
        dot = HalfDot(product, dtype, self.wide_result, self.wide_gradients)
        if traits.has_partial_sums(region.eqn):
            result = dot.plain(*args)
        else:
            result = dot.transposable(*args) if self.in_jvp_rule else dot(*args)
        return [lax.convert_element_type(result, region.outvars[0].aval.dtype)]


@dataclasses.dataclass(frozen=True)
class Fp8Matmul(LoweredMatmul):
    """Scales the operands into FP8 and the result back.

    Attributes:
        backward: Whether JAX made it in a backward pass, where it puts the cotangent on the left.
        accumulates: Whether the weights' gradients are added up over micro-batches.
        wide_gradients: The operands whose gradients are stored in float32.
    """

    backward: bool
    accumulates: bool
    wide_gradients: tuple[int, ...]

    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        result = fp8_dot_general(
            *args,
            dimension_numbers=matmuls.ragged_numbers(region.eqn)
            or matmuls.dimension_numbers(region.eqn),
            recipe=self.recipe,
            lhs_is_gradient=self.backward,
            out_sharding=matmuls.out_sharding(region.eqn),
            accumulated=self.weights if self.accumulates else (),
            wide_gradients=self.wide_gradients,
        )
        return [lax.convert_element_type(result, region.outvars[0].aval.dtype)]


@dataclasses.dataclass(frozen=True)
class BlockMatmul(LoweredMatmul):
    """The same for MXFP8, NVFP4 and int8."""

    backward: bool

    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        result = block_dot_general(
            *args,
            dimension_numbers=matmuls.dimension_numbers(region.eqn),
            recipe=self.recipe,
            lhs_is_weight=self.weights == (0,),
            lhs_is_gradient=self.backward,
            out_sharding=matmuls.out_sharding(region.eqn),
        )
        return [lax.convert_element_type(result, region.outvars[0].aval.dtype)]

    def shared_shapes(self, region: Subgraph) -> list[tuple[int, ...]]:
        return []  # The two passes round a weight along different axes.
