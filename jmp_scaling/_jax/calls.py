"""Equations that hold jaxprs: calls, loops, branches and custom rules, and binding them again."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, linear_util

from jmp_scaling._base.axes import vary, varying_alike
from jmp_scaling._jax import versions
from jmp_scaling._jax.names import PLAIN_RULE_FUNCTIONS, Op, op
from jmp_scaling._jax.sources import JAX_FOLDER
from jmp_scaling._jax.types import Eqn, Jaxpr
from jmp_scaling._jax.versions import is_hijax_call, opened

_BODY_PARAMS: dict[str, str] = {
    Op.JIT: "jaxpr",
    Op.SCAN: "jaxpr",
    Op.CHECKPOINT: "jaxpr",
    Op.SHARD_MAP: "jaxpr",
    Op.CUSTOM_JVP: "call_jaxpr",
    Op.CUSTOM_VJP: "call_jaxpr",
    "remat_opt": "fwd_jaxpr",
    "closed_call": "call_jaxpr",
}


class Body(NamedTuple):
    """A jaxpr inside an equation, with the positions of the equation's operands that it takes."""

    jaxpr: Jaxpr
    positions: Sequence[int]


def bodies(eqn: Eqn) -> list[Body]:
    """The jaxprs of a call or a control-flow equation. Empty for every other primitive."""
    name, params, every = eqn.primitive.name, eqn.params, range(len(eqn.invars))
    if is_hijax_call(eqn):
        inside = inner_jaxprs(eqn) if op(eqn) != name else []
        return [Body(j, every) for j in inside if len(opened(j).invars) == len(every)]
    if name == Op.COND:
        return [Body(branch, every[1:]) for branch in params["branches"]]
    if name == Op.WHILE:
        first, last = while_layout(eqn)
        return [
            Body(params["cond_jaxpr"], [*every[:first], *every[last:]]),
            Body(params["body_jaxpr"], every[first:]),
        ]
    return [Body(params[_BODY_PARAMS[name]], every)] if name in _BODY_PARAMS else []


def with_bodies(eqn: Eqn, new: Sequence[Jaxpr]) -> dict[str, Any]:
    """The equation's parameters with other bodies of the same types."""
    name = eqn.primitive.name
    if name == Op.COND:
        return {**eqn.params, "branches": tuple(new)}
    keys = ["cond_jaxpr", "body_jaxpr"] if name == Op.WHILE else [_BODY_PARAMS[name]]
    return {**eqn.params, **dict(zip(keys, new, strict=True))}


def retrace(fn: Callable[..., Sequence[Any]], like: Jaxpr, dtypes: Sequence[Any] = ()) -> Jaxpr:
    """`fn` as a jaxpr that can stand where `like` does, with any other `dtypes` for its inputs."""
    pairs = itertools.zip_longest((v.aval for v in opened(like).invars), dtypes)
    closed = jax.make_jaxpr(fn)(
        *(x if dtype is None else x.update(dtype=dtype) for x, dtype in pairs)
    )
    return versions.as_body(closed, like)


def while_layout(eqn: Eqn) -> tuple[int, int]:
    """Where among a while loop's operands the body's constants start, and where the carry does."""
    return eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]


def iterations(eqn: Eqn) -> range:
    """The indices at which a scan reads its rows, in order. One index for any other equation."""
    if op(eqn) != Op.SCAN:
        return range(1)
    return range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]


def repeats(eqn: Eqn) -> Any:
    """How often an equation is known to run its body. It may be a symbolic dimension."""
    return eqn.params["length"] if op(eqn) == Op.SCAN else 1


def bind(eqn: Eqn, args: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    """Applies the equation's primitive, with its own parameters or with `params`."""
    primitive = eqn.primitive
    out = primitive.bind(*args, **primitive.get_bind_params(params or eqn.params))
    return list(out) if primitive.multiple_results else [out]


def bind_varying_alike(eqn: Eqn, args: Sequence[jax.Array]) -> list[jax.Array]:
    """`bind`, for operands that may vary along more of a `shard_map`'s axes than when traced."""
    if op(eqn) == Op.VARY:
        return [vary(args[0], eqn.params["axes"])]
    return bind(eqn, varying_alike(*args))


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

    if is_hijax_call(eqn):
        return _rebuild_with_rules(eqn, args, primal, wrap)
    if eqn.primitive.name == Op.CUSTOM_VJP_TANGENT:
        return bind(eqn, args, {**eqn.params, "bwd": wrapped(eqn.params["bwd"], None)})
    params = eqn.primitive.get_bind_params(eqn.params)
    fun, *rules = params["subfuns"]
    indices = list(range(len(args)))
    if eqn.primitive.name == Op.CUSTOM_JVP:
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

    if op(eqn) == Op.CUSTOM_JVP:
        with_jvp = jax.custom_jvp(function)
        with_jvp.defjvp(lambda xs, tangents: wrap(jvp, indices + indices, *xs, *tangents))
        return with_jvp(*args)
    with_vjp = jax.custom_vjp(function)
    with_vjp.defvjp(
        lambda *xs: wrap(lambda *ys: jax.vjp(original, *ys), indices, *xs),
        lambda pullback, cotangents: wrap(lambda f, cts: f(cts), None, pullback, cotangents),
    )
    return with_vjp(*args)


def bind_shard_map(eqn: Eqn, args: Sequence[Any], remake: Callable[[], Jaxpr]) -> list[Any]:
    """Applies a `shard_map` with a body that is made inside it, where its axes have meaning."""

    def body(*shards: Any) -> Any:
        (inner,) = eqn.primitive.get_bind_params(with_bodies(eqn, [remake()]))["subfuns"]
        return inner(*shards)

    params = {**eqn.primitive.get_bind_params(eqn.params), "subfuns": (body,)}
    return list(eqn.primitive.bind(*args, **params))


def plain_rule_name(eqn: Eqn) -> str | None:
    """The name of the function in a `custom_jvp` call, if it is a common one with JAX's own rule.

    Those rules are pure, hold no matmul, and follow from the function's jaxpr.
    """
    if eqn.primitive.name != Op.CUSTOM_JVP:
        return None
    body = opened(eqn.params["call_jaxpr"])
    name, file = body.debug_info.func_name, body.debug_info.func_filename or ""
    # A user's rule for one of these functions has its name too, and the original call inside.
    if name in PLAIN_RULE_FUNCTIONS and file.startswith(JAX_FOLDER):
        return None if any(plain_rule_name(inner) == name for inner in body.eqns) else name
    return None


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Every jaxpr among an equation's parameters, whatever its primitive."""
    if not is_hijax_call(eqn):
        return list(core.jaxprs_in_params(eqn.params))
    return versions.hijax_jaxprs(eqn)


def function_name(eqn: Eqn) -> str | None:
    """The name of the function that a `jit` equation calls."""
    return eqn.params["name"] if op(eqn) == Op.JIT else None
