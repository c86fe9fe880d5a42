"""Computing the gradient norm once, for both the finiteness check and clipping.

XLA would normally merge the two identical computations. But on a CPU the optimizer runs inside a
`cond`, and XLA merges nothing across that boundary. So this module does the merging, with no change
to any result.
"""

from collections.abc import Callable, Sequence

import jax

from jmp_scaling._base.norms import Norm, norm_of_parts
from jmp_scaling._base.tree import PyTree, T, is_floating, split
from jmp_scaling._jax import calls
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.trace import trace
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.versions import opened

_NORM = norm_of_parts.__name__  # type: ignore[attr-defined]


def with_known_norm(update: Callable[[PyTree], T], grads: PyTree, norm: Norm) -> T:
    """Returns `update(grads)`, with `norm` in place of each computation of that norm."""
    # Outside `jit`, `update` may use Python control flow on values, and so cannot be traced.
    if not isinstance(norm.root, jax.core.Tracer):
        return update(grads)
    arrays, rebuild = split(grads, is_floating)
    traced = trace(lambda arrays: update(rebuild(arrays)), arrays)
    grad_vars = list(opened(traced.jaxpr).invars)

    def apply(eqn: Eqn, operands: list[jax.Array]) -> Sequence[jax.Array]:
        if calls.function_name(eqn) == _NORM and list(eqn.invars) == grad_vars:
            return list(norm)
        return calls.bind(eqn, operands)

    return traced.rebuild(evaluate(traced.jaxpr, traced.inputs, apply))
