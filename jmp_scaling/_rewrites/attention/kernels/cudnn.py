"""cuDNN's fused attention for NVIDIA GPUs, called through `jax.nn.dot_product_attention`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._jax.derivatives import partial_vjp
from jmp_scaling._jax.target import Target
from jmp_scaling._rewrites.attention.attention_spec import AttentionSpec, Band
from jmp_scaling._rewrites.attention.kernels import cudnn_masks
from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel, zero_logsumexp
from jmp_scaling._rewrites.attention.kernels.cudnn_masks import CudnnArguments

_LARGEST_GRID = 65535  # CUDA's limit on the two axes of a launch that hold the batch and the heads.


class Cudnn(AttentionKernel):
    """cuDNN's kernel, with the limits of one generation of GPUs.

    Attributes:
        most_features: The largest number of features in a head.
        wide_multiple: A head of more than 128 features must have a multiple of this many.
    """

    name, least_length, needs_live_device = "cuDNN", 16, True

    most_features: int = 256
    wide_multiple: int = 8

    def is_installed(self) -> bool:
        return _can_trace()

    def on(self, target: Target) -> Self | None:
        if target.platform != "cuda" or () < target.capability < (8, 0):
            return None
        if target.capability >= (10, 0):
            return dataclasses.replace(self, wide_multiple=256)
        return self if target.capability >= (9, 0) else dataclasses.replace(self, most_features=128)

    def why_unsupported(self, spec: AttentionSpec) -> str | None:
        batch, _, heads, features = spec.queries
        if spec.soft_cap:
            return "a soft cap"
        if (widest := max(features, spec.value_features)) > self.most_features:
            return f"a head of {widest} features"
        if max(batch, heads) > _LARGEST_GRID:
            return f"a batch or a number of heads above {_LARGEST_GRID}"
        return None

    def takes_linear_memory(self, spec: AttentionSpec) -> bool:
        return cudnn_masks.encoding(spec, self.most_features) is not cudnn_masks.as_dense_array

    def forward(self, spec: AttentionSpec, argnums: Sequence[int], *arrays: Array) -> list[Array]:
        attend, logsumexp = functools.partial(self.attend, spec), zero_logsumexp(spec)
        if not argnums:
            return [_cropped(attend(*arrays), spec.result.shape), logsumexp]
        out, pullback = partial_vjp(attend, argnums, arrays)
        residuals = jax.tree.leaves(pullback)
        if indices := _find_results(residuals, out):
            logsumexp = _cropped(residuals[indices[1]], logsumexp.shape)
        return [_cropped(out, spec.result.shape), logsumexp]

    def backward(
        self,
        spec: AttentionSpec,
        argnums: Sequence[int],
        cotangent: Array,
        out: Array,
        logsumexp: Array,
        *arrays: Array,
    ) -> list[Array]:
        # JAX offers the backward kernel only as the pullback of a forward call. So make a second
        # forward call, and replace its results among the pullback's residuals by the saved ones.
        # Nothing reads the second call then, and XLA removes it.
        again, pullback = partial_vjp(functools.partial(self.attend, spec), argnums, arrays)
        residuals, tree = jax.tree.flatten(pullback)
        indices = _find_results(residuals, again)
        for index, saved in zip(indices, (out, logsumexp), strict=False):
            residuals[index] = _padded_to(saved, residuals[index].shape)
        return list(jax.tree.unflatten(tree, residuals)(_padded_to(cotangent, again.shape)))

    def attend(self, spec: AttentionSpec, *arrays: Array) -> Array:
        """Runs the kernel on operands padded to sizes that it accepts. The result stays padded."""
        encode = cudnn_masks.encoding(spec, self.most_features)
        q, k, v, mask, bias, lengths = encode(spec, *arrays) if encode else CudnnArguments(*arrays)
        band = spec.band if cudnn_masks.has_native_band(spec) else Band()
        rows, keys = q.shape[1] + q.shape[1] % 2, _padded_length(k.shape[1])
        if band != Band():  # A causal mask needs a square, and hides the added keys by itself.
            rows = keys
        elif keys > k.shape[1] and lengths is None:
            lengths = jnp.full(len(k), k.shape[1], jnp.int32)
        features = max(q.shape[3], v.shape[3])
        features += -features % (8 if features <= 128 else self.wide_multiple)
        q, k, v = (
            _padded_to(x, (len(x), length, x.shape[2], features))
            for x, length in [(q, rows), (k, keys), (v, keys)]
        )
        return self.dot_product_attention(
            q,
            k,
            v,
            bias=None if bias is None else _padded_to(bias, (*bias.shape[:2], rows, keys)),
            mask=None if mask is None else _padded_to(mask, (*mask.shape[:2], rows, keys), True),
            scale=spec.scale,
            is_causal=band.right == 0,
            key_value_seq_lengths=lengths,
            local_window_size=None if band.left is None else (band.left, 0),
        )

    def dot_product_attention(self, q: Array, k: Array, v: Array, **options: Any) -> Array:
        """Calls the kernel itself. Tests override this where there is no GPU."""
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)


def _padded_length(keys: int) -> int:
    """Returns the least number of keys that the kernel gets right.

    JAX refuses the gradient at an odd length. And if the last tile of 128 keys is exactly half
    full, cuDNN before 9.26 leaves the other half unmasked. A query whose logsumexp is below -88.7
    then gets a NaN gradient: https://github.com/pytorch/pytorch/issues/196678.
    """
    even = keys + keys % 2
    return even + 2 if even % 128 == 64 else even


def _find_results(residuals: Sequence[Array], out: Array) -> tuple[int, ...]:
    """Returns the indices of the kernel's result and logsumexp, or () if either is ambiguous."""
    batch, rows, heads, _ = out.shape
    results = [i for i, x in enumerate(residuals) if x is out]
    types = [(jnp.shape(x), jnp.result_type(x)) for x in residuals]
    statistics = [i for i, found in enumerate(types) if found == ((batch, heads, rows), FLOAT32)]
    return (*results, *statistics) if len(results) == len(statistics) == 1 else ()


def _padded_to(x: Array, shape: Sequence[int], fill: bool | int = 0) -> Array:
    amounts = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == shape else jax.lax.pad(x, jnp.asarray(fill, x.dtype), amounts)


def _cropped(x: Array, shape: Sequence[int]) -> Array:
    return x[tuple(map(slice, shape))]


@functools.cache
def _can_trace() -> bool:
    """Whether JAX can trace a call of cuDNN on this host."""
    x = jax.ShapeDtypeStruct((1, 16, 1, 8), BFLOAT16)
    try:
        jax.eval_shape(Cudnn().dot_product_attention, x, x, x)
    except (RuntimeError, AttributeError, ImportError):  # JAX's CUDA plugin or cuDNN is missing.
        return False
    return True
