"""Pallas's splash attention, for TPUs."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax.target import Target
from jmp_scaling._rewrites.attention.attention_spec import AttentionSpec, Band
from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel


class Splash(AttentionKernel):
    """The TPU's kernel.

    Attributes:
        interpret: Whether Pallas interprets the kernel, which lets tests run it on a CPU.
    """

    name, platform, least_length = "splash", "tpu", 1024

    interpret: bool = False

    def on(self, target: Target) -> Self | None:
        return self if target.platform == "tpu" else None

    def why_unsupported(self, spec: AttentionSpec) -> str | None:
        if spec.dtype != BFLOAT16:
            return f"{spec.dtype} operands"
        if spec.extra and (not spec.extra_is_mask or spec.extra[1:3] != (1, 1)):
            return "a bias, or a mask that is neither a fixed band nor padding"
        if spec.queries[1] % 128 or spec.keys[1] % 128:
            return "a length that 128 does not divide"
        widths = spec.queries[3], spec.value_features
        return next((f"a head of {n} features" for n in widths if n % 64), None)

    def attend(self, spec: AttentionSpec, *arrays: Array) -> Array:
        # Pallas takes a second to import, and most programs never need it.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        q, k, v, *padding = arrays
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
            splash.MultiHeadMask([mask] * q.shape[2]),
            block_sizes=sizes,
            attn_logits_soft_cap=spec.soft_cap,
            interpret=self.interpret,
        )
        q = (q.astype(FLOAT32) * spec.scale).astype(q.dtype)
        segments = None
        if padding:  # All queries are in segment 1, and so are the keys that they may see.
            of_keys = jnp.broadcast_to(padding[0][:, 0, 0], k.shape[:2]).astype(jnp.int32)
            segments = splash.SegmentIds(jnp.ones(q.shape[:2], jnp.int32), of_keys)
        return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), segments).swapaxes(1, 2)
