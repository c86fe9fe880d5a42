"""A drop-in replacement for the jmp library, version 0.0.4.

Use it as `from jmp_scaling import compat as jmp`.
"""

import dataclasses
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmp_scaling import _policy
from jmp_scaling._base.branch import select
from jmp_scaling._base.norms import all_finite
from jmp_scaling._base.tree import T, cast_floating, is_array, is_floating

__all__ = [
    "DynamicLossScale",
    "LossScale",
    "NoOpLossScale",
    "Policy",
    "StaticLossScale",
    "all_finite",
    "cast_to_full",
    "cast_to_half",
    "get_policy",
    "half_dtype",
    "select_tree",
]


class Policy(_policy.Policy):
    """A `jmp_scaling.Policy` that prints as jmp's does, and whose dtypes can be called."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("param_dtype", "compute_dtype", "output_dtype"):
            object.__setattr__(self, name, getattr(jnp, getattr(self, name).name))

    def __str__(self) -> str:
        return super().__str__().replace("f32", "full")


def get_policy(policy_name: str) -> Policy:
    """Returns the policy that a string names. See `jmp_scaling.get_policy`."""
    return Policy(**vars(_policy.get_policy(policy_name)))


def half_dtype() -> DTypeLike:
    """Returns bfloat16 on a TPU, and float16 elsewhere."""
    return get_policy("half").compute_dtype


def cast_to_full(tree: T) -> T:
    """Casts the floating arrays of a pytree to float32."""
    return cast_floating(tree, jnp.float32)


def cast_to_half(tree: T) -> T:
    """Casts the floating arrays of a pytree to `half_dtype()`."""
    return cast_floating(tree, half_dtype())


def select_tree(pred: jax.Array, a: T, b: T) -> T:
    """Returns `a` if the boolean scalar `pred` is true, and otherwise `b`."""
    _check_flag(pred, "pred")
    return select(pred, jax.tree.map(jnp.asarray, a), b)


class _Scaling:
    """The methods that the three loss scales share."""

    loss_scale: Any

    def scale(self, tree: T) -> T:
        """Multiplies each leaf by the scale."""
        return jax.tree.map(lambda x: x * self.loss_scale, tree)

    def unscale(self, tree: T) -> T:
        """Divides each leaf by the scale."""
        inverse = 1 / self.loss_scale
        return jax.tree.map(lambda x: x * inverse, tree)

    def adjust(self: T, grads_finite: jax.Array) -> T:
        """Returns the loss scale for the next step."""
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoOpLossScale(_Scaling):
    """Scales nothing."""

    loss_scale = 1

    def scale(self, tree: T) -> T:
        """Returns the tree unchanged."""
        return tree

    unscale = scale


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class StaticLossScale(_Scaling):
    """A fixed scale. A Python number is static, as in jmp, and an array is a leaf."""

    loss_scale: ArrayLike

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, ArrayLike]], float | None]:
        if isinstance(self.loss_scale, int | float):
            return [], self.loss_scale
        return [(jax.tree_util.GetAttrKey("loss_scale"), self.loss_scale)], None

    @classmethod
    def tree_unflatten(cls, number: float | None, leaves: Sequence[ArrayLike]) -> "StaticLossScale":
        return cls(*leaves) if number is None else cls(number)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicLossScale(_Scaling):
    """A scale that grows by `factor` after `period` finite steps, and shrinks on a non-finite step.

    Unlike jmp's, it keeps its `min_loss_scale` through `jit`.
    """

    loss_scale: ArrayLike
    counter: ArrayLike = dataclasses.field(default_factory=lambda: np.zeros((), np.int32))
    period: int = dataclasses.field(default=2000, metadata={"static": True})
    factor: int = dataclasses.field(default=2, metadata={"static": True})
    min_loss_scale: ArrayLike = dataclasses.field(default_factory=lambda: np.ones((), np.float32))

    def __post_init__(self) -> None:
        for name in ("loss_scale", "min_loss_scale"):
            value = getattr(self, name)
            if isinstance(value, int) or (is_array(value) and not is_floating(value)):
                message = f"Expected floating type for {name}, got {jnp.result_type(value)}"
                warnings.warn(message, stacklevel=3)

    def adjust(self, grads_finite: jax.Array) -> "DynamicLossScale":
        """Returns the loss scale for the next step."""
        _check_flag(grads_finite, "grads_finite")
        scale = jnp.asarray(self.loss_scale)
        counter = jnp.where(grads_finite, self.counter + 1, 0)
        higher = scale * self.factor
        lower = jnp.maximum(scale / self.factor, self.min_loss_scale).astype(scale.dtype)
        scale = jnp.where((counter == self.period) & jnp.isfinite(higher), higher, scale)
        return dataclasses.replace(
            self, loss_scale=jnp.where(grads_finite, scale, lower), counter=counter % self.period
        )


LossScale: TypeAlias = NoOpLossScale | StaticLossScale | DynamicLossScale
"""Any of the three loss scales."""


def _check_flag(flag: ArrayLike, name: str) -> None:
    if jnp.shape(flag) != () or jnp.result_type(flag) != jnp.bool_:
        raise TypeError(f"{name} must be a boolean scalar, such as all_finite(grads).")


def _register_with_flax() -> None:
    """Registers the loss scales with `flax.serialization`, which cannot save them otherwise."""
    from flax import serialization

    for kind in (NoOpLossScale, StaticLossScale, DynamicLossScale):
        serialization.register_serialization_state(
            kind,
            lambda state: dict(vars(state)),
            lambda state, saved: dataclasses.replace(state, **saved),
        )


if importlib.util.find_spec("flax"):
    _register_with_flax()
