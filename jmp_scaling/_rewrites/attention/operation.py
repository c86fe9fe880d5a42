"""Attention that becomes a fused kernel when the program is lowered for a device that has one.

Elsewhere, and in forward mode, it runs in plain JAX. In the methods, `arrays` are `q`, `k`, `v` and
any mask or bias, and `argnums` are the indices of the arrays that are differentiated.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmp_scaling._base.blame import with_derivative
from jmp_scaling._jax import shards
from jmp_scaling._jax.derivatives import (
    nonzero,
    partial_gradients,
    tangent_with_gradients,
)
from jmp_scaling._jax.kernel import NoKernel, select_kernel
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._rewrites.attention.attention_spec import AttentionSpec, in_blocks, plain
from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel

# The axes that `on_shards` may shard: b is the batch, h the keys' heads, and g the queries' heads
# within each group. An underscore is an axis that stays whole.
_QUERIES, _KEYS, _LOGSUMEXP = "b _ hg _", "b _ h _", "b hg _"


def cannot_fuse(reason: str, source: str) -> ValueError:
    """Returns the error for an attention that must have a kernel and has none."""
    return ValueError(
        f"attention='fused' needs a kernel for the attention at {source}, and there is none: "
        f"{reason}. With attention='auto' such an attention runs without a kernel."
    )


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """A differentiable attention. Call it with `q`, `k`, `v` and any mask or bias of its spec.

    Attributes:
        spec: What it computes.
        kernels: The kernels that can compute that spec on some device.
        blockwise: Whether it must take linear memory, and so runs in blocks where no kernel does.
        required_at: If the lack of a kernel is an error, the `file:line` that the error names.
    """

    spec: AttentionSpec
    kernels: tuple[AttentionKernel, ...]
    blockwise: bool = False
    required_at: str | None = None

    def __call__(self, *arrays: Array) -> Array:
        return _attend(self._for_arrays(*arrays), *arrays)

    def kernel_for(self, target: Target, warn: bool = False) -> AttentionKernel | NoKernel:
        """Returns the kernel that will run on the target, or the reason why none will."""

        def veto(kernel: AttentionKernel) -> NoKernel | None:
            if self.blockwise and not kernel.takes_linear_memory(self.spec):
                return NoKernel(f"{kernel.name} would need the mask whole on this device")
            if why := shards.why_unsupported(target, self.spec.keys[0]):
                reason = f"the {kernel.name} kernel cannot be split over devices: {why}"
                return NoKernel(reason, unexpected=True)
            is_offline = target.device is not None and not target.is_live
            if is_offline and kernel.needs_live_device and not self.required_at:
                return NoKernel(
                    f"the {kernel.name} kernel cannot be tried, as the program is compiled for a "
                    "device that is not this host's default (attention='fused' uses it untried)",
                    unexpected=True,
                )
            return None

        return select_kernel(self.kernels, self.spec, target, veto=veto, warn=warn)

    def _kernel_or_fallback(self, target: Target) -> AttentionKernel | None:
        found = self.kernel_for(target, warn=not self.required_at)
        if isinstance(found, NoKernel) and self.required_at:
            raise cannot_fuse(found.reason, self.required_at)
        return None if isinstance(found, NoKernel) else found

    def _for_arrays(self, *arrays: Array) -> "FusedAttention":
        return dataclasses.replace(self, spec=self.spec.for_arrays(*arrays))

    def _without_kernel(self, *arrays: Array) -> list[Array]:
        return (in_blocks if self.blockwise else plain)(self.spec, *arrays)

    def _plain_result(self, *arrays: Array) -> Array:
        return self._without_kernel(*arrays)[0]

    def _forward(self, argnums: Sequence[int], *arrays: Array) -> list[Array]:
        """Returns the result and the scores' logsumexp."""

        def choose(target: Target) -> FlatFunction | None:
            if not (kernel := self._kernel_or_fallback(target)):
                return None

            def run(*arrays: Array) -> list[Array]:
                return kernel.forward(self.spec.for_arrays(*arrays), argnums, *arrays)

            return self._on_shards(run, self._axes, [_QUERIES, _LOGSUMEXP], target)

        def mapped(*stacks: Array) -> list[Array]:
            arrays = self._fold_vmap_axis(stacks)
            return self._unfold_vmap_axis(self._for_arrays(*arrays)._forward(argnums, *arrays))

        return by_target(self._without_kernel, choose, *arrays, mapped=mapped)

    def _backward(self, argnums: Sequence[int], *args: Array) -> list[Array]:
        """Returns the gradients. `args` are the cotangent, `_forward`'s results and the arrays."""

        def without_kernel(cotangent: Array, out: Array, lse: Array, *arrays: Array) -> list[Array]:
            return partial_gradients(self._plain_result, argnums, cotangent, *arrays)

        def behind_barrier(cotangent: Array, out: Array, lse: Array, *arrays: Array) -> list[Array]:
            return without_kernel(cotangent, out, lse, *lax.optimization_barrier(arrays))

        def choose(target: Target) -> FlatFunction | None:
            if not (kernel := self._kernel_or_fallback(target)):
                # Without the barrier, XLA would save the float32 scores, not recompute them.
                return behind_barrier if target.platform in ("cuda", "rocm") else None

            def run(*args: Array) -> list[Array]:
                return kernel.backward(self.spec.for_arrays(*args[3:]), argnums, *args)

            inputs = [_QUERIES, _QUERIES, _LOGSUMEXP, *self._axes]
            return self._on_shards(run, inputs, [self._axes[i] for i in argnums], target)

        def mapped(*stacks: Array) -> list[Array]:
            folded = self._fold_vmap_axis(stacks)
            grads = self._unfold_vmap_axis(
                self._for_arrays(*folded[3:])._backward(argnums, *folded)
            )
            # A bias that the whole batch shares was broadcast, so its gradient is summed.
            is_shared = [len(args[3 + i]) == 1 for i in argnums]
            pairs = zip(grads, is_shared, strict=True)
            return [x.sum(1, keepdims=True) if shared else x for x, shared in pairs]

        return by_target(without_kernel, choose, *args, mapped=mapped)

    def _derivative(
        self, arrays: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Array, Array]:
        active = nonzero(tangents)
        results = self._forward(tuple(active), *arrays)

        def gradients(cotangent: Array, *fixed: Array) -> list[Array]:
            return self._backward(tuple(active), cotangent, *fixed[-2:], *fixed[:-2])

        out, kept = results[0], lax.stop_gradient(results)
        return out, tangent_with_gradients(self._plain_result, gradients, arrays, active, out, kept)

    @property
    def _axes(self) -> list[str]:
        """The axes of each of the arrays, for `on_shards`."""
        if not (extra := self.spec.extra):
            return [_QUERIES, _KEYS, _KEYS]
        batch, heads = "b" if extra[0] > 1 else "_", "hg" if extra[1] > 1 else "_"
        return [_QUERIES, _KEYS, _KEYS, f"{batch} {heads} _ _"]

    def _on_shards(
        self, run: FlatFunction, inputs: list[str], outputs: list[str], target: Target
    ) -> FlatFunction:
        """Makes a kernel run on each device's shards, if the program is partitioned."""
        if not target.partitioned:
            return run
        batch, _, heads, _ = self.spec.keys
        sizes = {"b": batch, "h": heads, "g": self.spec.queries[2] // heads}
        return shards.on_shards(run, inputs, outputs, sizes, target)

    def _fold_vmap_axis(self, stacks: Sequence[Array]) -> list[Array]:
        """Makes the axis of a `vmap` part of the batch."""
        batch = self.spec.keys[0]
        whole = (jnp.broadcast_to(x, (len(x), batch, *x.shape[2:])) for x in stacks)
        return [lax.collapse(x, 0, 2) for x in whole]

    def _unfold_vmap_axis(self, arrays: Sequence[Array]) -> list[Array]:
        return [x.reshape(-1, self.spec.keys[0], *x.shape[1:]) for x in arrays]


@functools.partial(jax.jit, static_argnums=0)  # So that equal layers are traced once.
def _attend(attention: FusedAttention, *arrays: Array) -> Array:
    def primal(*arrays: Array) -> Array:
        return attention._forward((), *arrays)[0]

    return with_derivative(primal, attention._derivative)(*arrays)
