"""The names that a generated program can use: makers of arrays, and calls for its parts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jmp_scaling as js

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
stop_gradient = lax.stop_gradient


def normal(seed, shape, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def quantized(x):
    return js.quantize(jnp.asarray(x), "int8")


def ids(seed, shape, count, stray=None):
    """Indices below `count`. With `stray`, every fifth is that instead."""
    found = np.random.default_rng(seed).integers(0, count, shape, np.int32)
    if stray is not None:
        found.ravel()[::5] = stray
    return found


def mask(seed, shape, kind):
    """Booleans for each example and position."""
    rng, (rows, length) = np.random.default_rng(seed), shape
    kept = np.arange(length) < rng.integers(length // 2 + 1, length + 1, (rows, 1))
    return {
        "padded": kept,
        "left padded": kept[:, ::-1].copy(),
        "holes": (rng.random(shape) < 0.7) | (np.arange(length) == 0),
        "an empty row": kept & (np.arange(rows)[:, None] > 0),
        "empty": np.zeros(shape, bool),
    }[kind]


def read(x):
    """A scalar that depends on every element of an array, and on each in another way."""
    x = jnp.tanh(jnp.asarray(x, jnp.float32))
    weights = np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape)
    return jnp.sum(x * weights) / x.size**0.5


def conv(x, w, stride=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=layout)


def recurrent(x, w):
    def step(h, x):
        h = jnp.tanh(h @ w + x)
        return h, h

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def by_experts(x, experts):
    """Sorts the tokens by their expert, and puts them back afterwards."""
    tokens = x.reshape(-1, x.shape[-1])
    chosen = tokens[:, : len(experts)].argmax(1)
    order = jnp.argsort(chosen)
    y = lax.ragged_dot(tokens[order], experts, jnp.bincount(chosen, length=len(experts)))
    return y[jnp.argsort(order)].reshape(x.shape)


def in_scan(fn):
    def run(*args):
        stacked = lax.scan(lambda _, xs: (None, fn(*xs)), None, _twice(args))[1]
        return jax.tree.map(lambda x: x[1], stacked)

    return lambda *args: run(*args) if jax.tree.leaves(args) else fn(*args)


def in_cond(fn):
    def zeros(*args):
        return jax.tree.map(jnp.zeros_like, fn(*args))

    return lambda *args: lax.cond(jnp.ones(()) > 0, fn, zeros, *args)


def in_vmap(fn):
    return lambda *args: jax.tree.map(lambda x: x[1], jax.vmap(fn, axis_size=2)(*_twice(args)))


def in_shard_map(fn):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("copies",))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


def in_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return wrapped


def in_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *args: (fn(*args), args), lambda args, g: jax.vjp(fn, *args)[1](g))
    return wrapped


def _twice(args):
    return jax.tree.map(lambda x: jnp.stack([x, x]), args)
