"""Choosing between equal computations when a program is lowered, and its devices are known.

`lax.platform_dependent` knows only the platform's name, and traces every branch on every host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


class Target(NamedTuple):
    """What a program is being lowered for.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu". Empty for an export, which must run anywhere.
        device: One of its devices, or None if this host has no compiler for it.
    """

    platform: str
    device: Any

    @property
    def capability(self) -> tuple[int, ...]:
        """An NVIDIA card's compute capability, such as (9, 0). Empty if there is none."""
        known = self.platform == "cuda" and self.device is not None
        return tuple(map(int, self.device.compute_capability.split("."))) if known else ()


Arrays: TypeAlias = Callable[..., Sequence[Any]]
Chooser: TypeAlias = Callable[[Target], Arrays | None]

_by_target_p = core.Primitive("by_target")
_by_target_p.multiple_results = True


def by_target(default: Arrays, choose: Chooser, *args: Any) -> list[Any]:
    """`default(*args)`, or in a compiled program the function that `choose` gives for its target.

    Both return arrays of the same types, and close over none. Derivatives are those of `default`,
    and so is what runs eagerly or under `vmap`.
    """
    return _by_target_p.bind(*args, jaxpr=jax.make_jaxpr(default)(*args), choose=choose)


def _default(*args: Any, jaxpr: Any, choose: Chooser) -> list[Any]:
    return core.jaxpr_as_fun(jaxpr)(*args)


def _lower(ctx: Any, *args: Any, jaxpr: Any, choose: Chooser) -> Any:
    chosen = choose(_target(ctx.module_context)) or core.jaxpr_as_fun(jaxpr)
    return mlir.lower_fun(chosen)(ctx, *args)


def _target(module: Any) -> Target:
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return Target("", None)
    (platform,), backend = module.platforms, module.backend
    names = (platform, "gpu") if platform in ("cuda", "rocm") else (platform,)
    return Target(platform, backend.devices()[0] if backend and backend.platform in names else None)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    tangents = list(map(ad.instantiate_zeros, tangents))
    _, results = jax.jvp(functools.partial(_default, **params), list(primals), tangents)
    return _by_target_p.bind(*primals, **params), results


def _batch(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_default, **params), tuple(axes))(*args)
    return results, [0] * len(results)


_by_target_p.def_impl(_default)
_by_target_p.def_abstract_eval(lambda *_, jaxpr, choose: jaxpr.out_avals)
mlir.register_lowering(_by_target_p, _lower)
ad.primitive_jvps[_by_target_p] = _jvp
batching.primitive_batchers[_by_target_p] = _batch
