"""A mixture of experts, in each of the ways that people write one."""

import jax
import jax.numpy as jnp

from tests.helpers import normal

EXPERTS = 4


def moe_args(width=64, hidden=128, tokens=32):
    shapes = {
        "first": (width, width),
        "router": (width, EXPERTS),
        "up": (EXPERTS, width, hidden),
        "down": (EXPERTS, hidden, width),
    }
    params = {k: normal(i, *s) / s[-2] ** 0.5 for i, (k, s) in enumerate(shapes.items())}
    return params, normal(9, tokens, width)


def stacked(p, x):
    h = jax.nn.gelu(jnp.einsum("ecd,edf->ecf", x, p["up"]))
    return jnp.einsum("ecf,efd->ecd", h, p["down"])


def weights_first(p, x):
    h = jax.nn.gelu(jnp.einsum("edf,ecd->ecf", p["up"], x))
    return jnp.einsum("efd,ecf->ecd", p["down"], h)


def one_expert(x, up, down):
    return jax.nn.gelu(x @ up) @ down


def mapped(p, x):
    return jax.vmap(one_expert)(x, p["up"], p["down"])


def dispatched(p, x, gates, experts=stacked):
    """As in GShard: one-hot tensors move tokens to each expert's slots and back."""
    slots = (gates > 0)[..., None] * jax.nn.one_hot(jnp.cumsum(gates > 0, 0) - 1, len(x) // 2)
    y = experts(p, jnp.einsum("tec,td->ecd", slots, x))
    return jnp.einsum("tec,ecd->td", slots * gates[..., None], y)


def in_groups(p, x, gates):
    def experts(p, x):
        x = x.reshape(EXPERTS, 2, -1, x.shape[-1]).swapaxes(0, 1)
        h = jax.nn.gelu(jnp.einsum("gecd,edf->gecf", x, p["up"]))
        y = jnp.einsum("gecf,efd->egcd", h, p["down"])
        return y.reshape(EXPERTS, -1, y.shape[-1])

    return dispatched(p, x, gates, experts)


def gathered(p, x, gates):
    top, tokens = jax.lax.top_k(gates.T, len(x) // 2)
    return jnp.zeros_like(x).at[tokens].add(top[..., None] * stacked(p, x[tokens]))


def dense_summed(p, x, gates):
    h = jax.nn.gelu(jnp.einsum("td,edf->tef", x, p["up"]))
    return jnp.einsum("tef,efd->td", h * gates[..., None], p["down"])


def dense_stacked(p, x, gates):
    h = jax.nn.gelu(jnp.einsum("td,edf->tef", x, p["up"]))
    return jnp.einsum("te,ted->td", gates, jnp.einsum("tef,efd->ted", h, p["down"]))


def dense_mapped(p, x, gates):
    y = jax.vmap(one_expert, (None, 0, 0))(x, p["up"], p["down"])
    return jnp.einsum("te,etd->td", gates, y)


FORMS = {
    "dispatched": dispatched,
    "dispatched, weights first": lambda *args: dispatched(*args, weights_first),
    "dispatched, vmap": lambda *args: dispatched(*args, mapped),
    "dispatched in groups": in_groups,
    "gathered": gathered,
    "dense, summed": dense_summed,
    "dense, stacked": dense_stacked,
    "dense, vmap": dense_mapped,
}


def moe_loss(form, p, x):
    x = jnp.tanh(x @ p["first"])
    gates = jax.nn.softmax(x @ p["router"])
    gates *= jax.nn.one_hot(jax.lax.top_k(gates, 2)[1], EXPERTS).sum(1)
    return jnp.mean((x + FORMS[form](p, x, gates)) ** 2)
