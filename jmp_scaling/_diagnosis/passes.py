"""One forward and backward pass of a traced loss, under any choice of precisions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jmp_scaling._autocast import rewrite
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import SurveyedCall
from jmp_scaling._base.tree import widen
from jmp_scaling._diagnosis.faults import Fault, Watcher, first_blame
from jmp_scaling._diagnosis.probes import numbered, probed_in_float32
from jmp_scaling._scale.state import check_loss

_AS_WRITTEN = Options.create("float32", enabled=False)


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
        trained: The indices of the inputs to differentiate.
    """

    call: SurveyedCall
    trained: Sequence[int]

    def run(
        self, options: Options | None, scale: float, on_probe: Callable[..., None] | None = None
    ) -> Outcome:
        """The pass as `autocast` plans it with these options, or with None in true float32."""
        traced, watch = self.call.traced, numbered if options else probed_in_float32
        planner = dataclasses.replace(
            self.call.planner, options=options or _AS_WRITTEN, watch=watch
        )
        plan = planner.plan(self.call.survey)
        count = len(traced.jaxpr.consts)

        def whole(*values: Any) -> list[jax.Array]:
            def scaled(weights: list[Any]) -> tuple[jax.Array, jax.Array]:
                inputs = dict(enumerate(values[count:])) | dict(
                    zip(self.trained, weights, strict=True)
                )
                out = traced.rebuild(
                    rewrite.run(traced.jaxpr, plan, None, *values[:count], *inputs.values())
                )
                loss = out[0] if isinstance(out, tuple) else out
                check_loss(loss)
                return widen(loss) * scale, loss

            grads, loss = jax.grad(scaled, has_aux=True)([values[count + i] for i in self.trained])
            return [loss, *grads]

        values = [*traced.jaxpr.consts, *traced.inputs]
        watcher = Watcher(on_probe)
        loss, *grads = watcher.run(jax.make_jaxpr(whole)(*values), values, self.call.origins)
        blame = loss.blame or first_blame(grads)
        fault = blame.fault if blame else None
        if fault and not loss.blame and fault.phase == "forward" and fault.matmul is None:
            # JAX computes parts of derivatives on the way forward, such as that of sqrt at 0.
            fault = dataclasses.replace(fault, phase="backward")
        if fault is None or (fault.phase == "backward" and fault.matmul is not None):
            fault = watcher.overflow or fault  # It is wrong even if a tanh then makes it finite.
        return Outcome(float(loss.value), [g.value for g in grads], blame is None, fault)
