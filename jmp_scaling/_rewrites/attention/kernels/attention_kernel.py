"""The base class of the fused attention kernels, with the check that each gets on first use."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._jax.derivatives import partial_gradients, partial_vjp
from jmp_scaling._jax.kernel import Kernel
from jmp_scaling._jax.kernel_check import compile_for, disagreement, find_problem
from jmp_scaling._jax.target import Target
from jmp_scaling._rewrites.attention.attention_spec import (
    AttentionSpec,
    Band,
    has_keys,
    plain,
    visible,
)

_TILE = 128  # Kernels work on tiles of at most this many rows, with other code for a partial tile.


class AttentionKernel(Kernel[AttentionSpec]):
    """Attention on one device, with a first derivative in reverse mode and no other.

    In its methods, `arrays` are `q`, `k`, `v` and any mask or bias. `argnums` are the indices of
    the arrays that are differentiated.
    """

    platform: ClassVar[str] = "cuda"
    least_length: ClassVar[int]  # On shorter sequences the kernel gains nothing.
    needs_live_device: ClassVar[bool] = False  # Whether XLA, by default, needs one to compile it.

    def is_installed(self) -> bool:
        return True

    @property
    def why_not_installed(self) -> str:
        return f"{self.name} is not installed"

    def takes_linear_memory(self, spec: AttentionSpec) -> bool:
        """Whether the kernel runs without any array of queries by keys."""
        return not spec.is_dense

    @abc.abstractmethod
    def attend(self, spec: AttentionSpec, *arrays: Array) -> Array:
        """Calls the kernel, which has its own derivative rule."""

    def forward(self, spec: AttentionSpec, argnums: Sequence[int], *arrays: Array) -> list[Array]:
        """Returns the result and the scores' logsumexp, or zeros if `backward` does not read it."""
        attend = functools.partial(self.attend, spec)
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
        """Returns the gradients, given `forward`'s results. XLA merges the two calls."""
        return partial_gradients(functools.partial(self.attend, spec), argnums, cotangent, *arrays)

    def check(self, spec: AttentionSpec, target: Target) -> str | None:
        """Compiles the kernel at the real size, then compares its values at a small size.

        Without a live device, the kernel can only be lowered.
        """
        name, shard, small = f"{self.name} attention", _one_shard(spec, target), _small(spec)
        variant = self, shard, target.is_live
        problem = find_problem(name, variant, lambda: self._compile(shard, target))
        if problem or not target.is_live:
            return problem
        return find_problem(name, (self, small), lambda: self._check_values(small))

    def _both_passes(self, spec: AttentionSpec, cotangent: Array, *arrays: Array) -> list[Array]:
        """Returns the result and all gradients."""
        results = self.forward(spec, _argnums(spec), *arrays)
        return [results[0], *self.backward(spec, _argnums(spec), cotangent, *results, *arrays)]

    def _compile(self, spec: AttentionSpec, target: Target) -> None:
        both = jax.jit(functools.partial(self._both_passes, spec))
        compile_for(target, both, spec.result, *spec.arguments)

    def _check_values(self, spec: AttentionSpec) -> str | None:
        @jax.jit
        def kernel_and_reference(cotangent: Array, *arrays: Array) -> tuple[list[Array], ...]:
            # A query that sees no key may get any result, so its row is zeroed.
            row_mask = jnp.ones((1, 1, 1, 1), spec.dtype)
            for extra in arrays[3:]:
                row_mask = has_keys(spec.band, visible(extra), spec.queries[1]).swapaxes(1, 2)
            row_mask = row_mask.astype(spec.dtype)
            out, *grads = self._both_passes(spec, cotangent * row_mask, *arrays)
            reference = lambda *xs: plain(spec, *xs)[0]
            expected, pullback = partial_vjp(reference, _argnums(spec), arrays)
            return [out * row_mask, *grads], [expected * row_mask, *pullback(cotangent * row_mask)]

        arrays = _random_arrays(spec)
        if problem := disagreement(*kernel_and_reference(*arrays)):
            return problem
        if problem := disagreement(*kernel_and_reference(*_with_low_scores(spec, arrays))):
            return problem
        # Loss scaling relies on an overflow reaching the gradients. So put an inf in the cotangent,
        # q, k and v in turn, at the last position, which the second example never masks.
        for index in range(4):
            overflowed = [x.copy() for x in arrays]
            overflowed[index][:, min(spec.queries[1], spec.keys[1]) - 1] = np.inf
            grads = kernel_and_reference(*overflowed)[0][1:]
            if all(np.isfinite(np.asarray(x).astype(np.float32)).all() for x in grads):
                return "hides an inf from loss scaling"
        return None


def zero_logsumexp(spec: AttentionSpec) -> Array:
    batch, rows, heads, _ = spec.queries
    return jnp.zeros((batch, heads, rows), jnp.float32)


def _argnums(spec: AttentionSpec) -> range:
    """Returns the indices of all arrays that have a gradient: q, k, v and any bias."""
    return range(4 if spec.extra and not spec.extra_is_mask else 3)


def _one_shard(spec: AttentionSpec, target: Target) -> AttentionSpec:
    """Estimates one device's share, assuming that XLA shards the batch and then the heads."""
    (batch, keys, heads, _), devices = spec.keys, target.devices if target.partitioned else 1
    batch_shards = math.gcd(batch, devices)
    head_shards = math.gcd(heads, devices // batch_shards)
    return spec.resized(batch // batch_shards, spec.queries[1], keys, heads // head_shards)


def _small(spec: AttentionSpec) -> AttentionSpec:
    """Shrinks a spec to at most two whole tiles and its partial tile."""
    rows, keys = (min(n, 2 * _TILE + n % _TILE) for n in (spec.queries[1], spec.keys[1]))
    # A window must still give each query a key.
    left = spec.band.left and max(min(spec.band.left, _TILE // 2), rows - keys)
    band = Band(left, spec.band.right and min(spec.band.right, _TILE // 2))
    cap = spec.soft_cap and min(spec.soft_cap, 3.0)  # So low that the random scores reach it.
    small = spec.resized(2, rows, keys, 2)
    return dataclasses.replace(small, scale=spec.queries[3] ** -0.5, band=band, soft_cap=cap)


def _random_arrays(spec: AttentionSpec) -> list[np.ndarray]:
    """Returns a cotangent and the spec's arrays. A mask has holes, and hides one whole tile."""
    rng = np.random.default_rng(0)
    types = spec.result, *spec.arguments[:3]
    arrays = [rng.standard_normal(x.shape).astype(x.dtype) for x in types]
    if spec.extra:
        mask = rng.random(spec.extra) < 0.7
        mask[0, :, :, : min(_TILE, spec.keys[1] // 2)] = False
        mask[..., min(spec.queries[1], spec.keys[1]) - 1] = True
        if spec.is_right_padding:
            mask[:] = True
            mask[0, :, :, spec.keys[1] // 3 :] = False
        bias = np.where(mask, -2 * rng.random(spec.extra), -np.inf).astype(np.float32)
        arrays.append(mask if spec.extra_is_mask else bias)
    return arrays


def _with_low_scores(spec: AttentionSpec, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Lowers all scores of one query by about 120, so that `exp(0 - logsumexp)` overflows."""
    cotangent, q, k, *others = (x.copy() for x in arrays)
    q[..., 0], k[..., 0] = 0, 1
    q[:, min(spec.queries[1], spec.keys[1]) - 1, :, 0] = -120 / spec.scale
    return [cotangent, q, k, *others]
