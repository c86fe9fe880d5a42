"""The errors against float32 that `tune` works from, on one batch or several.

`estimates` predicts each matmul's share of the error, to guide the search. `error` runs the whole
function with one choice of precisions and measures the result.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jmp_scaling._autocast.options import Options
from jmp_scaling._base.norms import global_norm
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._measure.sensitivity import squared_errors
from jmp_scaling._rewrites.matmuls.downcast import DowncastMatmul

# By the operands' bits, the error of a typical matmul. It stands in where none can be estimated.
_TYPICAL_ERRORS = {16: 0.003, 8: 0.04, 4: 0.15}
_OVERFLOW = 1e6  # The squared error that stands for an inf or a NaN.
_USUAL_MEASUREMENTS = 4  # How many choices a search tends to measure, for the progress bar.


class ErrorMeter:
    """Compares passes with the float32 reference, and counts them for the progress bar.

    Args:
        batches: The traced call for each batch.
        scale: The loss scale.
        of_outputs: Whether to compare the function's outputs, and not its gradients.
        advance: Is called after each pass, with the number done and a guess at the number left.
    """

    def __init__(
        self,
        batches: Sequence[Passes],
        scale: float,
        of_outputs: bool,
        advance: Callable[[int, int], None],
    ) -> None:
        names = [[matmul.names for matmul in passes.call.analysis.matmuls] for passes in batches]
        if any(each != names[0] for each in names):
            raise ValueError("The batches run different matmuls. Tune each kind on its own.")
        self._batches, self._scale, self._of_outputs = batches, scale, of_outputs
        self._advance, self._done = advance, 0
        self._reference: tuple[int, list[jax.Array]] = -1, []  # Of one batch, by its index.

    def estimates(self, rewrites: Sequence[Sequence[DowncastMatmul | None]]) -> list[np.ndarray]:
        """Returns, for each matmul, the squared relative error that each rewrite alone would cause.

        That is a mean over the batches. A rewrite of None leaves the matmul as written.
        """
        narrow = {number: list(filter(None, each)) for number, each in enumerate(rewrites)}
        found = []
        for index, passes in enumerate(self._batches):
            size = self._reference_norm(index)
            self._reference = -1, []  # The passes below need its memory.
            errors = squared_errors(passes, narrow, self._scale, self._of_outputs)
            found.append({number: x / size**2 for number, x in errors.items()})
            self._count_pass()

        def estimate(number: int, rewrite: DowncastMatmul | None) -> float:
            if rewrite is None:
                return 0.0
            if number not in found[0]:
                return _TYPICAL_ERRORS[rewrite.recipe.forward.lhs.bits] ** 2
            position = narrow[number].index(rewrite)
            mean = np.mean([batch.get(number, found[0][number])[position] for batch in found])
            return float(mean) if mean < _OVERFLOW else _OVERFLOW

        return [np.array([estimate(n, r) for r in each]) for n, each in enumerate(rewrites)]

    def error(self, options: Options) -> float:
        """Returns the largest relative error over the batches, or inf if a pass is not finite."""
        errors = [
            relative_errors(self._run(index, options), self._exact(index), self._scale)[1]
            for index in range(len(self._batches))
        ]
        return max(error if math.isfinite(error) else math.inf for error in errors)

    def _reference_norm(self, index: int) -> float:
        """Returns the norm that a batch's errors are relative to. Raises if it is unusable."""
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
        """Returns a batch's float32 reference. Only the latest is cached, to bound the memory."""
        if self._reference[0] != index:
            self._reference = -1, []
            self._reference = index, self._run(index, None)
        return self._reference[1]

    def _run(self, index: int, options: Options | None) -> list[jax.Array]:
        passes, scale = self._batches[index], self._scale if options else 1
        arrays = passes.outputs(options) if self._of_outputs else passes.gradients(options, scale)
        self._count_pass()
        return arrays

    def _count_pass(self) -> None:
        self._done += 1
        usual = len(self._batches) * (3 + _USUAL_MEASUREMENTS * min(len(self._batches), 2))
        self._advance(self._done, max(usual - self._done, 1))
