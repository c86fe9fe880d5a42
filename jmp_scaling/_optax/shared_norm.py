"""Measuring the gradients once, for both the check and the clipping.

Both ask for the same norm. XLA would merge the two, but on a CPU the optimizer runs inside a
branch, and XLA merges nothing across one. So this does that merging, and like XLA's it changes no
result.
"""

from collections.abc import Callable
from typing import Any

import jax

from jmp_scaling._base.norms import Norm, norm_of_parts
from jmp_scaling._base.tree import PyTree, is_floating, split
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.trace import trace
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.versions import opened

_NORM = norm_of_parts.__name__  # type: ignore[attr-defined]


def with_known_norm(update: Callable[[PyTree], Any], grads: PyTree, norm: Norm) -> Any:
    """`update(grads)`, with `norm` wherever it computes the norm of exactly those gradients."""
    if not isinstance(norm.root, jax.core.Tracer):  # Run eagerly, it may branch on its values.
        return update(grads)
    arrays, rebuild = split(grads, is_floating)
    traced = trace(lambda arrays: update(rebuild(arrays)), arrays)
    given = list(opened(traced.jaxpr).invars)

    def apply(eqn: Eqn, operands: list[Any]) -> Any:
        if calls.function_name(eqn) == _NORM and list(eqn.invars) == given:
            return list(norm)
        return calls.bind(eqn, operands)

    return traced.rebuild(evaluate(traced.jaxpr, traced.inputs, apply))
