"""Choosing which values the backward pass keeps, and in what form, for "int8_activations"."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray

from jmp_scaling._formats.format import BFLOAT16, FLOAT16, FLOAT32
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._jax import calls, traits
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.markers import RECOMPUTED_CAST
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Atom, Eqn
from jmp_scaling._jax.versions import opened
from jmp_scaling._rewrites.memory.linearization import Form, Kept, Linearization
from jmp_scaling._rewrites.memory.min_cut import cheapest_cut
from jmp_scaling._rewrites.memory.rematerialization import CHEAP
from jmp_scaling._rewrites.memory.storage import Bits, Int8Blocks
from jmp_scaling._rewrites.memory.tolerance import Need, Origin, Origins, find_needs

# Below this many elements, a value is not worth the kernels that pack it.
_FEWEST_TO_PACK = 1024


class Operand(NamedTuple):
    """An argument of some equations. It `is_resident` if it stays in memory in any case."""

    origin: Origin
    is_resident: bool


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
