"""Compares two traces of one function, on a whole batch and on a slice of its rows.

One trace cannot tell `x.sum() / 32` from `x.sum() / len(x)`. Two can. Their nodes are paired by the
line of code that made them, because JAX's own functions, such as `einsum` and `lax.map`, may use
other operations at another size. If the user's code does, that is an obstacle.
"""

import collections
import math
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import jax
import numpy as np

from jmp_scaling._base.tree import is_inexact, is_key
from jmp_scaling._graph.dataflow import Call, Frame
from jmp_scaling._graph.graph import Value
from jmp_scaling._jax import sources, traits, versions
from jmp_scaling._jax.names import Op
from jmp_scaling._train.splitting.taps import Operand, Tap, call_of, find_needed

# A value has degree `d` if it is proportional to `rows ** d`. So a sum over the batch has degree 1,
# and a mean has degree 0. Zero fits any degree, and has None.
Degree: TypeAlias = float | None
UNKNOWN = math.inf

# JAX leaves these out where they would do nothing, as on a slice of one row.
MAY_VANISH = traits.LAYOUT | {Op.SLICE, "rev"}
# A line that makes only these may be missing from one trace, as a call of `lax.map` may.
PLUMBING = MAY_VANISH | {Op.CONCATENATE, Op.SCAN, Op.JIT, "split", "stack", "unstack", "tile"}
_Groups: TypeAlias = dict[tuple[Hashable, ...], list[Call]]
_OTHER_CODE = "runs only at some sizes of the batch"


class JoinsRows(Exception):
    """The whole batch's loss cannot be put together from slices. `reason` says what `call` does."""

    def __init__(self, call: Call, reason: str) -> None:
        super().__init__(f"{call.node.op!r} at {sources.source_line(*call.eqns)} {reason}")


class TwoSizes:
    """Two traces with their nodes paired. The batch of `whole` is `count` times that of `part`.

    Attributes:
        in_part: The node of `part` for each node of `whole` that has one.
        constants: The degree of each literal and constant of `whole`.
        obstacles: The nodes of `whole` that the slice does not repeat faithfully, with the reasons.
        repeated: The nodes of `whole` whose line runs more often than in `part`.
        arrays: The values of both traces' constants.
    """

    def __init__(self, whole: Frame, part: Frame, count: int) -> None:
        self.whole, self.part, self.count = whole, part, count
        self.in_part: dict[Call, Call] = {}
        self.constants: dict[tuple[Frame, Value], Degree] = {}
        self.obstacles: dict[Call, str] = {}
        self.repeated: set[Call] = set()
        self.arrays: dict[Value, object] = {}
        self._groups: dict[Call, Hashable] = {}
        theirs = self._grouped(part)
        self._shared = set(map(id, self.arrays.values()))
        ours = self._grouped(whole)
        for key, group in ours.items():
            self._pair(group, theirs.get(key, []))
        for group in ours.values():
            self._unpair_reordered(group)
        for key, group in ours.items():
            for call in group:
                self._compare_constants(call, theirs.get(key, []))
        self.obstacles |= dict.fromkeys(_on_other_lines(ours, theirs), _OTHER_CODE)
        if extra := list(_on_other_lines(theirs, ours)):
            needed = find_needed(part, [True])
            for call in extra:
                if any(needed.of(call.frame, call.node.outputs)):
                    raise JoinsRows(call, _OTHER_CODE)

    def tap_in_part(self, tap: Tap) -> Tap:
        if isinstance(tap, Operand):
            return Operand(self.in_part[tap.call], tap.position)
        return self.in_part[call_of(tap)]

    def _grouped(self, root: Frame) -> _Groups:
        """Returns a trace's nodes by their line, their operation and the places of any literals."""
        groups: _Groups = collections.defaultdict(list)
        for call in root.calls():
            literals = tuple(x.literal is None for x in call.node.inputs)
            self._groups[call] = key = sources.call_site(*call.eqns), call.node.op, literals
            groups[key].append(call)
        for frame in {call.frame for group in groups.values() for call in group}:
            self.arrays.update(
                zip(frame.graph.inputs, versions.consts_of(frame.jaxpr), strict=False)
            )
        return groups

    def _pair(self, ours: list[Call], theirs: list[Call]) -> None:
        if len(ours) == len(theirs):
            self.in_part.update(zip(ours, theirs, strict=True))
        elif 0 < len(theirs) < len(ours) and ours[0].node.op not in PLUMBING:
            self.repeated.update(ours)

    def _unpair_reordered(self, group: list[Call]) -> None:
        """Undoes the pairs in a chain of products that the two traces multiply in other orders."""

        def origins(call: Call) -> list[Hashable]:
            found: list[Hashable] = []
            for x in (x.before(*MAY_VANISH) for x in call.node.inputs):
                maker = Call(call.frame, x.maker) if x.maker else None
                found.append(self._groups[maker] if maker else x.literal is None)
            return found

        def is_alike(call: Call) -> bool:
            twin = self.in_part[call]
            pairs = zip(call.node.inputs, twin.node.inputs, strict=True)
            ratios = {a.size / (b.size or 1) for a, b in pairs}
            return origins(call) == origins(twin) and ratios <= {0, 1, self.count}

        if len(group) > 1 and group[0].node.op == Op.DOT and group[0] in self.in_part:
            if not all(map(is_alike, group)):
                for call in group:
                    del self.in_part[call]

    def _compare_constants(self, call: Call, others: list[Call]) -> None:
        """Finds the degrees of a node's constant operands."""
        twin = self.in_part.get(call)
        for position, x in enumerate(call.node.inputs):
            if x.maker or (ours := self.arrays.get(x, x.literal)) is None:
                continue
            candidates = (other.node.inputs[position] for other in ([twin] if twin else others))
            theirs = [self.arrays.get(y, y.literal) for y in candidates]
            theirs = [ours] if not twin and id(ours) in self._shared else theirs
            degrees = [self._degree(ours, y) for y in theirs if y is not None]
            if twin:
                degree = degrees[0] if degrees else UNKNOWN
            else:  # Then some node of that line must have the same constant.
                is_same = not all(degrees) if degrees else not is_inexact(ours)
                degree = 0 if is_same else UNKNOWN
            old = self.constants.get((call.frame, x))
            self.constants[call.frame, x] = join_degrees(old, degree)
        if twin and call.node.op == "dim_as_value":  # A symbolic size, under `jax.export`.
            a, b = (each.node.eqn.params["dim"] for each in (call, twin))
            degree = 0 if a == b else 1 if a == self.count * b else UNKNOWN
            self.constants[call.frame, call.node.outputs[0]] = degree
        if twin and traits.operand_powers(call.node.eqn) != traits.operand_powers(twin.node.eqn):
            self.obstacles[call] = _OTHER_CODE

    def _degree(self, whole: object, part: object) -> Degree:
        if whole is part and id(whole) in self._shared:
            return 0
        if any(isinstance(x, jax.core.Tracer) for x in (whole, part)):
            return UNKNOWN
        if is_key(whole):
            return 0
        a, b = np.asarray(whole), np.asarray(part)
        if a.shape != b.shape:  # As from `np.ones(len(x))`. They must repeat one number.
            a, b = np.unique(a), np.unique(b)
            if a.size != 1 or b.size != 1:
                return UNKNOWN
        if a.tobytes() == b.tobytes():
            return 0 if np.any(np.isfinite(a) & (a != 0)) else None
        a, b = a.astype(float), b.astype(float)
        fits = (d for d in (1, -1) if np.allclose(a, b * self.count**d, rtol=1e-6, atol=0))
        return next(fits, UNKNOWN)


def _on_other_lines(ours: _Groups, theirs: _Groups) -> Iterator[Call]:
    """Yields our nodes from the lines of code that the other trace did not run."""
    lines = {line for line, *_ in theirs}
    for (line, name, _), group in ours.items():
        if line not in lines and name not in PLUMBING:
            yield from group


def join_degrees(a: Degree, b: Degree) -> Degree:
    return b if a is None else a if b is None or a == b else UNKNOWN
