"""The result of `tune`, and the text that it prints."""

import dataclasses

from jmp_scaling._reports.explain import MatmulInfo
from jmp_scaling._reports.table import Report, Table

_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(Report):
    """The result of `tune`. Print it, show it in a notebook, or give it to `plot.tuning`.

    Attributes:
        policy: The policy to use, as a string.
        rules: The rules to use with it, starting with the rules that `tune` was given. It is a dict
            of strings, so `json.dump` stores it.
        error: The relative L2 error against float32 that was measured with `policy` and `rules`.
            With several batches, the largest.
        max_error: The budget.
        cost: The matmuls' estimated time, with scaling, divided by their time as written.
        flop_shares: The share of the FLOPs in each format, by its name.
        matmuls: Each matmul under this choice, as `explain` describes it.
        sensitivities: For each matmul, the error that it alone is estimated to cause in each
            narrow format that it can use.
        curve: `(cost, error)` for each choice that was measured, cheapest first.
        estimated_curve: `(cost, error)` for the best choice at each cost, from `sensitivities`.
        in_loops: The indices of the matmuls in a `scan`, where one choice covers all iterations.
        no_gain: The indices of the matmuls that scaling would make slower in 8 or 4 bits.
    """

    policy: str
    rules: dict[str, str]
    error: float
    max_error: float
    cost: float
    flop_shares: dict[str, float]
    matmuls: tuple[MatmulInfo, ...]
    sensitivities: tuple[dict[str, float], ...]
    curve: tuple[tuple[float, float], ...]
    estimated_curve: tuple[tuple[float, float], ...]
    in_loops: tuple[int, ...]
    no_gain: tuple[int, ...] = ()  # Stored reports may lack this field.

    @property
    def met(self) -> bool:
        """Whether the error is within the budget. If not, this is the choice that came nearest."""
        return self.error <= self.max_error

    def _parts(self) -> list[str | Table]:
        error, budget = _percent(self.error), _percent(self.max_error)
        verdict = f"The error is {error}, within the budget of {budget}"
        if not self.met:
            verdict = f"No choice meets the budget of {budget}. The nearest has an error of {error}"
        shares = ", ".join(f"{share:.1%} {name}" for name, share in self.flop_shares.items())
        lines = [f"{verdict}, at {self.cost:.3f} of the cost as written.", f"FLOPs: {shares}"]
        if not self.met:
            lines.append("Raise max_error, or add a wider candidate.")
        if self.in_loops:
            lines.append(
                f"{len(self.in_loops)} of the matmuls are in a scan, where one choice "
                "covers all iterations."
            )
        if self.no_gain:
            lines.append(
                f"{len(self.no_gain)} of the matmuls are too small to gain from 8 or 4 bits. If "
                "your real batch is larger than this one, pass batch_factor."
            )
        rules = "".join(f"\n    {key!r}: {value!r}," for key, value in self.rules.items())
        code = f"policy = {self.policy!r}\nrules = {{{rules and rules + chr(10)}}}"
        curve = Table(
            ["cost", "measured error"], [[f"{c:.3f}", _percent(e)] for c, e in self.curve]
        )
        return ["\n".join(lines), code, *self._sensitivities(), curve]

    def _sensitivities(self) -> list[str | Table]:
        formats = list(dict.fromkeys(name for row in self.sensitivities for name in row))
        worst = sorted(enumerate(self.sensitivities), key=lambda x: -max(x[1].values(), default=0))
        rows = [
            [str(number), self.matmuls[number].name, self.matmuls[number].dtype]
            + [_percent(errors[name]) if name in errors else "" for name in formats]
            for number, errors in worst[:_MOST_ROWS]
        ]
        table = Table(["#", "name", "chosen", *(f"error in {name}" for name in formats)], rows)
        return table.abridged(len(worst), "sensitivities")


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
