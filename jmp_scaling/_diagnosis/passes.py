"""One forward and backward pass of a traced loss, under any choice of precisions."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jmp_scaling._autocast import interpreter
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.plan import Watch
from jmp_scaling._autocast.transform import AnalyzedCall, analyze_call
from jmp_scaling._base.norms import global_norm
from jmp_scaling._base.tree import floats_to_arrays, is_floating, is_inexact_array, replaced, widen
from jmp_scaling._diagnosis.faults import Fault, Watcher, first_blame
from jmp_scaling._diagnosis.probes import Exact, numbered, probed_in_float32
from jmp_scaling._graph.stepping import Stepper
from jmp_scaling._jax.trace import is_input
from jmp_scaling._scale.state import check_loss
from jmp_scaling._train.frozen import Filter, partition

AS_WRITTEN = Options.create("float32", enabled=False)


class Outcome(NamedTuple):
    loss: float
    grads: list[jax.Array]  # Scaled.
    finite: bool
    fault: Fault | None


@dataclasses.dataclass(frozen=True)
class Passes:
    """Runs a traced loss.

    Attributes:
        call: The call. Its result is the loss, or a tuple that starts with it.
        trained: The indices, among its constants and inputs, of those to differentiate.
    """

    call: AnalyzedCall
    trained: Sequence[int]

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        options: Options,
        find_frozen: Filter,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        needs_gradient: bool = True,
    ) -> "Passes":
        """Traces `fn`, whose first argument holds the parameters."""
        params = floats_to_arrays(args[0])
        own, frozen = partition(params, find_frozen(params))
        args = (frozen.merged(jax.tree.map(widen, own)), *args[1:])
        options = dataclasses.replace(options, widen_params=True, frozen=frozenset(frozen.leaves))
        traced = (call := analyze_call(options, fn, args, kwargs)).traced
        values = [*traced.jaxpr.consts, *traced.inputs]
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in values):
            raise TypeError("This needs real arrays. Call it outside jit, grad and vmap.")
        inputs = [(i, x) for i, x in enumerate(jax.tree.leaves(args[0])) if is_input(x)]
        places = enumerate(inputs, len(traced.jaxpr.consts))
        trained = [n for n, (i, x) in places if is_inexact_array(x) and i not in frozen.leaves]
        if needs_gradient and not trained:
            raise TypeError(
                "The first argument holds no floating array. Pass the parameters first."
            )
        return cls(call, trained)

    @property
    def values(self) -> list[Any]:
        """Its constants and inputs."""
        return [*self.call.traced.jaxpr.consts, *self.call.traced.inputs]

    def function(self, options: Options, watch: Watch | None = None) -> Callable[..., Any]:
        """The call as `autocast` plans it with these options, as a function of its `values`."""
        traced, options = self.call.traced, options.without_insisting()
        planner = dataclasses.replace(self.call.planner, options=options, watch=watch)
        plan = planner.plan(self.call.survey)
        return lambda *values: traced.rebuild(interpreter.run(traced.jaxpr, plan, None, *values))

    def _gradient_jaxpr(self, options: Options | None, scale: float) -> Any:
        fn = (
            self.function(options, numbered)
            if options
            else self.function(AS_WRITTEN, probed_in_float32)
        )

        def loss_and_grads(*values: Any) -> list[jax.Array]:
            def scaled(weights: list[Any]) -> tuple[jax.Array, jax.Array]:
                loss = loss_of(fn(*replaced(values, self.trained, weights)))
                return widen(loss) * scale, loss

            grads, loss = jax.grad(scaled, has_aux=True)([values[i] for i in self.trained])
            return [loss, *grads]

        return jax.make_jaxpr(loss_and_grads)(*self.values)

    def gradients(self, options: Options | None, scale: float) -> list[jax.Array]:
        """The scaled gradients with these options, or with None in true float32."""
        return Stepper().run(self._gradient_jaxpr(options, scale), self.values)[1:]

    def outputs(self, options: Options | None) -> list[jax.Array]:
        """The floating results of a forward pass alone, with these options or in true float32."""
        fn = self.function(options) if options else self.function(AS_WRITTEN, lambda *_: Exact())
        floats = lambda *xs: [widen(x) for x in jax.tree.leaves(fn(*xs)) if is_floating(x)]
        return Stepper().run(jax.make_jaxpr(floats)(*self.values), self.values)

    def run(
        self, options: Options | None, scale: float, on_probe: Callable[..., None] | None = None
    ) -> Outcome:
        """The same pass, with each inf and NaN traced to where it began."""
        jaxpr = self._gradient_jaxpr(options, scale)
        # Checking every value takes a compilation for each shape, and most passes are finite.
        glance = Watcher(on_probe, glance=True)
        results = [x.value for x in glance.watch(jaxpr, self.values, self.call.origins)]
        if not glance.overflow and all(np.isfinite(_norms(x, x, 1.0)[1]) for x in results):
            return Outcome(float(results[0]), results[1:], True, None)
        del results
        watcher = Watcher()
        loss, *grads = watcher.watch(jaxpr, self.values, self.call.origins)
        blame = loss.blame or first_blame(grads)
        fault = blame.fault if blame else None
        if fault and not loss.blame and fault.phase == "forward" and fault.matmul is None:
            # JAX computes parts of derivatives on the way forward, such as that of sqrt at 0.
            fault = dataclasses.replace(fault, phase="backward")
        if fault is None or (fault.phase == "backward" and fault.matmul is not None):
            fault = watcher.overflow or fault  # It is wrong even if a tanh then makes it finite.
        return Outcome(float(loss.value), [g.value for g in grads], blame is None, fault)


def loss_of(result: Any) -> Any:
    loss = result[0] if isinstance(result, tuple) else result
    check_loss(loss)
    return loss


def relative_errors(
    ours: Sequence[Any], exact: Sequence[Any], scale: float = 1.0
) -> tuple[list[float], float]:
    """The relative L2 error of each of `ours / scale`, and of all together."""
    norms = np.array(
        [_norms(a, b, 1 / scale) for a, b in zip(ours, exact, strict=True)], np.float64
    )

    def ratio(difference: float, size: float) -> float:
        return float(difference / size) if size else 0.0 if difference == 0 else math.inf

    with np.errstate(all="ignore"):
        return [ratio(*pair) for pair in norms], ratio(*np.linalg.norm(norms, axis=0))


@jax.jit
def _norms(ours: jax.Array, true: jax.Array, factor: float) -> tuple[jax.Array, jax.Array]:
    return global_norm(ours * factor - true), global_norm(true)
