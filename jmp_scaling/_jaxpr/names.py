"""JAX's names for the operations that we tell apart.

Primitives are known by name, because JAX does not export some of them. `tests/jaxpr/test_names.py`
fails when a new JAX renames one.
"""

import enum
from typing import Any, TypeAlias

Eqn: TypeAlias = Any  # A core.JaxprEqn, whose annotations hide the shapes and dtypes of its values.
Jaxpr: TypeAlias = Any  # Open or closed. They are two classes in jax 0.10 and one in 0.12.


class Op(enum.StrEnum):
    """A primitive that some part of the package treats in a way of its own."""

    DOT = "dot_general"
    CONVOLUTION = "conv_general_dilated"
    RAGGED_DOT = "ragged_dot_general"

    JIT = "jit"
    SCAN = "scan"
    WHILE = "while"
    COND = "cond"
    CHECKPOINT = "remat2"
    CHECKPOINT_NAME = "name"
    SHARD_MAP = "shard_map"
    VARY = "pvary"
    CUSTOM_JVP = "custom_jvp_call"
    CUSTOM_VJP = "custom_vjp_call"
    CUSTOM_VJP_TANGENT = "custom_lin"  # What `jax.jvp` leaves of a `custom_vjp` call.

    ADD = "add"
    SUBTRACT = "sub"
    MULTIPLY = "mul"
    SELECT = "select_n"
    DIVIDE = "div"
    MAXIMUM = "max"
    MINIMUM = "min"
    EXP = "exp"
    AND = "and"
    OR = "or"
    NOT = "not"
    EQUAL = "eq"
    NOT_EQUAL = "ne"
    CONVERT = "convert_element_type"
    STOP_GRADIENT = "stop_gradient"
    REDUCE_SUM = "reduce_sum"
    REDUCE_MAX = "reduce_max"

    BROADCAST = "broadcast_in_dim"
    RESHAPE = "reshape"
    TRANSPOSE = "transpose"
    SQUEEZE = "squeeze"
    SLICE = "slice"
    PAD = "pad"
    IOTA = "iota"
    CONCATENATE = "concatenate"
    DYNAMIC_SLICE = "dynamic_slice"
    DYNAMIC_UPDATE_SLICE = "dynamic_update_slice"
    GATHER = "gather"
    SCATTER = "scatter"
    POWER = "pow"


MATMULS = frozenset({Op.DOT, Op.CONVOLUTION, Op.RAGGED_DOT})
CUSTOM_RULES = frozenset({Op.CUSTOM_JVP, Op.CUSTOM_VJP, Op.CUSTOM_VJP_TANGENT})

# With `jax_remat3`, `jax_custom_vjp3` or `jax_custom_jvp3`, one primitive holds all such calls.
HIGH_LEVEL_CALL = "call_hi_primitive"
_HIGH_LEVEL_OPS = {
    "RematTraced": Op.CHECKPOINT,
    "CustomVJPTraced": Op.CUSTOM_VJP,
    "CustomJVPTraced": Op.CUSTOM_JVP,
}

# The functions of JAX's whose own `custom_jvp` rule is pure, holds no matmul, and is the
# derivative.
SOFTMAX_FUNCTION, LOGSUMEXP_FUNCTION = "_softmax", "_logsumexp_impl"
PLAIN_RULE_FUNCTIONS = frozenset(
    {"relu", "relu6", "logaddexp", SOFTMAX_FUNCTION, LOGSUMEXP_FUNCTION}
)

# Scopes that JAX adds itself.
RECOMPUTED_SCOPE = "rematted_computation"
JAX_SCOPES = frozenset({"checkpoint", RECOMPUTED_SCOPE})


def op(eqn: Eqn) -> str:
    """The primitive's name, or that of the call which an experimental flag has replaced."""
    if not is_high_level(eqn):
        return eqn.primitive.name
    return _HIGH_LEVEL_OPS.get(type(eqn.params["_prim"]).__name__, HIGH_LEVEL_CALL)


def is_high_level(eqn: Eqn) -> bool:
    return eqn.primitive.name == HIGH_LEVEL_CALL


def opened(jaxpr: Jaxpr) -> Any:
    """A jaxpr without its constants' values."""
    return getattr(jaxpr, "jaxpr", jaxpr)
