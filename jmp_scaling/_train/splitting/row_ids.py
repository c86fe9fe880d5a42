"""What is known of an array: which slice of the batch each element comes from, if any."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from jmp_scaling._jax.types import Shape


class Obstacle(Exception):
    """An operation treats rows in a way that slices could not repeat. The message says how."""


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """An array in which each element depends on one slice of the batch.

    For a batch in four slices, `axes` is `(0,)` and `ids` is `[0, 1, 2, 3]`. After a concatenation
    of two such arrays, `ids` is `[0, 1, 2, 3, 0, 1, 2, 3]`.

    Attributes:
        axes: The axes along which the slice changes, in increasing order.
        ids: The slices' numbers along those axes. Each entry stands for an equal run of elements.
        sorted_by: If the rows have been sorted by data, the keys. `ids` then has some one order.
        has_positions: Whether it is a table of indices, with the rows' positions as a column.
    """

    axes: tuple[int, ...]
    ids: np.ndarray
    sorted_by: Hashable = None
    has_positions: bool = False

    @classmethod
    def of(cls, ids: np.ndarray, sorted_by: Hashable = None) -> "Rows":
        """Builds the shortest form, from ids that have an axis for each of the array's."""
        for axis in range(ids.ndim):
            others = tuple(i for i in range(ids.ndim) if i != axis)
            changes = np.flatnonzero(np.diff(ids, axis=axis).any(others)) + 1
            run = np.gcd.reduce(changes, initial=ids.shape[axis])
            ids = ids.take(np.arange(0, ids.shape[axis], run), axis)
        return cls(tuple(i for i, n in enumerate(ids.shape) if n > 1), ids.squeeze(), sorted_by)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rows) or (self.axes, self.sorted_by) != (
            other.axes,
            other.sorted_by,
        ):
            return False
        return self.ids is other.ids or np.array_equal(self.ids, other.ids)

    def moved(self, axes: Sequence[int]) -> "Rows":
        """Returns the rows of an array that has `axes` in place of this one's."""
        if len(axes) < 2:
            return Rows(tuple(axes), self.ids, self.sorted_by)
        return Rows(
            tuple(sorted(axes)), self.ids.transpose(np.argsort(axes).tolist()), self.sorted_by
        )

    def expanded(self, shape: Shape, axes: Iterable[int] = ()) -> np.ndarray:
        """Returns ids with an axis for each of `shape`, and an entry for each index of `axes`."""
        ids = np.expand_dims(self.ids, [i for i in range(len(shape)) if i not in self.axes])
        for axis in axes:
            if not isinstance(shape[axis], int):
                raise Obstacle("rearranges the rows of a batch whose size is symbolic")
            ids = np.repeat(ids, shape[axis] // ids.shape[axis], axis)
        return ids

    def reshaped(self, before: Shape, after: Shape) -> "Rows":
        if not self.axes:
            return self
        flat = self.expanded(before, range(self.axes[-1])).ravel()
        shape: list[int] = []
        for size in after:
            missing = len(flat) // math.gcd(len(flat), math.prod(shape))
            shape.append(size if size % missing else missing)
        if not all(isinstance(size, int) for size in shape):
            raise Obstacle("rearranges the rows of a batch whose size is symbolic")
        ids = np.repeat(flat, math.prod(shape) // len(flat)).reshape(shape)
        return Rows.of(ids, self.sorted_by)

    def is_even(self, count: int) -> bool:
        """Whether each of `count` slices has as many elements as the others."""
        shares = np.bincount(self.ids.ravel(), minlength=count)
        return bool((shares == shares[0]).all())


# An array that depends on no single row, such as a weight, a constant or a sum over the batch. It
# has, for each axis, the period with which its values repeat: 1 after a broadcast, and else usually
# the axis's size. Random numbers count as repeating, since each slice may draw its own.
Periods: TypeAlias = tuple[int, ...]
Fact: TypeAlias = Rows | Periods


def common_period(periods: Iterable[int], size: int) -> int:
    longer = set(periods) - {1}
    return size if len(longer) > 1 else next(iter(longer), 1)


def reshaped_periods(periods: Periods, before: Shape, after: Shape) -> Periods:
    if 0 in before:
        return after
    # Each span `(shift, block)` says that the flat array repeats by `shift` within each `block`.
    spans: list[tuple[int, int]] = []
    stride = 1
    for period, size in zip(periods[::-1], before[::-1], strict=True):
        continues = spans and spans[-1][1] == stride * period
        spans.append((spans.pop()[0] if continues else stride * period, stride * size))
        stride *= size
    found, stride = [], 1
    for size in after[::-1]:
        shifts = [shift for shift, block in spans if not block % (stride * size)]
        fits = [1 for shift in shifts if not stride % shift]
        fits += [s // stride for s in shifts if not s % stride and not (stride * size) % s]
        found.append(next(iter(fits), size))
        stride *= size
    return tuple(found[::-1])


def check_repeats(periods: Periods, rows: Rows, shape: Shape) -> None:
    """Raises unless each slice of `rows` meets the same values of an array of the same shape."""
    for axis, runs in zip(rows.axes, rows.ids.shape, strict=True):
        if periods[axis] != 1 and (shape[axis] // runs) % periods[axis]:
            raise Obstacle("depends on a row's position in the batch")


def joined(facts: Sequence[Fact], shape: Shape) -> Fact:
    """Returns the fact for an array whose elements each combine those of some like arrays."""
    rows = [x for x in facts if isinstance(x, Rows)]
    periods = [x for x in facts if not isinstance(x, Rows)]
    if not rows:
        return tuple(common_period(each, size) for size, *each in zip(shape, *periods, strict=True))
    if any(x != rows[0] for x in rows[1:]):
        raise Obstacle("combines different rows of the batch")
    for each in periods:
        check_repeats(each, rows[0], shape)
    return rows[0]
