"""Choosing between equal computations when a program is lowered, and its devices are known.

`lax.platform_dependent` knows only the platform's name, and traces every branch on every host.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core
from jax.interpreters import mlir

from jmp_scaling._jaxpr.wrapper import wrapper_primitive


class Target(NamedTuple):
    """What a program is being lowered for.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu". Empty for an export, which must run anywhere.
        device: One of its devices, or None if this host has no compiler for it.
        partitioned: Whether XLA will split the program over several devices.
        mesh: The mesh that the operation's arguments are on, if that is known.
        devices: How many run the program, in `shard_map` too.
    """

    platform: str
    device: Any
    partitioned: bool = False
    mesh: Any = None
    devices: int = 1

    @classmethod
    def default(cls, mesh: Any) -> "Target":
        """Where a program runs unless it is told otherwise."""
        device = jax.devices()[0]
        is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
        is_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        return cls("cuda" if is_cuda else device.platform, device, is_split, mesh, mesh.size or 1)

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


def by_target(default: Arrays, choose: Chooser, *args: Any) -> list[Any]:
    """`default(*args)`, or in a compiled program the function that `choose` gives for its target.

    Both return arrays of the same types, and close over none. Derivatives are those of `default`,
    and so is what runs eagerly or under `vmap`.
    """
    return _by_target_p.bind(*args, call=jax.make_jaxpr(default)(*args), choose=choose)


def _lower(ctx: Any, *args: Any, call: Any, choose: Chooser) -> Any:
    module = ctx.module_context
    mesh = next((a.sharding.mesh for a in ctx.avals_in if not a.sharding.mesh.empty), None)
    chosen = choose(_target(module, mesh))
    if chosen and isinstance(axes := module.axis_context, mlir.ShardingContext):
        # `custom_partitioning`, which cuDNN's calls use too, asks for devices. JAX provides them
        # only if it sees that primitive in the jaxpr, and it reads no more than their number.
        devices = tuple(
            (module.backend.devices() if module.backend else jax.devices())[: axes.num_devices]
        )
        axes = mlir.ShardingContext(axes.num_devices, devices, axes.abstract_mesh or mesh)
        ctx = ctx.replace(module_context=module.replace(axis_context=axes))
    return mlir.lower_fun(chosen or core.jaxpr_as_fun(call))(ctx, *args)


def _target(module: Any, mesh: Any) -> Target:
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return Target("", None)
    (platform,), backend, axes = module.platforms, module.backend, module.axis_context
    names = (platform, "gpu") if platform in ("cuda", "rocm") else (platform,)
    device = backend.devices()[0] if backend and backend.platform in names else None
    if isinstance(axes, mlir.SPMDAxisContext):  # In `shard_map`, the axes that it leaves to XLA.
        sizes = [n for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes]
        return Target(platform, device, any(n > 1 for n in sizes), devices=axes.mesh.size)
    is_whole = mesh is not None and mesh.size == axes.num_devices and not mesh.explicit_axes
    return Target(
        platform, device, axes.num_devices > 1, mesh if is_whole else None, axes.num_devices
    )


mlir.register_lowering(_by_target_p, _lower)
