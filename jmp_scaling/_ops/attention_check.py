"""Trying an attention kernel on a program's own form, and checking its values."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmp_scaling._jax.target import Target
from jmp_scaling._ops.attention_kernels.kernel import Kernel, vjp_of_some
from jmp_scaling._ops.attention_spec import AttentionSpec, Band, has_keys, plain, visible
from jmp_scaling._ops.kernel_check import disagreement, find_problem

_TILE = 128  # Kernels work on tiles of at most this many rows, and treat a partial tile apart.


def find_refusal(kernel: Kernel, form: AttentionSpec, target: Target) -> str | None:
    """Why the kernel must not be used for this form, if JAX, XLA or its own results say so.

    The form is compiled at its real size, which runs nothing. Values are compared on a small copy.
    Without a live device, the kernel can only be lowered.
    """
    name, own = f"{kernel.name} attention", _on_one_device(form, target)
    problem = find_problem(name, (kernel, own, target.is_live), lambda: _build(kernel, own, target))
    if problem or not target.is_live:
        return problem
    small = _small(form)
    return find_problem(name, (kernel, small), lambda: _check_values(kernel, small))


def _on_one_device(form: AttentionSpec, target: Target) -> AttentionSpec:
    """XLA has not split the program yet. Assume that it splits the batch, and then the heads."""
    (batch, keys, heads, _), devices = form.keys, target.devices if target.partitioned else 1
    batch_shards = math.gcd(batch, devices)
    head_shards = math.gcd(heads, devices // batch_shards)
    return form.resized(batch // batch_shards, form.queries[1], keys, heads // head_shards)


def _small(form: AttentionSpec) -> AttentionSpec:
    rows, keys = (min(n, 2 * _TILE + n % _TILE) for n in (form.queries[1], form.keys[1]))
    # A window must still give each query a key.
    left = form.band.left and max(min(form.band.left, _TILE // 2), rows - keys)
    band = Band(left, form.band.right and min(form.band.right, _TILE // 2))
    return dataclasses.replace(
        form.resized(2, rows, keys, 2), scale=form.queries[3] ** -0.5, band=band
    )


def _moving(form: AttentionSpec) -> range:
    return range(4 if form.extra and not form.extra_is_mask else 3)


def _with_kernel(
    kernel: Kernel, form: AttentionSpec, cotangent: Array, *arrays: Array
) -> list[Array]:
    """The result and all gradients."""
    results = kernel.forward(form, _moving(form), *arrays)
    return [results[0], *kernel.backward(form, _moving(form), cotangent, *results, *arrays)]


def _without_kernel(form: AttentionSpec, cotangent: Array, *arrays: Array) -> list[Array]:
    out, pullback = vjp_of_some(lambda *xs: plain(form, *xs)[0], _moving(form), arrays)
    return [out, *pullback(cotangent)]


def _build(kernel: Kernel, form: AttentionSpec, target: Target) -> None:
    both = jax.jit(functools.partial(_with_kernel, kernel, form))
    traced = both.trace(form.result, *form.arguments)
    if not target.is_live:
        traced.lower(lowering_platforms=(target.platform,))
    else:  # Autotuning would allocate the arrays.
        traced.lower().compile({"xla_gpu_autotune_level": 0} if target.capability else None)


def _check_values(kernel: Kernel, form: AttentionSpec) -> str | None:
    def on_rows_with_keys(cotangent: Array, *arrays: Array) -> list[Sequence[Array]]:
        kept = jnp.ones((1, 1, 1, 1), form.dtype)
        for extra in arrays[3:]:
            kept = has_keys(form.band, visible(extra), form.queries[1]).swapaxes(1, 2)
        each = functools.partial(_with_kernel, kernel), _without_kernel
        found = (run(form, cotangent * kept.astype(form.dtype), *arrays) for run in each)
        return [[out * kept.astype(form.dtype), *grads] for out, *grads in found]

    run, arrays = jax.jit(on_rows_with_keys), _random_arrays(form)
    if problem := disagreement(*run(*arrays)):
        return problem
    # Loss scaling relies on an overflow reaching the gradients: one in the cotangent, and one in
    # each of q, k and v. All are in the last position, which `_random_arrays` never masks.
    for index in range(4):
        spoilt = [x.copy() for x in arrays]
        spoilt[index][:, min(form.queries[1], form.keys[1]) - 1] = np.inf
        grads = run(*spoilt)[0][1:]
        if all(np.isfinite(np.asarray(x).astype(np.float32)).all() for x in grads):
            return "hides an inf from loss scaling"
    return None


def _random_arrays(form: AttentionSpec) -> list[np.ndarray]:
    """A cotangent and the form's arrays. A mask has holes, and hides the whole first tile."""
    rng = np.random.default_rng(0)
    kinds = form.result, *form.arguments[:3]
    arrays = [rng.standard_normal(x.shape).astype(x.dtype) for x in kinds]
    if form.extra:
        mask = rng.random(form.extra) < 0.7
        mask[0, :, :, : min(_TILE, form.keys[1] // 2)] = False
        mask[..., min(form.queries[1], form.keys[1]) - 1] = True
        bias = np.where(mask, -2 * rng.random(form.extra), -np.inf).astype(np.float32)
        arrays.append(mask if form.extra_is_mask else bias)
    return arrays
