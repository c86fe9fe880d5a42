"""What every attention kernel provides."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._base.tree import replaced
from jmp_scaling._jax.target import Target
from jmp_scaling._ops.attention_spec import AttentionSpec

Pullback: TypeAlias = Callable[[Array], Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Attention on one device, with a first derivative in reverse mode and no other.

    In its methods, `arrays` are those of the spec, and `moving` are the indices of the arrays
    that are differentiated.
    """

    name: ClassVar[str]
    platform: ClassVar[str]
    least_length: ClassVar[int]  # Below this it does not pay.
    needs_live_device: ClassVar[bool] = False  # Whether XLA's default options need one to build it.

    def is_installed(self) -> bool:
        return True

    def on(self, target: Target) -> "Kernel | None":
        """The kernel with that device's limits, or None if it does not run there."""
        return self if target.platform == self.platform else None

    @abc.abstractmethod
    def objection(self, form: AttentionSpec) -> str | None:
        """Why it cannot compute a form, if it cannot."""

    def takes_linear_memory(self, form: AttentionSpec) -> bool:
        return not form.is_dense

    @abc.abstractmethod
    def forward(self, form: AttentionSpec, moving: Sequence[int], *arrays: Array) -> list[Array]:
        """The result, and the scores' logsumexp, which may be zeros unless `backward` reads it."""

    @abc.abstractmethod
    def backward(
        self,
        form: AttentionSpec,
        moving: Sequence[int],
        cotangent: Array,
        out: Array,
        logsumexp: Array,
        *arrays: Array,
    ) -> list[Array]:
        """The gradients, given the results of `forward`."""


def of_some(
    fn: Callable[..., Array], moving: Sequence[int], arrays: Sequence[Array]
) -> Callable[..., Array]:
    """`fn(*arrays)` as a function of the arrays at the indices `moving`."""
    return lambda *xs: fn(*replaced(arrays, moving, xs))


def vjp_of_some(
    fn: Callable[..., Array], moving: Sequence[int], arrays: Sequence[Array]
) -> tuple[Array, Pullback]:
    return jax.vjp(of_some(fn, moving, arrays), *(arrays[i] for i in moving))


def no_logsumexp(form: AttentionSpec) -> Array:
    batch, rows, heads, _ = form.queries
    return jnp.zeros((batch, heads, rows), jnp.float32)
