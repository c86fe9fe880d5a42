"""Finding the matmuls on either side of an attention: its queries, keys, values and output."""

import re
from collections.abc import Sequence
from typing import Any

from jmp_scaling._graph.uses import Use
from jmp_scaling._jax import calls, matmuls
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.names import Op, op
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.versions import opened
from jmp_scaling._roles.analysis import Analysis, CallSite, Opaque
from jmp_scaling._roles.matmul import Matmul

_ATTENTION_KERNEL = re.compile("attention|attn|mha|mqa", re.IGNORECASE)
# A value's sources are the numbers of the matmuls that reach it with no other in between. These two
# stand for those of an attention.
_SCORES, _AVERAGE = -1, -2
Sources = frozenset[int]


def attention_projections(found: Analysis) -> frozenset[int]:
    """The numbers of the matmuls that feed an attention, or that it feeds."""
    projections: set[int] = set()
    _follow(found, [Sources()] * len(opened(found.jaxpr).invars), projections)
    return frozenset(projections - {_SCORES, _AVERAGE})


def _follow(found: Analysis, given: Sequence[Sources], projections: set[int]) -> list[Sources]:
    """The sources of a body's outputs. It adds to `projections` on the way."""
    body = opened(found.jaxpr)
    known = dict(zip(body.invars, given, strict=True))

    def sources_of(atoms: Sequence[Any]) -> Sources:
        return Sources().union(*(known.get(v, ()) for v in variables(atoms)))

    for index, eqn in enumerate(body.eqns):
        item, sources = found.found.get(index), sources_of(eqn.invars)
        if isinstance(item, CallSite) and item.bodies:
            each = [
                _follow(inner, [sources_of([eqn.invars[i]]) for i in call.positions], projections)
                for inner, call in zip(item.bodies, calls.bodies(eqn), strict=True)
            ]
            results = each[1:] if op(eqn) == Op.WHILE else each  # The first is the loop's test.
            for v, *branches in zip(eqn.outvars, *results, strict=True):
                known[v] = Sources().union(*branches)
            continue
        if isinstance(item, Matmul):
            sources = _past_matmul(item, sources, projections)
        elif isinstance(item, Opaque):
            sources = _past_kernel(eqn, sources, projections)
        known.update(dict.fromkeys(eqn.outvars, sources))
    return [sources_of([v]) for v in body.outvars]


def _past_matmul(site: Matmul, sources: Sources, projections: set[int]) -> Sources:
    # A batched product may have an input for an operand, as with a cache of keys.
    if not site.has_weight or site.sizes.batch != 1:
        if _SCORES in sources or Use.EXPONENTIAL | Use.MATMUL in site.uses:
            projections |= sources
            return Sources({_AVERAGE if _SCORES in sources else _SCORES})
    if _AVERAGE in sources:
        projections.add(site.number)
    return Sources({site.number})


def _past_kernel(eqn: Eqn, sources: Sources, projections: set[int]) -> Sources:
    if not _ATTENTION_KERNEL.search(matmuls.kernel_name(eqn)):
        return sources - {_AVERAGE}  # It may be a rotary embedding, or the output's projection.
    projections |= sources
    return Sources({_AVERAGE})
