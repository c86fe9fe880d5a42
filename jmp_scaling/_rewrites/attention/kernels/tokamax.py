"""tokamax's Mosaic kernel for attention, from the extra `kernels`. It takes what cuDNN refuses.

See https://github.com/openxla/tokamax. Its public function takes no ranges of keys, so the mask of
packed sequences is passed whole, at one byte for each query and key.
"""

from typing import Self

from jax import Array

from jmp_scaling._base.extras import is_installed
from jmp_scaling._formats.format import BFLOAT16
from jmp_scaling._jax.target import Target
from jmp_scaling._rewrites.attention.attention_spec import CAUSAL, AttentionSpec, Band
from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel


class Tokamax(AttentionKernel):
    """The kernel for Hopper and Blackwell cards.

    Attributes:
        implementation: As tokamax takes it. Tests choose "xla", which runs on a CPU.
    """

    name, least_length, needs_live_device = "tokamax", 128, True

    implementation: str = "mosaic"

    def is_installed(self) -> bool:
        return is_installed("tokamax")

    @property
    def why_not_installed(self) -> str:
        return "tokamax is not installed (the extra jmp_scaling[kernels] has it)"

    def on(self, target: Target) -> Self | None:
        return self if (9, 0) <= target.capability < (11, 0) else None

    def why_unsupported(self, spec: AttentionSpec) -> str | None:
        # Under a cap it subtracts no maximum, so float16 would overflow.
        if spec.dtype != BFLOAT16:
            return f"{spec.dtype} operands"
        if spec.extra and not spec.extra_is_mask:
            return "a bias"
        widest = max(spec.queries[3], spec.value_features)
        return f"a head of {widest} features" if widest > 256 else None

    def attend(self, spec: AttentionSpec, *arrays: Array) -> Array:
        import tokamax

        q, k, v, *mask = arrays
        window = None
        if spec.band not in (Band(), CAUSAL):
            left, right = (max(q.shape[1], k.shape[1]) if n is None else n for n in spec.band)
            window = left, right
        return tokamax.dot_product_attention(
            q,
            k,
            v,
            mask=mask[0] if mask else None,
            scale=spec.scale,
            is_causal=spec.band.right == 0,
            local_window_size=window,
            logits_soft_cap=spec.soft_cap,
            implementation=self.implementation,
        )
