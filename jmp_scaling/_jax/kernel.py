"""The interface of every device kernel, and the choice between a kernel and plain JAX.

The choice is made when a program is lowered, because only then is its device known.
"""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from jmp_scaling._base.by_value import ByValue
from jmp_scaling._jax.kernel_check import warn_of_fallback
from jmp_scaling._jax.target import Target

Spec = TypeVar("Spec")  # Describes one call without its arrays: shapes, dtypes and options.


class Kernel(ByValue, abc.ABC, Generic[Spec]):
    """A fast implementation of an operation, for some devices and some inputs."""

    name: ClassVar[str]

    @abc.abstractmethod
    def on(self, target: Target) -> Self | None:
        """Returns the kernel with the target's limits, or None if it does not run there."""

    def why_unsupported(self, spec: Spec) -> str | None:
        """Returns the reason why the kernel cannot take these inputs, or None if it can."""
        return None

    @abc.abstractmethod
    def check(self, spec: Spec, target: Target) -> str | None:
        """Compares the kernel with plain JAX on first use. Returns what is wrong, or None."""


class NoKernel(NamedTuple):
    """Why no kernel runs. It is `unexpected` if the device has a kernel for these inputs."""

    reason: str
    unexpected: bool = False


K = TypeVar("K", bound=Kernel)


def select_kernel(
    kernels: Sequence[K],
    spec: object,
    target: Target,
    *,
    veto: Callable[[K], NoKernel | None] = lambda kernel: None,
    warn: bool = True,
) -> K | NoKernel:
    """Returns the first kernel that supports `spec` and passes its check, or else why none does.

    Args:
        kernels: The candidates. The best comes first.
        spec: Describes the call, in the type that these kernels take.
        target: What the program is being lowered for.
        veto: The caller's further conditions. They are tested before the check, which compiles.
        warn: Whether an unexpected fallback gives a `KernelFallbackWarning`.
    """
    refusals = []
    for kernel in filter(None, (kernel.on(target) for kernel in kernels)):
        if reason := kernel.why_unsupported(spec):
            refusals.append(NoKernel(f"for {kernel.name} on this device, {reason}"))
        elif vetoed := veto(kernel):
            refusals.append(vetoed)
        elif problem := kernel.check(spec, target):
            refusals.append(NoKernel(problem, unexpected=True))
        else:
            return kernel
    reasons = "; ".join(x.reason for x in refusals) or f"no kernel for {target}"
    fallback = NoKernel(reasons, any(x.unexpected for x in refusals))
    if fallback.unexpected and warn:
        warn_of_fallback(fallback.reason)
    return fallback
