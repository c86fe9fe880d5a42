"""Running an update only if a flag is set. This is how a step with bad gradients is skipped."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jmp_scaling._base.axes import vary, varying
from jmp_scaling._base.tree import PyTree, is_array, is_inexact_array, split, strongly_typed

_DEVICE = jax.memory.Space.Device  # type: ignore[attr-defined]


def run_if(
    flag: jax.Array, work: Callable[[], tuple[PyTree, PyTree]], state: PyTree
) -> tuple[PyTree, PyTree]:
    """Returns `work()`, a pair `(result, new_state)`, if `flag` is set, or else `(zeros, state)`.

    On a CPU this is a `cond`, which saves a pass over the state. On an accelerator it is a
    `select`, which fuses into the work, while a `cond` would make the device wait for the host. The
    new state gets the dtypes and shardings of `state`. An array that is in host memory before or
    after the work is there in either case.
    """
    if not isinstance(flag, jax.core.Tracer) and flag:
        result, new_state = work()
        return result, with_types_of(new_state, state)

    rebuilds = []  # Carries the result's structure out of `jit`, which returns only arrays.

    @jax.jit  # So that `work` is traced once for all its uses below.
    def update() -> tuple[list[jax.Array], list[jax.Array]]:
        result, new_state = work()
        (arrays, rebuild), (new, _) = split(result), split(with_types_of(new_state, state))
        rebuilds.append(rebuild)
        return arrays, new

    old, rebuild_state = split(jax.tree.map(strongly_typed, state))
    avals = jax.make_jaxpr(update)().out_avals
    count = len(avals) - len(old)

    def skip() -> tuple[list[jax.Array], list[jax.Array]]:
        unchanged = zip(old, avals[count:], strict=True)
        return (
            [_additive_identity(aval) for aval in avals[:count]],
            [vary(_moved(x, a.memory_space), a.manual_axis_type.varying) for x, a in unchanged],
        )

    if isinstance(flag, jax.core.Tracer):
        arrays, new = lax.platform_dependent(
            cpu=lambda: lax.cond(flag, update, skip), default=lambda: select(flag, update(), skip())
        )
    else:
        arrays, new = skip()
    return rebuilds[0](arrays), rebuild_state(new)


def _additive_identity(aval: jax.core.ShapedArray) -> jax.Array:
    # Adding -0.0 changes no bit of any number. Adding 0.0 turns -0.0 into 0.0.
    zeros = ad.zeros_like_aval(aval)
    return -zeros if is_inexact_array(zeros) else zeros


def select(flag: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """Returns the arrays of `new` if `flag` is set, or else the arrays of `old`, bit for bit."""

    def select_leaf(a: jax.Array, b: jax.Array) -> jax.Array:
        if not is_array(a) or a is b:
            return a
        chosen = jnp.where(flag, _moved(a, _DEVICE), _moved(b, _DEVICE))
        return _moved(chosen, jax.typeof(a).memory_space)

    return jax.tree.map(select_leaf, new, old)


def _moved(x: jax.Array, space: Any) -> jax.Array:
    """Returns `x` in the device's memory or in the host's, where optimizers offload their state."""
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


def with_types_of(new: PyTree, old: PyTree) -> PyTree:
    """Returns `new` with the dtypes and explicit shardings of `old`, as a loop carry needs."""

    def conform_leaf(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = strongly_typed(a), strongly_typed(b)
        if not (is_array(a) and is_array(b)):
            return a
        if a.dtype != b.dtype and is_inexact_array(b):
            a = a.astype(b.dtype)
        sharding = jax.typeof(b).sharding
        if sharding.mesh.explicit_axes and jax.typeof(a).sharding != sharding:
            a = jax.sharding.reshard(a, sharding)
        if (space := jax.typeof(b).memory_space) != _DEVICE:
            a = _moved(a, space)
        return vary(a, varying(b))

    return jax.tree.map(conform_leaf, new, old)
