"""Choosing the cheapest values to keep, so that the others can be recomputed from them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

V = TypeVar("V")
_UNLIMITED = 2**30  # SciPy's capacities are int32.


def cheapest_cut(
    costs: Mapping[V, float], operands: Mapping[V, Sequence[V]], needed: Collection[V]
) -> list[V]:
    """Returns the values of least total cost from which all of `needed` can be recomputed.

    Of equally cheap choices, it takes the one that recomputes least.

    Args:
        costs: What it costs to keep each value.
        operands: For each value that can be recomputed, what it is computed from.
        needed: The values that must be kept or recomputed.
    """
    from scipy import sparse  # Slow to import, and few programs need it.

    if not needed:
        return []
    # Each value is an edge from node `i` to node `i + 1`. Only those edges can be cut.
    source, sink, node = 0, 1, {v: 2 * i for i, v in enumerate(costs, 1)}
    unit = max(1, 4 * sum(costs.values()) / _UNLIMITED)
    edges = {(i, i + 1): math.ceil(costs[v] / unit) for v, i in node.items()}
    for v, i in node.items():
        starts = [node[x] + 1 for x in operands[v]] if v in operands else [source]
        edges |= {(start, i): _UNLIMITED for start in starts}
    edges |= {(node[v] + 1, sink): _UNLIMITED for v in needed}
    size, ends = 2 * len(node) + 2, np.array(list(edges), np.int32).T
    capacity = sparse.csr_array((list(edges.values()), tuple(ends)), (size, size), np.int32)
    has_room = (capacity - sparse.csgraph.maximum_flow(capacity, source, sink).flow) > 0
    reach_sink = set(sparse.csgraph.breadth_first_order(has_room.T, sink, True, False).tolist())
    return [v for v, i in node.items() if i + 1 in reach_sink and i not in reach_sink]
