"""One forward and backward pass of a traced loss, under any choice of precisions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jmp_scaling._autocast.choice import Chooser
from jmp_scaling._autocast.rewrite import run
from jmp_scaling._autocast.sites import Origin
from jmp_scaling._autocast.survey import Survey
from jmp_scaling._autocast.tracing import Traced
from jmp_scaling._base.tree import widen
from jmp_scaling._diagnosis.faults import Fault, Watcher, first_blame
from jmp_scaling._diagnosis.probes import Marking
from jmp_scaling._scale.state import check_loss


class Outcome(NamedTuple):
    loss: float
    grads: list[jax.Array]  # Scaled.
    finite: bool
    fault: Fault | None


@dataclasses.dataclass(frozen=True)
class Passes:
    """Runs a traced loss.

    Attributes:
        traced: The call. Its result is the loss, or a tuple that starts with it.
        origins: Of its constants, then of its inputs.
        trained: The indices of the inputs to differentiate.
    """

    traced: Traced
    origins: Sequence[Origin]
    trained: Sequence[int]

    def run(
        self, chooser: Chooser | None, scale: float, on_probe: Callable[..., None] | None = None
    ) -> Outcome:
        """The pass with the chooser's precisions, or as written if there is no chooser."""
        traced = self.traced
        plan = Survey(Marking(chooser)).plan(traced.jaxpr, self.origins)
        count = len(traced.jaxpr.consts)

        def whole(*values: Any) -> list[jax.Array]:
            def scaled(weights: list[Any]) -> tuple[jax.Array, jax.Array]:
                inputs = dict(enumerate(values[count:])) | dict(
                    zip(self.trained, weights, strict=True)
                )
                out = traced.rebuild(
                    run(traced.jaxpr, plan, None, *values[:count], *inputs.values())
                )
                loss = out[0] if isinstance(out, tuple) else out
                check_loss(loss)
                return widen(loss) * scale, loss

            grads, loss = jax.grad(scaled, has_aux=True)([values[count + i] for i in self.trained])
            return [loss, *grads]

        values = [*traced.jaxpr.consts, *traced.inputs]
        watcher = Watcher(on_probe)
        loss, *grads = watcher.run(jax.make_jaxpr(whole)(*values), values, self.origins)
        blame = loss.blame or first_blame(grads)
        fault = blame.fault if blame else None
        if fault and not loss.blame and fault.phase == "forward" and fault.matmul is None:
            # JAX computes parts of derivatives on the way forward, such as that of sqrt at 0.
            fault = dataclasses.replace(fault, phase="backward")
        if fault is None or (fault.phase == "backward" and fault.matmul is not None):
            fault = watcher.overflow or fault  # It is wrong even if a tanh then makes it finite.
        return Outcome(float(loss.value), [g.value for g in grads], blame is None, fault)
