"""Evaluating a jaxpr in which some weights are computed only where they are used.

A `Deferred` stands for a weight that is still in parts, such as 4-bit values and their scales, or
that has yet to be cast. It stays so through calls, loops, casts, transposes, reshapes and slices,
so a scan over stacked layers computes one layer's weight at a time. Any other operation gets the
computed array.
"""

import abc
import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jmp_scaling._base.axes import vary
from jmp_scaling._base.by_value import ByValue
from jmp_scaling._graph import indexing, parts
from jmp_scaling._jax import calls, closures, matmuls
from jmp_scaling._jax.evaluate import evaluate, variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr
from jmp_scaling._jax.versions import opened

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)  # The dtypes that a deferred array can have.


class Deferred(ByValue, abc.ABC):
    """A pytree whose leaves are the parts of an array, laid out as `parts.py` describes."""

    @abc.abstractmethod
    def compute(self) -> Array:
        """Returns the array."""

    @abc.abstractmethod
    def astype(self, dtype: np.dtype) -> "Value":
        """Returns the array in another floating dtype."""

    def moved(self, eqn: Eqn, indices: Sequence[Array], reaches_call: bool) -> Sequence["Value"]:
        """Applies a transpose, a reshape or a slice. `reaches_call` says if a call reads it."""
        leaves, treedef = jax.tree.flatten(self)
        found = [parts.moved(eqn, leaf, indices) or () for leaf in leaves]
        if not all(found):
            return calls.bind(eqn, [as_array(self, eqn.invars[0].aval), *indices])
        return [jax.tree.unflatten(treedef, result) for result in zip(*found, strict=True)]

    def apply_to_first(
        self, eqn: Eqn, others: Sequence[Array], reaches_call: bool
    ) -> Sequence["Value"] | None:
        """Applies a move or a lookup of which this is the first operand. Otherwise returns None."""
        if parts.is_move(eqn):
            return self.moved(eqn, others, reaches_call)
        if parts.is_lookup(eqn) and self._has_layers(count := eqn.invars[0].aval.shape[0]):
            rows = self.map(lambda part: parts.looked_up(part, count, others[0]))
            return [indexing.with_bounds(eqn, others[0], as_array(rows, eqn.outvars[0].aval))]
        return None

    def apply(self, eqn: Eqn, operands: Sequence["Value"]) -> "Value | None":
        """Returns the result of another equation that reads this, or None to compute this first."""
        return None

    def passed_to(self, call: Eqn, position: int) -> "Deferred | None":
        """Returns it as the operand of a call or a loop, or None to compute it first."""
        if closures.is_scanned(call, position) and self._has_layers(calls.repeats(call)):
            return self.map(lambda part: parts.by_layer(part, calls.repeats(call)))
        is_fixed = position < calls.fixed_operands(call)
        return self if is_fixed and not closures.is_split(call, position) else None

    @property
    def can_be_shared(self) -> bool:
        """Whether several readers may each compute it for themselves."""
        return True

    def _has_layers(self, count: int) -> bool:
        return all(parts.has_layers(part, count) for part in jax.tree.leaves(self))

    def map(self, fn: Callable[[Array], Array]) -> Self:
        return jax.tree.map(fn, self)


Value: TypeAlias = Array | Deferred


class Sites(NamedTuple):
    """The equations of a jaxpr whose results start out deferred.

    Attributes:
        own: For the `id` of such an equation, the function that gives its result from its operands.
        inside: For the `id` of a call that contains some, the sites of each of its bodies.
    """

    own: Mapping[int, Callable[[Eqn, Sequence[Array]], Deferred]] = {}
    inside: Mapping[int, Sequence["Sites"]] = {}


_NO_SITES = Sites()
_Bodies: TypeAlias = dict[object, Callable[..., list[Array]]]


def run_deferred(jaxpr: Jaxpr, args: Sequence[Value], sites: Sites | None = None) -> list[Array]:
    """Returns the results of a jaxpr, some of whose inputs may be deferred."""
    return _body(jaxpr, sites or _NO_SITES, {})(*args)


def as_array(x: Value, aval: ShapedArray) -> Array:
    """Computes a deferred value, with the sharding that the original jaxpr gave it."""
    return like(x.compute(), aval) if isinstance(x, Deferred) else x


def like(x: Array, aval: ShapedArray) -> Array:
    """Gives `x` the explicit sharding of `aval`, and the axes over which `aval` varies."""
    if jax.typeof(x).sharding.spec != aval.sharding.spec:
        x = jax.sharding.reshard(x, aval.sharding)
    return vary(x, aval.manual_axis_type.varying)


def move(x: Value, eqn: Eqn, indices: Sequence[Array], reaches_call: bool) -> Sequence[Value]:
    if isinstance(x, Deferred):
        return x.moved(eqn, indices, reaches_call)
    return calls.bind_varying_alike(eqn, [x, *indices])


def _as_arrays(values: Sequence[Value], atoms: Sequence[Atom]) -> list[Array]:
    return [as_array(x, v.aval) for x, v in zip(values, atoms, strict=True)]


def _body(jaxpr: Jaxpr, sites: Sites, known: _Bodies) -> Callable[..., list[Array]]:
    """Returns a jaxpr as a function. Equal layers get the same one, so that JAX traces it once."""

    def run(*args: Value) -> list[Array]:
        return _as_arrays(_run(jaxpr, args, sites, known), opened(jaxpr).outvars)

    return known.setdefault((opened(jaxpr), id(sites)), run)


def _run(jaxpr: Jaxpr, args: Sequence[Value], sites: Sites, known: _Bodies) -> list[Value]:
    body, read_by_calls = opened(jaxpr), _read_by_calls(jaxpr)
    reads = [*(v for eqn in body.eqns for v in eqn.invars), *body.outvars]
    readers = collections.Counter(variables(reads))

    def for_readers(x: Value, v: Atom) -> Value:
        is_unsafe = isinstance(x, Deferred) and not x.can_be_shared and readers[v] > 1
        return as_array(x, v.aval) if is_unsafe else x

    def apply(eqn: Eqn, operands: list[Value]) -> Sequence[Value]:
        if id(eqn) in sites.own:
            return [sites.own[id(eqn)](eqn, _as_arrays(operands, eqn.invars))]
        is_affected = id(eqn) in sites.inside or any(isinstance(x, Deferred) for x in operands)
        if is_affected and closures.can_call_again(eqn):
            inner = sites.inside.get(id(eqn)) or [_NO_SITES] * len(calls.bodies(eqn))
            results = _call(eqn, operands, inner, known)
        else:
            results = _apply(eqn, operands, not read_by_calls.isdisjoint(eqn.outvars))
        return list(map(for_readers, results, eqn.outvars))

    return evaluate(jaxpr, list(map(for_readers, args, body.invars)), apply)


def _apply(eqn: Eqn, operands: Sequence[Value], reaches_call: bool) -> Sequence[Value]:
    first, others = operands[0] if operands else None, operands[1:]
    if isinstance(first, Deferred) and not any(isinstance(x, Deferred) for x in others):
        if op(eqn) == Op.CONVERT and eqn.outvars[0].aval.dtype in FLOATS:
            return [first.astype(eqn.outvars[0].aval.dtype)]
        if results := first.apply_to_first(eqn, cast(list[Array], others), reaches_call):
            return results
    for x in operands:
        if isinstance(x, Deferred) and (result := x.apply(eqn, operands)) is not None:
            return [result]
    return calls.bind(eqn, _as_arrays(operands, eqn.invars))


def _read_by_calls(jaxpr: Jaxpr) -> set[Atom]:
    """Returns the variables that reach a call through moves, casts and sums."""
    found = set[Atom]()
    for eqn in reversed(opened(jaxpr).eqns):
        passes_on = op(eqn) in (Op.CONVERT, Op.ADD, Op.SUBTRACT) or parts.is_move(eqn)
        if calls.bodies(eqn) or (passes_on and not found.isdisjoint(eqn.outvars)):
            found.update(variables(eqn.invars))
    return found


def _call(
    eqn: Eqn, operands: Sequence[Value], sites: Sequence[Sites], known: _Bodies
) -> Sequence[Value]:
    bodies = [body.jaxpr for body in calls.bodies(eqn)]
    if op(eqn) == Op.JIT and not _uses_weights(bodies[0], sites[0]):
        return _run(bodies[0], operands, sites[0], known)  # Inlined, so results stay deferred.

    def passed(position: int, x: Value) -> Value:
        deferred = x.passed_to(eqn, position) if isinstance(x, Deferred) else None
        return deferred or as_array(x, eqn.invars[position].aval)

    functions = [_body(*pair, known) for pair in zip(bodies, sites, strict=True)]
    return closures.call_again(eqn, [passed(*pair) for pair in enumerate(operands)], functions)


def _uses_weights(jaxpr: Jaxpr, sites: Sites) -> bool:
    """Whether a jaxpr has a matmul besides those whose results are deferred."""

    def uses(eqn: Eqn) -> bool:
        if id(eqn) in sites.inside:
            pairs = zip(calls.bodies(eqn), sites.inside[id(eqn)], strict=True)
            return any(_uses_weights(body.jaxpr, inner) for body, inner in pairs)
        return id(eqn) not in sites.own and matmuls.may_hold_matmul(eqn)

    return any(map(uses, opened(jaxpr).eqns))
