"""The TPU's kernel, interpreted, against attention in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_scaling._rewrites.attention.attention_spec import AttentionSpec, Band
from jmp_scaling._rewrites.attention.kernels.splash import Splash
from tests.helpers import error, normal


def exact(q, k, v, cotangent, visible):
    """Returns the result and the three gradients in float64, for one example and one key head."""
    q, k, v, g = (np.float64(x[0]).swapaxes(0, 1) for x in (q, k, v, cotangent))
    weights = np.where(visible, np.exp(0.1 * q @ k.mT), 0)
    weights /= weights.sum(2, keepdims=True)
    out = weights @ v
    of_scores = 0.1 * weights * (g @ v.mT - (g * out).sum(2, keepdims=True))
    dq, dk, dv = of_scores @ k, (of_scores.mT @ q).sum(0), (weights.mT @ g).sum(0)
    return out.swapaxes(0, 1), dq.swapaxes(0, 1), dk, dv


@pytest.mark.parametrize("band", [Band(), Band(None, 0), Band(40, 0), Band(30, 20), Band(9, None)])
def test_splash(band):
    shapes = (1, 256, 2, 64), (1, 256, 1, 64), (1, 256, 1, 64)
    arrays = [np.asarray(normal(i, *shape)).astype(jnp.bfloat16) for i, shape in enumerate(shapes)]
    spec = AttentionSpec(*shapes[:2], 64, jnp.dtype(jnp.bfloat16), 0.1, band)
    left, right = (256 if n is None else n for n in band)
    visible = np.triu(np.tril(np.ones((256, 256), bool), right), -left)

    @jax.jit
    def both_passes(*arrays):
        kernel, argnums = Splash(interpret=True), range(3)
        saved = kernel.forward(spec, argnums, *arrays)
        return saved[0], *kernel.backward(spec, argnums, arrays[0], *saved, *arrays)

    assert max(map(error, both_passes(*arrays), exact(*arrays, arrays[0], visible))) < 1e-2


def test_splash_with_a_soft_cap_and_padding():
    shapes = (2, 256, 2, 64), (2, 256, 1, 64), (2, 256, 1, 64)
    q, k, v = (normal(i, *shape).astype(jnp.bfloat16) for i, shape in enumerate(shapes))
    mask = (jnp.arange(256) < jnp.array([[256], [90]]))[:, None, None]
    options = dict(extra=mask.shape, extra_is_mask=True, soft_cap=2.0)
    spec = AttentionSpec(*shapes[:2], 64, jnp.dtype(jnp.bfloat16), 0.25, Band(None, 0), **options)

    def as_written(q, k, v):
        scores = 2 * jnp.tanh(jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 8)
        weights = jax.nn.softmax(jnp.where(mask & jnp.tri(256, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0])

    def both_passes(fn, *arrays):
        out, pullback = jax.vjp(fn, *arrays)
        return out, *pullback(arrays[0])

    kernel = Splash(interpret=True)
    assert kernel.why_unsupported(spec) is None
    found = both_passes(lambda *xs: kernel.attend(spec, *xs, mask), q, k, v)
    assert error(found, both_passes(as_written, *(x.astype(jnp.float32) for x in (q, k, v)))) < 1e-2
