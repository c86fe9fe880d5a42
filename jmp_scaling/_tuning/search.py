"""Searching for the cheapest selection of precisions whose error is within a budget.

A selection has one alternative for each matmul. Costs add up over the matmuls, and so, roughly, do
squared errors. That makes it a multiple-choice knapsack problem, whose Pareto frontier is built one
matmul at a time. The errors are only estimates, so a few points on the frontier are then measured.
"""

from collections.abc import Callable, Sequence

import numpy as np

_POINTS = 1000  # The most points on a frontier, which keeps the work linear in the matmuls.
_RESOLUTION = 0.01  # A saving below this share of the cost is not worth another measurement.


class Frontier:
    """The selections that no other beats in both cost and estimated error, cheapest first.

    Attributes:
        costs: Each selection's cost.
        errors: Each selection's estimated error.
    """

    def __init__(self, costs: Sequence[np.ndarray], squared_errors: Sequence[np.ndarray]) -> None:
        """Takes, for each matmul, the cost and the squared error of each of its alternatives."""
        cost, square = np.zeros(1), np.zeros(1)
        # For each matmul and each point: the point that it extends, and the alternative it adds.
        self._parents: list[tuple[np.ndarray, np.ndarray]] = []
        for more_cost, more_square in zip(costs, squared_errors, strict=True):
            cost = np.add.outer(cost, more_cost).ravel()
            square = np.add.outer(square, more_square).ravel()
            kept = _undominated(cost, square)
            self._parents.append(np.divmod(kept, len(more_cost)))
            cost, square = cost[kept], square[kept]
        self.costs, self.errors = cost, np.sqrt(square)

    def selection(self, index: int) -> list[int]:
        """Returns the index of each matmul's alternative at a point of the frontier."""
        selected = []
        for parents, alternatives in reversed(self._parents):
            selected.append(int(alternatives[index]))
            index = parents[index]
        return selected[::-1]

    def search(self, measure: Callable[[int], float], budget: float) -> None:
        """Calls `measure(index)` on a few points, to close in on the cheapest within the budget.

        This is a bisection that takes its next point from the estimates, as long as they help.
        The caller keeps the measurements and picks the best.
        """
        low, high = -1, len(self.costs)  # The points known to miss the budget, and to meet it.
        last = len(self.costs) - 1
        factor = 1.0  # The latest measured error, divided by its estimate.
        streak = 0  # How many points in a row met the budget, or if negative, missed it.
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
    """Returns the indices of at most `_POINTS` Pareto-optimal points, cheapest first."""
    order = np.lexsort((square, cost))
    least_before = np.minimum.accumulate(np.append(np.inf, square[order][:-1]))
    order = order[square[order] < least_before]
    if len(order) <= _POINTS:
        return order
    limits = np.geomspace(cost[order[0]], cost[order[-1]], _POINTS)
    return order[np.unique(np.searchsorted(cost[order], limits, "right") - 1)]
