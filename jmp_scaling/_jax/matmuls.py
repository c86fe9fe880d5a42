"""Reading and binding the three matmul primitives alike."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jmp_scaling._jax import calls, versions
from jmp_scaling._jax.evaluate import evaluate
from jmp_scaling._jax.names import MATMULS, Op, op
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.versions import HIJAX_CALL, opened

_KERNELS = ("ffi_call", "pallas_call", "call_exported", HIJAX_CALL)
_MATMUL_LIKE = re.compile("dot_general|dot_product_attention|scaled_dot|scaled_matmul|rnn")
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
        return ragged_numbers(eqn).dot_dimension_numbers
    return eqn.params["dimension_numbers"]


def ragged_numbers(eqn: Eqn) -> Any:
    """Those of a ragged dot, or None."""
    return eqn.params.get("ragged_dot_dimension_numbers")


def is_by_experts(eqn: Eqn) -> bool:
    """Whether a ragged dot multiplies each group of a matrix's rows by a matrix of its own."""
    numbers, ranks = ragged_numbers(eqn), [v.aval.ndim for v in eqn.invars]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    is_plain = ranks == [2, 3, 1] and len(summed) == 1 and not batch
    return is_plain and bool(numbers.rhs_group_dimensions) and eqn.params["group_offset"] is None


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
    ragged = ragged_numbers(eqn)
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


class Product(NamedTuple):
    """A matmul apart from its operands. Call it with them and with the dtype of its result."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: Eqn) -> "Product":
        return cls(eqn.primitive, tuple(eqn.params.items()))

    @classmethod
    def dot(cls, dimension_numbers: Any) -> "Product":
        params = {"dimension_numbers": dimension_numbers, "precision": None, "out_sharding": None}
        return cls(lax.dot_general_p, tuple(params.items()))

    @property
    def is_convolution(self) -> bool:
        return self.primitive.name == Op.CONVOLUTION

    def __call__(self, *args: Any, dtype: Any) -> Any:
        return self.primitive.bind(*args, **dict(self.params, preferred_element_type=dtype))

    def transpose(
        self, side: int, aval: Any, cotangent: Any, other: Any, *rest: Any, via: Callable[..., Any]
    ) -> Any:
        """The gradient of one operand, as JAX writes it but with `via(product, *operands)`.

        Args:
            side: Which operand, of the first two.
            aval: Its type.
            cotangent: That of the result.
            other: The other operand. All three have one dtype.
            *rest: A ragged dot's group sizes.
            via: Runs the backward product. Its result may have any dtype.
        """

        def backward(cotangent: Any, other: Any, *rest: Any) -> Any:
            def forward(x: Any) -> Any:
                return self(*((other, x) if side else (x, other)), *rest, dtype=aval.dtype)

            return jax.linear_transpose(forward, aval)(cotangent)

        def apply(eqn: Eqn, args: list[Any]) -> list[Any]:
            return [via(Product.of(eqn), *args)] if op(eqn) in MATMULS else calls.bind(eqn, args)

        args = (cotangent, other, *rest)
        return evaluate(jax.make_jaxpr(backward)(*args), args, apply)[0]


def bind_exactly(eqn: Eqn, args: Sequence[Any]) -> Any:
    """The matmul in true float32. By default a GPU multiplies in TF32, and a TPU in bfloat16."""
    return calls.bind(eqn, args, {**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})[0]


def contains_matmul(eqn: Eqn) -> bool:
    return op(eqn) in MATMULS or any(
        contains_matmul(inner) for jaxpr in calls.inner_jaxprs(eqn) for inner in opened(jaxpr).eqns
    )


def may_hold_matmul(eqn: Eqn) -> bool:
    """Whether an equation is or holds a matmul, or is a kernel or a call that could."""
    return op(eqn) in _KERNELS or _MATMUL_LIKE.search(op(eqn)) is not None or contains_matmul(eqn)


def call_name(eqn: Eqn) -> str:
    """What to call an equation that we cannot look into."""
    return versions.hijax_class_name(eqn) if op(eqn) == HIJAX_CALL else op(eqn)


def kernel_name(eqn: Eqn) -> str:
    """The names that such an equation goes by: ours, its author's, and its function's."""
    function = opened(eqn.params["jaxpr"]).debug_info.func_name if "jaxpr" in eqn.params else None
    names = call_name(eqn), eqn.params.get("name"), eqn.params.get("target_name"), function
    return " ".join(str(name) for name in names if name)
