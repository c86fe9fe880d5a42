"""How much of the gradient's error each matmul's rounding would cause, in two passes for all.

Rounding a matmul puts small errors into its result and into its operands' gradients. Their effect
on the parameters' gradient, projected on a random direction, is their inner product with how those
same tensors' partners move when the parameters move in that direction. The mean square of such a
projection is the squared norm of the effect. So one pass at the parameters, and one a small random
step away, price every matmul in every format.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._autocast.rewrites import Rewrite, Subgraph
from jmp_scaling._base.norms import global_norm
from jmp_scaling._base.tree import is_floating, replaced, widen
from jmp_scaling._diagnosis.passes import AS_WRITTEN, Passes, loss_of
from jmp_scaling._diagnosis.probes import Exact
from jmp_scaling._graph.stepping import Stepper
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.linear import linear
from jmp_scaling._jax.markers import tap, tapped
from jmp_scaling._jax.types import Eqn
from jmp_scaling._roles.matmul import Matmul

_STEP = 1e-3  # Of the parameters' root mean square.
# By each matmul's number, the steps to try for it.
Candidates: TypeAlias = Mapping[int, Sequence[Rewrite]]


def squared_errors(
    passes: Passes, candidates: Candidates, scale: float, of_outputs: bool = False
) -> dict[int, np.ndarray]:
    """For each matmul and each of its candidates, the squared L2 error that it alone would cause.

    That is in the unscaled gradient, or with `of_outputs` in the function's floating results. A
    matmul is missing if no backward pass reaches it, as in a custom rule or a while loop.
    """
    jaxpr = _tapped_backward_pass(passes, candidates, of_outputs)
    sites, errors = passes.call.survey.sites, collections.defaultdict[int, Any](float)
    kernels: dict[Any, Callable[..., Any]] = {}

    def price(number: int, here: Sequence[Any], moves: Sequence[Any]) -> None:
        eqn, found = sites[number].eqn, []
        for step in candidates[number]:
            key = matmuls.Product.of(eqn), tuple(v.aval for v in eqn.invars), step
            if key not in kernels:  # Equal layers share one compilation.
                kernels[key] = _pricer(sites[number], step, scale)
            found.append(kernels[key](here, moves))
        errors[number] = errors[number] + np.array(found, np.float64)

    if of_outputs:
        _Tapping(lambda number, xs: price(number, xs, xs[:1])).run(jaxpr, passes.values)
        return dict(errors)
    first: collections.deque[Any] = collections.deque()
    _Tapping(lambda _, xs: first.append(xs)).run(jaxpr, passes.values)
    moved, size = _moved(passes)

    def compare(number: int, there: Sequence[Any]) -> None:
        here = first.popleft()
        price(number, here, _differences(here[:3], there[:3], size))

    _Tapping(compare).run(jaxpr, moved)
    return dict(errors)


def _tapped_backward_pass(passes: Passes, candidates: Candidates, of_outputs: bool) -> Any:
    """A jaxpr that taps each matmul's cotangent and operands."""

    def watch(site: Matmul, step: Rewrite | None) -> Rewrite:
        is_reached = site.place.is_differentiated and site.place.owner_matmuls is None
        return _Tapped(site.number) if is_reached and candidates.get(site.number) else Exact()

    fn = passes.function(AS_WRITTEN, watch)
    floats = [i for i, x in enumerate(passes.values) if is_floating(x) and x.dtype.itemsize > 1]

    def objective(moving: list[Any], values: Sequence[Any]) -> Any:
        result = fn(*replaced(values, floats, moving))
        if not of_outputs:
            return widen(loss_of(result))
        outputs = [widen(x) for x in jax.tree.leaves(result) if is_floating(x)]
        return sum((x * _noise(i, x.shape)).sum() for i, x in enumerate(outputs))

    def backward(*values: Any) -> None:
        # Frozen weights are differentiated too, as a matmul that no gradient passes is rounded too.
        jax.grad(objective)([values[i] for i in floats], values)

    return jax.make_jaxpr(backward)(*passes.values)


@dataclasses.dataclass(frozen=True)
class _Tapped(Rewrite):
    number: int

    def apply(self, region: Subgraph, args: Sequence[Any]) -> list[Any]:
        def transpose(cotangent: Any, *operands: Any) -> list[Any]:
            return [tap(cotangent, *operands, number=self.number)]

        def derivative(primals: Any, tangents: Any) -> Any:
            result, *operands = primals
            return result, linear(
                lambda xs, *_: xs[0], transpose, tangents[:1], operands, like=result
            )

        through = jax.custom_jvp(lambda result, *operands: result)
        through.defjvp(derivative)
        return [through(*Exact().apply(region, args), *args)]


class _Tapping(Stepper):
    def __init__(self, on_tap: Callable[[int, list[Any]], None]) -> None:
        self._on_tap = on_tap

    def operation(self, eqn: Eqn, args: list[Any]) -> list[Any]:
        if (number := tapped(eqn)) is not None:
            self._on_tap(number, args)
        return super().operation(eqn, args)


def _pricer(site: Matmul, step: Rewrite, scale: float) -> Callable[..., jax.Array]:
    region = Subgraph.of_equation(site.eqn)

    def tensors(step: Rewrite, cotangent: Any, lhs: Any, rhs: Any, *rest: Any) -> list[Any]:
        result, pullback = jax.vjp(lambda *xs: step.apply(region, [*xs, *rest])[0], lhs, rhs)
        return [result, *(g / scale for g in pullback(cotangent * scale))]

    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def price(here: Sequence[Any], moves: Sequence[Any]) -> Any:
        parts = zip(tensors(step, *here), tensors(Exact(), *here), moves, strict=False)
        # Rows err independently, so squaring each row's part averages over many projections.
        rows = [jnp.atleast_1d(widen(a - b) * move).sum(-1) for a, b, move in parts]
        return sum(jnp.sum(jnp.square(x)) for x in rows)

    return price


def _moved(passes: Passes) -> tuple[list[Any], float]:
    """The call's values with the parameters a small random step away, and the size of that step."""
    values = passes.values
    weights = [values[i] for i in passes.trained]
    size = _STEP * (float(global_norm(weights)) / sum(x.size for x in weights) ** 0.5 or 1)
    for i in passes.trained:
        values[i] = values[i] + size * _noise(i, values[i].shape)
    return values, size


def _noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@jax.jit
def _differences(here: Sequence[Any], there: Sequence[Any], size: float) -> list[Any]:
    return [widen(b - a) / size for a, b in zip(here, there, strict=True)]
