"""One interface to the three matmul primitives: the dot, the ragged dot and the convolution."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import core

from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.names import MATMULS, Op, op
from jmp_scaling._jax.types import Eqn, Shape
from jmp_scaling._jax.versions import HIJAX_CALL, opened

_KERNELS = ("ffi_call", "pallas_call", "call_exported", HIJAX_CALL)
_MATMUL_LIKE = re.compile("dot_general|dot_product_attention|scaled_dot|scaled_matmul|rnn")
_DEFAULT_PRECISIONS = (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT)


class Sizes(NamedTuple):
    """A matmul as a batched matrix product. A size may be a symbolic dimension."""

    batch: int
    rows: int
    contracted: int
    columns: int

    def of_operand(self, index: int) -> tuple[int, int]:
        """Returns the contracted size and the free size of the left (0) or right (1) operand."""
        return self.contracted, self.columns if index else self.rows


def is_matmul(eqn: Eqn) -> bool:
    return op(eqn) in MATMULS


def has_batch_axes(dot: Eqn) -> bool:
    return op(dot) != Op.CONVOLUTION and bool(dimension_numbers(dot)[1][0])


def dimension_numbers(eqn: Eqn) -> lax.DotDimensionNumbers:
    """Returns the axes of a dot or a ragged dot, as `lax.dot_general` takes them."""
    if ragged := ragged_numbers(eqn):
        return ragged.dot_dimension_numbers
    return eqn.params["dimension_numbers"]


def ragged_numbers(eqn: Eqn) -> lax.RaggedDotDimensionNumbers | None:
    """Returns the axes of a ragged dot, or None for any other matmul."""
    return eqn.params.get("ragged_dot_dimension_numbers")


def is_by_experts(eqn: Eqn) -> bool:
    """Whether a ragged dot multiplies each group of a matrix's rows by a matrix of its own."""
    numbers, ranks = eqn.params["ragged_dot_dimension_numbers"], [v.aval.ndim for v in eqn.invars]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    is_plain = ranks == [2, 3, 1] and len(summed) == 1 and not batch
    return is_plain and bool(numbers.rhs_group_dimensions) and eqn.params["group_offset"] is None


def out_sharding(eqn: Eqn) -> jax.NamedSharding | None:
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
    ragged = ragged_numbers(eqn)
    groups = ragged.rhs_group_dimensions if ragged else ()
    return Sizes(
        math.prod(lhs[i] for i in lhs_batch),
        _without(lhs, [*lhs_sum, *lhs_batch]),
        math.prod(lhs[i] for i in lhs_sum),
        _without(rhs, [*rhs_sum, *rhs_batch, *groups]),
    )


def _without(shape: Shape, axes: list[int]) -> int:
    return math.prod(size for axis, size in enumerate(shape) if axis not in axes)


def requested_precision(eqn: Eqn) -> str | None:
    """Returns the name of the precision that a matmul asks for, if that is above the default."""
    precision = eqn.params["precision"]
    for request in precision if type(precision) is tuple else (precision,):
        if request not in _DEFAULT_PRECISIONS:
            return str(getattr(request, "name", request))
    return None


class Product(NamedTuple):
    """A matmul primitive with its parameters. Call it with operands and the result's dtype."""

    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: Eqn) -> "Product":
        return cls(eqn.primitive, tuple(eqn.params.items()))

    @classmethod
    def dot(cls, numbers: lax.DotDimensionNumbers) -> "Product":
        params = {"dimension_numbers": numbers, "precision": None, "out_sharding": None}
        return cls(lax.dot_general_p, tuple(params.items()))

    @property
    def is_convolution(self) -> bool:
        return self.primitive.name == Op.CONVOLUTION

    def __call__(self, *args: Array, dtype: np.dtype) -> Array:
        return self.primitive.bind(*args, **dict(self.params, preferred_element_type=dtype))

    def transpose(
        self,
        index: int,
        aval: ShapedArray,
        cotangent: Array,
        other: Array,
        *rest: Array,
        via: Callable[..., Array],
    ) -> Array:
        """Returns one operand's gradient as JAX would, but with `via(product, *operands)`.

        Args:
            index: Which operand, 0 or 1.
            aval: Its type.
            cotangent: The gradient of the result.
            other: The other operand. All three have one dtype.
            *rest: A ragged dot's group sizes.
            via: Runs the backward product. Its result may have any dtype.
        """
        # `by_target` traces a shard without its mesh.
        if jax.typeof(cotangent).sharding.mesh.empty:
            aval = ShapedArray(aval.shape, aval.dtype)

        def backward(cotangent: Array, other: Array, *rest: Array) -> Sequence[Array]:
            def forward(x: Array) -> Array:
                return self(*((other, x) if index else (x, other)), *rest, dtype=aval.dtype)

            return jax.linear_transpose(forward, aval)(cotangent)

        def apply(eqn: Eqn, args: list[Array]) -> list[Array]:
            return [via(Product.of(eqn), *args)] if is_matmul(eqn) else calls.bind(eqn, args)

        args = (cotangent, other, *rest)
        return evaluate(jax.make_jaxpr(backward)(*args), args, apply)[0]


def bind_exactly(eqn: Eqn, args: Sequence[Array]) -> Array:
    """Applies a matmul in true float32. By default a GPU uses TF32, and a TPU bfloat16."""
    return calls.bind(eqn, args, {**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})[0]


def contains_matmul(eqn: Eqn) -> bool:
    return calls.contains(eqn, is_matmul)


def is_matmul_like(eqn: Eqn) -> bool:
    """Whether an equation is a matmul, or an opaque kernel that could compute one."""
    return is_matmul(eqn) or op(eqn) in _KERNELS or _MATMUL_LIKE.search(op(eqn)) is not None


def may_hold_matmul(eqn: Eqn) -> bool:
    """Whether an equation contains a matmul, or is an opaque kernel that could compute one."""
    return is_matmul_like(eqn) or contains_matmul(eqn)


def call_name(eqn: Eqn) -> str:
    """Returns a name for an opaque call, for reports."""
    return versions.hijax_class_name(eqn) if op(eqn) == HIJAX_CALL else op(eqn)


def kernel_name(eqn: Eqn) -> str:
    """Returns all the names of an opaque call: its primitive's, its author's and its function's."""
    function = opened(eqn.params["jaxpr"]).debug_info.func_name if "jaxpr" in eqn.params else None
    names = call_name(eqn), eqn.params.get("name"), eqn.params.get("target_name"), function
    return " ".join(str(name) for name in names if name)
