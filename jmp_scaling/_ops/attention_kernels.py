"""The fused attention kernels that ship with JAX: what each takes, and how to call it."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jmp_scaling._formats.format import BFLOAT16
from jmp_scaling._jaxpr.target import Target
from jmp_scaling._ops.attention_form import Band, Form


class Kernel(abc.ABC):
    name: str
    platform: str
    least_length: int  # Below this it does not pay.

    @abc.abstractmethod
    def objection(self, form: Form) -> str | None:
        """Why it cannot express a form, if it cannot."""

    @abc.abstractmethod
    def __call__(self, form: Form, q: Any, k: Any, v: Any, *extra: Any) -> jax.Array:
        """Attention on one device. It has a first derivative in reverse mode, and no other."""

    def is_installed(self) -> bool:
        return True

    def runs_on(self, target: Target, form: Form) -> bool:
        return target.platform == self.platform

    def why_not(self, form: Form) -> str | None:
        if min(form.queries[1], form.keys[1]) < self.least_length:
            return f"shorter than {self.least_length}"
        return self.objection(form)


class Cudnn(Kernel):
    name, platform, least_length = "cuDNN", "cuda", 16
    implementation: Any = "cudnn"  # "xla" takes the same arguments, and runs anywhere.

    def objection(self, form: Form) -> str | None:
        (_, rows, _, features), keys = form.queries, form.keys[1]
        if features % 8 or features > 256:
            return f"a head of {features} features"
        if form.extra and (rows % 2 or keys % 2):
            return "an odd length with a mask or a bias"
        if form.band != Band() and (form.band.right != 0 or rows != keys):
            return "a band that is not causal"
        return None

    def __call__(self, form: Form, q: Any, k: Any, v: Any, *extra: Any) -> jax.Array:
        dense = [jnp.broadcast_to(x, (*x.shape[:2], q.shape[1], k.shape[1])) for x in extra]
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            bias=dense[0] if dense and not form.extra_is_mask else None,
            mask=dense[0] if form.extra_is_mask else None,
            scale=form.scale,
            is_causal=form.band.right == 0,
            local_window_size=None if form.band.left is None else (form.band.left, 0),
            implementation=self.implementation,
        )

    def is_installed(self) -> bool:
        return _can_trace(self)

    def runs_on(self, target: Target, form: Form) -> bool:
        if target.platform != self.platform or target.device is None:
            return target.platform == self.platform
        # Without a driver, as when a plan is compiled, XLA cannot build cuDNN's graph.
        return target.is_live and target.capability >= ((9, 0) if form.queries[3] > 128 else (8, 0))


class Splash(Kernel):
    name, platform, least_length = "splash", "tpu", 1024
    interpret = False

    def objection(self, form: Form) -> str | None:
        if form.dtype != BFLOAT16:
            return f"{form.dtype} operands"
        if form.extra:
            return "a bias, or a mask that is no fixed band"
        if form.queries[1] % 128 or form.keys[1] % 128:
            return "a length that 128 does not divide"
        return f"a head of {form.queries[3]} features" if form.queries[3] % 64 else None

    def __call__(self, form: Form, q: Any, k: Any, v: Any, *extra: Any) -> jax.Array:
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
        q = (q.astype(jnp.float32) * form.scale).astype(q.dtype)
        return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


KERNELS: list[Kernel] = [Cudnn(), Splash()]


@functools.cache
def _can_trace(kernel: Kernel) -> bool:
    x = jax.ShapeDtypeStruct((1, 16, 1, 8), BFLOAT16)
    try:
        jax.eval_shape(functools.partial(kernel, Form(x.shape, x.shape, BFLOAT16, 1.0)), x, x, x)
    except Exception:  # JAX's CUDA plugin or cuDNN is missing.
        return False
    return True
