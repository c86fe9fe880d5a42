"""Moving the making of an attention mask into the loop, checkpoint or `jit` that uses it.

    mask = causal & padding[:, None, None]
    x, _ = lax.scan(lambda x, layer: block(layer, x, mask), x, layers)

Here the body sees only an array of queries by keys. If it is given `padding` and makes the mask
itself, the patterns can take that mask apart, and it is never in memory whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import Array, lax
from jax.extend import core

from jmp_scaling._graph.graph import graph_of
from jmp_scaling._graph.uses import Use, uses_in
from jmp_scaling._jax import calls, matmuls, traits, versions
from jmp_scaling._jax.evaluate import evaluate, variables
from jmp_scaling._jax.names import CUSTOM_RULES, Op, op
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened

_CHEAP = traits.ELEMENTWISE | {Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SQUEEZE, Op.IOTA}
_LEAST_GROWTH = 16  # An array is small if the mask is at least this many times its size.

Function: TypeAlias = Callable[..., list[Array]]


class _Masks(NamedTuple):
    """A call's masks: their positions among its operands, and the equations that make them."""

    positions: tuple[int, ...]
    eqns: tuple[int, ...]
    sources: tuple[core.Var, ...]


def with_masks_made_inside(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr that does the same. It is the very same one if no call is given a mask."""
    if not _has_masks(jaxpr):
        return jaxpr
    body, masks = opened(jaxpr), _masks_by_call(jaxpr)
    made: dict[object, Function] = {}  # So that equal layers are traced once.

    def run(*args: Array) -> list[Array]:
        inputs = [*getattr(jaxpr, "consts", ()), *args]
        known = dict(zip([*body.constvars, *body.invars], inputs, strict=True))

        def apply(eqn: Eqn, operands: list[Array]) -> list[Array]:
            if found := masks.get(id(eqn)):
                mask_vars = (eqn.invars[i] for i in found.positions)
                key = op(eqn), opened(calls.bodies(eqn)[0].jaxpr), found, *mask_vars
                if key not in made:
                    made[key] = _new_body(jaxpr, eqn, found)
                others = [x for i, x in enumerate(operands) if i not in found.positions]
                results = _call(eqn, made[key], [*map(known.__getitem__, found.sources), *others])
            else:
                results = _with_new_bodies(eqn, operands)
            known.update(zip(eqn.outvars, results, strict=True))
            return results

        return evaluate(jaxpr, args, apply)

    return calls.retrace(run, jaxpr)


def _plain_bodies(eqn: Eqn) -> list[Jaxpr]:
    if is_hijax_call(eqn) or op(eqn) in CUSTOM_RULES or not matmuls.contains_matmul(eqn):
        return []
    return [body.jaxpr for body in calls.bodies(eqn)]


def _has_masks(jaxpr: Jaxpr) -> bool:
    inside = (body for eqn in opened(jaxpr).eqns for body in _plain_bodies(eqn))
    return bool(_masks_by_call(jaxpr)) or any(map(_has_masks, inside))


def _masks_by_call(jaxpr: Jaxpr) -> dict[int, _Masks]:
    """By the `id` of the call's equation."""
    graph = graph_of(jaxpr)
    if _Masks not in graph.analyses:
        found = ((eqn, _masks_of(eqn, jaxpr)) for eqn in graph.eqns if _can_be_rebuilt(eqn))
        graph.analyses[_Masks] = {id(eqn): masks for eqn, masks in found if masks.positions}
    return graph.analyses[_Masks]


def _can_be_rebuilt(eqn: Eqn) -> bool:
    """Whether `_call` can make a call with all the same settings."""
    if op(eqn) not in (Op.JIT, Op.CHECKPOINT, Op.SCAN) or not _plain_bodies(eqn):
        return False
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    is_placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    is_selective = isinstance(eqn.params.get("prevent_cse"), tuple)
    return not (is_placed or is_selective or eqn.params.get("differentiated"))


def _masks_of(call: Eqn, jaxpr: Jaxpr) -> _Masks:
    (inner,) = _plain_bodies(call)
    uses = uses_in(inner, [Use.OUTPUT] * len(opened(inner).outvars))
    count = versions.scan_layout(call)[0] if op(call) == Op.SCAN else len(call.invars)
    inputs = graph_of(inner).values(opened(inner).invars[:count])
    positions, eqns, sources = [], set[int](), dict[core.Var, None]()
    for position, (atom, value) in enumerate(zip(call.invars, inputs, strict=False)):
        if Use.EXPONENTIAL | Use.MATMUL in uses.get(value, Use.NONE) and variables([atom]):
            own, read = _making_of(atom, jaxpr)
            sizes = [x.size for x in graph_of(jaxpr).values(read) if x.shape]
            if own and min(sizes, default=0) * _LEAST_GROWTH <= value.size:
                positions.append(position)
                eqns.update(own)
                sources.update(dict.fromkeys(read))
    # What is small beside one mask may be a step in the making of another.
    made = {v for index in eqns for v in opened(jaxpr).eqns[index].outvars}
    return _Masks(tuple(positions), tuple(sorted(eqns)), tuple(v for v in sources if v not in made))


def _making_of(mask: core.Var, jaxpr: Jaxpr) -> tuple[set[int], list[core.Var]]:
    """The indices of the cheap equations that make the large steps to a mask, and their inputs."""
    graph, eqns, read, pending = graph_of(jaxpr), set[int](), [], [mask]
    size = graph.values([mask])[0].size
    while pending:
        (value,) = graph.values([var := pending.pop()])
        index = value.maker.index if value.maker else None
        is_own = index is not None and var in graph.eqns[index].outvars
        if index is None or not is_own or value.size * _LEAST_GROWTH <= size:
            read.append(var)
        elif any(node.op not in _CHEAP for node in graph.nodes_at(index)):
            read.append(var)
        elif index not in eqns:
            eqns.add(index)
            pending += variables(graph.eqns[index].invars)
    return eqns, read


def _new_body(jaxpr: Jaxpr, call: Eqn, masks: _Masks) -> Function:
    """The call's body as a function of the masks' sources, and then of its other inputs."""
    inner, outer = calls.bodies(call)[0].jaxpr, opened(jaxpr)

    def body(*args: Array) -> list[Array]:
        known, rest = dict(zip(masks.sources, args, strict=False)), iter(args[len(masks.sources) :])
        for eqn in (outer.eqns[index] for index in masks.eqns):
            operands = [v.val if isinstance(v, core.Literal) else known[v] for v in eqn.invars]
            known.update(zip(eqn.outvars, calls.bind(eqn, operands), strict=True))
        inputs = [
            known[v] if i in masks.positions else next(rest) for i, v in enumerate(call.invars)
        ]
        return evaluate(inner, inputs)

    def with_nested_calls(*args: Array) -> list[Array]:
        return evaluate(with_masks_made_inside(jax.make_jaxpr(body)(*args)), args)

    with_nested_calls.__name__ = calls.function_name(call) or "body"
    return with_nested_calls


def _call(eqn: Eqn, body: Function, args: Sequence[Array]) -> list[Array]:
    """A call like the equation's. Only its constants, which come first, differ in number."""
    params = eqn.params
    if op(eqn) == Op.JIT:
        return jax.jit(body)(*args)
    if op(eqn) == Op.CHECKPOINT:
        return jax.checkpoint(body, policy=params["policy"], prevent_cse=params["prevent_cse"])(
            *args
        )
    consts, count = versions.scan_layout(eqn)
    start = consts + len(args) - len(eqn.invars)
    with_consts = functools.partial(body, *args[:start])

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = with_consts(*carry, *xs)
        return results[:count], results[count:]

    carry, xs = list(args[start : start + count]), list(args[start + count :])
    carry, ys = lax.scan(step, carry, xs, params["length"], params["reverse"], params["unroll"])
    return [*carry, *ys]


def _with_new_bodies(eqn: Eqn, operands: Sequence[Array]) -> list[Array]:
    """Binds an equation that is given no mask, and may make and pass one on inside."""
    if not any(map(_has_masks, bodies := _plain_bodies(eqn))):
        return calls.bind(eqn, operands)
    if op(eqn) == Op.SHARD_MAP:
        return calls.bind_shard_map(eqn, operands, lambda: with_masks_made_inside(bodies[0]))
    new = list(map(with_masks_made_inside, bodies))
    return calls.bind(eqn, operands, calls.with_bodies(eqn, new))
