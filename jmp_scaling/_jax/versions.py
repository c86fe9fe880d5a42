"""All that differs between the supported versions of JAX, and between their upgrade flags.

With `jax_remat3`, `jax_custom_vjp3` or `jax_custom_jvp3`, JAX traces a checkpoint or a custom
derivative rule as one primitive that holds a Python object. We call that a hijax call, after JAX's
name for the mechanism.
"""

from collections.abc import Sequence
from typing import Any, cast

import jax
from jax import Array, lax
from jax.extend import core

from jmp_scaling._jax.types import Eqn, FlatFunction, Jaxpr, OpenJaxpr

HIJAX_CALL = "call_hi_primitive"
_BEFORE_0_12 = jax.__version_info__ < (0, 12)


def opened(jaxpr: Jaxpr) -> OpenJaxpr:
    """Returns a jaxpr without its constants' values. From jax 0.12 on, one class serves as both."""
    return cast(OpenJaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def consts_of(jaxpr: Jaxpr) -> Sequence[Array]:
    """Returns the values of a jaxpr's constants. An open jaxpr has none."""
    return getattr(jaxpr, "consts", ())


def as_body(closed: core.ClosedJaxpr, like: Jaxpr) -> Jaxpr:
    """Returns a new jaxpr in the form of the body that it replaces, with that body's debug info."""
    jaxpr = closed.jaxpr.replace(debug_info=opened(like).debug_info)
    # jax 0.10 holds the body of a checkpoint open, and all other bodies closed.
    return core.ClosedJaxpr(jaxpr, closed.consts) if isinstance(like, core.ClosedJaxpr) else jaxpr


def scan_layout(eqn: Eqn) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are its carry."""
    if "num_carry" in eqn.params:  # jax 0.10. Later versions describe the operands as a tree.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def is_hijax_call(eqn: Eqn) -> bool:
    return eqn.primitive.name == HIJAX_CALL


def hijax_class_name(eqn: Eqn) -> str:
    """Returns the kind of a hijax call, such as "RematTraced"."""
    return type(eqn.params["_prim"]).__name__


def hijax_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Returns the jaxprs that a hijax call holds."""
    held = eqn.params["_prim"].params.values()
    traced: list[Jaxpr] = [x.jaxpr for x in held if isinstance(x, jax.stages.Traced)]
    return traced + [x for x in held if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def bind_hijax_checkpoint(eqn: Eqn, args: Sequence[Array], body: FlatFunction) -> Sequence[Array]:
    """Calls `body` under a checkpoint with the same settings as a hijax checkpoint."""
    call = eqn.params["_prim"]
    prevent_cse = getattr(call, "prevent_cse", True)  # jax 0.10 does not have it.
    return jax.checkpoint(body, policy=call.policy, prevent_cse=prevent_cse)(*args)


def checkpoint_policies_see_primitives() -> bool:
    """False under `jax_remat3`, where a policy is asked only about values that have a name."""
    return not jax.config.values.get("jax_remat3")


def cpu_may_lack_bfloat16_dots() -> bool:
    """Whether a dot from bfloat16 to float32 can fail at run time. See `old_cpu`."""
    return _BEFORE_0_12 and jax.default_backend() == "cpu"


def exact_fp8_precision() -> Any:
    """Returns the `precision` that makes an FP8 dot on a GPU accumulate in full float32.

    Before jax 0.12 Triton ignores `HIGHEST`. Devices without FP8 refuse the preset.
    """
    return lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if _BEFORE_0_12 else lax.Precision.HIGHEST
