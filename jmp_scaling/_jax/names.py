"""The names of JAX's primitives.

We match primitives by name because JAX does not export all of them. `tests/jaxpr/test_names.py`
fails when a new JAX renames one.
"""

import enum

from jmp_scaling._jax import versions
from jmp_scaling._jax.types import Eqn


class Op(enum.StrEnum):
    """The primitives that the package handles specially."""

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
    EQUAL = "eq"
    NOT_EQUAL = "ne"
    CONVERT = "convert_element_type"
    STOP_GRADIENT = "stop_gradient"
    REDUCE_SUM = "reduce_sum"
    REDUCE_MAX = "reduce_max"
    MAX_POOL = "reduce_window_max"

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

_HIJAX_OPS = {
    "RematTraced": Op.CHECKPOINT,
    "CustomVJPTraced": Op.CUSTOM_VJP,
    "CustomJVPTraced": Op.CUSTOM_JVP,
    "CheckpointName": Op.CHECKPOINT_NAME,
}

# JAX functions with a `custom_jvp` rule that is pure, has no matmul and is the true derivative.
SOFTMAX_FUNCTION, LOGSUMEXP_FUNCTION = "_softmax", "_logsumexp_impl"
RELU_FUNCTION = "relu"
ACTIVATION_FUNCTIONS = frozenset({RELU_FUNCTION, "relu6", "logaddexp"})
PLAIN_RULE_FUNCTIONS = ACTIVATION_FUNCTIONS | {SOFTMAX_FUNCTION, LOGSUMEXP_FUNCTION}

# Scopes that JAX adds itself.
RECOMPUTED_SCOPE = "rematted_computation"
JAX_SCOPES = frozenset({"checkpoint", RECOMPUTED_SCOPE})


def op(eqn: Eqn) -> str:
    """Returns the primitive's name. A hijax call gets the name of the primitive it replaces."""
    if not versions.is_hijax_call(eqn):
        return eqn.primitive.name
    return _HIJAX_OPS.get(versions.hijax_class_name(eqn), versions.HIJAX_CALL)
