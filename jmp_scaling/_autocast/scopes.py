"""`precision_scope`: a policy for one part of a function.

The policy is recorded as a named scope. So it needs no global state, and it survives JAX's tracing
caches. `_roles/matmul.py` reads it back.
"""

import contextlib
import threading

import jax
import jax.numpy as jnp

from jmp_scaling._autocast.cast_inputs import within_scope
from jmp_scaling._formats.format import needs_scale
from jmp_scaling._jax.markers import POLICY_SCOPE
from jmp_scaling._policy import Policy, PolicyLike, get_policy


def precision_scope(policy: PolicyLike) -> "_PolicyScope":
    """Sets the policy for a region inside an autocast function. A context manager and a decorator.

    The innermost scope wins, over `rules` too. Outside `autocast` it does nothing.

    Args:
        policy: Anything that `get_policy` takes. "float32" leaves the region as written.

    Examples:
        >>> def model(w, x):
        ...     hidden = x @ w
        ...     with js.precision_scope("float32"):
        ...         return hidden @ w
        >>> report = js.explain(model, "mixed_float16")(jnp.ones((4, 4)), jnp.ones((2, 4)))
        >>> [row.dtype for row in report.rows]
        ['float16', 'float32']
    """
    return _PolicyScope(compute_policy(policy))


class _PolicyScope(contextlib.ContextDecorator, threading.local):
    """A context manager that can be entered many times, also recursively and from threads."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        self._entered.append(stack := contextlib.ExitStack())
        stack.enter_context(jax.named_scope(f"{POLICY_SCOPE}{self._policy}]"))
        stack.enter_context(within_scope(self._policy))

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()


def compute_policy(spec: PolicyLike) -> Policy:
    """Returns the policy that `spec` names. Raises an error if matmuls cannot follow it."""
    policy = get_policy(spec)
    if needs_scale(jnp.dtype(policy.compute_dtype)):
        raise ValueError(
            f"Matmuls cannot simply be cast to {policy.compute_dtype}: they need scaling. Use the "
            "policy 'mixed_float8', or a Policy with an Fp8Recipe."
        )
    return policy
