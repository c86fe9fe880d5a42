"""Running a traced loss forward and backward, under any choice of precisions.

The loss is traced once. Each pass plans it again with other `autocast` options and runs one
operation at a time, so trying another choice does not compile the whole model again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import core

from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.plan import Watch
from jmp_scaling._autocast.transform import AnalyzedCall, analyze_call
from jmp_scaling._base.norms import global_norm
from jmp_scaling._base.tree import (
    PyTree,
    floats_to_arrays,
    is_floating,
    replaced,
    widen,
)
from jmp_scaling._jax.types import Jaxpr
from jmp_scaling._measure.probes import Exact, numbered, probed_in_float32
from jmp_scaling._measure.stepping import Stepper
from jmp_scaling._rewrites.interface import Plan
from jmp_scaling._scale.state import check_loss
from jmp_scaling._train.frozen import Filter, partition

AS_WRITTEN = Options.create("float32", enabled=False, rewrites=False)


@dataclasses.dataclass(frozen=True)
class Passes:
    """Runs one traced call of a loss function.

    Where a method takes `options=None`, it runs the reference pass: the function as written, with
    its float32 matmuls in true float32 (not TF32).

    Attributes:
        call: The traced call. Its result is the loss, or a tuple that starts with the loss.
    """

    call: AnalyzedCall

    @classmethod
    def of(
        cls,
        fn: Callable[..., PyTree],
        options: Options,
        find_frozen: Filter,
        args: Sequence[PyTree],
        kwargs: dict[str, PyTree],
        needs_gradient: bool = True,
    ) -> "Passes":
        """Traces `fn`, whose first argument holds the parameters."""
        params = floats_to_arrays(args[0])
        trainable, frozen = partition(params, find_frozen(params))
        args = (frozen.merged(jax.tree.map(widen, trainable)), *args[1:])
        options = dataclasses.replace(options, widen_params=True, frozen=frozenset(frozen.leaves))
        call = analyze_call(options, fn, args, kwargs)
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in call.values):
            raise TypeError("This needs concrete arrays. Call it outside jit, grad and vmap.")
        if needs_gradient and not call.trained:
            raise TypeError(
                "The first argument holds no floating array. Pass the parameters first."
            )
        return cls(call)

    def function(self, options: Options, watch: Watch | None = None) -> Callable[..., PyTree]:
        """Returns the call as `autocast` runs it with `options`, as a function of `call.values`.

        `watch(matmul, rewrite)` returns what to run in place of the rewrite chosen for a matmul.
        """
        call = self.call.with_options(options, watch)
        run = functools.partial(call.run, call.plan(), checkpoints=False)
        return lambda *values: call.traced.rebuild(run(*values))

    def gradient_jaxpr(self, options: Options | None, scale: float) -> Jaxpr:
        """Returns a jaxpr from `call.values` to the loss and its gradients, times `scale`."""
        watch = numbered if options else probed_in_float32
        return self._gradient_jaxpr(self.function(options or AS_WRITTEN, watch), scale)

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan that a train step runs."""
        return self.call.with_options(self.call.planner.options).plan()

    def compiled_gradients(self, scale: float) -> list[jax.Array]:
        """Returns the gradients, multiplied by `scale`, from the program that a train step runs."""

        def as_trained(*values: jax.Array) -> PyTree:
            return self.call.traced.rebuild(self.call.run(self.plan, *values))

        return jax.jit(core.jaxpr_as_fun(self._gradient_jaxpr(as_trained, scale)))(
            *self.call.values
        )[1:]

    def _gradient_jaxpr(self, fn: Callable[..., PyTree], scale: float) -> core.ClosedJaxpr:
        def loss_and_grads(*values: jax.Array) -> list[jax.Array]:
            def scaled(weights: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
                loss = loss_of(fn(*replaced(values, self.call.trained, weights)))
                return widen(loss) * scale, loss

            grads, loss = jax.grad(scaled, has_aux=True)([values[i] for i in self.call.trained])
            return [loss, *grads]

        return jax.make_jaxpr(loss_and_grads)(*self.call.values)

    def gradients(self, options: Options | None, scale: float) -> list[jax.Array]:
        """Returns the gradients, multiplied by `scale`."""
        return Stepper().run(self.gradient_jaxpr(options, scale), self.call.values)[1:]

    def outputs(self, options: Options | None) -> list[jax.Array]:
        """Returns the floating-point results of the forward pass alone."""
        fn = self.function(options) if options else self.function(AS_WRITTEN, lambda *_: Exact())
        floats = lambda *xs: [widen(x) for x in jax.tree.leaves(fn(*xs)) if is_floating(x)]
        return Stepper().run(jax.make_jaxpr(floats)(*self.call.values), self.call.values)


def loss_of(result: PyTree) -> jax.Array:
    """Returns the loss in a loss function's result. Raises unless it is a real scalar."""
    loss = result[0] if isinstance(result, tuple) else result
    check_loss(loss)
    return loss


def relative_errors(
    scaled: Sequence[jax.Array], exact: Sequence[jax.Array], scale: float = 1.0
) -> tuple[list[float], float]:
    """Returns the relative L2 error of each array of `scaled / scale`, and of all together."""
    pairs = zip(scaled, exact, strict=True)
    norms = np.array([error_and_norm(a, b, 1 / scale) for a, b in pairs], np.float64)

    def ratio(difference: float, size: float) -> float:
        return float(difference / size) if size else 0.0 if difference == 0 else math.inf

    with np.errstate(all="ignore"):
        return [ratio(*pair) for pair in norms], ratio(*np.linalg.norm(norms, axis=0))


@jax.jit
def error_and_norm(x: jax.Array, exact: jax.Array, factor: float) -> tuple[jax.Array, jax.Array]:
    """Returns the L2 norms of `x * factor - exact` and of `exact`."""
    return global_norm(x * factor - exact), global_norm(exact)
