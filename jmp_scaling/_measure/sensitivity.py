"""Estimating how much error each matmul's rounding alone would add to the gradient.

Measuring this directly takes one pass for each matmul and format. Two passes are enough:

1. Rounding a matmul adds small errors to its result and to the gradients of its two operands.
2. To first order, the resulting error in the parameters' gradient, dotted with a direction `v`, is

       <error of result, d cotangent> + <error of lhs grad, d lhs> + <error of rhs grad, d rhs>

   where `d x` is the derivative of `x` as the parameters move along `v`.
3. For a standard normal `v`, the mean square of that dot product is the error's squared norm.

So one pass runs at the parameters and one a small random step away, and their difference gives each
`d x`. For the error of the outputs, one backward pass from a random cotangent does the same job.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._base.norms import global_norm
from jmp_scaling._base.tree import is_floating, replaced, widen
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.derivatives import with_cotangent_through
from jmp_scaling._jax.markers import label_of, mark
from jmp_scaling._jax.types import Eqn, Jaxpr, Shape
from jmp_scaling._measure.passes import AS_WRITTEN, Passes, loss_of
from jmp_scaling._measure.probes import Exact
from jmp_scaling._measure.stepping import Stepper
from jmp_scaling._rewrites.interface import Rewrite, Subgraph
from jmp_scaling._roles.matmul import Matmul

_STEP = 1e-3  # The size of the random step, relative to the parameters' root mean square.
Candidates: TypeAlias = Mapping[int, Sequence[Rewrite]]  # The rewrites to try, by matmul number.
Arrays: TypeAlias = Sequence[jax.Array]


def squared_errors(
    passes: Passes, candidates: Candidates, scale: float, of_outputs: bool = False
) -> dict[int, np.ndarray]:
    """Returns, by matmul number, the squared L2 error that each candidate alone would cause.

    The error is that of the unscaled gradient, or with `of_outputs` of the floating-point results.
    A matmul is missing if no backward pass reaches it, as in a custom rule or a while loop.
    """
    jaxpr = _tapped_backward_pass(passes, candidates, of_outputs)
    errors: dict[int, np.ndarray] = {}
    estimators: dict[Hashable, Callable[[Arrays, Arrays], jax.Array]] = {}

    def add_errors(number: int, tensors: Arrays, derivatives: Arrays) -> None:
        eqn, found = passes.call.analysis.matmuls[number].eqn, []
        for rewrite in candidates[number]:
            key = matmuls.Product.of(eqn), tuple(v.aval for v in eqn.invars), rewrite
            if key not in estimators:  # Equal layers share one compilation.
                estimators[key] = _estimator(eqn, rewrite, scale)
            found.append(estimators[key](tensors, derivatives))
        errors[number] = errors.get(number, 0) + np.array(found, np.float64)  # A scan repeats it.

    if of_outputs:
        _TapReader(lambda number, xs: add_errors(number, xs, xs[:1])).run(jaxpr, passes.call.values)
        return errors
    first_pass: collections.deque[Arrays] = collections.deque()
    _TapReader(lambda _, xs: first_pass.append(xs)).run(jaxpr, passes.call.values)
    perturbed, size = _perturbed(passes)

    def compare(number: int, after: Arrays) -> None:
        before = first_pass.popleft()
        add_errors(number, before, _finite_differences(before[:3], after[:3], size))

    _TapReader(compare).run(jaxpr, perturbed)
    return errors


def _tapped_backward_pass(passes: Passes, candidates: Candidates, of_outputs: bool) -> Jaxpr:
    """Returns a float32 forward and backward pass with a tap for each matmul in `candidates`."""

    def watch(matmul: Matmul, rewrite: Rewrite | None) -> Rewrite:
        is_reached = matmul.location.is_differentiated and matmul.location.primal_matmuls is None
        return _Tapped(matmul.number) if is_reached and candidates.get(matmul.number) else Exact()

    fn = passes.function(AS_WRITTEN, watch)
    floats = [
        i for i, x in enumerate(passes.call.values) if is_floating(x) and x.dtype.itemsize > 1
    ]

    def objective(differentiated: Arrays, values: Arrays) -> jax.Array | int:
        result = fn(*replaced(values, floats, differentiated))
        if not of_outputs:
            return widen(loss_of(result))
        outputs = [widen(x) for x in jax.tree.leaves(result) if is_floating(x)]
        return sum((x * _noise(i, x.shape)).sum() for i, x in enumerate(outputs))

    def backward(*values: jax.Array) -> None:
        # Differentiate frozen weights and data as well: a matmul that no parameter's gradient
        # flows through still rounds its result, and so needs a cotangent.
        jax.grad(objective)([values[i] for i in floats], values)

    return jax.make_jaxpr(backward)(*passes.call.values)


class _Tapped(Rewrite):
    """Runs a matmul exactly. In its backward pass a mark, the tap, reads its tensors."""

    number: int

    def apply(self, subgraph: Subgraph, args: Arrays) -> list[jax.Array]:
        (result,) = Exact().apply(subgraph, args)
        tap = lambda cotangent, *operands: mark(cotangent, self, *operands)
        return [with_cotangent_through(tap, result, *args)]


class _TapReader(Stepper):
    """Runs a jaxpr, and calls `on_tap(matmul number, [cotangent, *operands])` at each tap."""

    def __init__(self, on_tap: Callable[[int, Arrays], None]) -> None:
        self._on_tap = on_tap

    def operation(self, eqn: Eqn, args: list[jax.Array]) -> list[jax.Array]:
        if isinstance(label := label_of(eqn), _Tapped):
            self._on_tap(label.number, args)
        return super().operation(eqn, args)


def _estimator(eqn: Eqn, rewrite: Rewrite, scale: float) -> Callable[[Arrays, Arrays], jax.Array]:
    """Returns a jitted function that squares the module docstring's dot product for one rewrite.

    It takes `[cotangent, *operands]` and their derivatives along the random direction.
    """
    subgraph = Subgraph.of_equation(eqn)

    def result_and_grads(rewrite: Rewrite, tensors: Arrays) -> Arrays:
        cotangent, lhs, rhs, *rest = tensors
        result, pullback = jax.vjp(lambda *xs: rewrite.apply(subgraph, [*xs, *rest])[0], lhs, rhs)
        return [result, *(g / scale for g in pullback(cotangent * scale))]

    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def estimate(tensors: Arrays, derivatives: Arrays) -> jax.Array | int:
        rounded, exact = result_and_grads(rewrite, tensors), result_and_grads(Exact(), tensors)
        terms = zip(rounded, exact, derivatives, strict=False)
        # The rows' errors are independent, so squaring each row's share separately has the same
        # mean as squaring their sum, and less variance.
        rows = [jnp.atleast_1d(widen(a - b) * derivative).sum(-1) for a, b, derivative in terms]
        return sum(jnp.sum(jnp.square(x)) for x in rows)

    return estimate


def _perturbed(passes: Passes) -> tuple[list[jax.Array], float]:
    """Returns the call's inputs with the parameters a small random step away, and that step."""
    values = passes.call.values
    weights = [values[i] for i in passes.call.trained]
    size = _STEP * (float(global_norm(weights)) / sum(x.size for x in weights) ** 0.5 or 1)
    for i in passes.call.trained:
        values[i] = values[i] + size * _noise(i, values[i].shape)
    return values, size


def _noise(seed: int, shape: Shape) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@jax.jit
def _finite_differences(before: Arrays, after: Arrays, step_size: float) -> Arrays:
    return [widen(b - a) / step_size for a, b in zip(before, after, strict=True)]
