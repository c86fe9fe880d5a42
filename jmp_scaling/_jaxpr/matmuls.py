"""Reading and binding the three matmul primitives alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jmp_scaling._jaxpr import calls
from jmp_scaling._jaxpr.names import HIGH_LEVEL_CALL, MATMULS, Eqn, Op, op, opened

_DEFAULT_PRECISIONS = (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT)


class Sizes(NamedTuple):
    """A matmul as a batched matrix product. A size may be a symbolic dimension."""

    batch: Any
    rows: Any
    contracted: Any
    columns: Any


def dimension_numbers(eqn: Eqn) -> Any:
    """Those of a dot or a ragged dot, as `lax.dot_general` takes them."""
    if op(eqn) == Op.RAGGED_DOT:
        return eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return eqn.params["dimension_numbers"]


def out_sharding(eqn: Eqn) -> Any:
    return eqn.params["out_sharding"]


def sizes(eqn: Eqn) -> Sizes:
    lhs, rhs = (v.aval.shape for v in eqn.invars[:2])
    if op(eqn) == Op.CONVOLUTION:
        layout, out = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
        features = layout.rhs_spec[0]
        return Sizes(
            1, _without(out, [layout.out_spec[1]]), _without(rhs, [features]), rhs[features]
        )
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimension_numbers(eqn)
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    groups = ragged.rhs_group_dimensions if ragged else ()
    return Sizes(
        math.prod(lhs[i] for i in lhs_batch),
        _without(lhs, [*lhs_sum, *lhs_batch]),
        math.prod(lhs[i] for i in lhs_sum),
        _without(rhs, [*rhs_sum, *rhs_batch, *groups]),
    )


def _without(shape: tuple[Any, ...], axes: list[int]) -> Any:
    return math.prod(size for axis, size in enumerate(shape) if axis not in axes)


def requested_precision(eqn: Eqn) -> str | None:
    """The name of the precision that a matmul asks for, if that is above the default."""
    precision = eqn.params["precision"]
    for request in precision if type(precision) is tuple else (precision,):
        if request not in _DEFAULT_PRECISIONS:
            return str(getattr(request, "name", request))
    return None


def bind_with_result(eqn: Eqn, args: Sequence[Any], dtype: Any) -> Any:
    """The matmul of other operands, with a result of `dtype`."""
    return calls.bind(eqn, args, {**eqn.params, "preferred_element_type": dtype})[0]


def bind_exactly(eqn: Eqn, args: Sequence[Any]) -> Any:
    """The matmul in true float32. By default a GPU multiplies in TF32, and a TPU in bfloat16."""
    return calls.bind(eqn, args, {**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})[0]


def contains_matmul(eqn: Eqn) -> bool:
    return op(eqn) in MATMULS or any(
        contains_matmul(inner) for jaxpr in calls.inner_jaxprs(eqn) for inner in opened(jaxpr).eqns
    )


def may_hold_matmul(eqn: Eqn) -> bool:
    """Whether an equation is or holds a matmul, or is a kernel or a call that could."""
    is_opaque = op(eqn) in ("ffi_call", "pallas_call", HIGH_LEVEL_CALL) or Op.DOT in op(eqn)
    return is_opaque or contains_matmul(eqn)
