"""`autocast` itself."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import jax

from jmp_scaling._autocast import interpreter
from jmp_scaling._autocast.cast_inputs import computing_in
from jmp_scaling._autocast.choice import Choice, Groups, check_rules, unfollowed
from jmp_scaling._autocast.delicate import small_matmuls
from jmp_scaling._autocast.options import Options, Rules
from jmp_scaling._autocast.patterns.attention import is_attention
from jmp_scaling._autocast.patterns.attention.recognition import attentions
from jmp_scaling._autocast.patterns.logits import is_output_layer
from jmp_scaling._autocast.plan import Planner, all_steps
from jmp_scaling._autocast.rewrites import Plan
from jmp_scaling._autocast.tracing import input_paths, trace_pure, trace_widened, with_wide_params
from jmp_scaling._base.checks import check_callable
from jmp_scaling._formats.format import is_wide
from jmp_scaling._graph.mask_inputs import with_masks_made_inside
from jmp_scaling._jax import matmuls
from jmp_scaling._jax.markers import AUTOCAST_SCOPE
from jmp_scaling._jax.trace import Traced, trace
from jmp_scaling._ops.row_blocks import ATTENTION_BLOCK
from jmp_scaling._policy import PolicyLike, recipe_of
from jmp_scaling._roles.analysis import Analysis, survey
from jmp_scaling._roles.matmul import Matmul, Origin
from jmp_scaling._roles.softmax_attention import attention_projections

P = ParamSpec("P")
R = TypeVar("R")


def autocast(
    fn: Callable[P, R],
    policy: PolicyLike,
    *,
    rules: Rules | None = None,
    strict_rules: bool = True,
    widen_params: bool = False,
    attention: Literal["auto", "fused", "blockwise", "plain"] = "auto",
    logits: Literal["whole", "blockwise"] = "whole",
    recompute: bool = False,
    enabled: bool = True,
) -> Callable[P, R]:
    """`fn` with its matmuls and convolutions in the policy's compute type.

    Everything else stays as written, so norms, masks and losses keep their float32. So do delicate
    results, such as attention scores and logits, the weights' gradients, and matmuls that are too
    small a share of the work to pay.

    `fn` is traced, as under `jit`, so it cannot branch on the values of its array arguments. Its
    other arguments reach it as they are.

    Args:
        fn: Any JAX function.
        policy: Anything that `get_policy` takes. Only its compute type and recipe are read.
        rules: Policies by regular expression. Each is searched in a matmul's named scope and in
            the paths of the parameters that feed it, and the first to match wins. The rule "#3"
            means the matmul that `explain` numbers 3. A rule that matches nothing is an error.
        strict_rules: False lets a rule match nothing, to reuse a model's rules on a part of it.
        widen_params: Shows `fn` the 16-bit arrays of its first argument as float32, as the train
            steps do. Each is widened where it is used, so no float32 copy of them all is made.
        attention: "auto" runs attention as a fused kernel where the device has one that fits.
            "fused" insists on a kernel, and raises an error that says why if there is none. It
            needs no live device. "blockwise" is like "auto", but without a kernel it takes a block
            of queries at a time, so that no device holds all the scores. "plain" leaves attention
            as written.
        logits: "blockwise" evaluates a wide output layer and its loss a block of rows at a time. It
            saves memory and costs time.
        recompute: Saves memory in the backward pass by recomputing the matmuls' operands, at the
            cost of more memory traffic. No matmul is computed twice either way.
        enabled: False leaves `fn` as written, also inside another `autocast`.

    Returns:
        A function with the same arguments, whose results have the same dtypes.

    Examples:
        >>> x = jnp.full((1, 2), 1 + 2**-12)
        >>> print(js.autocast(jnp.matmul, "mixed_float16")(x, jnp.ones((2, 1))))
        [[2.]]
    """
    options = Options.create(
        policy,
        rules=rules,
        strict_rules=strict_rules,
        widen_params=widen_params,
        attention=attention,
        logits=logits,
        recompute=recompute,
        enabled=enabled,
    )
    return autocast_with(fn, options)


def autocast_with(fn: Callable[P, R], options: Options) -> Callable[P, R]:
    check_callable(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if not options.enabled:
            with jax.named_scope(AUTOCAST_SCOPE), computing_in(options.policy, enabled=False):
                given: Any = with_wide_params(args) if options.widen_params else args
                return fn(*given, **kwargs)
        call = analyze_call(options, fn, args, kwargs, pure=True)
        traced = call.traced
        _warn_if_useless(call)
        inputs = [*traced.jaxpr.consts, *traced.inputs]
        differentiable = any(isinstance(x, jax.core.Tracer) for x in inputs)
        keep = interpreter.what_to_keep(options) if differentiable else None
        plan = call.planner.plan(call.survey)
        _warn_of_idle_options(call, plan)
        with jax.named_scope(AUTOCAST_SCOPE):
            outputs = interpreter.run(traced.jaxpr, plan, keep, *traced.inputs)
        return traced.rebuild(outputs)

    return wrapped


class AnalyzedCall(NamedTuple):
    """A traced call, ready to be planned. `origins` are those of its constants, then its inputs."""

    traced: Traced
    origins: list[Origin]
    survey: Analysis
    planner: Planner

    @property
    def choices(self) -> list[tuple[Matmul, Choice]]:
        return [(site, self.planner.choose(site)) for site in self.survey.sites]


def analyze_call(
    options: Options,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    pure: bool = False,
) -> AnalyzedCall:
    """Traces and surveys a call, and checks that every rule has a use.

    With `pure`, it is an error for `fn` to change an argument.
    """

    def tracer(args: Sequence[Any]) -> Traced:
        with computing_in(options.policy, options.enabled):
            return trace_pure(fn, args, kwargs) if pure else trace(fn, *args, **kwargs)

    traced = trace_widened(tracer, args, options.frozen) if options.widen_params else tracer(args)
    if options.attention != "plain":
        traced = traced._replace(jaxpr=with_masks_made_inside(traced.jaxpr))
    origins: list[Origin] = [(p,) if p else () for p in input_paths(fn, args, kwargs, traced)]
    found = survey(traced.jaxpr, origins)
    if options.strict_rules:
        check_rules(found.sites, options)
    groups = Groups(small_matmuls(found.sites), attention_projections(found))
    return AnalyzedCall(traced, origins, found, Planner(options, groups))


def _warn_of_idle_options(call: AnalyzedCall, plan: Plan) -> None:
    options, steps = call.planner.options, list(all_steps(plan))
    if options.logits == "blockwise" and not any(map(is_output_layer, steps)):
        warnings.warn(
            "logits='blockwise' found no output layer and loss that it could divide, so the "
            "logits stay whole. explain(fn, policy, logits='blockwise')(*args) says why.",
            stacklevel=3,
        )
    if options.attention in ("auto", "plain") or any(map(is_attention, steps)):
        return
    contexts = map(call.planner.context, call.survey.bodies())
    lengths = [found.lengths[0] for context in contexts for _, found in attentions(context)]
    if options.attention == "fused" or not lengths or max(lengths) > ATTENTION_BLOCK:
        option = f"attention={options.attention!r}"
        warnings.warn(
            f"{option} found no attention that it could take, so it changes nothing. "
            f"explain(fn, policy, {option})(*args) lists each attention, with the reason.",
            stacklevel=3,
        )


def _warn_if_useless(call: AnalyzedCall) -> None:
    choices = call.choices
    if not all(choice.missed for _, choice in choices):
        for who, why in unfollowed(choices, call.planner.options).items():
            warnings.warn(
                f"The {who} cannot be followed by any matmul that it covers ({why}). Remove it, or "
                "have it ask for 16 bits.",
                stacklevel=3,
            )
        return
    reasons = [choice.reason for _, choice in choices]
    if not is_wide(recipe_of(call.planner.options.policy).result):
        hiding = [
            e for e, scope in call.survey.opaque if matmuls.contains_matmul(e) and not scope.settled
        ]
        reasons += [f"inside {matmuls.call_name(eqn)}" for eqn in hiding]
    if not reasons:
        return
    why = "; ".join(sorted(set(reasons)))
    setting = jax.config.values["jax_default_matmul_precision"]
    if setting is not None and any(matmuls.requested_precision(site.eqn) for site, _ in choices):
        why += (
            f"; jax_default_matmul_precision is {setting!r}, which makes every matmul ask for "
            "it. Unset it, or call the function under jax.default_matmul_precision(None)"
        )
    warnings.warn(
        f"autocast could lower none of this function's matmuls ({why}). "
        "explain(fn, policy)(*args) lists them.",
        stacklevel=3,
    )
