"""Regions with a policy of their own.

A region is a named scope. So it needs no global state, and it survives JAX's tracing caches.
"""

import contextlib
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_scaling._autocast.cast_inputs import within_scope
from jmp_scaling._formats.format import needs_scale
from jmp_scaling._jax.markers import AUTOCAST_SCOPE, POLICY_SCOPE
from jmp_scaling._policy import Policy, PolicyLike, get_policy


class Scope(NamedTuple):
    """Where an operation stands.

    Attributes:
        names: The user's named scopes around it.
        policy: That of the innermost `precision_scope`.
        settled: Whether it is inside another autocast.
    """

    names: tuple[str, ...] = ()
    policy: Policy | None = None
    settled: bool = False

    def enter(self, names: tuple[str, ...]) -> "Scope":
        scope = self
        for name in names:
            if name == AUTOCAST_SCOPE:
                scope = scope._replace(settled=True)
            elif name.startswith(POLICY_SCOPE):
                scope = scope._replace(policy=get_policy(name[len(POLICY_SCOPE) : -1]))
            else:
                scope = scope._replace(names=(*scope.names, name))
        return scope


def precision_scope(policy: PolicyLike) -> Any:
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
    """Can be entered any number of times, also from within itself."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        self._entered.append(stack := contextlib.ExitStack())
        stack.enter_context(jax.named_scope(f"{POLICY_SCOPE}{self._policy}]"))
        stack.enter_context(within_scope(self._policy))

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().close()


def compute_policy(spec: PolicyLike) -> Policy:
    """The policy that `spec` names, if matmuls can follow it."""
    policy = get_policy(spec)
    if needs_scale(jnp.dtype(policy.compute_dtype)):
        raise ValueError(
            f"Matmuls cannot simply be cast to {policy.compute_dtype}: they need scaling. Use the "
            "policy 'mixed_float8', or a Policy with an Fp8Recipe."
        )
    return policy
