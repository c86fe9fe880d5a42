"""Choosing one way for each matmul, when costs add up and so, roughly, do squared errors."""

from collections.abc import Callable, Sequence

import numpy as np

_POINTS = 1000  # To which the frontier is thinned, so that the work is linear in the matmuls.
_RESOLUTION = 0.01  # A share of the cost that is not worth another measurement.


class Frontier:
    """The selections that no other beats in both cost and estimated error, cheapest first.

    Attributes:
        costs: Each one's cost.
        errors: Each one's estimated error.
    """

    def __init__(self, costs: Sequence[np.ndarray], squares: Sequence[np.ndarray]) -> None:
        """Takes, for each matmul, the cost and the squared error of each of its ways."""
        cost, square = np.zeros(1), np.zeros(1)
        self._origins: list[tuple[np.ndarray, np.ndarray]] = []
        for more_cost, more_square in zip(costs, squares, strict=True):
            cost, square = (
                np.add.outer(cost, more_cost).ravel(),
                np.add.outer(square, more_square).ravel(),
            )
            kept = _undominated(cost, square)
            self._origins.append(np.divmod(kept, len(more_cost)))
            cost, square = cost[kept], square[kept]
        self.costs, self.errors = cost, np.sqrt(square)

    def selection(self, index: int) -> list[int]:
        """For each matmul, which of its ways a point has."""
        ways = []
        for earlier, way in reversed(self._origins):
            ways.append(int(way[index]))
            index = earlier[index]
        return ways[::-1]

    def search(self, measure: Callable[[int], float], budget: float) -> None:
        """Measures a few points, to close in on the cheapest that is within the budget."""
        low, high, last = -1, len(self.costs), len(self.costs) - 1  # Known to miss, and to meet.
        factor, streak = 1.0, 0  # Measured over estimated, and how many in a row fell on one side.
        while high - low > 1:
            if high <= last and self.costs[low + 1] >= (1 - _RESOLUTION) * self.costs[high]:
                return
            if abs(streak) > 1 or not np.isfinite(factor):  # The estimates do not help here.
                guess = (low + high) // 2
            else:
                guess = int(np.sum(self.errors * factor > budget))
                if high <= last:
                    cheaper = np.searchsorted(self.costs, (1 - _RESOLUTION) * self.costs[high]) - 1
                    guess = min(guess, int(cheaper))
            guess = min(max(guess, low + 1), high - 1)
            error = measure(guess)
            factor = error / self.errors[guess] if self.errors[guess] else np.inf
            low, high = (low, guess) if error <= budget else (guess, high)
            streak = max(streak, 0) + 1 if error <= budget else min(streak, 0) - 1


def _undominated(cost: np.ndarray, square: np.ndarray) -> np.ndarray:
    order = np.lexsort((square, cost))
    least_before = np.minimum.accumulate(np.append(np.inf, square[order][:-1]))
    order = order[square[order] < least_before]
    if len(order) <= _POINTS:
        return order
    limits = np.geomspace(cost[order[0]], cost[order[-1]], _POINTS)
    return order[np.unique(np.searchsorted(cost[order], limits, "right") - 1)]
