"""`autocast`: trace a function, analyze its matmuls, plan their rewrites and run the plan."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, ParamSpec, TypeVar

import jax

from jmp_scaling._autocast import interpreter
from jmp_scaling._autocast.cast_inputs import computing_in
from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.containers import has_tracers
from jmp_scaling._autocast.delicate import small_matmuls
from jmp_scaling._autocast.inputs import describe_inputs
from jmp_scaling._autocast.option_checks import check_loss_scale, check_rules, warn_of_idle_options
from jmp_scaling._autocast.options import Options, Rules
from jmp_scaling._autocast.plan import Planner, Watch, all_matches
from jmp_scaling._autocast.quantized import (
    has_quantized,
    with_deferred_weights,
    with_float32_types,
    with_own_weights_expanded,
)
from jmp_scaling._autocast.tracing import rewritten, trace_pure, trace_widened, with_wide_params
from jmp_scaling._base.blame import blaming
from jmp_scaling._base.checks import as_scale, check_callable
from jmp_scaling._base.tree import PyTree, is_inexact_array
from jmp_scaling._formats.format import BFLOAT16
from jmp_scaling._graph.dataflow import Frame
from jmp_scaling._graph.deferred import Sites
from jmp_scaling._graph.uses import AS_OUTPUT, Use
from jmp_scaling._jax.derivatives import with_cotangent_through
from jmp_scaling._jax.markers import AUTOCAST_SCOPE
from jmp_scaling._jax.trace import Traced, is_input, is_staging, trace
from jmp_scaling._jax.types import FlatFunction
from jmp_scaling._policy import PolicyLike
from jmp_scaling._rewrites.calls.inline_calls import with_calls_inlined
from jmp_scaling._rewrites.calls.masks_inside_calls import with_masks_made_inside
from jmp_scaling._rewrites.interface import Context, Plan
from jmp_scaling._rewrites.memory import int8_activations
from jmp_scaling._rewrites.registry import REWRITES, Rewrites, requested_by
from jmp_scaling._rewrites.weights.bfloat16_gradients import sole_readers
from jmp_scaling._rewrites.weights.separate_adapters import find_adapters
from jmp_scaling._roles.analysis import Analysis, analyze
from jmp_scaling._roles.logged import main_outputs
from jmp_scaling._roles.matmul import Location, Matmul
from jmp_scaling._roles.provenance import Input, Provenance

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
    logits: Literal["auto", "whole", "blockwise"] = "auto",
    recompute: bool = False,
    saved_activations: Literal["int8"] | None = None,
    rewrites: Rewrites = True,
    enabled: bool = True,
    loss_scale: float = 1.0,
) -> Callable[P, R]:
    """Returns `fn` with its matmuls and convolutions in the policy's compute type.

    It downcasts products with a weight, and softmax attention's two. Everything else stays as
    written, so norms, masks, losses and linear recurrences keep their float32. So do the weights'
    gradients, matmuls that are too small to pay, and precision-sensitive results such as logits.

    `fn` is traced, as under `jit`, so it cannot branch on the values of its array arguments. Its
    other arguments reach it as they are. It sees a `Quantized` as float32, which is expanded only
    where it is used. An adapter that it adds to a weight, `w + a @ b`, is applied apart from it.

    Args:
        fn: Any JAX function.
        policy: Anything that `get_policy` takes. Only its compute type and recipe are read.
        rules: Policies by regular expression. Each is searched in a matmul's named scope and in
            the paths of the parameters that feed it, and the first to match wins. The rule "#3"
            means the matmul that `explain` numbers 3. A rule that matches nothing is an error.
        strict_rules: False lets a rule match nothing, to reuse a model's rules on a part of it.
        widen_params: Declares that the first argument holds the parameters, as the train steps do.
            `fn` then sees its 16-bit arrays as float32. Each is widened where it is used, so no
            float32 copy of them all is made.
        attention: "auto" runs attention as a fused kernel where the device has one that fits.
            "fused" insists on a kernel, and raises an error that says why if there is none. It
            needs no live device. "blockwise" is like "auto", but without a kernel it takes a block
            of queries at a time, so that no device holds all the scores. "plain" leaves attention
            as written.
        logits: "auto" runs a large output layer and its loss a block of rows at a time, if that
            takes no extra matmul. "blockwise" does so at any size, and recomputes each block if it
            must. "whole" leaves the logits as written.
        recompute: Saves memory in the backward pass by recomputing the matmuls' operands, at the
            cost of more memory traffic. No matmul is computed twice either way.
        saved_activations: "int8" stores the activations that the backward pass keeps in 8 bits,
            under any policy. The results do not change, and gradients gain an error of about 1%.
        rewrites: False leaves only the casts, and what `attention`, `logits`, `recompute` and
            `saved_activations` ask for. A dict such as `{"fused_loss": False}` turns off single
            rewrites. `list_rewrites` has their names.
        enabled: False leaves `fn` as written, also inside another `autocast`.
        loss_scale: A fixed loss scale, for float16 in a trainer that takes the gradient itself. It
            applies only inside `fn`, so callers see true gradients. Forward mode ignores it.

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
        saved_activations=saved_activations,
        rewrites=rewrites,
        enabled=enabled,
    )
    return autocast_with(fn, options, loss_scale=as_scale(loss_scale, "loss_scale"))


def autocast_with(
    fn: Callable[P, R],
    options: Options,
    inspect: Callable[["AnalyzedCall"], None] = lambda _: None,
    loss_scale: float = 1.0,
) -> Callable[P, R]:
    """`autocast`, for options that are already checked. `inspect` is given each trace of `fn`."""
    check_callable(fn)

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if not options.enabled and not has_quantized((args, kwargs)):
            with jax.named_scope(AUTOCAST_SCOPE), computing_in(options.policy, enabled=False):
                given: PyTree = with_wide_params(args) if options.widen_params else args
                return with_own_weights_expanded(fn)(*given, **kwargs)
        is_eager = not is_staging() and "inline_calls" not in requested_by(vars(options))
        chosen = options.without(["inline_calls"]) if is_eager else options
        call = analyze_call(chosen, fn, args, kwargs, pure=True)
        inspect(call)
        plan = call.plan()
        warn_of_idle_options(call.analysis, call.planner, plan)
        with jax.named_scope(AUTOCAST_SCOPE):
            results = _with_inner_scale(functools.partial(call.run, plan), loss_scale, call.values)
            return call.traced.rebuild(results)

    return wrapped


class AnalyzedCall(NamedTuple):
    """A traced call that is ready to be planned.

    Attributes:
        inputs: Describes the jaxpr's constants, and then its inputs.
        trained: The numbers of those that are floating leaves of the first argument, not frozen.
        fired_in_tracing: The names of the rewrites that the jaxpr already includes.
    """

    traced: Traced
    inputs: list[Input]
    trained: list[int]
    analysis: Analysis
    planner: Planner
    fired_in_tracing: Sequence[str]

    @property
    def choices(self) -> list[tuple[Matmul, Choice]]:
        return [(matmul, self.planner.choose(matmul)) for matmul in self.analysis.matmuls]

    @property
    def values(self) -> list[jax.Array]:
        """The jaxpr's constants, and then its inputs."""
        return [*self.traced.jaxpr.consts, *self.traced.inputs]

    @property
    def contexts(self) -> Iterator[Context]:
        """What the patterns are given, for the function and for each body in it."""
        return map(self.planner.context, self.analysis.bodies())

    def with_options(self, options: Options, watch: Watch | None = None) -> "AnalyzedCall":
        """Returns the call for a report on other options. A missing kernel is then no error."""
        if options.attention == "fused":
            options = dataclasses.replace(options, attention="auto")
        return self._replace(
            planner=dataclasses.replace(self.planner, options=options, watch=watch)
        )

    def plan(self) -> Plan:
        return self.planner.plan(self.analysis)

    def bfloat16_weights(self) -> set[str]:
        """Returns the paths of the parameters that only bfloat16 matmuls multiply by."""
        is_rounded: dict[str, bool] = {}
        for matmul, choice in self.choices:
            rewrite = choice.rewrite or choice.already_cast
            rounds = rewrite is not None and rewrite.recipe.result == BFLOAT16
            for x in (x for operand in matmul.provenance for x in operand.copy_of):
                if x.is_parameter and x.is_matrix:
                    is_rounded[x.leaf_path] = rounds and is_rounded.get(x.leaf_path, True)
        return {path for path, flag in is_rounded.items() if flag}

    def run(self, plan: Plan, *values: jax.Array, checkpoints: bool = True) -> list[jax.Array]:
        """Runs a plan on the jaxpr's constants and inputs, and returns its flat results."""
        run = functools.partial(interpreter.run, self.traced.jaxpr, plan)
        if not has_tracers(values):  # Nothing is differentiated.
            return run(None, *values)
        if (options := self.planner.options).saves_int8:  # That pass replaces our checkpoints.
            fn = functools.partial(run, None)
            return int8_activations.run(fn, self.inputs, options.recompute, *values)
        return run(self.planner.saves if checkpoints else None, *values)

    def fired(self, plan: Plan) -> list[str]:
        """Returns the names of the rewrites that `run` applies, in the registry's order."""
        matches = list(all_matches(plan))
        names = {*self.fired_in_tracing, *(name for match in matches for name in match.names)}
        if self.planner.saves and any(match.rewrite.can_checkpoint for match in matches):
            names.add("rematerialization")
        if self.planner.options.saves_int8:
            names.add("int8_activations")
        return [name for name in REWRITES if name in names]


def analyze_call(
    options: Options,
    fn: Callable[..., PyTree],
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    pure: bool = False,
) -> AnalyzedCall:
    """Traces and analyzes a call, and checks that every rule matches something.

    With `pure`, it is an error for `fn` to change an argument in place.
    """
    fired: list[str] = []

    def tracer(args: Sequence[PyTree]) -> Traced:
        model, (shown, named) = with_own_weights_expanded(fn), with_float32_types((args, kwargs))
        with computing_in(options.policy, options.enabled):
            traced = trace_pure(model, shown, named) if pure else trace(model, *shown, **named)
        if options.enabled:
            traced = rewritten(traced, "inline_calls", with_calls_inlined, options, fired)
        if options.enabled and "separate_adapters" in options.rewrites:
            inputs = describe_inputs(fn, shown, named, traced, options.widen_params)
            with blaming("separate_adapters"):
                if any(adapters := find_adapters(traced.jaxpr, inputs)):
                    fired.append("separate_adapters")
                    return with_deferred_weights(traced, (args, kwargs), adapters)
        if has_quantized((args, kwargs)):
            return with_deferred_weights(traced, (args, kwargs), Sites())
        return traced

    traced = trace_widened(tracer, args, options, fired) if options.widen_params else tracer(args)
    if options.attention != "plain":
        traced = rewritten(traced, "masks_inside_calls", with_masks_made_inside, options, fired)
    inputs = describe_inputs(fn, args, kwargs, traced, options.widen_params)
    frame = Frame(traced.jaxpr)
    is_main = main_outputs(frame, traced.rebuild(frame.graph.outputs))
    outputs = [AS_OUTPUT if main else Use.NONE for main in is_main]
    analysis = analyze(frame, list(map(Provenance.of_input, inputs)), outputs, Location())
    if options.strict_rules:
        check_rules(analysis.matmuls, options)
    if options.lacks_loss_scale:
        check_loss_scale(analysis.matmuls)
    arrays = [i for i, x in enumerate(jax.tree.leaves(args[:1])) if is_input(x)]
    numbers = dict(enumerate(arrays, len(traced.jaxpr.consts)))
    frozen = {n for n, i in numbers.items() if i in options.frozen}
    trained = [n for n in numbers if frame.graph.inputs[n].is_inexact and n not in frozen]
    with blaming("bfloat16_gradients"):
        is_on = "bfloat16_gradients" in options.rewrites
        readers = sole_readers(analysis, frozen) if is_on else frozenset()
    planner = Planner(options, small_matmuls(analysis.matmuls), sole_readers=readers)
    return AnalyzedCall(traced, inputs, trained, analysis, planner, fired)


def _with_inner_scale(
    fn: FlatFunction, scale: float, args: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """Returns `fn(*args)`, with `scale` times the true cotangents inside its backward pass."""
    if scale == 1:
        return fn(*args)

    def scaled(x: jax.Array, factor: float) -> jax.Array:
        if not (isinstance(x, jax.core.Tracer) and is_inexact_array(x)):
            return x
        # For a second derivative, the backward pass is inside too, and runs in the other direction.
        return with_cotangent_through(
            lambda g: scaled(g * factor, 1 / factor), x, at_every_order=True
        )

    inner = [scaled(x, 1 / scale) for x in args]
    originals = {id(copy): x for copy, x in zip(inner, args, strict=True)}
    return [originals.get(id(y), scaled(y, scale)) for y in fn(*inner)]
