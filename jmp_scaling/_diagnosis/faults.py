"""Running a jaxpr one operation at a time, to trace each inf and NaN back to where it began.

A value that is not finite carries the event to blame for it, and a finite result clears the blame.
So a mask's -inf, which a softmax absorbs, never reaches the end.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._base.tree import is_inexact
from jmp_scaling._diagnosis.probes import split_marks
from jmp_scaling._graph.stepping import Stepper
from jmp_scaling._jax import sources
from jmp_scaling._jax.markers import probed
from jmp_scaling._jax.names import JAX_SCOPES, MATMULS, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._roles.analysis import origin_of
from jmp_scaling._roles.matmul import Enclosure, Origin

# How much blame a non-finite value takes when it meets another.
_WRITTEN = 0  # A constant in the program, or an input of nothing but 0 and -inf.
_MAYBE_MASK = 1  # Nothing but -inf, from an operation such as log(0).
_FAULT = 2


@dataclasses.dataclass(frozen=True)
class Fault:
    """The first operation to give an inf or a NaN that matters.

    Attributes:
        phase: "forward" or "backward", or "input" for an argument that already holds one.
        operation: The primitive's name. A cast that belongs to a matmul has the matmul's.
        source: The user's `file:line`. Empty for an input.
        scope: The named scopes around it.
        paths: The paths of the arguments' leaves that feed it.
        dtype: The name of its result's dtype.
        matmul: Its index in `Diagnosis.matmuls`, if it is part of a matmul.
    """

    phase: Literal["input", "forward", "backward"]
    operation: str
    source: str
    scope: str
    paths: tuple[str, ...]
    dtype: str
    matmul: int | None


class Blame(NamedTuple):
    weight: int
    time: int
    fault: Fault


class Watched(NamedTuple):
    value: Any
    origin: Origin
    blame: Blame | None


def first_blame(values: Sequence[Watched]) -> Blame | None:
    """The weightiest blame on any of the values, and of those the earliest."""
    blames = [x.blame for x in values if x.blame]
    return min(blames, key=lambda blame: (-blame.weight, blame.time), default=None)


class Watcher(Stepper):
    """Runs jaxprs on `Watched` values.

    Attributes:
        overflow: The first forward matmul that made finite operands non-finite.
    """

    def __init__(self, on_probe: Callable[..., None] | None = None, glance: bool = False) -> None:
        """A `glance` checks only forward matmuls. It can show that all is well, but not blame."""
        self._glance = glance
        self.overflow: Fault | None = None
        self._on_probe = on_probe
        self._clock = itertools.count()
        self._open: list[Eqn] = []  # The equation being run, after the calls around it.
        self._places = [Enclosure()]  # Where each of them stands.

    def watch(self, jaxpr: Jaxpr, args: Sequence[Any], origins: Sequence[Origin]) -> list[Watched]:
        inputs = []
        for x, origin in zip(args, origins, strict=True):
            blame = None
            if not self._glance and _worst(x):
                fault = Fault(
                    "input", "input", "", "", origin or ("a constant",), x.dtype.name, None
                )
                is_mask = jnp.all((x == 0) | (x == -jnp.inf))
                blame = Blame(_WRITTEN if is_mask else _FAULT, -1, fault)
            inputs.append(Watched(x, origin, blame))
        return list(map(_watched, self.run(jaxpr, inputs)))

    def equation(self, eqn: Eqn, args: list[Any]) -> list[Watched]:
        args, place = list(map(_watched, args)), self._places[-1].enter(eqn)
        if marked := probed(eqn):
            number, role = marked
            if place.transposed and not role.endswith("_grad"):
                # Either a repeat, or a matmul in a user's backward rule. Of that one's tensors,
                # only the result is sure to be a gradient.
                role = "lhs_grad" if place.backward and role == "result" else "repeat"
            if self._on_probe:
                self._on_probe(args[0].value, number, role)
            return args
        self._open.append(eqn)
        self._places.append(place)
        results = super().equation(eqn, args)
        del self._open[-1], self._places[-1]
        return list(map(_watched, results))

    def operation(self, eqn: Eqn, args: list[Watched]) -> list[Watched]:
        results = super().operation(eqn, [x.value for x in args])
        origin = None if op(eqn) in MATMULS else origin_of(eqn, [x.origin for x in args])
        return [Watched(x, origin, self._blame(x, eqn, args, self._places[-1])) for x in results]

    def array(self, x: Any) -> Any:
        return _watched(x).value

    def row(self, x: Watched, index: int) -> Watched:
        value = x.value[index]
        return Watched(value, x.origin, x.blame if x.blame and _worst(value) else None)

    def stack(self, rows: Sequence[Any]) -> Watched:
        rows = list(map(_watched, rows))
        return Watched(jnp.stack([x.value for x in rows]), rows[0].origin, first_blame(rows))

    def _blame(self, result: Any, eqn: Eqn, args: list[Watched], place: Enclosure) -> Blame | None:
        number, names = split_marks(place.scope.names)
        if self._glance and (number is None or place.backward or op(eqn) not in MATMULS):
            return None
        worst, inherited = _worst(result), first_blame(args)
        if worst is None:
            return None
        if inherited and inherited.weight > _WRITTEN:
            return inherited._replace(weight=_FAULT) if worst == "nan" else inherited
        written = [_worst(x.value) for x in args if x.blame or x.origin == ()]
        fault = Fault(
            "backward" if place.backward else "forward",
            op(eqn),
            sources.source_line(*reversed(self._open)),
            "/".join(n for n in names if n not in JAX_SCOPES),
            tuple(dict.fromkeys(path for x in args for path in x.origin or ())),
            jnp.result_type(result).name,
            number,
        )
        if self._glance:
            self.overflow = fault
        if any(written) and (worst != "nan" or "nan" in written):
            return Blame(_WRITTEN, next(self._clock), fault)
        if number is not None and fault.phase == "forward":
            self.overflow = self.overflow or fault
        weight = _MAYBE_MASK if worst == "-inf" and number is None else _FAULT
        return Blame(weight, next(self._clock), fault)


def _watched(x: Any) -> Watched:
    return x if isinstance(x, Watched) else Watched(x, (), None)


def _worst(x: Any) -> str | None:
    """The worst kind of value in `x`, or None if all are finite."""
    if not is_inexact(x) or not np.size(x) or _is_finite(x):
        return None
    return "nan" if jnp.isnan(x).any() else "inf" if jnp.equal(x, jnp.inf).any() else "-inf"


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()
