"""Evaluating a jaxpr in which some weights are computed only where they are used.

A `Deferred` stands for a weight that is still in parts, such as 4-bit values and their scales. It
stays in parts through calls, loops, casts, transposes, reshapes and slices, so a scan over stacked
layers computes one layer's weight at a time. Any other operation gets the computed array.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jmp_scaling._base.axes import vary
from jmp_scaling._graph import indexing, parts
from jmp_scaling._jax import calls, closures, matmuls
from jmp_scaling._jax.evaluate import evaluate, variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr
from jmp_scaling._jax.versions import opened

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)  # The dtypes that a deferred array can have.


class Deferred(abc.ABC):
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

    def apply(self, eqn: Eqn, operands: Sequence["Value"]) -> "Value | None":
        """Returns the result of another equation that reads this, or None to compute this first."""
        return None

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


def run_deferred(jaxpr: Jaxpr, args: Sequence[Value], sites: Sites) -> list[Array]:
    """Returns the results of a jaxpr, some of whose inputs may be deferred."""
    return _as_arrays(_run(jaxpr, args, sites), opened(jaxpr).outvars)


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


def _run(jaxpr: Jaxpr, args: Sequence[Value], sites: Sites) -> list[Value]:
    read_by_calls = _read_by_calls(jaxpr)

    def apply(eqn: Eqn, operands: list[Value]) -> Sequence[Value]:
        deferred = [x for x in operands if isinstance(x, Deferred)]
        if id(eqn) in sites.own:
            return [sites.own[id(eqn)](eqn, _as_arrays(operands, eqn.invars))]
        if (deferred or id(eqn) in sites.inside) and closures.can_call_again(eqn):
            inner = sites.inside.get(id(eqn)) or [Sites()] * len(calls.bodies(eqn))
            return _call(eqn, operands, inner)
        if deferred and isinstance(first := operands[0], Deferred):
            if parts.is_move(eqn):
                indices = _as_arrays(operands[1:], eqn.invars[1:])
                return first.moved(eqn, indices, not read_by_calls.isdisjoint(eqn.outvars))
            if op(eqn) == Op.CONVERT and eqn.outvars[0].aval.dtype in FLOATS:
                return [first.astype(eqn.outvars[0].aval.dtype)]
            if parts.is_lookup(eqn) and _has_layers(first, eqn.invars[0].aval):
                ids, count = as_array(operands[1], eqn.invars[1].aval), eqn.invars[0].aval.shape[0]
                rows = first.map(lambda part: parts.looked_up(part, count, ids))
                return [indexing.with_bounds(eqn, ids, as_array(rows, eqn.outvars[0].aval))]
        for x in deferred:
            if (result := x.apply(eqn, operands)) is not None:
                return [result]
        return calls.bind(eqn, _as_arrays(operands, eqn.invars))

    return evaluate(jaxpr, args, apply)


def _read_by_calls(jaxpr: Jaxpr) -> set[Atom]:
    """Returns the variables that reach a call through moves, casts and sums."""
    found = set[Atom]()
    for eqn in reversed(opened(jaxpr).eqns):
        passes_on = op(eqn) in (Op.CONVERT, Op.ADD, Op.SUBTRACT) or parts.is_move(eqn)
        if calls.bodies(eqn) or (passes_on and not found.isdisjoint(eqn.outvars)):
            found.update(variables(eqn.invars))
    return found


def _has_layers(x: Deferred, aval: ShapedArray) -> bool:
    return all(parts.has_layers(part, aval.shape[0]) for part in jax.tree.leaves(x))


def _call(eqn: Eqn, operands: Sequence[Value], sites: Sequence[Sites]) -> Sequence[Value]:
    bodies = [body.jaxpr for body in calls.bodies(eqn)]
    if op(eqn) == Op.JIT and not _uses_weights(bodies[0], sites[0]):
        return _run(bodies[0], operands, sites[0])  # Inlined, so that its results stay deferred.

    def passed(position: int, x: Value) -> Value:
        aval = eqn.invars[position].aval
        if not isinstance(x, Deferred) or not closures.takes_pytree(eqn, position):
            return as_array(x, aval)
        if not closures.is_scanned(eqn, position):
            return x
        if not _has_layers(x, aval):
            return as_array(x, aval)
        return x.map(lambda part: parts.by_layer(part, aval.shape[0]))

    return closures.call_again(
        eqn,
        [passed(*pair) for pair in enumerate(operands)],
        lambda number, inputs: run_deferred(bodies[number], inputs, sites[number]),
    )


def _uses_weights(jaxpr: Jaxpr, sites: Sites) -> bool:
    """Whether a jaxpr has a matmul besides those whose results are deferred."""

    def uses(eqn: Eqn) -> bool:
        if id(eqn) in sites.inside:
            pairs = zip(calls.bodies(eqn), sites.inside[id(eqn)], strict=True)
            return any(_uses_weights(body.jaxpr, inner) for body, inner in pairs)
        return id(eqn) not in sites.own and matmuls.may_hold_matmul(eqn)

    return any(map(uses, opened(jaxpr).eqns))
