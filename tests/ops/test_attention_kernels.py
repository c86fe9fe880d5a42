"""The TPU's kernel, interpreted, against attention in NumPy's notation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmp_scaling._ops.attention_kernels import Splash
from jmp_scaling._ops.attention_spec import AttentionSpec, Band
from tests.helpers import error, normal


@pytest.mark.parametrize("band", [Band(), Band(None, 0), Band(40, 0), Band(30, 20), Band(9, None)])
def test_splash(band):
    shapes = (1, 256, 2, 64), (1, 256, 1, 64), (1, 256, 1, 64)
    arrays = [normal(i, *shape).astype(jnp.bfloat16) for i, shape in enumerate(shapes)]
    form = AttentionSpec(*shapes[:2], 64, jnp.dtype(jnp.bfloat16), 0.1, band)
    left, right = (256 if n is None else n for n in band)
    visible = np.triu(np.tril(np.ones((256, 256), bool), right), -left)

    def exact(q, k, v):
        scores = jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0], precision="highest") * 0.1
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return jnp.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0], precision="highest")

    def results(fn, dtype):
        out, pullback = jax.vjp(fn, *(x.astype(dtype) for x in arrays))
        return out, *pullback(arrays[0].astype(dtype))

    kernel, moving = Splash(interpret=True), range(3)
    kept = kernel.forward(form, moving, *arrays)
    ours = kept[0], *kernel.backward(form, moving, arrays[0], *kept, *arrays)
    assert max(map(error, ours, results(exact, jnp.float32))) < 1e-2
