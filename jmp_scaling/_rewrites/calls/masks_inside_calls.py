"""Moves the computation of an attention mask into the scan, checkpoint or `jit` that uses it.

    mask = causal & padding[:, None, None]
    x, _ = lax.scan(lambda x, layer: block(layer, x, mask), x, layers)

Here the scan's body sees only an opaque array of queries by keys. This pass gives the body
`padding` instead, and has it compute the mask.

Conditions: the mask is built from much smaller arrays by cheap operations. No value changes.

Gain: the attention pattern, which works on one jaxpr at a time, can split the mask into its parts,
and the whole mask is never in memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from jmp_scaling._base.tree import PyTree, replaced
from jmp_scaling._graph.graph import graph_of
from jmp_scaling._graph.uses import Use, uses_of_inputs
from jmp_scaling._jax import calls, closures, matmuls, traits
from jmp_scaling._jax.evaluate import evaluate, inputs_of, run, run_equations, variables
from jmp_scaling._jax.names import CUSTOM_RULES, Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened

_CHEAP = traits.ELEMENTWISE | traits.LAYOUT | {Op.IOTA}
_LEAST_GROWTH = 16  # An array is small if the mask is at least this many times its size.


class _Masks(NamedTuple):
    """The masks that are passed to one call.

    Attributes:
        positions: Their positions among the call's operands.
        eqns: The indices of the equations that compute them, in the caller's jaxpr.
        sources: The variables that those equations read, which the call receives instead.
    """

    positions: tuple[int, ...]
    eqns: tuple[int, ...]
    sources: tuple[Atom, ...]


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
                if key not in new_bodies:
                    new_bodies[key] = _new_body(jaxpr, eqn, found)
                # The first mask's place takes the sources of all, and the other places are empty.
                sources: list[PyTree] = [None] * len(found.positions)
                sources[0] = [known[v] for v in found.sources]
                inputs = replaced(operands, found.positions, sources)
                results = closures.call_again(eqn, inputs, [new_bodies[key]])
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
    (inner,) = _matmul_bodies(call)
    uses = uses_of_inputs(inner)
    count = calls.fixed_operands(call)
    inputs = graph_of(inner).values(opened(inner).invars[:count])
    positions, eqns, sources = [], set[int](), dict[Atom, None]()
    for position, (atom, value) in enumerate(zip(call.invars, inputs, strict=False)):
        if Use.EXPONENTIAL | Use.MATMUL in uses[position] and variables([atom]):
            indices, read = _equations_for(atom, jaxpr)
            sizes = [x.size for x in graph_of(jaxpr).values(read) if x.shape]
            if indices and min(sizes, default=0) * _LEAST_GROWTH <= value.size:
                positions.append(position)
                eqns.update(indices)
                sources.update(dict.fromkeys(read))
    # A source of one mask may be an intermediate result of another, and so be computed inside.
    made = {v for index in eqns for v in graph_of(jaxpr).eqns[index].outvars}
    return _Masks(tuple(positions), tuple(sorted(eqns)), tuple(v for v in sources if v not in made))


def _equations_for(mask: Atom, jaxpr: Jaxpr) -> tuple[set[int], list[Atom]]:
    """Walks back from a mask through cheap equations, for as long as their results are large.

    Returns the indices of those equations, and the variables at which the walk stopped.
    """
    graph, eqns, read, pending = graph_of(jaxpr), set[int](), [], [mask]
    size = graph.values([mask])[0].size
    while pending:
        (value,) = graph.values([var := pending.pop()])
        index = value.maker.index if value.maker else None
        is_direct_result = index is not None and var in graph.eqns[index].outvars
        if index is None or not is_direct_result or value.size * _LEAST_GROWTH <= size:
            read.append(var)
        elif any(node.op not in _CHEAP for node in graph.nodes_at(index)):
            read.append(var)
        elif index not in eqns:
            eqns.add(index)
            pending += variables(graph.eqns[index].invars)
    return eqns, read


def _new_body(jaxpr: Jaxpr, call: Eqn, masks: _Masks) -> FlatFunction:
    """Returns the call's body, which takes the masks' sources in place of the first mask."""
    eqns = [graph_of(jaxpr).eqns[index] for index in masks.eqns]

    def body(*inputs: PyTree) -> list[Array]:
        sources = dict(zip(masks.sources, inputs[masks.positions[0]], strict=True))
        made = run(eqns, sources, [call.invars[i] for i in masks.positions], calls.bind)
        return evaluate(calls.bodies(call)[0].jaxpr, replaced(inputs, masks.positions, made))

    def with_nested_calls(*inputs: PyTree) -> list[Array]:
        traced = jax.make_jaxpr(body)(*inputs)
        return evaluate(with_masks_made_inside(traced), jax.tree.leaves(inputs))

    return with_nested_calls
