"""Choosing between equivalent computations when a program is lowered, once its devices are known.

`lax.platform_dependent` knows only the platform's name, and traces every branch on every host.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import AbstractDevice, AbstractMesh

from jmp_scaling._base.blame import blamed, blaming
from jmp_scaling._base.eager import run_now
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._jax.wrapper import batch_as_call, wrapper_primitive

_OTHER_MAKERS = re.compile(r"AMD|Radeon|Instinct|gfx\d|Intel")


class Target(NamedTuple):
    """What a program is being lowered for.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu". Empty for an export, which must run anywhere.
        device: One of its devices, or None if this host has no compiler for it.
        partitioned: Whether XLA will split the program over several devices.
        mesh: The mesh that the operation's arguments are on, if that is known.
        devices: How many run the program, in `shard_map` too.
        in_shard_map: Whether the operation is inside a `shard_map`.
        assignment: Devices of the right kind and number, if this host knows that many. They need
            not be the ones that will run the program.
    """

    platform: str
    device: jax.Device | None
    partitioned: bool = False
    mesh: AbstractMesh | None = None
    devices: int = 1
    in_shard_map: bool = False
    assignment: tuple[jax.Device, ...] = ()

    @classmethod
    def default(cls, mesh: AbstractMesh) -> "Target":
        """Returns the target of a program that runs on the default devices."""
        device = jax.devices()[0]
        is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
        is_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        platform, count = "cuda" if is_cuda else device.platform, mesh.size or 1
        assignment = _first(jax.devices(), count)
        return cls(platform, device, is_split, mesh, count, bool(mesh.manual_axes), assignment)

    def __str__(self) -> str:
        if self.capability:
            return "cuda with compute capability {}.{}".format(*self.capability)
        return self.platform or "an export"

    @property
    def is_live(self) -> bool:
        """Whether this host can run programs on such a device, and does so by default."""
        return self.device is not None and self.device.client is jax.devices()[0].client

    @property
    def capability(self) -> tuple[int, ...]:
        """An NVIDIA card's compute capability, such as (9, 0). Empty if there is none."""
        if self.platform != "cuda" or self.device is None:
            return ()
        return tuple(map(int, self.device.compute_capability.split(".")))


def is_probably_on_gpu(mesh: AbstractMesh) -> bool:
    """Guesses while tracing whether a mesh, or with an empty one the default device, is NVIDIA's.

    This is for a choice that cannot wait for `by_target`. Both of its outcomes must be correct on
    any device.
    """
    if device := mesh.abstract_device:
        return _is_nvidia(device)
    return Target.default(mesh).platform == "cuda"


def _is_nvidia(device: AbstractDevice) -> bool:
    # Cards such as the "Tesla T4" do not name their maker, and a mesh has only "gpu".
    return device.platform in ("gpu", "cuda") and not _OTHER_MAKERS.search(device.device_kind)


Chooser: TypeAlias = Callable[[Target], FlatFunction | None]

_by_target_p = wrapper_primitive("by_target")


def by_target(
    default: FlatFunction, choose: Chooser, *args: Array, mapped: FlatFunction | None = None
) -> list[Array]:
    """Returns `default(*args)`, or the result of an equivalent function that suits the target.

    Args:
        default: Runs eagerly, defines the derivatives, and runs if `choose` returns None.
        choose: Called at lowering. Its function must return arrays of the same types as `default`.
        *args: The arrays. No function may close over another.
        mapped: Runs under `vmap`, with the mapped axis first in every argument. Without it,
            `default` is mapped.
    """
    call = jax.make_jaxpr(default)(*args)
    return _by_target_p.bind(*args, call=call, choose=choose, mapped=mapped, blame=blamed())


def on_gpu(fn: FlatFunction) -> Chooser:
    """Returns the chooser that takes `fn` on an NVIDIA GPU, and the default elsewhere."""
    return lambda target: fn if target.platform == "cuda" else None


def hinted_on_gpu(hint: Callable[[Array], Array], x: Array) -> Array:
    """Returns `x`, or on an NVIDIA GPU `hint(x)`: an identity that steers XLA's compilation."""
    return by_target(lambda x: [x], on_gpu(lambda x: [hint(x)]), x)[0]


def _batch(
    args: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    mapped: FlatFunction | None,
    **params: Any,
) -> tuple[Sequence[jax.Array], list[int]]:
    if mapped is None or any(jax.typeof(x).sharding.mesh.explicit_axes for x in args):
        return batch_as_call(args, axes, **params)
    results = mapped(*jax.vmap(lambda *xs: xs, tuple(axes))(*args))
    return results, [0] * len(results)


def _lower(ctx: Any, *args: Any, blame: tuple[str, ...], **params: Any) -> Any:
    with blaming(*blame):
        return _lower_chosen(ctx, params["call"], params["choose"], *args)


def _lower_chosen(ctx: Any, call: core.ClosedJaxpr, choose: Chooser, *args: Any) -> Any:
    module: Any = ctx.module_context
    meshes = (a.sharding.mesh for a in ctx.avals_in if isinstance(a, jax.core.ShapedArray))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    target = _target(module, mesh)
    if not (chosen := choose(target)):
        return mlir.lower_fun(core.jaxpr_as_fun(call))(ctx, *args)
    if not target.in_shard_map:
        # `custom_partitioning`, which cuDNN's calls use too, asks for devices. JAX provides them
        # only if it sees that primitive in the jaxpr.
        own_mesh = module.axis_context.abstract_mesh or mesh
        axes: Any = mlir.ShardingContext(target.devices, target.assignment, own_mesh)
        ctx = ctx.replace(module_context=module.replace(axis_context=axes))
        if mesh is not None and jax.sharding.get_abstract_mesh().empty:
            # If only the arrays name a mesh, Pallas reshards its constants and then fails.
            with jax.sharding.use_abstract_mesh(mesh):
                return mlir.lower_fun(chosen)(ctx, *args)
    elif not target.partitioned:
        # Pallas's kernels do not say which mesh axes their results vary along, which `check_vma`
        # insists on. On one device that makes no difference, so trace as if there were no mesh.
        kinds = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in ctx.avals_in]
        jaxpr = run_now(lambda: jax.make_jaxpr(chosen)(*kinds))
        own_mesh = module.axis_context.mesh  # Any axis that is not manual has one device.
        axes = mlir.SPMDAxisContext(own_mesh, frozenset(own_mesh.axis_names))
        ctx = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
        ctx = ctx.replace(module_context=module.replace(axis_context=axes))
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(ctx, *args)
    return mlir.lower_fun(chosen)(ctx, *args)


def _target(module: Any, mesh: AbstractMesh | None) -> Target:
    """Reads the target from the context of the MLIR module that is being built."""
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return Target("", None)
    (platform,), backend, axes = module.platforms, module.backend, module.axis_context
    names = (platform, "gpu") if platform in ("cuda", "rocm") else (platform,)
    device = backend.devices()[0] if backend and backend.platform in names else None
    if isinstance(axes, mlir.SPMDAxisContext):  # In `shard_map`, the axes that it leaves to XLA.
        sizes = [n for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes]
        return Target(platform, device, any(n > 1 for n in sizes), None, axes.mesh.size, True)
    count = axes.num_devices
    is_whole = mesh is not None and mesh.size == count and not mesh.explicit_axes
    assignment = _first(backend.devices() if backend else jax.devices(), count)
    return Target(platform, device, count > 1, mesh if is_whole else None, count, False, assignment)


def _first(devices: Sequence[jax.Device], count: int) -> tuple[jax.Device, ...]:
    return tuple(devices[:count]) if len(devices) >= count else ()


mlir.register_lowering(_by_target_p, _lower)
batching.primitive_batchers[_by_target_p] = _batch
