"""Makes a CPU behave as a machine with one GPU does, for `pytest --rehearse-gpu`."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives
from jax.interpreters import mlir

from jmp_scaling._jax import target

_for_the_whole_run = contextlib.ExitStack()


def start():
    for primitive in (primitives.dot_general_p, primitives.conv_general_dilated_p):
        mlir.register_lowering(primitive, _in_tf32(primitive), platform="cpu")
    lax.platform_dependent = lambda *args, default, **_: default(*args)
    devices, make_mesh = jax.devices, jax.make_mesh
    jax.devices = lambda backend=None: devices(backend) if backend else devices()[:1]
    jax.device_count = lambda backend=None: len(jax.devices(backend))
    jax.make_mesh = lambda *args, devices=None: make_mesh(*args, devices=devices or jax.devices())
    _for_the_whole_run.enter_context(as_if_on_gpu(meshes_too=False))


@contextlib.contextmanager
def as_if_on_gpu(meshes_too=True):
    """Makes the package take the CPU for an NVIDIA GPU, so that a GPU's rewrites run here."""
    default = _as_gpu(target.Target.default, meshes_too=True)  # That guess ignores the devices.
    with (
        mock.patch.object(target, "_target", _as_gpu(target._target, meshes_too)),
        mock.patch.object(target, "_is_nvidia", lambda _: meshes_too),
        # Without a capability, no card's own kernels are tried.
        mock.patch.multiple(target.Target, default=default, capability=()),
    ):
        yield


def _as_gpu(find_target, meshes_too):
    def find(*args):
        found = find_target(*args)
        is_gpu = found.platform == "cpu" and (found.devices == 1 or meshes_too)
        return found._replace(platform="cuda") if is_gpu else found

    return find


def _in_tf32(primitive):
    def product(*operands, **params):
        default = params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
        if default and all(x.dtype == jnp.float32 for x in operands):
            operands = [lax.reduce_precision(x, 8, 10) for x in operands]
        return primitive.bind(*operands, **params)

    def rule(ctx, *operands, **params):
        # On a platform with no rule of its own, the product gets JAX's general one and not this.
        elsewhere = ctx.replace(platforms=("rehearsal",))
        return mlir.lower_fun(product, multiple_results=False)(elsewhere, *operands, **params)

    return rule
