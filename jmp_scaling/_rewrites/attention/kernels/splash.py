"""Pallas's splash attention, for TPUs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax.target import Target
from jmp_scaling._rewrites.attention.attention_spec import AttentionSpec, Band
from jmp_scaling._rewrites.attention.kernels.attention_kernel import (
    AttentionKernel,
    partial_vjp,
    zero_logsumexp,
)


@dataclasses.dataclass(frozen=True)
class Splash(AttentionKernel):
    """The TPU's kernel. `backward` repeats the call in `forward`, and XLA merges the two calls.

    Attributes:
        interpret: Whether Pallas interprets the kernel, which lets tests run it on a CPU.
    """

    name, least_length = "splash", 1024

    interpret: bool = False

    def on(self, target: Target) -> Self | None:
        return self if target.platform == "tpu" else None

    def why_unsupported(self, spec: AttentionSpec) -> str | None:
        if spec.dtype != BFLOAT16:
            return f"{spec.dtype} operands"
        if spec.extra:
            return "a bias, or a mask that is no fixed band"
        if spec.queries[1] % 128 or spec.keys[1] % 128:
            return "a length that 128 does not divide"
        widths = spec.queries[3], spec.value_features
        return next((f"a head of {n} features" for n in widths if n % 64), None)

    def forward(self, spec: AttentionSpec, argnums: Sequence[int], *arrays: Array) -> list[Array]:
        attend = functools.partial(self._attend, spec)
        out = partial_vjp(attend, argnums, arrays)[0] if argnums else attend(*arrays)
        return [out, zero_logsumexp(spec)]

    def backward(
        self,
        spec: AttentionSpec,
        argnums: Sequence[int],
        cotangent: Array,
        out: Array,
        logsumexp: Array,
        *arrays: Array,
    ) -> list[Array]:
        _, pullback = partial_vjp(functools.partial(self._attend, spec), argnums, arrays)
        return list(pullback(cotangent))

    def _attend(self, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        # Pallas takes a second to import, and most programs never need it.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        shape = q.shape[1], k.shape[1]
        if spec.band == Band():
            mask: splash.Mask = splash.FullMask(shape)
        elif spec.band.left is None:
            mask = splash.CausalMask(shape, spec.band.right or 0)
        else:
            mask = splash.LocalMask(shape, spec.band, 0)
        rows, keys = (next(n for n in (512, 256, 128) if size % n == 0) for size in shape)
        sizes = splash.BlockSizes(rows, keys, keys, rows, keys, keys, rows, keys)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[2]), block_sizes=sizes, interpret=self.interpret
        )
        q = (q.astype(FLOAT32) * spec.scale).astype(q.dtype)
        return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)
