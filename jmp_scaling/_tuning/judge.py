"""Estimating and measuring the error of a choice of precisions, on one batch or several."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jmp_scaling._autocast.matmul_rewrites import LoweredMatmul
from jmp_scaling._autocast.options import Options
from jmp_scaling._base.norms import global_norm
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._measure.sensitivity import squared_errors

# By the operands' bits, the error of a typical matmul. It stands in where none can be estimated.
_TYPICAL_ERRORS = {16: 0.003, 8: 0.04, 4: 0.15}
_OVERFLOW = 1e6  # The squared error of a way that gives inf or NaN.
_USUAL_MEASUREMENTS = 4


class Judge:
    """Compares passes with true float32's, and counts them for the progress bar."""

    def __init__(
        self,
        batches: Sequence[Passes],
        scale: float,
        of_outputs: bool,
        advance: Callable[[int, int], None],
    ) -> None:
        names = [[site.names for site in passes.call.survey.sites] for passes in batches]
        if any(each != names[0] for each in names):
            raise ValueError("The batches run different matmuls. Tune each kind on its own.")
        self._batches, self._scale, self._of_outputs = batches, scale, of_outputs
        self._advance, self._done = advance, 0
        self._reference: tuple[int, list[jax.Array]] = -1, []

    def estimates(self, steps: Sequence[Sequence[LoweredMatmul | None]]) -> list[np.ndarray]:
        """For each matmul, the squared relative error that each of its steps alone would cause."""
        narrow = {number: list(filter(None, each)) for number, each in enumerate(steps)}
        found = []
        for index, passes in enumerate(self._batches):
            size = self._norm(index)
            self._reference = -1, []  # The passes below need its memory.
            errors = squared_errors(passes, narrow, self._scale, self._of_outputs)
            found.append({number: x / size**2 for number, x in errors.items()})
            self._count()

        def estimate(number: int, step: LoweredMatmul | None) -> float:
            if step is None:
                return 0.0
            if number not in found[0]:
                return _TYPICAL_ERRORS[step.recipe.forward.lhs.bits] ** 2
            mean = np.mean(
                [each.get(number, found[0][number])[narrow[number].index(step)] for each in found]
            )
            return float(mean) if mean < _OVERFLOW else _OVERFLOW

        return [np.array([estimate(n, step) for step in each]) for n, each in enumerate(steps)]

    def error(self, options: Options) -> float:
        """The largest over the batches. It is infinite for a pass that is not finite."""
        errors = [
            relative_errors(self._run(index, options), self._exact(index), self._scale)[1]
            for index in range(len(self._batches))
        ]
        return max(error if math.isfinite(error) else math.inf for error in errors)

    def _norm(self, index: int) -> float:
        size = float(global_norm(self._exact(index)))
        what = "output" if self._of_outputs else "gradient"
        if not math.isfinite(size):
            raise ValueError(
                f"The {what} of batch {index} is not finite even in float32, so precision is not "
                "the cause. diagnose(fn, 'float32')(*args) says where it begins."
            )
        if size == 0:
            raise ValueError(
                f"The {what} of batch {index} is zero, so no error can be relative to it. "
                "Use real data and weights."
            )
        return size

    def _exact(self, index: int) -> list[jax.Array]:
        """Only the latest is held, so that memory does not grow with the batches."""
        if self._reference[0] != index:
            self._reference = -1, []
            self._reference = index, self._run(index, None)
        return self._reference[1]

    def _run(self, index: int, options: Options | None) -> list[jax.Array]:
        passes, scale = self._batches[index], self._scale if options else 1
        arrays = passes.outputs(options) if self._of_outputs else passes.gradients(options, scale)
        self._count()
        return arrays

    def _count(self) -> None:
        self._done += 1
        usual = len(self._batches) * (3 + _USUAL_MEASUREMENTS * min(len(self._batches), 2))
        self._advance(self._done, max(usual - self._done, 1))
