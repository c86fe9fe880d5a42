"""The marks that the package leaves in jaxprs, to find them again."""

from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmp_scaling._jax.types import Eqn

# Named scopes. Unlike global state, they survive JAX's tracing caches and its transformations.
AUTOCAST_SCOPE = "autocast[]"  # What an autocast has produced, which an outer one must not redo.
POLICY_SCOPE = "precision["  # Then a policy and "]".
MATMUL_SCOPE = "matmul["  # Then the matmul's number and "]", in a diagnosis.
QUANTIZED_SCOPE = "fp8_matmul"  # Tells `fp8_kernels` which matmuls were meant to be narrow.

# Labels for `mark`.
ROUNDED_BY_WRAPPER = "rounded by a wrapper"  # A 16-bit parameter, in an optimizer's `init`.
SAVED = "kept"  # For the backward pass. No mark is cheap, so each of our checkpoints keeps it.


def _identity(name: str) -> core.Primitive:
    """A primitive that returns its first operand."""
    primitive = core.Primitive(name)
    primitive.def_impl(lambda x, *others, **_: x)
    primitive.def_abstract_eval(lambda x, *others, **_: x)
    mlir.register_lowering(primitive, lambda _, x, *others, **params: [x])
    batching.defvectorized(primitive)
    return primitive


_mark_p = _identity("mark")
ad.defjvp(_mark_p, lambda tangent, x, label: tangent)
ad.primitive_transposes[_mark_p] = lambda cotangent, x, label: [cotangent]


def mark(x: Any, label: str) -> Any:
    """`x`, by way of an equation with a label."""
    return _mark_p.bind(x, label=label)


def label_of(eqn: Eqn) -> str | None:
    return eqn.params["label"] if eqn.primitive is _mark_p else None


_probe_p = _identity("probe")


def probe(x: Any, number: int, role: str) -> Any:
    """`x`, marked as a tensor of a matmul. Its gradient is marked too, as `role + "_grad"`."""
    return _probe_p.bind(x, number=number, role=role)


def probed(eqn: Eqn) -> tuple[int, str] | None:
    """The number and the role that an equation marks, if it is a probe."""
    return (eqn.params["number"], eqn.params["role"]) if eqn.primitive is _probe_p else None


def _with_suffix(x: Any, number: int, role: str, suffix: str) -> Any:
    return x if isinstance(x, ad.Zero) else probe(x, number, role.split("_")[0] + suffix)


ad.defjvp(_probe_p, lambda t, x, number, role: _with_suffix(t, number, role, "_tangent"))
ad.primitive_transposes[_probe_p] = lambda ct, x, number, role: [
    _with_suffix(ct, number, role, "_grad")
]


_tap_p = _identity("tap")


def tap(cotangent: Any, *operands: Any, number: int) -> Any:
    """`cotangent`, by way of an equation that also has its matmul's operands at hand."""
    return _tap_p.bind(cotangent, *operands, number=number)


def tapped(eqn: Eqn) -> int | None:
    return eqn.params["number"] if eqn.primitive is _tap_p else None
