"""Finding the operation at which a pass first gave an inf or a NaN that reaches its results.

The pass runs one operation at a time. Each non-finite value carries a `Blame`, which names the
operation where it began. A non-finite result inherits the blame of its operands, and a finite
result has none. So the -inf of an attention mask, which the softmax absorbs, is never reported.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._autocast.options import Options
from jmp_scaling._base.tree import is_inexact
from jmp_scaling._jax import sources, traits
from jmp_scaling._jax.markers import probed
from jmp_scaling._jax.names import JAX_SCOPES, MATMULS, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._measure.passes import Passes, error_and_norm
from jmp_scaling._measure.probes import split_matmul_number
from jmp_scaling._measure.stepping import Stepper
from jmp_scaling._roles.matmul import Location
from jmp_scaling._roles.provenance import Input

# The severities of a non-finite value. Where two such values meet, the more severe is blamed.
_INTENDED = 0  # A constant in the program, or an input of nothing but 0 and -inf.
_MAYBE_MASK = 1  # Only -inf, from an operation such as log(0).
_FAULT = 2

# The paths of the inputs that a value is a rearranged or rescaled copy of. Empty for a constant,
# and None for any other value.
Origin: TypeAlias = tuple[str, ...] | None
# Receives a tensor, the number of its matmul, and the tensor's name, such as "lhs" or "rhs_grad".
OnProbe: TypeAlias = Callable[[jax.Array, int, str], None]


@dataclasses.dataclass(frozen=True)
class Fault:
    """The first operation to give an inf or a NaN that affects the loss or the gradients.

    Attributes:
        phase: "forward" or "backward", or "input" for an argument that already holds one.
        operation: The primitive's name. A cast that belongs to a matmul has the matmul's name.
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


class Outcome(NamedTuple):
    """The result of `checked_pass`. The gradients are multiplied by the loss scale."""

    loss: float
    grads: list[jax.Array]
    finite: bool
    fault: Fault | None


def checked_pass(
    passes: Passes, options: Options | None, scale: float, on_probe: OnProbe | None = None
) -> Outcome:
    """Runs a forward and backward pass, and traces any inf or NaN to where it began.

    `options=None` runs the float32 reference, which calls `on_probe` with each matmul's tensors.
    """
    jaxpr = passes.gradient_jaxpr(options, scale)
    # Checking every value takes a compilation for each shape, and most passes are finite.
    quick = _Watcher(on_probe, only_forward_matmuls=True)
    results = [x.value for x in quick.watch(jaxpr, passes.call.values, passes.call.inputs)]
    if not quick.overflow and all(np.isfinite(error_and_norm(x, x, 1.0)[1]) for x in results):
        return Outcome(float(results[0]), results[1:], True, None)
    del results
    watcher = _Watcher()
    loss, *grads = watcher.watch(jaxpr, passes.call.values, passes.call.inputs)
    blame = loss.blame or _main_blame(grads)
    fault = blame.fault if blame else None
    if fault and not loss.blame and fault.phase == "forward" and fault.matmul is None:
        # JAX computes parts of derivatives in the forward pass, such as that of sqrt at 0.
        fault = dataclasses.replace(fault, phase="backward")
    if fault is None or (fault.phase == "backward" and fault.matmul is not None):
        fault = watcher.overflow or fault  # An overflow is wrong even if a tanh makes it finite.
    return Outcome(float(loss.value), [g.value for g in grads], blame is None, fault)


class Blame(NamedTuple):
    severity: int
    time: int  # Earlier operations have lower numbers.
    fault: Fault


class _Watched(NamedTuple):
    """An array, the paths of the inputs that it comes from, and its blame if it is not finite."""

    value: jax.Array
    origin: Origin
    blame: Blame | None


def _main_blame(values: Sequence[_Watched]) -> Blame | None:
    """Returns the most severe blame among the values, and the earliest if there is a tie."""
    blames = [x.blame for x in values if x.blame]
    return min(blames, key=lambda blame: (-blame.severity, blame.time), default=None)


class _Watcher(Stepper):
    """Runs jaxprs on `_Watched` values.

    With `only_forward_matmuls` it checks no other results. That is enough to show that no matmul
    overflows, but not to assign blame.

    Attributes:
        overflow: The first forward matmul that turned finite operands into a non-finite result.
    """

    def __init__(self, on_probe: OnProbe | None = None, only_forward_matmuls: bool = False) -> None:
        self.overflow: Fault | None = None
        self._on_probe, self._quick = on_probe, only_forward_matmuls
        self._clock = itertools.count()
        self._stack: list[Eqn] = []  # The enclosing calls, and last the equation being run.
        self._locations = [Location()]  # The scopes and the phase of each of those equations.

    def watch(
        self, jaxpr: Jaxpr, args: Sequence[jax.Array], described: Sequence[Input]
    ) -> list[_Watched]:
        """Runs a jaxpr on plain arrays, and blames each argument that is already not finite."""
        inputs = []
        for x, source in zip(args, described, strict=True):
            origin, blame = (source.path,) if source.path else (), None
            if not self._quick and _non_finite_kind(x):
                paths = origin or ("a constant",)
                fault = Fault("input", "input", "", "", paths, x.dtype.name, None)
                is_mask = jnp.all((x == 0) | (x == -jnp.inf))
                blame = Blame(_INTENDED if is_mask else _FAULT, -1, fault)
            inputs.append(_Watched(x, origin, blame))
        return list(map(_watched, self.run(jaxpr, inputs)))

    def equation(self, eqn: Eqn, args: list[_Watched | jax.Array]) -> list[_Watched]:
        operands, location = list(map(_watched, args)), self._locations[-1].enter(eqn)
        if label := probed(eqn):
            number, name = label
            if location.transposed and not name.endswith("_grad"):
                # This is either a rematerialized matmul or one in a user's backward rule. Of the
                # latter's tensors, only the result is sure to be a gradient.
                name = "lhs_grad" if location.backward and name == "result" else "repeat"
            if self._on_probe:
                self._on_probe(operands[0].value, number, name)
            return operands
        self._stack.append(eqn)
        self._locations.append(location)
        results = super().equation(eqn, operands)
        del self._stack[-1], self._locations[-1]
        return list(map(_watched, results))

    def operation(self, eqn: Eqn, args: list[_Watched]) -> list[_Watched]:
        results = super().operation(eqn, [x.value for x in args])
        main = None if op(eqn) in MATMULS else traits.main_operands(eqn)
        origin = None
        if main is not None and all(args[i].origin is not None for i in main):
            origin = tuple(dict.fromkeys(path for i in main for path in args[i].origin or ()))
        return [_Watched(x, origin, self._blame(x, eqn, args)) for x in results]

    def array(self, x: _Watched | jax.Array) -> jax.Array:
        return _watched(x).value

    def row(self, x: _Watched, index: int) -> _Watched:
        value = x.value[index]
        return _Watched(value, x.origin, x.blame if x.blame and _non_finite_kind(value) else None)

    def stack(self, rows: Sequence[_Watched | jax.Array]) -> _Watched:
        xs = list(map(_watched, rows))
        return _Watched(jnp.stack([x.value for x in xs]), xs[0].origin, _main_blame(xs))

    def _blame(self, result: jax.Array, eqn: Eqn, args: list[_Watched]) -> Blame | None:
        """Returns the blame for an operation's result: none, an operand's, or the operation's."""
        location = self._locations[-1]
        number, scopes = split_matmul_number(location.scopes)
        if self._quick and (number is None or location.backward or op(eqn) not in MATMULS):
            return None
        kind, inherited = _non_finite_kind(result), _main_blame(args)
        if kind is None:
            return None
        if inherited and inherited.severity > _INTENDED:
            return inherited._replace(severity=_FAULT) if kind == "nan" else inherited
        intended = [_non_finite_kind(x.value) for x in args if x.blame or x.origin == ()]
        fault = Fault(
            "backward" if location.backward else "forward",
            op(eqn),
            sources.source_line(*reversed(self._stack)),
            "/".join(name for name in scopes if name not in JAX_SCOPES),
            tuple(dict.fromkeys(path for x in args for path in x.origin or ())),
            jnp.result_type(result).name,
            number,
        )
        if self._quick:
            self.overflow = fault
        # Passing on an intended inf or NaN is harmless. Making a NaN out of an inf is not.
        if any(intended) and (kind != "nan" or "nan" in intended):
            return Blame(_INTENDED, next(self._clock), fault)
        if number is not None and fault.phase == "forward":
            self.overflow = self.overflow or fault
        severity = _MAYBE_MASK if kind == "-inf" and number is None else _FAULT
        return Blame(severity, next(self._clock), fault)


def _watched(x: _Watched | jax.Array) -> _Watched:
    """Wraps a jaxpr's literal or constant, which `Stepper` passes as a plain value."""
    return x if isinstance(x, _Watched) else _Watched(x, (), None)


def _non_finite_kind(x: jax.Array) -> str | None:
    """Returns the first of "nan", "inf" and "-inf" that occurs in `x`, or None if none does."""
    if not is_inexact(x) or not np.size(x) or _is_finite(x):
        return None
    return "nan" if jnp.isnan(x).any() else "inf" if jnp.equal(x, jnp.inf).any() else "-inf"


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()
