"""What the backward pass keeps.

Left alone, it would keep the float32 values between the matmuls. Instead those stretches go under
`jax.checkpoint`, which keeps the matmuls' narrow operands and results and redoes the cheap work.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._autocast import jaxprs
from jmp_scaling._autocast.evaluate import variables
from jmp_scaling._autocast.jaxprs import Eqn

# Only these are ever computed twice. `lt` is missing on purpose: it ends a Bernoulli draw, and a
# dropout mask is smaller than the random bits behind it.
_CHEAP = frozenset(
    """
    abs add add_any and broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dynamic_slice eq erf erfc exp exp2 expm1 gather ge gt integer_pow iota
    is_finite le log log1p logistic max min mul ne neg not one_minus_square or pad pow pvary
    reshape reshard rev rsqrt select_n sharding_constraint sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh tile transpose unstack
    """.split()
)


def keep_results(primitive: Any, *avals: Any, **params: Any) -> bool:
    """The checkpoint policy of `recompute=True`."""
    return not _is_cheap(primitive, avals, params) and primitive.name != "name"


def keep_operands_and_results(primitive: Any, *avals: Any, **params: Any) -> bool:
    """The default checkpoint policy."""
    narrows = primitive.name == "convert_element_type" and params["new_dtype"].itemsize < 4
    return narrows or not _is_cheap(primitive, avals, params)


def _is_cheap(primitive: Any, avals: Sequence[Any], params: dict[str, Any]) -> bool:
    if primitive.name == "reduce_sum":
        # XLA fuses a sum along rows, as in LayerNorm, into the pass that uses it. Any other sum, as
        # in BatchNorm, would take a pass of its own.
        return tuple(params["axes"]) == (avals[0].ndim - 1,)
    return primitive.name in _CHEAP


def can_checkpoint(eqn: Eqn) -> bool:
    """Whether a checkpoint of ours around an equation would change nothing but what is kept.

    Effects must happen once, and a user's checkpoints, names and derivative rules already say what
    to keep. Loops and branches get checkpoints inside their bodies instead.
    """
    name = eqn.primitive.name
    if eqn.effects or name in ("name", "custom_lin"):
        return False
    if name == "jit" or jaxprs.activation_name(eqn):
        return all(map(can_checkpoint, jaxprs.opened(jaxprs.bodies(eqn)[0].jaxpr).eqns))
    return not jaxprs.inner_jaxprs(eqn) or name.startswith(("scatter", "reduce"))


def running_sums(eqns: Sequence[Eqn], matmuls: Container[int]) -> list[int]:
    """The indices of every second sum in a residual stream, which are worth keeping.

    Otherwise the backward pass adds the stream up again from its start. That moves more bytes, and
    makes each layer's kernels unlike the last's, so that XLA compiles them all.
    """
    found, last_matmul = [], -1
    recomputed: dict[Any, int] = {}
    for index, eqn in enumerate(eqns):
        if index in matmuls:
            last_matmul = index
        elif _is_plain_sum(eqn):
            if any(recomputed.get(v, index) < last_matmul for v in variables(eqn.invars)):
                found.append(index)
            else:
                recomputed[eqn.outvars[0]] = index
    return found


def _is_plain_sum(eqn: Eqn) -> bool:
    if eqn.primitive.name != "add":
        return False
    a, b = (v.aval for v in eqn.invars)
    return a.shape == b.shape and a.dtype == jnp.float32


def kept_sum(eqn: Eqn, args: Sequence[Any]) -> list[Any]:
    """A float32 sum, marked by a rounding that changes nothing and that no policy calls cheap."""
    # `checkpoint_name` would do, but it cannot be transposed.
    return [lax.reduce_precision(jaxprs.bind(eqn, args)[0], exponent_bits=8, mantissa_bits=23)]


def is_softmax(eqn: Eqn) -> bool:
    """Whether this is `jax.nn.softmax`, in the versions of JAX that keep it in one piece."""
    if jaxprs.activation_name(eqn) != "_softmax" or eqn.params["num_consts"]:
        return False
    inside = {e.primitive.name for e in jaxprs.opened(eqn.params["call_jaxpr"]).eqns}
    # With `where`, a row may sum to 0. Under `vmap`, the result's axes may be in another order.
    return (
        "transpose" not in inside
        and not any(v.aval.dtype == bool for v in eqn.invars)
        and eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape
    )


def narrow_softmax(dtype: np.dtype) -> Callable[[Eqn, Sequence[Any]], list[Any]]:
    """A softmax for a matmul's operand, whose derivative reads the narrow copy of its result.

    The matmul keeps that copy anyway, so attention need not keep its scores as well.
    """

    def action(eqn: Eqn, args: Sequence[Any]) -> list[Any]:
        body = jaxprs.opened(eqn.params["call_jaxpr"])
        axes = next(e.params["axes"] for e in body.eqns if e.primitive.name == "reduce_sum")

        def softmax(*args: Any) -> jax.Array:
            return lax.convert_element_type(jaxprs.bind(eqn, args)[0], dtype)

        def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            narrow = softmax(*primals)
            y = narrow.astype(tangents[0].dtype)
            # Rounded probabilities do not quite add up to 1, which would give a gradient to a shift
            # of all the scores. Written as two passes like softmax's own, XLA fuses this whole.
            y = y / y.sum(axes, keepdims=True)
            mean = (y * tangents[0]).sum(axes, keepdims=True)
            return narrow, (y * (tangents[0] - mean)).astype(dtype)

        with_rule = jax.custom_jvp(softmax)
        with_rule.defjvp(derivative)
        return [with_rule(*args)]

    return action
