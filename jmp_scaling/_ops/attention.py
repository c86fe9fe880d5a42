"""Attention that becomes a fused kernel when the program is lowered for a device that has one.

The backward kernel needs the forward kernel's statistics, whose layout is each kernel's own. So the
backward pass runs the forward kernel too, and XLA merges that with the first call.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.tree import replaced
from jmp_scaling._jaxpr.linear import linear
from jmp_scaling._jaxpr.shards import on_shards
from jmp_scaling._jaxpr.target import Target, by_target
from jmp_scaling._ops.attention_form import Band, Form, in_blocks, plain
from jmp_scaling._ops.attention_kernels import Kernel
from jmp_scaling._ops.kernel_check import passes_check

_CHECKED_LENGTH = 256


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Call it with `q`, `k`, `v` and any extra array of its form.

    Attributes:
        form: What it computes.
        kernels: Those that can express it.
        blockwise: Whether it runs in blocks where none of them does.
    """

    form: Form
    kernels: tuple[Kernel, ...]
    blockwise: bool

    def __call__(self, *arrays: Any) -> jax.Array:
        return _attend(self, *arrays)

    def kernel_for(self, target: Target) -> Kernel | None:
        """The kernel that will run there, once it has passed its check on any live device."""
        for kernel in self.kernels:
            if kernel.runs_on(target, self.form) and _can_split(kernel, target, self.form):
                return kernel if not target.is_live or _is_sound(kernel, self.form) else None
        return None

    def _without_kernel(self, *arrays: Any) -> jax.Array:
        return (in_blocks if self.blockwise else plain)(self.form, *arrays)

    def _forward(self, *arrays: Any, moving: Sequence[int] = ()) -> jax.Array:
        def run(attend: Callable[..., Any], *arrays: Any) -> list[Any]:
            # With gradients to come, this must be the very call that the backward pass makes.
            return [_vjp(attend, moving, arrays)[0] if moving else attend(*arrays)]

        def choose(target: Target) -> Any:
            kernel = self.kernel_for(target)
            return kernel and self._split(kernel, target, run, [*range(len(arrays))], [0])

        return by_target(lambda *xs: [self._without_kernel(*xs)], choose, *arrays)[0]

    def _backward(self, moving: Sequence[int], cotangent: Any, *arrays: Any) -> list[Any]:
        def run(attend: Callable[..., Any], cotangent: Any, *arrays: Any) -> list[Any]:
            return list(_vjp(attend, moving, arrays)[1](cotangent))

        def choose(target: Target) -> Any:
            if kernel := self.kernel_for(target):
                return self._split(kernel, target, run, [0, *range(len(arrays))], moving)
            if target.platform in ("cuda", "rocm"):  # Or XLA would keep the float32 scores.
                return lambda *xs: run(self._without_kernel, *lax.optimization_barrier(xs))
            return None

        return by_target(functools.partial(run, self._without_kernel), choose, cotangent, *arrays)

    def _derivative(self, arrays: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        moving = tuple(i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))

        def forward_mode(moved: list[Any], *arrays: Any) -> jax.Array:
            fn = _of_some(self._without_kernel, moving, arrays)
            return jax.jvp(fn, [arrays[i] for i in moving], moved)[1]

        out, backward = (
            self._forward(*arrays, moving=moving),
            functools.partial(self._backward, moving),
        )
        return out, linear(forward_mode, backward, [tangents[i] for i in moving], arrays, like=out)

    def _split(
        self,
        kernel: Kernel,
        target: Target,
        run: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> Callable[..., Sequence[Any]]:
        """`run` with the kernel on each device. Its arguments and results are like these arrays."""

        def attend(*arrays: Any) -> jax.Array:
            return kernel(self.form.for_arrays(*arrays), *arrays)

        if not target.partitioned:
            return functools.partial(run, attend)
        batch, heads = (n > 1 for n in (self.form.extra or (1, 1))[:2])
        letters = ["b_h_"] * 3 + [("b" if batch else "_") + ("h" if heads else "_") + "__"]
        return on_shards(
            functools.partial(run, attend),
            [letters[i] for i in inputs],
            [letters[i] for i in outputs],
            {"b": self.form.keys[0], "h": self.form.keys[2]},
            target,
        )


@functools.partial(jax.jit, static_argnums=0)  # So that equal layers are traced once.
def _attend(attention: FusedAttention, *arrays: Any) -> jax.Array:
    with_rule = jax.custom_jvp(lambda *arrays: attention._forward(*arrays))
    with_rule.defjvp(attention._derivative, symbolic_zeros=True)
    return with_rule(*arrays)


def _of_some(fn: Callable[..., Any], moving: Sequence[int], arrays: Sequence[Any]) -> Any:
    return lambda *xs: fn(*replaced(arrays, moving, xs))


def _vjp(fn: Callable[..., Any], moving: Sequence[int], arrays: Sequence[Any]) -> Any:
    return jax.vjp(_of_some(fn, moving, arrays), *(arrays[i] for i in moving))


def _can_split(kernel: Kernel, target: Target, form: Form) -> bool:
    if not target.partitioned:
        return True
    if target.mesh is None or target.mesh.manual_axes:
        return False
    # See `on_shards` for why a TPU can split only the batch, and only along a mesh's one axis.
    size = target.mesh.size
    return kernel.platform != "tpu" or (
        size in target.mesh.shape.values() and form.keys[0] % size == 0
    )


def _is_sound(kernel: Kernel, form: Form) -> bool:
    """Compares the kernel's result and gradients with the plain ones, on a small `form`."""
    length, group, features = _CHECKED_LENGTH, form.queries[2] // form.keys[2], form.queries[3]
    whole = (2, 2 * group, length, length)
    small = dataclasses.replace(
        form,
        queries=(2, length, 2 * group, features),
        keys=(2, length, 2, features),
        scale=features**-0.5,
        band=Band(*(limit and min(limit, length // 4) for limit in form.band)),
        extra=form.extra
        and tuple(n if m > 1 else 1 for n, m in zip(whole, form.extra, strict=True)),
    )

    def results(attend: Callable[..., Any]) -> Any:
        rng = np.random.default_rng(0)
        shapes = [
            small.queries,
            small.queries,
            small.keys,
            small.keys,
            *filter(None, [small.extra]),
        ]
        cotangent, *arrays = (jnp.asarray(rng.standard_normal(s), form.dtype) for s in shapes)
        moving = range(3 if form.extra_is_mask else len(arrays))
        if form.extra_is_mask:
            arrays[3] = (arrays[3] > 0).at[..., 0].set(True)

        def both(cotangent: Any, *arrays: Any) -> Any:
            out, pullback = _vjp(functools.partial(attend, small), moving, arrays)
            return out, *pullback(cotangent)

        return jax.jit(both)(cotangent, *arrays)

    return passes_check(
        f"{kernel.name} attention", small, lambda: results(kernel), lambda: results(plain)
    )
