"""Casting the arguments of a kernel that autocast cannot look into.

A kernel that refuses float32 does so while it is traced, before any rewriting. So this is the one
feature that must know the policy during tracing. The policy is in a JAX user context, which is
part of the keys of JAX's tracing caches.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jmp_scaling._base.checks import check_callable
from jmp_scaling._base.tree import cast_floating, is_floating
from jmp_scaling._formats.format import FLOAT32, is_wide
from jmp_scaling._policy import Policy

P = ParamSpec("P")
R = TypeVar("R")
_compute_dtype = jax.make_user_context(None)
# An error message that mentions both a 32-bit and a 16-bit type. It only earns a note with the fix.
_REFUSAL = re.compile(r"(?s)(?=.*\b(f|fp|float)32\b)(?=.*\b(b?f|fp|b?float)16\b)")


def cast_inputs(fn: Callable[P, R]) -> Callable[P, R]:
    """Wraps a kernel of your own, such as a Pallas or cuDNN call, that needs 16-bit arguments.

    Inside `autocast`, its floating arrays are cast to the compute type of the innermost policy or
    `precision_scope`, and its results of that type are cast back. Outside, it is `fn`.

    Examples:
        >>> kernel = js.cast_inputs(lambda x: x + x.dtype.itemsize)
        >>> print(kernel(jnp.zeros(1)), js.autocast(kernel, "mixed_bfloat16")(jnp.zeros(1)))
        [4.] [2.]
    """
    check_callable(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        dtype = _compute_dtype.value
        given = [x.dtype for x in jax.tree.leaves((args, kwargs)) if is_floating(x)]
        if dtype is None or is_wide(dtype) or not given:
            return fn(*args, **kwargs)
        original = max(given, key=lambda dtype: dtype.itemsize)
        call = cast_floating((args, kwargs), dtype)
        return jax.tree.map(
            lambda x: x.astype(original) if is_floating(x) and x.dtype == dtype else x,
            fn(*call[0], **call[1]),
        )

    return wrapped


@contextlib.contextmanager
def computing_in(policy: Policy, enabled: bool) -> Iterator[None]:
    """Tells `cast_inputs` the compute dtype while `autocast` traces a function."""
    dtype = jnp.dtype(policy.compute_dtype) if enabled else FLOAT32
    try:
        with _compute_dtype(dtype):
            yield
    except (TypeError, ValueError, NotImplementedError) as error:
        is_noted = "cast_inputs" in "".join(getattr(error, "__notes__", ()))
        if not is_wide(dtype) and _REFUSAL.match(str(error)) and not is_noted:
            error.add_note(
                "autocast traces this function in float32. If this is a kernel that needs 16-bit "
                "arguments, wrap it: jmp_scaling.cast_inputs(kernel). For cuDNN attention, just "
                "leave `implementation` out, and autocast picks the kernel."
            )
        raise


def within_scope(policy: Policy) -> contextlib.AbstractContextManager[object]:
    """Tells `cast_inputs` the dtype of a `precision_scope`. Outside `autocast` it does nothing."""
    return _compute_dtype(None if _compute_dtype.value is None else jnp.dtype(policy.compute_dtype))
