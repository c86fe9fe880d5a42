"""Precision policies, and the parser for the strings that name them.

A `Policy` is what users pass. `recipe_of` turns it into the formats of each matmul's operands.
"""

import dataclasses
import re
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmp_scaling._base.checks import as_choice, as_floating_dtype
from jmp_scaling._base.tree import T, cast_floating
from jmp_scaling._formats.recipe import MIN_DIM, NAMED_RECIPES, Recipe, fp8_recipe, plain_recipe

_SHORT_NAMES = {
    np.dtype(jnp.float64): "f64",
    np.dtype(jnp.float32): "f32",
    np.dtype(jnp.float16): "f16",
    np.dtype(jnp.bfloat16): "bf16",
    np.dtype(jnp.float8_e4m3fn): "e4m3",
    np.dtype(jnp.float8_e5m2): "e5m2",
}
_DTYPES = {name: dtype for dtype, short in _SHORT_NAMES.items() for name in (short, dtype.name)}
_DTYPES |= {f"fp{bits}": _DTYPES[f"f{bits}"] for bits in (16, 32, 64)} | {"full": _DTYPES["f32"]}
_KEYS = {"p": "p", "params": "p", "c": "c", "compute": "c", "o": "o", "output": "o"}
_KEYS |= {"fp8": "fp8", "recipe": "recipe"}
_PRESETS = {
    "mixed_float16": "p=f32,c=f16,o=f32",
    "mixed_bfloat16": "p=f32,c=bf16,o=f32",
    "mixed_float8": "p=f32,c=bf16,o=f32,fp8=tensor",
    "fp8": "mixed_float8",
    "mixed_f16": "mixed_float16",
    "mixed_fp16": "mixed_float16",
    "mixed_bf16": "mixed_bfloat16",
    "mixed_fp8": "mixed_float8",
    **{f"mixed_{name}": f"p=f32,c=bf16,o=f32,recipe={name}" for name in NAMED_RECIPES},
}


@dataclasses.dataclass(frozen=True)
class Fp8Recipe:
    """How `autocast` runs matmuls in FP8.

    Attributes:
        scaling: "tensor" gives each operand one scale. "row" gives one to each of its rows along
            the contraction, which copes better with outliers and costs more memory traffic.
        min_dim: A matmul stays in bfloat16 if its weight has a smaller dimension than this.
    """

    scaling: Literal["tensor", "row"] = "tensor"
    min_dim: int = MIN_DIM

    def __post_init__(self) -> None:
        as_choice(self.scaling, "scaling", "tensor", "row")
        if type(self.min_dim) is not int or self.min_dim < 0:
            raise ValueError(f"min_dim must be a whole number, 0 or more, not {self.min_dim!r}.")


@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes in which parameters are stored, work is done and results are returned.

    Attributes:
        param_dtype: The dtype of stored parameters.
        compute_dtype: The dtype of matmuls and convolutions.
        output_dtype: The dtype that `cast_to_output` gives.
        fp8: Runs the matmuls that gain from it in FP8. The others use bfloat16.
        recipe: "mxfp8", "nvfp4" or "int8" runs those matmuls in that format instead of FP8.

    Examples:
        >>> policy = js.Policy(jnp.float32, jnp.float16, jnp.float32)
        >>> print(policy, policy.cast_to_compute(jnp.ones(2)).dtype)
        p=f32,c=f16,o=f32 float16
    """

    param_dtype: DTypeLike
    compute_dtype: DTypeLike
    output_dtype: DTypeLike
    fp8: Fp8Recipe | None = None
    recipe: Literal["mxfp8", "nvfp4", "int8"] | None = None

    def __post_init__(self) -> None:
        for name in ("param_dtype", "compute_dtype", "output_dtype"):
            dtype = as_floating_dtype(getattr(self, name), name)
            if dtype not in _SHORT_NAMES:
                known = ", ".join(map(str, _SHORT_NAMES))
                raise ValueError(f"{name} cannot be {dtype}. Use one of {known}.")
            object.__setattr__(self, name, dtype)
        if not isinstance(self.fp8, Fp8Recipe | None):
            raise TypeError(f"fp8 must be an Fp8Recipe or None, not {self.fp8!r}.")
        if self.recipe is not None:
            as_choice(self.recipe, "recipe", *NAMED_RECIPES)
        if self.fp8 and self.recipe:
            raise ValueError("A policy takes fp8 or recipe, not both. Use rules to mix them.")
        if (self.fp8 or self.recipe) and self.compute_dtype != jnp.bfloat16:
            raise ValueError(
                "With a recipe, compute_dtype is the dtype of the matmuls that do not follow it. "
                f"Set it to bfloat16, not {self.compute_dtype}."
            )

    def cast_to_param(self, x: T) -> T:
        """Casts the floating arrays of a pytree to `param_dtype`."""
        return cast_floating(x, self.param_dtype)

    def cast_to_compute(self, x: T) -> T:
        """Casts the floating arrays of a pytree to `compute_dtype`."""
        return cast_floating(x, self.compute_dtype)

    def cast_to_output(self, x: T) -> T:
        """Casts the floating arrays of a pytree to `output_dtype`."""
        return cast_floating(x, self.output_dtype)

    def with_output_dtype(self, output_dtype: DTypeLike) -> "Policy":
        """Returns a copy of this policy with another `output_dtype`."""
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        dtypes = (self.param_dtype, self.compute_dtype, self.output_dtype)
        text = "p={},c={},o={}".format(*(_SHORT_NAMES[np.dtype(dtype)] for dtype in dtypes))
        if self.recipe is not None:
            return f"{text},recipe={self.recipe}"
        return text if self.fp8 is None else f"{text},fp8={self.fp8.scaling}:{self.fp8.min_dim}"


PolicyLike: TypeAlias = Policy | DTypeLike


def recipe_of(policy: Policy) -> Recipe:
    """Returns the operand formats that a policy asks for in a matmul and its backward pass."""
    if policy.recipe is not None:
        return NAMED_RECIPES[policy.recipe]
    if policy.fp8 is not None:
        return fp8_recipe(policy.fp8.scaling, policy.fp8.min_dim)
    return plain_recipe(np.dtype(policy.compute_dtype))


def get_policy(spec: PolicyLike) -> Policy:
    """Returns the policy that a string or a dtype names.

    Args:
        spec: One of these. Letter case and spaces do not matter.

            - "mixed_float16", "mixed_bfloat16", "mixed_float8" ("fp8" for short), "mixed_mxfp8",
              "mixed_nvfp4" or "mixed_int8": parameters and outputs in float32.
            - A dtype or its name, such as "float32" or "bf16": everything in that dtype. "half"
              is bfloat16 on a TPU and float16 elsewhere.
            - Parts, such as "p=f32,c=f16,o=f32". `p` defaults to float32, `c` to `p` and `o` to
              `c`. A part "fp8=row" or "fp8=tensor:128" gives an FP8 recipe and its `min_dim`,
              and one such as "recipe=int8" another recipe.
            - A `Policy`.

    Returns:
        The policy. `str(policy)` parses back to it.

    Examples:
        >>> print(js.get_policy("mixed_bfloat16"))
        p=f32,c=bf16,o=f32
    """
    if isinstance(spec, Policy):
        return spec
    if hasattr(spec, "compute_dtype"):  # A `Policy` of the jmp library.
        other: Any = spec
        return Policy(other.param_dtype, other.compute_dtype, other.output_dtype)
    if not isinstance(spec, str):
        dtype = as_floating_dtype(spec, "A policy that is neither a string nor a Policy")
        return Policy(dtype, dtype, dtype)
    text = "".join(spec.lower().split())
    if text in _PRESETS:
        return get_policy(_PRESETS[text])
    try:
        return _parse(text if "=" in text else f"p={text}")
    except ValueError as error:
        raise ValueError(
            f"Unknown policy {spec!r}: {error} Use 'float32', 'mixed_float16', 'mixed_bfloat16', "
            "'mixed_float8', 'mixed_mxfp8', 'mixed_nvfp4', 'mixed_int8', or parts such as "
            "'p=f32,c=f16,o=f32'."
        ) from None


def _parse(text: str) -> Policy:
    """Parses a policy's parts, such as "p=f32,c=bf16,fp8=row"."""
    parts: dict[str, str] = {}
    for part in text.split(","):
        key, _, value = part.partition("=")
        if key not in _KEYS:
            raise ValueError(f"{key!r} is not one of the keys {', '.join(_KEYS)}.")
        if _KEYS[key] in parts:
            raise ValueError(f"{key!r} is given twice.")
        parts[_KEYS[key]] = value
    param = parts.get("p", "f32")
    compute = parts.get("c", param)
    fp8 = _parse_fp8(parts["fp8"]) if "fp8" in parts else None
    recipe: Any = parts.get("recipe")
    return Policy(_dtype(param), _dtype(compute), _dtype(parts.get("o", compute)), fp8, recipe)


def _parse_fp8(text: str) -> Fp8Recipe:
    match = re.fullmatch(r"(tensor|row)(?::(\d+))?", text)
    if not match:
        raise ValueError(f"{text!r} is not an FP8 recipe such as 'row' or 'tensor:128'.")
    return Fp8Recipe("row" if match[1] == "row" else "tensor", int(match[2] or Fp8Recipe.min_dim))


def _dtype(name: str) -> np.dtype:
    if name == "half":
        return _DTYPES["bf16" if jax.default_backend() == "tpu" else "f16"]
    if name not in _DTYPES:
        raise ValueError(f"{name!r} is not a dtype's name.")
    return _DTYPES[name]
