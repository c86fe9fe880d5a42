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
    """

    platform: str
    device: Any
    partitioned: bool = False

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
    return mlir.lower_fun(choose(_target(ctx.module_context)) or core.jaxpr_as_fun(call))(
        ctx, *args
    )


def _target(module: Any) -> Target:
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return Target("", None)
    (platform,), backend = module.platforms, module.backend
    names = (platform, "gpu") if platform in ("cuda", "rocm") else (platform,)
    device = backend.devices()[0] if backend and backend.platform in names else None
    axes = module.axis_context
    if not isinstance(axes, mlir.SPMDAxisContext):
        return Target(platform, device, axes.num_devices > 1)
    # Inside `shard_map`, only the axes that it leaves to XLA count.
    sizes = [n for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes]
    return Target(platform, device, any(n > 1 for n in sizes))


mlir.register_lowering(_by_target_p, _lower)
