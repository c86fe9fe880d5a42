"""Telling the weights in a tree of parameters from its other arrays, by their names and shapes.

In doubt an array counts as no weight. Leaving a weight unquantized only costs memory, while
rounding a gain or freezing an adapter changes the training.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from jax.tree_util import KeyPath

from jmp_scaling._base.tree import path_name

_Shape: TypeAlias = tuple[int, ...]

_LEAST_SIZE = 4096
_LEAST_WIDTH = 17  # Stacks of 16 layers and adapters of rank 16 are common, and such weights not.
_MOST_LAYERS = 256
_THIN = 8  # An adapter's rank is at most this many times smaller than its other side.
_ADAPTER = re.compile(r"(?<![a-z])(lora|dora|adapter)", re.IGNORECASE)
_VECTOR = re.compile(
    r"((?<![a-z])(bias|biases|scale|gain|gamma|beta|offset|mean|var|variance)|(norm|ln)\w*/weight)"
    r"(/value)?$",
    re.IGNORECASE,
)


def why_no_weights(shapes: Mapping[KeyPath, _Shape]) -> Iterator[str | None]:
    """Yields for each array why it is no weight, or None if it is one."""
    matrices = {shape for shape in shapes.values() if len(shape) > 1}
    square = (shape[-2:] for shape in matrices if not _is_thin(shape))
    widths = {size for sides in square if math.prod(sides) >= _LEAST_SIZE for size in sides}
    thin_by_parent = {(path[:-1], shape) for path, shape in shapes.items() if _is_thin(shape)}

    def is_adapter(path: KeyPath, shape: _Shape) -> bool:
        """Whether its short side is none of the model's widths. A stack also needs its partner."""
        if not _is_thin(shape) or not widths or (rank := min(shape[-2:])) in widths:
            return False
        place = -1 if shape[-2] == rank else -2
        siblings = (other for parent, other in thin_by_parent if parent == path[:-1])
        return len(shape) == 2 or any(other[place] == rank for other in siblings)

    for path, shape in shapes.items():
        if len(shape) < 2 or math.prod(shape) < _LEAST_SIZE:
            yield "a vector" if len(shape) < 2 else f"under {_LEAST_SIZE} values"
        elif _VECTOR.search(name := path_name(path)):
            yield "named like a bias, a gain or a statistic"
        elif _ADAPTER.search(name):
            yield "named like an adapter"
        elif any(_has_a_row_of(shape, stack) for stack in matrices):
            yield "a vector for each of some stacked layers"
        elif sorted(shape)[-2] < _LEAST_WIDTH or is_adapter(path, shape):
            yield "as thin as an adapter or a stack of vectors"
        else:
            yield None


def _is_thin(shape: _Shape) -> bool:
    return len(shape) > 1 and _THIN * min(shape[-2:]) <= max(shape[-2:])


def _has_a_row_of(shape: _Shape, stack: _Shape) -> bool:
    """Whether a shape is that of the biases or gains for a stack of weights."""
    if shape[0] != stack[0] or not 3 < shape[0] <= _MOST_LAYERS:
        return False
    # Stacked experts have one axis more than the stacked weights beside them.
    has_heads = len(shape) == 3 and shape[1] <= shape[2] <= _MOST_LAYERS
    is_vector = has_heads or (len(shape) == 2 and shape[0] != shape[1])
    return is_vector and any(shape == (*stack[:i], *stack[i + 1 :]) for i in range(1, len(stack)))
