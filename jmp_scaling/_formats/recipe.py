"""Recipes: the formats in which a matmul and its two backward products run. A policy has one."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jmp_scaling._formats.format import BFLOAT16, E4M3, E5M2, NAMED_FORMATS, Format

MIN_DIM = 64


class Operands(NamedTuple):
    lhs: Format
    rhs: Format


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A format for each operand of the three products of `y = x @ w`.

    Attributes:
        forward: The formats of `x` and `w`.
        input_gradient: The formats of `y`'s cotangent and `w`, whose product is `x`'s gradient.
        weight_gradient: The formats of `y`'s cotangent and `x`, whose product is `w`'s gradient.
        result: The dtype that a product is rounded to.
        min_dim: By default, a matmul with a smaller dimension does not get this recipe.
        skips_attention_projections: Whether those stay in bfloat16 by default.
    """

    forward: Operands
    input_gradient: Operands
    weight_gradient: Operands
    result: np.dtype
    min_dim: int = 0
    skips_attention_projections: bool = False

    @property
    def name(self) -> str:
        return self.forward.lhs.name

    @property
    def is_scaled(self) -> bool:
        return self.forward.lhs.is_scaled

    @property
    def is_fp8(self) -> bool:
        """Whether it is FP8 with float32 scales, whose backward pass reuses its operands."""
        return self.forward.lhs.dtype == E4M3 and self.forward.lhs.block_scale is None

    @property
    def width(self) -> tuple[int, int]:
        """A key that sorts recipes from the narrowest to the widest."""
        return self.forward.lhs.bits, jnp.finfo(self.result).nexp

    def for_either_operand(self) -> "Recipe":
        """Returns a variant that treats both operands alike, for when the weight is not known.

        Both operands get the format of `x`, because square blocks would flush the small rows of
        activations to zero. Both gradients get the formats of the weight's gradient, which is the
        more sensitive. Only NVFP4 changes.
        """
        forward = Operands(self.forward.lhs, self.forward.lhs)
        return dataclasses.replace(self, forward=forward, input_gradient=self.weight_gradient)


def plain_recipe(dtype: np.dtype) -> Recipe:
    """Returns the recipe that casts every operand to one dtype, with no scales."""
    both = Operands(Format(dtype), Format(dtype))
    return Recipe(both, both, both, dtype)


def fp8_recipe(block: Literal["tensor", "row"], min_dim: int) -> Recipe:
    """Returns FP8: E5M2 for cotangents, which need range, and the more precise E4M3 elsewhere."""
    value = Format(E4M3, block)
    backward = Operands(Format(E5M2, block), value)
    return Recipe(Operands(value, value), backward, backward, BFLOAT16, min_dim)


def _uniform_recipe(name: str) -> Recipe:
    both = Operands(NAMED_FORMATS[name], NAMED_FORMATS[name])
    return Recipe(both, both, both, BFLOAT16, MIN_DIM)


def _nvfp4_recipe() -> Recipe:
    """Returns NVIDIA's recipe.

    Training in four bits needs square blocks for weights, stochastic rounding for unbiased
    gradients, and a Hadamard rotation that spreads outliers in the weight's gradient.
    """
    nvfp4_with = functools.partial(dataclasses.replace, NAMED_FORMATS["nvfp4"])
    return Recipe(
        Operands(nvfp4_with(), nvfp4_with(square=True)),
        Operands(nvfp4_with(stochastic=True), nvfp4_with(square=True)),
        Operands(nvfp4_with(stochastic=True, rotated=True), nvfp4_with(rotated=True)),
        BFLOAT16,
        MIN_DIM,
        skips_attention_projections=True,  # They cause over half of the loss in quality.
    )


NAMED_RECIPES = {
    "mxfp8": _uniform_recipe("mxfp8"),
    "nvfp4": _nvfp4_recipe(),
    "int8": _uniform_recipe("int8"),
}
