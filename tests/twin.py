"""cuDNN's attention on any device: JAX's "xla" implementation, with cuDNN's quirks.

Like the kernel, it refuses odd lengths and odd heads, turns a boolean mask into a finite bias,
computes its gradients from the forward pass's result and logsumexp, and leaves rubbish in the
gradients of the keys beyond a sequence's length. With 64 keys modulo 128, a query whose logsumexp
is below -88.7 gets a NaN gradient.
"""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp

from jmp_scaling._rewrites.attention.kernels.cudnn import Cudnn


class Twin(Cudnn):
    name = "twin"
    forms: ClassVar[list] = []  # The spec of every forward call.

    def on(self, target):
        return self if target.is_live else None

    def is_installed(self):
        return True

    def forward(self, spec, argnums, *arrays):
        self.forms.append(spec)
        return super().forward(spec, argnums, *arrays)

    def dot_product_attention(self, q, k, v, *, bias, mask, key_value_seq_lengths, **options):
        assert q.shape[1] % 2 == k.shape[1] % 2 == q.shape[3] % 8 == 0
        assert q.shape[3] <= self.most_features
        if mask is not None:
            bias = jnp.where(mask, 0, -(2.0**41 if q.dtype == jnp.bfloat16 else 2.0**15))
        assert bias is None or bias.shape[2:] == (q.shape[1], k.shape[1])
        return _attend(tuple(options.items()), q, k, v, bias, key_value_seq_lengths)


def _in_float32(options, q, k, v, bias, lengths):
    """The result, and the logsumexp by batch, head and query."""
    q, k, v, bias = jax.tree.map(lambda x: x.astype(jnp.float32), (q, k, v, bias))
    with jax.default_matmul_precision("highest"):
        out, logsumexp = jax.nn.dot_product_attention(
            *(q, k, v, bias),
            key_value_seq_lengths=lengths,
            implementation="xla",
            return_residual=True,
            **dict(options),
        )
    return out, logsumexp.swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options, *args):
    return _forward(options, *args)[0]


def _forward(options, q, *others):
    out, logsumexp = _in_float32(options, q, *others)
    out = out.astype(q.dtype)
    return out, (out, logsumexp, q, *others)


def _backward(options, residuals, cotangent):
    saved_out, saved_logsumexp, *arrays, lengths = residuals
    (out, logsumexp), pullback = jax.vjp(lambda *xs: _in_float32(options, *xs, lengths), *arrays)
    # A kernel would be wrong wherever what was saved is wrong. Here that gives NaN.
    is_right = jnp.isclose(saved_out.astype(out.dtype), out, 0.01, 1e-6).all(3)
    is_right &= jnp.isclose(saved_logsumexp, logsumexp, 1e-4, 1e-4).swapaxes(1, 2)
    cotangent = jnp.where(is_right[..., None] | (cotangent == 0), cotangent, jnp.nan)
    dq, dk, dv, dbias = pullback((cotangent.astype(jnp.float32), jnp.zeros_like(logsumexp)))
    if dk.shape[1] % 128 == 64:
        dq = jnp.where(logsumexp.swapaxes(1, 2)[..., None] < -88.7, jnp.nan, dq)
    if lengths is not None:
        is_written = (jnp.arange(dk.shape[1])[None] < lengths[:, None])[..., None, None]
        dk, dv = (jnp.where(is_written, x, jnp.nan) for x in (dk, dv))
    return dq, dk, dv, dbias, None


_attend.defvjp(_forward, _backward)
