"""Stores the activations that the backward pass keeps in int8, if the option asks for it.

    autocast(fn, policy, saved_activations="int8")

This is a second pass, over the function that `autocast` has rewritten. Each run of equations gets a
derivative rule that keeps what `in_int8` chooses. Loops and branches get such rules inside
their bodies, so that a scan stacks int8 values. `linearization.py` is the mechanism.

Conditions: the forward pass does not change. A value is rounded only if the gradient tolerates it.

Gain: about half of the activations' memory, for a gradient error of about 1%.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jmp_scaling._base.blame import blaming
from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._jax import cache, calls, evaluate, sources, traits, versions
from jmp_scaling._jax.evaluate import Segment, variables
from jmp_scaling._jax.markers import RECOMPUTED_CAST
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Jaxpr
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.memory.linearization import Form, Kept, Linearization, keeping
from jmp_scaling._rewrites.memory.min_cut import cheapest_cut
from jmp_scaling._rewrites.memory.rematerialization import CHEAP
from jmp_scaling._rewrites.memory.storage import Bits, Int8Blocks
from jmp_scaling._rewrites.memory.tolerance import (
    Need,
    Origin,
    Origins,
    find_needs,
    is_in_inner_autocast,
)
from jmp_scaling._roles.provenance import Input, Provenance

# Below this many elements, a value is not worth the kernels that pack it.
_FEWEST_TO_PACK = 1024

_ENTERED = (Op.SCAN, Op.COND, Op.SHARD_MAP, Op.JIT)


class Operand(NamedTuple):
    """An argument of some equations. It `is_resident` if it stays in memory in any case."""

    origin: Origin
    is_resident: bool


@blaming("int8_activations")
def run(fn: FlatFunction, inputs: Sequence[Input], recompute: bool, *args: Array) -> list[Array]:
    """Returns `fn(*args)`, with its activations saved in int8. `inputs` describes `args`."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    origins = [Origin()] * len(jaxpr.consts) + [Origin(Provenance.of_input(x)) for x in inputs]
    return _run(jaxpr, tuple(Operand(x, True) for x in origins), recompute, *args)


def _run(jaxpr: Jaxpr, inputs: Sequence[Operand], recompute: bool, *args: Array) -> list[Array]:
    body, frame = versions.opened(jaxpr), Frame(jaxpr)
    origins = Origins(frame, [x.origin for x in inputs])
    pairs = zip([*body.constvars, *body.invars][::-1], inputs[::-1], strict=False)
    resident = {*body.constvars, *(v for v, x in pairs if x.is_resident)}

    def described(atoms: Sequence[Atom]) -> list[Operand]:
        found = zip(atoms, origins.of(frame, frame.graph.values(atoms)), strict=True)
        return [Operand(x, resident.issuperset(variables([v]))) for v, x in found]

    def apply(step: Eqn | Segment[Eqn], operands: list[Array]) -> Sequence[Array]:
        if isinstance(step, Segment):
            return _with_rule(step, operands, described(step.invars), recompute)
        with sources.context_of(step):
            if op(step) not in _ENTERED or is_in_inner_autocast(step):
                return calls.bind(step, operands)
            return _enter(
                step, operands, described(step.invars), described(step.outvars), recompute
            )

    steps = list(evaluate.with_segments(body.eqns, body.outvars, _joins_run))
    return evaluate.run(steps, evaluate.inputs_of(jaxpr, args), body.outvars, apply)


def _with_rule(
    segment: Segment[Eqn],
    args: Sequence[Array],
    operands: list[Operand],
    recompute: bool,
) -> Sequence[Array]:
    def saved_int8(*xs: Array) -> list[Array]:  # Profiles show this name.
        known = dict(zip(segment.invars, xs, strict=True))
        return evaluate.run_equations(segment.operations, known, segment.outvars)

    return keeping(saved_int8, args, functools.partial(in_int8, operands, recompute))


def _joins_run(eqn: Eqn) -> bool:
    """Effects must happen once, and a `custom_vjp` rule says itself what it keeps."""
    if eqn.effects or traits.has_partial_sums(eqn):
        return False
    if op(eqn) == Op.JIT and not calls.has_own_shardings(eqn):
        return all(map(_joins_run, versions.opened(calls.bodies(eqn)[0].jaxpr).eqns))
    return op(eqn) not in (*_ENTERED, Op.WHILE, Op.CUSTOM_VJP, Op.CUSTOM_VJP_TANGENT)


def _enter(
    eqn: Eqn,
    args: Sequence[Array],
    operands: list[Operand],
    results: list[Operand],
    recompute: bool,
) -> Sequence[Array]:
    """Applies a call, a scan or a branch, with this pass applied to its bodies."""
    if op(eqn) == Op.SCAN:  # It keeps its constants and stacks whole, and a copy of each carry.
        start, count = versions.scan_layout(eqn)
        operands = [x._replace(is_resident=True) for x in operands]
        for i, result in enumerate(results[:count], start):
            operands[i] = Operand(operands[i].origin.join(result.origin), False)

    def rewritten(_: int, body: calls.Body) -> Jaxpr:
        inputs = tuple(operands[i] for i in body.positions)
        new = functools.partial(_run, body.jaxpr, inputs, recompute)
        return cache.rewritten(
            body.jaxpr, (run, inputs, recompute), lambda: calls.retrace(new, body.jaxpr)
        )

    return calls.bind_with_bodies(eqn, args, rewritten)


def in_int8(operands: Sequence[Operand], recompute: bool, whole: Linearization) -> dict[Atom, Kept]:
    """Chooses the fewest bytes from which cheap operations can recompute what the gradient reads.

    A value counts as int8 if the gradient tolerates that. In a transformer this keeps the input of
    each norm and of each activation function in int8, and the attention's operands as they are.
    `_rewrites/memory/tolerance.py` says which values may be rounded.
    """
    body, frame = opened(whole.jaxpr), Frame(whole.jaxpr)
    tangents = [Origin()] * (len(body.invars) - len(operands))
    origins = Origins(frame, [*(x.origin for x in operands), *tangents])
    given = zip(body.invars, operands, strict=False)
    resident = {*body.constvars, *(v for v, x in given if x.is_resident)}

    def origin(v: Atom) -> Origin:
        return origins.of(frame, frame.graph.values([v]))[0]

    candidates, made_from = dict.fromkeys(whole.residuals), dict[Atom, list[Atom]]()
    for eqn in reversed(body.eqns):
        results = [v for v in eqn.outvars if v in candidates]
        if results and _may_recompute(eqn, all(origin(v).is_weight for v in results), recompute):
            made_from |= dict.fromkeys(results, variables(eqn.invars))
            candidates |= dict.fromkeys(variables(eqn.invars))
    needs = find_needs(whole, frame, origins, made_from)
    forms = {
        v: None if v in resident else _compact_form(v.aval, origin(v), need)
        for v, need in zip(candidates, needs.of(frame, frame.graph.values(candidates)), strict=True)
    }

    def size(v: Atom) -> float:
        each = form.bytes_per_value if (form := forms[v]) else v.aval.dtype.itemsize
        return 0 if v in resident else each * traits.rough_size(v.aval.shape)

    def how_to_keep(v: Atom) -> Kept:
        if not jnp.issubdtype(v.aval.dtype, jnp.generic):  # A random key.
            return Kept(None, behind_barrier=False, on_demand=False)
        # If both passes share the narrow copy of a sharded weight, it is gathered only once.
        is_shared = origin(v).is_weight and v.aval.dtype.itemsize < 4 and v not in body.invars
        is_large = traits.rough_size(v.aval.shape) >= _FEWEST_TO_PACK and not origin(v).is_weight
        return Kept(forms[v], behind_barrier=not is_shared, on_demand=is_large)

    kept = cheapest_cut({v: size(v) for v in candidates}, made_from, whole.residuals)
    return {v: how_to_keep(v) for v in kept}


def _may_recompute(eqn: Eqn, of_weights: bool, recompute: bool) -> bool:
    """Whether `in_int8` may recompute an equation. Of weights it keeps what `SavePolicy` does."""
    if op(eqn) == Op.CUSTOM_JVP:
        return calls.plain_rule_name(eqn) is not None
    if op(eqn) == "reduce_precision":  # JAX puts one on each value that a checkpoint saves.
        return not of_weights
    if op(eqn) in traits.COMPARISONS and not of_weights:  # Rounding would flip a ReLU's mask.
        return False
    if op(eqn) == Op.CONVERT:  # FP8 operands are kept, and so are the weights' 16-bit copies.
        return eqn.outvars[0].aval.dtype.itemsize > (2 if of_weights and not recompute else 1)
    return op(eqn) in CHEAP or op(eqn) == RECOMPUTED_CAST


def _compact_form(aval: ShapedArray, origin: Origin, need: Need) -> Form | None:
    if traits.rough_size(aval.shape) < _FEWEST_TO_PACK:
        return None
    if aval.dtype == bool:
        return Bits.fitting(aval)
    if aval.dtype not in (FLOAT32, BFLOAT16, FLOAT16) or aval.weak_type:
        return None
    if origin.is_weight or not origin.has_even_range or need & ~Need.OWN_CHANNELS:
        return None
    axis = aval.ndim - (2 if need else 1)
    return Int8Blocks.fitting(aval, axis) if axis >= 0 else None
