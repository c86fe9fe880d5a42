"""Equations that hold jaxprs: calls, loops, branches and custom derivative rules.

This module finds their bodies, and binds them again with new bodies.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax import Array
from jax.extend import core, linear_util

from jmp_scaling._base.axes import vary, varying_alike
from jmp_scaling._base.tree import PyTree
from jmp_scaling._jax import versions
from jmp_scaling._jax.names import CUSTOM_RULES, PLAIN_RULE_FUNCTIONS, Op, op
from jmp_scaling._jax.sources import JAX_FOLDER
from jmp_scaling._jax.types import Atom, Eqn, FlatFunction, Jaxpr, Params
from jmp_scaling._jax.versions import is_hijax_call, opened

# `wrap(rule, positions, *args)` runs in place of `rule(*args)`. `positions` says which of the
# call's operands each of `args` stands for. It is None for the backward rule of a `custom_vjp`.
RuleWrapper: TypeAlias = Callable[..., PyTree]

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
    """Returns the jaxprs of a call, a loop or a branch. Other primitives have none."""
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


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Returns every jaxpr among an equation's parameters, also a kernel's or a reduction's."""
    if is_hijax_call(eqn):
        return versions.hijax_jaxprs(eqn)
    return list(core.jaxprs_in_params(eqn.params))


def contains(eqn: Eqn, test: Callable[[Eqn], bool]) -> bool:
    """Whether `test` is true of an equation, or of any equation inside it."""
    inside = (inner for jaxpr in inner_jaxprs(eqn) for inner in opened(jaxpr).eqns)
    return test(eqn) or any(contains(inner, test) for inner in inside)


def with_bodies(eqn: Eqn, new: Sequence[Jaxpr]) -> Params:
    """Returns an equation's parameters with new bodies."""
    name = eqn.primitive.name
    if name == Op.COND:
        return {**eqn.params, "branches": tuple(new)}
    keys = ["cond_jaxpr", "body_jaxpr"] if name == Op.WHILE else [_BODY_PARAMS[name]]
    return {**eqn.params, **dict(zip(keys, new, strict=True))}


def retrace(fn: FlatFunction, like: Jaxpr, dtypes: Sequence[np.dtype | None] = ()) -> Jaxpr:
    """Traces `fn` as a replacement for the body `like`. `dtypes` changes its inputs' dtypes."""
    pairs = itertools.zip_longest((v.aval for v in opened(like).invars), dtypes)
    avals = (x if dtype is None else x.update(dtype=dtype) for x, dtype in pairs)
    return versions.as_body(jax.make_jaxpr(fn)(*avals), like)


def equations_of(call: Eqn) -> list[Eqn]:
    """Returns equations that compute a `jit` call's results from its operands, in its place."""
    body = opened(bodies(call)[0].jaxpr)
    made = {v for eqn in body.eqns for v in eqn.outvars}
    names: dict[Atom, Atom] = dict(zip(body.invars, call.invars, strict=True))

    def renamed(v: Atom) -> Atom:
        return v if isinstance(v, core.Literal) else names[v]

    copied = []  # A result that is an operand, a literal or another result needs an equation too.
    for inner, outer in zip(body.outvars, call.outvars, strict=True):
        if isinstance(inner, core.Literal) or inner in names:
            copied.append((inner, outer))
        else:
            names[inner] = outer
    names |= {v: cast(Atom, core.Var(v.aval)) for v in made if v not in names}
    eqns = []
    for eqn in body.eqns:
        scopes = call.source_info.name_stack + eqn.source_info.name_stack
        inputs, outputs = list(map(renamed, eqn.invars)), list(map(renamed, eqn.outvars))
        source = call.source_info.replace(name_stack=scopes)
        eqns.append(eqn.replace(invars=inputs, outvars=outputs, source_info=source))
    copy = call.replace(primitive=jax.lax.copy_p, params={})
    return eqns + [copy.replace(invars=[renamed(x)], outvars=[y]) for x, y in copied]


def while_layout(eqn: Eqn) -> tuple[int, int]:
    """Returns where, among a while loop's operands, the body's constants and the carry start."""
    return eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]


def fixed_operands(eqn: Eqn) -> int:
    """Returns how many of a call's first operands stay the same in every iteration."""
    if op(eqn) == Op.SCAN:
        return versions.scan_layout(eqn)[0]
    return while_layout(eqn)[1] if op(eqn) == Op.WHILE else len(eqn.invars)


def repeats(eqn: Eqn) -> int:
    """Returns a scan's length, which may be symbolic, or 1 for any other equation."""
    return eqn.params["length"] if op(eqn) == Op.SCAN else 1


def has_own_shardings(call: Eqn) -> bool:
    """Whether a `jit` equation was given `in_shardings` or `out_shardings`."""
    given = (*call.params["in_shardings"], *call.params["out_shardings"])
    return any(isinstance(x, jax.sharding.Sharding) for x in given)


def plain_rule_name(eqn: Eqn) -> str | None:
    """Returns the function's name if this is a call of one of JAX's `PLAIN_RULE_FUNCTIONS`."""
    if eqn.primitive.name != Op.CUSTOM_JVP:
        return None
    body = opened(eqn.params["call_jaxpr"])
    name, file = body.debug_info.func_name, body.debug_info.func_filename or ""
    if name not in PLAIN_RULE_FUNCTIONS or not file.startswith(JAX_FOLDER):
        return None
    # If a user gives `relu` a new rule, that call has the same name, with JAX's call inside it.
    return None if any(plain_rule_name(inner) == name for inner in body.eqns) else name


def has_user_rule(eqn: Eqn) -> bool:
    """Whether this is a call with a custom derivative rule that could do anything."""
    return op(eqn) in CUSTOM_RULES and not plain_rule_name(eqn)


def bind(eqn: Eqn, args: Sequence[Array], params: Params | None = None) -> list[Array]:
    """Applies an equation's primitive, with its own parameters or with `params`."""
    primitive = eqn.primitive
    out = primitive.bind(*args, **primitive.get_bind_params(params or eqn.params))
    return list(out) if primitive.multiple_results else [out]


def checkpoint_policy(eqn: Eqn) -> object:
    """Returns a checkpoint's policy. None for any other equation, and for a hijax call."""
    return eqn.params.get("policy")


def bind_varying_alike(eqn: Eqn, args: Sequence[Array]) -> list[Array]:
    """Like `bind`, for operands that vary along more `shard_map` axes than when it was traced."""
    if op(eqn) == Op.VARY:
        return [vary(args[0], eqn.params["axes"])]
    return bind(eqn, varying_alike(*args))


def bind_with_bodies(
    eqn: Eqn, args: Sequence[Array], make_body: Callable[[int, Body], Jaxpr]
) -> list[Array]:
    """Applies a call, a loop or a branch, with `make_body(number, body)` in place of each body."""

    def new_params() -> Params:
        return with_bodies(eqn, [make_body(*pair) for pair in enumerate(bodies(eqn))])

    if op(eqn) != Op.SHARD_MAP:
        return bind(eqn, args, new_params())

    def on_shards(*shards: Array) -> Sequence[Array]:  # Its body is traced where its axes exist.
        (inner,) = eqn.primitive.get_bind_params(new_params())["subfuns"]
        return inner(*shards)

    params = {**eqn.primitive.get_bind_params(eqn.params), "subfuns": (on_shards,)}
    return list(eqn.primitive.bind(*args, **params))


def bind_with_rules(
    eqn: Eqn, args: Sequence[Array], primal: FlatFunction, wrap: RuleWrapper
) -> list[Array]:
    """Applies a `custom_jvp` or `custom_vjp` call with a new function and with wrapped rules."""

    def wrapped(rule: Any, positions: list[int] | None) -> Any:  # Each is a `WrappedFun`.
        return linear_util.wrap_init(
            lambda *xs: wrap(rule.call_wrapped, positions, *xs), debug_info=rule.debug_info
        )

    if is_hijax_call(eqn):
        return _bind_hijax_with_rules(eqn, args, primal, wrap)
    if op(eqn) == Op.CUSTOM_VJP_TANGENT:
        return bind(eqn, args, {**eqn.params, "bwd": wrapped(eqn.params["bwd"], None)})
    params = eqn.primitive.get_bind_params(eqn.params)
    function, *rules = params["subfuns"]
    twice = 2 * list(range(len(args)))
    # A JVP rule takes all primals and then all tangents. A forward rule takes each primal followed
    # by a flag that says whether it has a tangent.
    positions = [twice] if op(eqn) == Op.CUSTOM_JVP else [sorted(twice), None]
    new = linear_util.wrap_init(primal, debug_info=function.debug_info)
    subfuns = new, *map(wrapped, rules, positions)
    return list(eqn.primitive.bind(*args, **{**params, "subfuns": subfuns}))


def _bind_hijax_with_rules(
    eqn: Eqn, args: Sequence[Array], primal: FlatFunction, wrap: RuleWrapper
) -> list[Array]:
    """A hijax call does not expose its rules, so this reaches them by differentiating the call."""
    count, indices = len(args), list(range(len(args)))

    def original(*xs: Array) -> list[Array]:
        return bind(eqn, xs)

    def function(*xs: Array) -> list[Array]:
        return list(primal(*xs))

    def jvp(*xs: Array) -> PyTree:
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
