"""The result of `diagnose`, and the text that it prints."""

import dataclasses
import math
from typing import Literal, TypeAlias

from jmp_scaling._diagnosis.faults import Fault
from jmp_scaling._diagnosis.stats import TensorStats
from jmp_scaling._jax.names import Op
from jmp_scaling._reports.explain import MatmulInfo
from jmp_scaling._reports.table import Report, Table, readable_source, short_source

Cause: TypeAlias = Literal[
    "input",
    "float32",
    "forward_overflow",
    "backward_overflow",
    "loss_scale",
    "rounding",
    "underflow",
    "backward_rule",
    "rewrite",
]
# The names of a matmul's tensors, which are the keys of `MatmulStats.tensors`.
VALUES = ("lhs", "rhs", "result")
GRADIENTS = ("lhs_grad", "rhs_grad", "result_grad")
_MOST_ROWS = 12
_HEADLINES = {
    None: "The pass is finite.",
    "input": "The input is bad, so precision is not the cause.",
    "float32": "This fails in float32 too, so precision is not the cause.",
    "forward_overflow": "The forward pass leaves the range of its dtype. No loss scale cures that.",
    "backward_overflow": "The backward pass overflows even at a loss scale of 1.",
    "loss_scale": "The loss scale is too high.",
    "rounding": "Rounding is the cause. No value is out of range, and no loss scale cures it.",
    "underflow": "Gradients underflow.",
    "rewrite": "A rewrite makes a parameter's gradient far worse than the casts alone do.",
    "backward_rule": (
        "A backward rule is not linear, as when it clips its cotangent. It sees values that are "
        "multiplied by the loss scale."
    ),
}


@dataclasses.dataclass(frozen=True)
class MatmulStats:
    """The ranges of one matmul's tensors.

    Attributes:
        info: The matmul, as `explain` describes it.
        tensors: By name: "lhs", "rhs" and "result", and their gradients "lhs_grad", "rhs_grad" and
            "result_grad". A tensor that the pass did not compute is missing.
    """

    info: MatmulInfo
    tensors: dict[str, TensorStats]


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    """The result of `diagnose`. Print it, show it in a notebook, or give it to `jmp_scaling.plot`.

    Attributes:
        finite: Whether the loss and the gradients are finite.
        cause: None if nothing went wrong. Otherwise "input" (bad data or weights), "float32" (it
            fails there too), "forward_overflow", "loss_scale" (too high), "backward_overflow"
            (even at a scale of 1), "underflow" (the scale is too low), "rounding" (of values that
            are in range), "backward_rule" (a custom rule depends on the scale), or "rewrite".
        fault: The first operation to give inf or NaN. A forward matmul that overflows counts even
            if the pass ends finite.
        rules: Rules for `autocast` that keep the fewest matmuls in float32 and remove the cause,
            followed by the rules that `diagnose` was given. Empty if none are needed or none help.
        loss: The loss under the policy.
        float32_loss: The loss of the function as written, without `autocast`.
        loss_scale: The scale that the pass used.
        safe_scales: The least and the greatest safe power of two, with `rules` applied. Above the
            greatest a gradient overflows. Below the least, underflow costs some gradient more than
            0.1% of its norm. None if float32 is not finite either.
        matmuls: The ranges of each matmul's tensors.
        gradient_errors: Each parameter's relative L2 error against float32, by path.
        gradient_error: The relative L2 error of all the parameters' gradients together.
        blamed: The indices in `matmuls` of the matmuls that `rules` keeps in float32, worst first.
        drowned: The indices of the 8- or 4-bit matmuls that round whole rows of an input to zero.
        compiled_error: Like `gradient_error`, for the compiled program with all its rewrites. None
            if float32 is not finite.
        rewrites_at_fault: With the cause "rewrite", the names to turn off. `gradient_errors` are
            then the compiled program's too.
    """

    finite: bool
    cause: Cause | None
    fault: Fault | None
    rules: dict[str, str]
    loss: float
    float32_loss: float
    loss_scale: float
    safe_scales: tuple[float, float] | None
    matmuls: tuple[MatmulStats, ...]
    gradient_errors: dict[str, float]
    gradient_error: float
    blamed: tuple[int, ...] = ()
    drowned: tuple[int, ...] = ()
    compiled_error: float | None = None
    rewrites_at_fault: tuple[str, ...] = ()

    def _parts(self) -> list[str | Table]:
        lead = ""
        if self.finite and self.cause and not self.fault:
            lead = (
                f"The gradient is {self.gradient_error:.0%} away from float32's, although finite."
            )
        lines = [lead, _HEADLINES[self.cause], self._where(), self._blame(), self._fix()]
        verdict = "\n".join(filter(None, [*lines, self._zeroed_rows()]))
        if self.safe_scales is None:
            return [verdict]
        low, high = (f"2**{math.log2(scale):.0f}" for scale in self.safe_scales)
        scales = f"Safe loss scales{' with these rules' if self.rules else ''}: {low} to {high}."
        if self.safe_scales[0] > self.safe_scales[1]:
            scales = f"No scale suits every gradient: some need {low}, others overflow past {high}."
        loss = f"Loss {self.loss:.6g} (float32: {self.float32_loss:.6g})"
        error = f" Gradient error {self.gradient_error:.2%}." if self.finite else ""
        if self.finite and self.compiled_error is not None:
            error += f" Compiled with the rewrites: {self.compiled_error:.2%}."
        figures = f"{loss} at loss scale {self.loss_scale:g}.{error}\n{scales}"
        return [verdict, figures, *self._ranges(), *(self._errors() if self.finite else [])]

    def _where(self) -> str:
        if self.fault is None:
            return ""
        fault, paths = self.fault, ", ".join(self.fault.paths)
        if fault.phase == "input":
            return f"Where: {paths} already holds inf or NaN."
        source = readable_source(fault.source)
        scope = f", in scope {fault.scope}" if fault.scope else ""
        fed = f", fed by {paths}" if paths else ""
        return f"Where: {fault.operation}, {fault.phase}, at {source}{scope}{fed}."

    def _blame(self) -> str:
        if self.cause != "rounding" or not self.blamed:
            return ""
        worst = (self.matmuls[number].info for number in self.blamed[:5])
        names = ", ".join(f"{m.name} ({short_source(m.source)})" for m in worst)
        return f"Most to blame: {names}."

    def _zeroed_rows(self) -> str:
        if not self.drowned:
            return ""
        names = ", ".join(self.matmuls[number].info.name for number in self.drowned[:5])
        return (
            f"Whole rows of the input of {names} are rounded to zero, as they share a scale with "
            "far larger ones, such as padding. Set padding to zero first, or use 16 bits there."
        )

    def _fix(self) -> str:
        if self.fault and self.fault.operation == Op.GATHER:
            return "Fix: an index, such as a token or a label, is out of range. Check the data."
        if self.cause == "input":
            return "Fix: clean or drop that data. If it is a parameter, go back to a checkpoint."
        if self.cause == "float32":
            return "Fix: guard that operation in the model, with an epsilon or a stable form."
        if self.rewrites_at_fault:
            return f"Fix: pass rewrites={dict.fromkeys(self.rewrites_at_fault, False)}."
        if self.rules:
            return f"Fix: pass rules={self.rules!r}."
        if self.cause == "backward_rule":
            return "Fix: multiply the rule's threshold by the loss scale, or use mixed_bfloat16."
        if self.cause not in (None, "loss_scale", "underflow"):
            return (
                "Fix: no rule helps, as the model itself sets this dtype. Widen it there, or put "
                "precision_scope('float32') around a cast_inputs."
            )
        low, high = self.safe_scales or (0, math.inf)
        if self.cause == "loss_scale":
            return f"Fix: use a scale of at most {high:g}. A dynamic scale gets there by itself."
        if self.loss_scale < min(low, high):
            fix = f"Fix: use a loss scale of {min(low, high):g} or more."
            return fix if self.cause else f"Gradients underflow, though. {fix}"
        return ""

    def _ranges(self) -> list[str | Table]:
        """Returns a table of the matmuls that overflow most, then those that underflow most."""

        def worst(row: MatmulStats, names: tuple[str, ...], field: str) -> float:
            return max((getattr(t, field) for n, t in row.tensors.items() if n in names), default=0)

        def rank(number: int) -> list[float]:
            fields = "overflow", "underflow", "largest"
            return [-worst(self.matmuls[number], VALUES + GRADIENTS, field) for field in fields]

        shown = set(sorted(range(len(self.matmuls)), key=rank)[:_MOST_ROWS])
        columns = (("largest", ".3g"), ("overflow", ".2%"), ("underflow", ".2%"))
        header = ["#", "name", "source", "dtype", "largest", "overflow", "underflow"]
        rows = [
            [str(number), row.info.name, short_source(row.info.source), row.info.dtype]
            + [
                format(worst(row, names, field), style)
                for names in (VALUES, GRADIENTS)
                for field, style in columns
            ]
            for number, row in enumerate(self.matmuls)
            if number in shown
        ]
        table = Table([*header, "largest grad", "overflow", "underflow"], rows)
        return table.abridged(len(self.matmuls), "matmuls")

    def _errors(self) -> list[str | Table]:
        worst = sorted(self.gradient_errors.items(), key=lambda item: -item[1])
        rows = [[path, f"{error:.2%}"] for path, error in worst[:_MOST_ROWS]]
        return Table(["parameter", "gradient error"], rows).abridged(len(worst), "gradient_errors")
