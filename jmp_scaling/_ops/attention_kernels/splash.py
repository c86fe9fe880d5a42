"""Pallas's splash attention, for TPUs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._ops.attention_kernels.kernel import Kernel, no_logsumexp, vjp_of_some
from jmp_scaling._ops.attention_spec import AttentionSpec, Band


@dataclasses.dataclass(frozen=True)
class Splash(Kernel):
    """Its backward pass repeats the very call of its forward pass, and XLA merges the two."""

    name, platform, least_length = "splash", "tpu", 1024

    interpret: bool = False

    def objection(self, form: AttentionSpec) -> str | None:
        if form.dtype != BFLOAT16:
            return f"{form.dtype} operands"
        if form.extra:
            return "a bias, or a mask that is no fixed band"
        if form.queries[1] % 128 or form.keys[1] % 128:
            return "a length that 128 does not divide"
        widths = form.queries[3], form.value_features
        return next((f"a head of {n} features" for n in widths if n % 64), None)

    def forward(self, form: AttentionSpec, moving: Sequence[int], *arrays: Array) -> list[Array]:
        attend = functools.partial(self._attend, form)
        out = vjp_of_some(attend, moving, arrays)[0] if moving else attend(*arrays)
        return [out, no_logsumexp(form)]

    def backward(
        self,
        form: AttentionSpec,
        moving: Sequence[int],
        cotangent: Array,
        out: Array,
        logsumexp: Array,
        *arrays: Array,
    ) -> list[Array]:
        _, pullback = vjp_of_some(functools.partial(self._attend, form), moving, arrays)
        return list(pullback(cotangent))

    def _attend(self, form: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        # Pallas takes a second to import, and most programs never come here.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        shape = q.shape[1], k.shape[1]
        if form.band == Band():
            mask: Any = splash.FullMask(shape)
        elif form.band.left is None:
            mask = splash.CausalMask(shape, form.band.right or 0)
        else:
            mask = splash.LocalMask(shape, form.band, 0)
        rows, keys = (next(n for n in (512, 256, 128) if size % n == 0) for size in shape)
        sizes = splash.BlockSizes(rows, keys, keys, rows, keys, keys, rows, keys)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[2]), block_sizes=sizes, interpret=self.interpret
        )
        q = (q.astype(FLOAT32) * form.scale).astype(q.dtype)
        return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)
