"""Moves the computation of an attention mask into the scan, checkpoint or `jit` that uses it.

    mask = causal & padding[:, None, None]
    x, _ = lax.scan(lambda x, layer: block(layer, x, mask), x, layers)

Here the scan's body sees only an opaque array of queries by keys. This pass has the body
close over `padding` instead, and compute the mask.

Conditions: the mask is built from much smaller arrays by cheap operations. No value changes.

Gain: the attention pattern, which works on one jaxpr at a time, can split the mask into its parts,
and the whole mask is never in memory.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jmp_scaling._base.tree import PyTree, replaced
from jmp_scaling._graph.graph import Graph, graph_of, walk
from jmp_scaling._graph.uses import Use, uses_of_inputs
from jmp_scaling._jax import calls, closures, matmuls, traits
from jmp_scaling._jax.evaluate import evaluate, inputs_of, run, run_equations, variables
from jmp_scaling._jax.names import CUSTOM_RULES, Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened

_CHEAP = traits.ELEMENTWISE | traits.LAYOUT | {Op.IOTA}
_LEAST_GROWTH = 16  # An array is small if the mask is at least this many times its size.


class _Masks(NamedTuple):
    """The positions of some masks among a call's operands, and the variables that lead to them."""

    positions: tuple[int, ...]
    steps: frozenset[Atom]


def with_masks_made_inside(jaxpr: Jaxpr) -> Jaxpr:
    """Returns an equivalent jaxpr whose calls compute their masks, or `jaxpr` if none has any."""
    if not _has_masks(jaxpr):
        return jaxpr
    body, masks = opened(jaxpr), _masks_by_call(jaxpr)
    new_bodies: dict[object, FlatFunction] = {}  # Shared, so that equal layers are traced once.

    def with_new_calls(*args: Array) -> list[Array]:
        known = inputs_of(jaxpr, args)

        def apply(eqn: Eqn, operands: Sequence[Array]) -> Sequence[Array]:
            if found := masks.get(id(eqn)):
                mask_vars = (eqn.invars[i] for i in found.positions)
                key = op(eqn), opened(calls.bodies(eqn)[0].jaxpr), found, *mask_vars
                new_body = new_bodies.setdefault(key, _new_body(jaxpr, eqn, found, known))
                inputs = [None if i in found.positions else x for i, x in enumerate(operands)]
                results = closures.call_again(eqn, inputs, [new_body])
            elif any(map(_has_masks, _matmul_bodies(eqn))):
                inside = lambda _, body: with_masks_made_inside(body.jaxpr)
                results = calls.bind_with_bodies(eqn, operands, inside)
            else:
                results = calls.bind(eqn, operands)
            known.update(zip(eqn.outvars, results, strict=True))
            return results

        return run_equations(graph_of(jaxpr).eqns, known, body.outvars, apply)

    return calls.retrace(with_new_calls, jaxpr)


def _matmul_bodies(eqn: Eqn) -> list[Jaxpr]:
    """Returns the bodies of a call that contains a matmul and has no custom derivative."""
    if is_hijax_call(eqn) or op(eqn) in CUSTOM_RULES or not matmuls.contains_matmul(eqn):
        return []
    return [body.jaxpr for body in calls.bodies(eqn)]


def _has_masks(jaxpr: Jaxpr) -> bool:
    """Whether any call in the jaxpr, at any depth, is passed a mask that can be moved."""
    inside = (body for eqn in opened(jaxpr).eqns for body in _matmul_bodies(eqn))
    return bool(_masks_by_call(jaxpr)) or any(map(_has_masks, inside))


def _masks_by_call(jaxpr: Jaxpr) -> dict[int, _Masks]:
    """Returns the masks of each call that has some, by the `id` of the call's equation."""
    graph = graph_of(jaxpr)
    if _Masks not in graph.analyses:
        found = ((eqn, _masks_of(eqn, jaxpr)) for eqn in graph.eqns if _can_be_rebuilt(eqn))
        graph.analyses[_Masks] = {id(eqn): masks for eqn, masks in found if masks.positions}
    return graph.analyses[_Masks]


def _can_be_rebuilt(eqn: Eqn) -> bool:
    is_call = op(eqn) in (Op.JIT, Op.CHECKPOINT, Op.SCAN)
    return is_call and bool(_matmul_bodies(eqn)) and closures.can_call_again(eqn)


def _masks_of(call: Eqn, jaxpr: Jaxpr) -> _Masks:
    """Returns the operands that reach an `exp` and a matmul, and are built from small arrays."""
    graph, (inner,) = graph_of(jaxpr), _matmul_bodies(call)
    positions, steps = [], set[Atom]()
    for position, use in enumerate(uses_of_inputs(inner)[: calls.fixed_operands(call)]):
        if Use.EXPONENTIAL | Use.MATMUL in use:
            if found := _steps_to(call.invars[position], graph):
                positions.append(position)
                steps |= found
    return _Masks(tuple(positions), frozenset(steps))


def _steps_to(mask: Atom, graph: Graph) -> set[Atom]:
    """Returns the large, cheap values that lead to a mask, if they start from a small array."""
    size = graph.values([mask])[0].size

    def cheap_maker(var: Atom) -> Eqn | None:
        (value,) = graph.values([var])
        if not value.maker or value.size * _LEAST_GROWTH <= size:
            return None
        eqn, nodes = graph.eqns[value.maker.index], graph.nodes_at(value.maker.index)
        return eqn if var in eqn.outvars and all(node.op in _CHEAP for node in nodes) else None

    found = set(
        walk(variables([mask]), lambda v: variables(eqn.invars) if (eqn := cheap_maker(v)) else ())
    )
    steps = set(filter(cheap_maker, found))
    sizes = [x.size for x in graph.values(found - steps) if x.shape]
    return steps if min(sizes, default=0) * _LEAST_GROWTH <= size else set()


def _new_body(jaxpr: Jaxpr, call: Eqn, masks: _Masks, known: Mapping[Atom, Array]) -> FlatFunction:
    """Returns the call's body, which takes None for each mask and computes it from `known`."""

    def body(*inputs: PyTree) -> list[Array]:
        eqns = [eqn for eqn in graph_of(jaxpr).eqns if not masks.steps.isdisjoint(eqn.outvars)]
        made = run(eqns, known, [call.invars[i] for i in masks.positions], calls.bind)
        return evaluate(calls.bodies(call)[0].jaxpr, replaced(inputs, masks.positions, made))

    def with_nested_calls(*inputs: PyTree) -> list[Array]:
        traced = jax.make_jaxpr(body)(*inputs)
        return evaluate(with_masks_made_inside(traced), jax.tree.leaves(inputs))

    return with_nested_calls
