"""A small layer, and each kind of call or loop to wrap it in."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.helpers import normal

W, X = normal(0, 8, 8, scale=0.3), normal(1, 4, 8)


def layer(w, x):
    return jnp.tanh(x @ w) + x / 2


def in_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(
        lambda primals, tangents: jax.jvp(f, primals, jax.tree.map(lambda t: 1.5 * t, tangents))
    )
    return g


def in_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda w, x: (f(w, x), (w, x)), lambda saved, ct: jax.vjp(f, *saved)[1](-ct))
    return g


def in_shard_map(f):
    mesh = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    body = lambda w, x: f(lax.pcast(w, "d", to="varying"), x)
    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    )


CONSTRUCTS = {
    "jit": jax.jit,
    "scan": lambda f: (
        lambda w, x: lax.scan(lambda x, w: (f(w, x), None), x, jnp.stack([w, w.T]))[0]
    ),
    "fori_loop": lambda f: lambda w, x: lax.fori_loop(0, 2, lambda _, x: f(w, x), x),
    "cond": lambda f: lambda w, x: lax.cond(w[0, 0] < 9, f, lambda w, x: x, w, x),
    "switch": lambda f: lambda w, x: lax.switch(1 + (w[0, 0] > 9), [layer, f, layer], w, x),
    "checkpoint": jax.checkpoint,
    "custom_jvp": in_custom_jvp,
    "custom_vjp": in_custom_vjp,
    "then a layer": lambda f: lambda w, x: layer(w, f(w, x)),
    "shard_map": in_shard_map,
}
