"""Markers that the package puts into jaxprs in order to find them again: scopes and primitives."""

from collections.abc import Hashable

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jmp_scaling._base.identity import identity_primitive
from jmp_scaling._jax.types import Eqn
from jmp_scaling._jax.wrapper import wrapper_primitive

# Named scopes. Unlike global state, they survive JAX's tracing caches and its transformations.
AUTOCAST_SCOPE = "autocast[]"  # Around an autocast's output, which an outer one must leave alone.
POLICY_SCOPE = "precision["  # Followed by the policy of a `precision_scope`, and "]".
MATMUL_SCOPE = "matmul["  # Followed by a matmul's number and "]", in `diagnose`.
QUANTIZED_SCOPE = "fp8_matmul"  # Tells `fp8_kernels` which matmuls were meant to be narrow.

# Labels for `mark`.
SAVED = "saved"  # Our checkpoint policy always saves marked values for the backward pass.
UNROUNDED = "unrounded"  # `saved_activations` must not round it.
ON_DEMAND = "on demand"  # The backward pass must not read this saved value early.

RECOMPUTED_CAST = "recomputed_cast"
_cast_p = wrapper_primitive(RECOMPUTED_CAST)


def keep_nothing(*_: object, **__: object) -> bool:
    """The policy of a checkpoint of ours, inside which `autocast` still chooses what to save."""
    return False


def recomputed_cast(x: Array, dtype: np.dtype) -> Array:
    """Casts `x`. Our checkpoints save other narrowing casts, but repeat this one when needed."""
    cast = jax.make_jaxpr(lambda x: [lax.convert_element_type(x, dtype)])(x)
    return _cast_p.bind(x, call=cast)[0]


_retyped_p = identity_primitive("retyped")
_retyped_p.def_abstract_eval(lambda x, like: like)


def typed_like(x: Array, like: Array) -> Array:
    """Returns integers with the type of `like`, even if they vary along more `shard_map` axes."""
    return _retyped_p.bind(x, like)


_mark_p = identity_primitive("mark")


def mark(x: Array, label: Hashable, *others: Array) -> Array:
    """Returns `x`, through an equation that carries a label, and that also reads `others`."""
    return _mark_p.bind(x, *others, label=label)


def label_of(eqn: Eqn) -> Hashable:
    return eqn.params["label"] if eqn.primitive is _mark_p else None


_probe_p = identity_primitive("probe")


def probe(x: Array, number: int, tensor: str) -> Array:
    """Returns `x`, marked as a tensor of a matmul. Its gradient is marked as `tensor + "_grad"`."""
    return _probe_p.bind(x, number=number, tensor=tensor)


def probed(eqn: Eqn) -> tuple[int, str] | None:
    """Returns the matmul's number and the tensor's name, if an equation is a probe."""
    return (eqn.params["number"], eqn.params["tensor"]) if eqn.primitive is _probe_p else None


def _with_suffix(x: Array, number: int, tensor: str, suffix: str) -> Array:
    return x if isinstance(x, ad.Zero) else probe(x, number, tensor.split("_")[0] + suffix)


ad.defjvp(_probe_p, lambda t, x, number, tensor: _with_suffix(t, number, tensor, "_tangent"))
ad.primitive_transposes[_probe_p] = lambda ct, x, number, tensor: [
    _with_suffix(ct, number, tensor, "_grad")
]
