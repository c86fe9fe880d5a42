"""Choosing between equal computations when a program is lowered, and its devices are known.

`lax.platform_dependent` knows only the platform's name, and traces every branch on every host.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from jmp_scaling._base.eager import run_now
from jmp_scaling._jax.wrapper import batch_as_call, wrapper_primitive


class Target(NamedTuple):
    """What a program is being lowered for.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu". Empty for an export, which must run anywhere.
        device: One of its devices, or None if this host has no compiler for it.
        partitioned: Whether XLA will split the program over several devices.
        mesh: The mesh that the operation's arguments are on, if that is known.
        devices: How many run the program, in `shard_map` too.
        in_shard_map: Whether the operation is inside a `shard_map`.
        assignment: Stand-ins for the devices that run it, if this host knows that many.
    """

    platform: str
    device: Any
    partitioned: bool = False
    mesh: Any = None
    devices: int = 1
    in_shard_map: bool = False
    assignment: tuple[jax.Device, ...] = ()

    @classmethod
    def default(cls, mesh: Any) -> "Target":
        """Where a program runs unless it is told otherwise."""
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
        known = self.platform == "cuda" and self.device is not None
        return tuple(map(int, self.device.compute_capability.split("."))) if known else ()


Arrays: TypeAlias = Callable[..., Sequence[Any]]
Chooser: TypeAlias = Callable[[Target], Arrays | None]

_by_target_p = wrapper_primitive("by_target")


def by_target(
    default: Arrays, choose: Chooser, *args: Any, mapped: Arrays | None = None
) -> list[Any]:
    """`default(*args)`, or in a compiled program the function that `choose` gives for its target.

    Both return arrays of the same types, and close over none. Derivatives are those of `default`,
    and so is what runs eagerly. Under `vmap`, `mapped` runs on arguments that all have the mapped
    axis first. Without it, `default` is mapped.
    """
    call = jax.make_jaxpr(default)(*args)
    return _by_target_p.bind(*args, call=call, choose=choose, mapped=mapped)


def _batch(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, mapped: Arrays | None, **params: Any
) -> tuple[Sequence[jax.Array], list[int]]:
    if mapped is None or any(jax.typeof(x).sharding.mesh.explicit_axes for x in args):
        return batch_as_call(args, axes, **params)
    results = mapped(*jax.vmap(lambda *xs: xs, tuple(axes))(*args))
    return results, [0] * len(results)


def _lower(ctx: Any, *args: Any, call: Any, choose: Chooser, mapped: Arrays | None) -> Any:
    module = ctx.module_context
    mesh = next((a.sharding.mesh for a in ctx.avals_in if not a.sharding.mesh.empty), None)
    target = _target(module, mesh)
    if not (chosen := choose(target)):
        return mlir.lower_fun(core.jaxpr_as_fun(call))(ctx, *args)
    if not target.in_shard_map:
        # `custom_partitioning`, which cuDNN's calls use too, asks for devices. JAX provides them
        # only if it sees that primitive in the jaxpr.
        own_mesh = module.axis_context.abstract_mesh or mesh
        axes: Any = mlir.ShardingContext(target.devices, target.assignment, own_mesh)
        ctx = ctx.replace(module_context=module.replace(axis_context=axes))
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


def _target(module: Any, mesh: Any) -> Target:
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
