"""The ways to differentiate a program. Each returns the loss, `aux` and a tree of derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.prelude import read


def two_devices():
    return jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))


def placed(derivative, params, batch):
    """Splits the arguments over an Auto mesh, if the derivative has the name of a layout."""
    if derivative not in ("mesh", "fsdp", "tensor"):
        return params, batch
    devices = np.reshape(jax.devices("cpu")[: 4 if derivative == "tensor" else 2], (2, -1))
    mesh = jax.sharding.Mesh(devices, ("data", "model"))

    def place(x):
        spec, even = [None] * x.ndim, [axis for axis, n in enumerate(x.shape) if n % 2 == 0]
        if even and derivative == "fsdp":
            spec[even[0]] = "data"
        if even and derivative == "tensor":
            spec[even[-1]] = "model"
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map(place, params), jax.device_put(
        batch, jax.NamedSharding(mesh, jax.P("data"))
    )


def grad(loss, params, batch):
    (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(params, batch)
    return {"loss": value, "aux": aux, "grads": grads}


def grad_of_jit(loss, params, batch):
    return grad(jax.jit(loss), params, batch)


def grad_of_aux(loss, params, batch):
    """The caller differentiates what the function seemed to return only for logging."""

    def both(params, batch):
        value, aux = loss(params, batch)
        return value + sum(map(read, aux)), aux

    return grad(both, params, batch)


def vmap(loss, params, batch):
    batches = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), batch)
    return jax.vmap(lambda batch: grad(loss, params, batch))(batches)


def shard_map(loss, params, batch):
    def on_device(params, batch):
        value, aux = loss(params, batch)
        return lax.pmean(value, "data"), [jnp.asarray(x)[None] for x in aux]

    specs = jax.P(), jax.P("data")
    everywhere = jax.shard_map(on_device, mesh=two_devices(), in_specs=specs, out_specs=specs)
    return grad(everywhere, params, batch)


def hvp(loss, params, batch):
    def gradient(params):
        found = grad(loss, params, batch)
        return found.pop("grads"), found

    _, products, found = jax.jvp(gradient, [params], [params], has_aux=True)
    return found | {"grads": products}


DERIVATIVES = {
    "grad": grad,
    "grad of jit": grad_of_jit,
    "grad of aux": grad_of_aux,
    "vmap": vmap,
    "shard_map": shard_map,
    "mesh": grad,  # With the batch split over an Auto mesh.
    "fsdp": grad,  # With the parameters split too.
    "tensor": grad,
    "hvp": hvp,
}
