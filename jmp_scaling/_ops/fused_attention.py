"""Attention that becomes a fused kernel when the program is lowered for a device that has one."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.tree import replaced
from jmp_scaling._jax import shards
from jmp_scaling._jax.linear import linear
from jmp_scaling._jax.target import Arrays, Target, by_target
from jmp_scaling._ops.attention_spec import AttentionSpec, in_blocks, plain
from jmp_scaling._ops.kernels.attention_kernel import AttentionKernel, partial_vjp
from jmp_scaling._ops.kernels.kernel import NoKernel, select_kernel

# For `on_shards`: the batch, the keys' heads, and the queries' heads within each group.
_QUERIES, _KEYS, _LOGSUMEXP = "b _ hg _", "b _ h _", "b hg _"


def cannot_fuse(reason: str, source: str) -> ValueError:
    return ValueError(
        f"attention='fused' needs a kernel for the attention at {source}, and there is none: "
        f"{reason}. With attention='auto' such an attention runs without a kernel."
    )


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Call it with `q`, `k`, `v` and any extra array of its spec.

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
            if why := shards.objection(target, self.spec.keys[0]):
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

    def _forward(self, argnums: Sequence[int], *arrays: Array) -> list[Array]:
        """The result and the scores' logsumexp."""

        def choose(target: Target) -> Arrays | None:
            if not (kernel := self._kernel_or_fallback(target)):
                return None

            def run(*arrays: Array) -> list[Array]:
                return kernel.forward(self.spec.for_arrays(*arrays), argnums, *arrays)

            return self._split(run, self._axes, [_QUERIES, _LOGSUMEXP], target)

        def mapped(*stacks: Array) -> list[Array]:
            arrays = self._folded(stacks)
            return self._unfolded(self._for_arrays(*arrays)._forward(argnums, *arrays))

        return by_target(self._without_kernel, choose, *arrays, mapped=mapped)

    def _backward(self, argnums: Sequence[int], *args: Array) -> list[Array]:
        """The gradients, from the cotangent, the results of `_forward`, and the arrays."""

        def without_kernel(cotangent: Array, out: Array, lse: Array, *arrays: Array) -> list[Array]:
            attend = lambda *xs: self._without_kernel(*xs)[0]
            return list(partial_vjp(attend, argnums, arrays)[1](cotangent))

        def behind_barrier(cotangent: Array, out: Array, lse: Array, *arrays: Array) -> list[Array]:
            return without_kernel(cotangent, out, lse, *lax.optimization_barrier(arrays))

        def choose(target: Target) -> Arrays | None:
            if not (kernel := self._kernel_or_fallback(target)):
                # Without the barrier, XLA would keep the float32 scores.
                return behind_barrier if target.platform in ("cuda", "rocm") else None

            def run(*args: Array) -> list[Array]:
                return kernel.backward(self.spec.for_arrays(*args[3:]), argnums, *args)

            inputs = [_QUERIES, _QUERIES, _LOGSUMEXP, *self._axes]
            return self._split(run, inputs, [self._axes[i] for i in argnums], target)

        def mapped(*stacks: Array) -> list[Array]:
            folded = self._folded(stacks)
            grads = self._unfolded(self._for_arrays(*folded[3:])._backward(argnums, *folded))
            is_shared = [len(args[3 + i]) == 1 for i in argnums]
            pairs = zip(grads, is_shared, strict=True)
            return [x.sum(1, keepdims=True) if shared else x for x, shared in pairs]

        return by_target(without_kernel, choose, *args, mapped=mapped)

    def _derivative(
        self, arrays: Sequence[Array], tangents: Sequence[Array | SymbolicZero]
    ) -> tuple[Array, Array]:
        argnums = tuple(i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))

        def forward_mode(moved: list[Array], out: Array, lse: Array, *arrays: Array) -> Array:
            fn = lambda *xs: self._without_kernel(*replaced(arrays, argnums, xs))[0]
            return jax.jvp(fn, [arrays[i] for i in argnums], moved)[1]

        out, logsumexp = self._forward(argnums, *arrays)
        kept = [*lax.stop_gradient([out, logsumexp]), *arrays]
        backward = functools.partial(self._backward, argnums)
        return out, linear(forward_mode, backward, [tangents[i] for i in argnums], kept, like=out)

    @property
    def _axes(self) -> list[str]:
        if not (extra := self.spec.extra):
            return [_QUERIES, _KEYS, _KEYS]
        batch, heads = "b" if extra[0] > 1 else "_", "hg" if extra[1] > 1 else "_"
        return [_QUERIES, _KEYS, _KEYS, f"{batch} {heads} _ _"]

    def _split(self, run: Arrays, inputs: list[str], outputs: list[str], target: Target) -> Arrays:
        if not target.partitioned:
            return run
        batch, _, heads, _ = self.spec.keys
        sizes = {"b": batch, "h": heads, "g": self.spec.queries[2] // heads}
        return shards.on_shards(run, inputs, outputs, sizes, target)

    def _folded(self, stacks: Sequence[Array]) -> list[Array]:
        """Makes the axis of a `vmap` part of the batch."""
        batch = self.spec.keys[0]
        whole = (jnp.broadcast_to(x, (len(x), batch, *x.shape[2:])) for x in stacks)
        return [lax.collapse(x, 0, 2) for x in whole]

    def _unfolded(self, arrays: Sequence[Array]) -> list[Array]:
        return [x.reshape(-1, self.spec.keys[0], *x.shape[1:]) for x in arrays]


@functools.partial(jax.jit, static_argnums=0)  # So that equal layers are traced once.
def _attend(attention: FusedAttention, *arrays: Array) -> Array:
    def primal(*arrays: Array) -> Array:
        return attention._forward((), *arrays)[0]

    with_rule = jax.custom_jvp(primal)
    with_rule.defjvp(attention._derivative, symbolic_zeros=True)
    return with_rule(*arrays)
