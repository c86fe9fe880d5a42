"""Telling a fixed operator, such as a spectral basis or a difference matrix, from a weight.

Its product cancels: a high frequency or a derivative is far smaller than the signal that it is
taken from. Rounding the signal then costs most of the result's digits.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scaling._graph.constants import Constants
from jmp_scaling._graph.graph import Value
from jmp_scaling._graph.windows import varying_axes
from jmp_scaling._roles.provenance import Kind, Provenance

_MOST_VALUES = 2**24
_LARGEST_STENCIL = 7**3
# A trained column's sum is about as large as its norm, and this small once in a hundred times.
_CANCELS = 0.01
_LEAST_SHARE = 0.25  # In a basis of sines or of polynomials, only every second column cancels.


def is_operator(value: Value, origin: Provenance, constants: Constants) -> bool:
    """Whether a matmul's operand is a constant that cancels, closed over or built from no input."""
    if origin.kind != Kind.COPY or origin.parameters or not 1 < value.size <= _MOST_VALUES:
        return False
    if origin.ancestors:
        return any(x.cancels for x in origin.inputs)
    if not constants.is_fixed(value) or not varying_axes(value, constants.aliases):
        return False
    return cancels(constants.compute(lambda: constants.slice_of(value, {})))


def cancels(constant: object) -> bool:
    """Whether a good share of a constant's rows or columns, or of its stencils, add up to zero."""
    if isinstance(constant, jax.core.Tracer) or not getattr(constant, "is_fully_addressable", True):
        return False
    if not 1 < np.size(constant) <= _MOST_VALUES:  # type: ignore[arg-type]
        return False
    if not jnp.issubdtype(jax.typeof(constant).dtype, jnp.floating):
        return False
    array = np.asarray(constant, np.float32)
    every = set(range(array.ndim))
    stencils = [tuple(every - {axis}) for axis in every]
    stencils += [tuple(every)] if array.size <= _LARGEST_STENCIL else []
    for axes in {*stencils, *((axis,) for axis in every)}:
        sums, norms = np.abs(array.sum(axes)), np.sqrt(np.square(array).sum(axes))
        if (sums < _CANCELS * norms).sum() > _LEAST_SHARE * np.count_nonzero(norms):
            return True
    return False
