"""All that the package knows about the insides of jaxprs, with every difference between versions.

Primitives are told apart by name, because JAX does not export some of them.
"""

import contextlib
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core, linear_util, source_info_util

Eqn: TypeAlias = Any  # A core.JaxprEqn, whose annotations hide the shapes and dtypes of its values.
Jaxpr: TypeAlias = Any  # Open or closed. They are two classes in jax 0.10 and one in 0.12.

MATMULS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_lin"})
OWN_SCOPES = frozenset({"checkpoint", "rematted_computation"})  # JAX adds these itself.
_BODY_PARAMS = {
    "jit": "jaxpr",
    "scan": "jaxpr",
    "remat2": "jaxpr",
    "shard_map": "jaxpr",
    "remat_opt": "fwd_jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# With `jax_remat3`, `jax_custom_vjp3` or `jax_custom_jvp3`, one primitive holds all such calls.
_HIGH_LEVEL_CALL = "call_hi_primitive"
_HIGH_LEVEL_KINDS = {
    "RematTraced": "remat2",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomJVPTraced": "custom_jvp_call",
}
_ACTIVATIONS = frozenset({"relu", "relu6", "logaddexp", "_softmax", "_logsumexp_impl"})
_JAX = os.path.dirname(jax.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))


class Body(NamedTuple):
    """A jaxpr inside an equation, with the equation's operands that it takes."""

    jaxpr: Jaxpr
    operands: Sequence[Any]


def kind(eqn: Eqn) -> str:
    """The primitive's name, or that of the call which an experimental flag has replaced."""
    if eqn.primitive.name != _HIGH_LEVEL_CALL:
        return eqn.primitive.name
    return _HIGH_LEVEL_KINDS.get(type(eqn.params["_prim"]).__name__, _HIGH_LEVEL_CALL)


def is_high_level(eqn: Eqn) -> bool:
    return eqn.primitive.name == _HIGH_LEVEL_CALL


def opened(jaxpr: Jaxpr) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(eqn: Eqn) -> list[Body]:
    """The jaxprs of a call or a control-flow equation. Empty for every other primitive."""
    name, params, operands = eqn.primitive.name, eqn.params, list(eqn.invars)
    if is_high_level(eqn):
        inside = inner_jaxprs(eqn) if kind(eqn) != name else []
        return [Body(j, operands) for j in inside if len(opened(j).invars) == len(operands)]
    if name == "cond":
        return [Body(branch, operands[1:]) for branch in params["branches"]]
    if name == "while":
        first, last = while_layout(eqn)
        return [
            Body(params["cond_jaxpr"], operands[:first] + operands[last:]),
            Body(params["body_jaxpr"], operands[first:]),
        ]
    return [Body(params[_BODY_PARAMS[name]], operands)] if name in _BODY_PARAMS else []


def with_bodies(eqn: Eqn, new: Sequence[Jaxpr]) -> dict[str, Any]:
    """The equation's parameters with other bodies of the same types."""
    name = eqn.primitive.name
    if name == "cond":
        return {**eqn.params, "branches": tuple(new)}
    keys = ["cond_jaxpr", "body_jaxpr"] if name == "while" else [_BODY_PARAMS[name]]
    return {**eqn.params, **dict(zip(keys, new, strict=True))}


def retrace(fn: Callable[..., Sequence[Any]], like: Jaxpr) -> Jaxpr:
    """`fn` as a jaxpr that can stand where `like` does."""
    closed = jax.make_jaxpr(fn)(*(v.aval for v in opened(like).invars))
    jaxpr = closed.jaxpr.replace(debug_info=opened(like).debug_info)
    # jax 0.10 holds the body of a checkpoint open, and the others closed.
    return core.ClosedJaxpr(jaxpr, closed.consts) if isinstance(like, core.ClosedJaxpr) else jaxpr


def while_layout(eqn: Eqn) -> tuple[int, int]:
    """Where among a while loop's operands the body's constants start, and where the carry does."""
    return eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]


def scan_layout(eqn: Eqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are the carry."""
    if "num_carry" in eqn.params:  # jax 0.10. Later versions describe the operands as a tree.
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def bind(eqn: Eqn, args: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """Applies the equation's primitive, with its own parameters or with `params`."""
    primitive = eqn.primitive
    out = primitive.bind(*args, **primitive.get_bind_params(params or eqn.params))
    return list(out) if primitive.multiple_results else [out]


def bind_with_rules(
    eqn: Eqn, args: Sequence[Any], primal: Callable[..., Any], wrap: Callable[..., Any]
) -> list[Any]:
    """Applies a `custom_jvp` or `custom_vjp` call with another function and with wrapped rules.

    `wrap(rule, origins, *args)` is called in place of each rule. `origins` says which of the call's
    operands each of `args` stands for, and is None for the backward rule.
    """

    def wrapped(rule: Any, origin: Any) -> Any:
        return linear_util.wrap_init(
            lambda *xs: wrap(rule.call_wrapped, origin, *xs), debug_info=rule.debug_info
        )

    if is_high_level(eqn):
        return _rebuild_with_rules(eqn, args, primal, wrap)
    if eqn.primitive.name == "custom_lin":  # What `jax.jvp` leaves of a `custom_vjp` call.
        return bind(eqn, args, {**eqn.params, "bwd": wrapped(eqn.params["bwd"], None)})
    params = eqn.primitive.get_bind_params(eqn.params)
    fun, *rules = params["subfuns"]
    indices = list(range(len(args)))
    if eqn.primitive.name == "custom_jvp_call":
        origins: list[Any] = [indices + indices]  # The primals, then their tangents.
    else:
        origins = [sorted(indices + indices), None]  # Each primal, then whether it has a tangent.
    subfuns = (
        linear_util.wrap_init(primal, debug_info=fun.debug_info),
        *map(wrapped, rules, origins),
    )
    return list(eqn.primitive.bind(*args, **{**params, "subfuns": subfuns}))


def _rebuild_with_rules(
    eqn: Eqn, args: Sequence[Any], primal: Callable[..., Any], wrap: Callable[..., Any]
) -> list[Any]:
    """The same for a high-level call, whose rules can be reached only by differentiating it."""
    count, indices = len(args), list(range(len(args)))

    def original(*xs: Any) -> list[Any]:
        return bind(eqn, xs)

    def function(*xs: Any) -> list[Any]:
        return list(primal(*xs))

    def jvp(*xs: Any) -> Any:
        return jax.jvp(original, xs[:count], xs[count:])

    if kind(eqn) == "custom_jvp_call":
        with_jvp = jax.custom_jvp(function)
        with_jvp.defjvp(lambda xs, tangents: wrap(jvp, indices + indices, *xs, *tangents))
        return with_jvp(*args)
    with_vjp = jax.custom_vjp(function)
    with_vjp.defvjp(
        lambda *xs: wrap(lambda *ys: jax.vjp(original, *ys), indices, *xs),
        lambda pullback, cotangents: wrap(lambda f, cts: f(cts), None, pullback, cotangents),
    )
    return with_vjp(*args)


def bind_high_level_checkpoint(eqn: Eqn, args: Sequence[Any], body: Callable[..., Any]) -> Any:
    call = eqn.params["_prim"]
    prevent_cse = getattr(call, "prevent_cse", True)  # Not in jax 0.10.
    return jax.checkpoint(body, policy=call.policy, prevent_cse=prevent_cse)(*args)


def checkpoints_follow_policies() -> bool:
    """With `jax_remat3` a policy can keep only named values, so ours would repeat every matmul."""
    return not jax.config.values.get("jax_remat3")


def bind_shard_map(eqn: Eqn, args: Sequence[Any], remake: Callable[[], Jaxpr]) -> list[Any]:
    """Applies a `shard_map` with a body that is made inside it, where its axes have meaning."""

    def body(*shards: Any) -> Any:
        (inner,) = eqn.primitive.get_bind_params(with_bodies(eqn, [remake()]))["subfuns"]
        return inner(*shards)

    params = {**eqn.primitive.get_bind_params(eqn.params), "subfuns": (body,)}
    return list(eqn.primitive.bind(*args, **params))


@contextlib.contextmanager
def context_of(eqn: Eqn) -> Iterator[None]:
    """Gives new operations the equation's traceback, scope names and sharding mode."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def scope_names(eqn: Eqn) -> tuple[str, ...]:
    """The named scopes around an equation within its jaxpr, outermost first."""
    stack = eqn.source_info.name_stack.stack
    return tuple(item.name for item in stack if type(item).__name__ == "Scope")


def is_transposed(eqn: Eqn) -> bool:
    """Whether an equation was made by a backward pass."""
    stack = eqn.source_info.name_stack.stack
    return any(type(item).__name__ != "Scope" and item.name == "transpose" for item in stack)


def activation_name(eqn: Eqn) -> str | None:
    """The name of the function in a `custom_jvp` call, if it is a common one with JAX's own rule.

    Those rules are pure, hold no matmul, and follow from the function's jaxpr.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return None
    body = opened(eqn.params["call_jaxpr"])
    name, file = body.debug_info.func_name, body.debug_info.func_filename or ""
    # A user's rule for one of these functions has its name too, and the original call inside.
    if name in _ACTIVATIONS and file.startswith(_JAX):
        return None if any(activation_name(inner) == name for inner in body.eqns) else name
    return None


def is_linear_algebra(eqn: Eqn) -> bool:
    """Whether one of JAX's `linalg` modules wrote the equation."""
    traceback = eqn.source_info.traceback
    for code in traceback.raw_frames()[0] if traceback else []:  # Innermost first.
        file = code.co_filename
        if file.startswith(_JAX):
            if "linalg" in file.removeprefix(_JAX):
                return True
        elif os.path.basename(file) not in ("contextlib.py", "functools.py"):
            break
    return False


def source_line(*eqns: Eqn) -> str:
    """`file:line` of the user's code that made an equation, or else of the library that did.

    An equation inside one of JAX's own functions may know neither, so the calls around it can
    follow it.
    """
    frames = [frame for eqn in eqns for frame in _callers(eqn)]
    own = [f for f in frames if not f.file_name.startswith((*_INSTALLED, "<frozen"))]
    return next((f"{f.file_name}:{f.line_num}" for f in own or frames), "unknown")


def _callers(eqn: Eqn) -> list[Any]:
    traceback = eqn.source_info.traceback
    frames: list[Any] = []
    for frame in traceback.frames if traceback else []:  # Innermost first.
        if frame.file_name.startswith(_PACKAGE) and frames:
            break  # The frames beyond ours belong to whoever called us.
        if not frame.file_name.startswith((_JAX, _PACKAGE)):
            frames.append(frame)
    return frames


def may_hold_matmul(eqn: Eqn) -> bool:
    """Whether an equation is or holds a matmul, or is a kernel or a call that could."""
    name = eqn.primitive.name
    is_opaque = name in ("ffi_call", "pallas_call", "call_hi_primitive") or "dot_general" in name
    return is_opaque or contains_matmul(eqn)


def contains_matmul(eqn: Eqn) -> bool:
    return eqn.primitive.name in MATMULS or any(
        contains_matmul(inner) for jaxpr in inner_jaxprs(eqn) for inner in opened(jaxpr).eqns
    )


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Every jaxpr among an equation's parameters, whatever its primitive."""
    if not is_high_level(eqn):
        return list(core.jaxprs_in_params(eqn.params))
    held = eqn.params["_prim"].params.values()
    traced = [x.jaxpr for x in held if isinstance(x, jax.stages.Traced)]
    return traced + [x for x in held if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def depend_on_inputs(jaxpr: Jaxpr) -> list[bool]:
    """For each output, whether it is computed from any input."""
    body = opened(jaxpr)
    reached = set(body.invars)
    for eqn in body.eqns:
        if any(isinstance(v, core.Var) and v in reached for v in eqn.invars):
            reached.update(eqn.outvars)
    return [isinstance(v, core.Var) and v in reached for v in body.outvars]
