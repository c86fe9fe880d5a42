"""A cache of rewritten bodies, so that a layer that is called many times is rewritten once.

JAX compiles a loop or a jitted call once per jaxpr object. A body that is written as a lambda is a
new object at every eager call, so bodies are recognised by their contents where that is safe.
"""

import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmp_scaling._jax import calls
from jmp_scaling._jax.names import CUSTOM_RULES
from jmp_scaling._jax.types import Atom, Eqn, Jaxpr
from jmp_scaling._jax.versions import consts_of, is_hijax_call, opened

_by_identity: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Jaxpr]] = weakref.WeakKeyDictionary()


def rewritten(jaxpr: Jaxpr, how: Hashable, make: Callable[[], Jaxpr]) -> Jaxpr:
    """Returns `make()`, or its earlier result for an equal `jaxpr` and an equal plan `how`."""
    known = _by_identity.setdefault(jaxpr, {})
    if how in known:
        return known[how]
    result = _rewritten_by_contents(jaxpr, how, make)
    if result is not jaxpr:  # An entry that holds its own key would never be dropped.
        known[how] = result
    return result


def _rewritten_by_contents(jaxpr: Jaxpr, how: Hashable, make: Callable[[], Jaxpr]) -> Jaxpr:
    try:
        slot = _by_contents(_contents(jaxpr), how)
    except TypeError:
        return make()
    if not slot:
        slot.append(make())
    return slot[0]


@functools.lru_cache(256)
def _by_contents(*key: Hashable) -> list[Jaxpr]:
    """Returns the list that holds a key's result, once there is one."""
    return []


def _contents(jaxpr: Jaxpr) -> Any:
    """Returns a key that only equivalent jaxprs share. Raises TypeError if there is none."""
    if consts_of(jaxpr) or jaxpr.effects:
        raise TypeError
    body = opened(jaxpr)
    numbers: dict[Atom, int] = {}

    def atoms(variables: Sequence[Atom]) -> Hashable:
        return tuple(
            (v.aval, np.asarray(v.val).tobytes())
            if isinstance(v, core.Literal)
            else (v.aval, numbers.setdefault(v, len(numbers)))
            for v in variables
        )

    inputs = atoms(body.invars)
    eqns = tuple((atoms(e.invars), _operation(e), atoms(e.outvars)) for e in body.eqns)
    return type(jaxpr), body.debug_info.func_src_info, inputs, eqns, atoms(body.outvars)


def _operation(eqn: Eqn) -> Hashable:
    """Returns a key for an equation apart from its variables, or raises TypeError."""
    if is_hijax_call(eqn):
        raise TypeError
    bodies = [body.jaxpr for body in calls.bodies(eqn)]
    params = calls.with_bodies(eqn, list(map(_contents, bodies))) if bodies else eqn.params
    if eqn.primitive.name in CUSTOM_RULES:
        if not calls.plain_rule_name(eqn):  # A user's rule may close over anything.
            raise TypeError
        params = {"call_jaxpr": params["call_jaxpr"]}
    elif "callback" in params or (not bodies and calls.inner_jaxprs(eqn)):
        raise TypeError
    return eqn.primitive, tuple(params.items()), eqn.source_info.name_stack, eqn.ctx


def digest(jaxpr: Jaxpr) -> str:
    """Returns a hash of a jaxpr and of the arrays in it, which is the same in every process."""
    found = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(jaxpr)).encode())  # Without addresses.
    for array in _arrays(jaxpr):  # The text leaves out their values.
        if not isinstance(array, jax.core.Tracer):  # A Pallas kernel closes over its references.
            found.update(np.asarray(array).tobytes())
    return found.hexdigest()


def _arrays(jaxpr: Jaxpr) -> Iterator[object]:
    """Yields the constants and the literals of a jaxpr, at any depth."""
    body = opened(jaxpr)
    yield from consts_of(jaxpr)
    for v in (*(v for eqn in body.eqns for v in eqn.invars), *body.outvars):
        if isinstance(v, core.Literal):
            yield v.val
    for eqn in body.eqns:
        # In jax 0.10, `inner_jaxprs` strips a body of its constants.
        for inner in [body.jaxpr for body in calls.bodies(eqn)] or calls.inner_jaxprs(eqn):
            yield from _arrays(inner)
