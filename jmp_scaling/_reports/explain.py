"""Showing what `autocast` would do."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.plan import all_steps
from jmp_scaling._autocast.transform import analyze_call
from jmp_scaling._base.checks import check_callable
from jmp_scaling._jax import matmuls, sources
from jmp_scaling._policy import PolicyLike
from jmp_scaling._reports.regions import AttentionInfo, attentions_in, whole_logits_in
from jmp_scaling._reports.table import Report, Table, short_source
from jmp_scaling._roles.matmul import Matmul


@dataclasses.dataclass(frozen=True)
class MatmulInfo:
    """A matmul or a convolution, and the precision that it gets.

    Attributes:
        name: The path of its parameter, or else its scope, or else its number as `#3`.
        scope: The named scopes around it.
        paths: The paths of the arguments' leaves that feed it.
        source: `file:line`.
        shapes: Those of its two operands.
        dtype: The name of the dtype that its operands get.
        reason: Why they get it.
        flops: In the forward pass. A scan counts each iteration, a while loop counts one, and
            each branch of a conditional counts.
        result_dtype: The name of the dtype that its result is rounded to.
        result_reason: Why that is float32 although its operands are narrower. Otherwise empty.
    """

    name: str
    scope: str
    paths: tuple[str, ...]
    source: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    reason: str
    flops: int
    result_dtype: str = ""
    result_reason: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The result of `explain`. Print it, or show it in a notebook.

    Attributes:
        rows: Each matmul and convolution, in order.
        flop_shares: The share of their FLOPs in each dtype, by the dtype's name.
        opaque: The calls that `autocast` does not look into, as "primitive at file:line".
        rewrites: What else it changes, with how often it does.
        attentions: Each attention, and how it runs.
        whole_logits: The output layers that `logits="blockwise"` could not divide, and why.
    """

    rows: tuple[MatmulInfo, ...]
    flop_shares: dict[str, float]
    opaque: tuple[str, ...]
    rewrites: tuple[str, ...] = ()
    attentions: tuple[AttentionInfo, ...] = ()
    whole_logits: tuple[str, ...] = ()

    def _parts(self) -> list[str | Table]:
        header = ["#", "name", "scope", "source", "shapes", "dtype", "reason", "result"]
        cells = [
            [
                str(number),
                row.name,
                row.scope if row.scope != row.name else "",
                short_source(row.source),
                " x ".join(str(list(shape)) for shape in row.shapes),
                row.dtype,
                row.reason,
                ": ".join(filter(None, [row.result_dtype, row.result_reason])),
            ]
            for number, row in enumerate(self.rows)
        ]
        if not any(line[2] for line in cells):
            header, *cells = ([*line[:2], *line[3:]] for line in (header, *cells))
        shares = ", ".join(f"{share:.1%} {dtype}" for dtype, share in self.flop_shares.items())
        parts: list[str | Table] = [Table(header, cells), f"FLOPs: {shares or 'none'}"]
        if not cells:
            parts = [] if self.opaque else ["No matmuls or convolutions."]
        if self.attentions:
            header = [
                "attention",
                "source",
                "queries x keys",
                "runs as",
                "why not fused",
                "form",
                "kernels that fit",
            ]
            cells = [
                [
                    f"#{a.matmul}",
                    short_source(a.source),
                    "{} x {}".format(*a.lengths),
                    a.way,
                    a.reason,
                    a.form,
                    ", ".join(a.kernels),
                ]
                for a in self.attentions
            ]
            parts.append(Table(header, cells))
        if self.whole_logits:
            parts.append("Logits that stay whole: " + "; ".join(self.whole_logits))
        if self.rewrites:
            parts.append("To save memory: " + "; ".join(self.rewrites))
        if self.opaque:
            parts.append("Not looked into: " + "; ".join(self.opaque))
        return parts


def explain(
    fn: Callable[..., Any], policy: PolicyLike, **options: Any
) -> Callable[..., Explanation]:
    """Reports the precision that `autocast` gives each matmul, without running the model.

    Args:
        fn: The function, as written.
        policy: As for `autocast`.
        **options: Any of those of `autocast`, such as `rules`.

    Returns:
        A function of `fn`'s arguments, in which `jax.ShapeDtypeStruct` may stand for any array.

    Examples:
        >>> params = {"hidden": jnp.ones((4, 12)), "head": jnp.ones((12, 12))}
        >>> model = lambda p, x: x @ p["hidden"] @ p["head"]
        >>> explained = js.explain(model, "mixed_float16", rules={"head": "float32"})
        >>> explained(params, jnp.ones((2, 4))).flop_shares
        {'float32': 0.75, 'float16': 0.25}
    """
    check_callable(fn)
    settings = Options.create(policy, **options)

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        call = analyze_call(settings, fn, args, kwargs)
        rows = tuple(describe(site, choice) for site, choice in call.choices)
        opaque = tuple(
            f"{matmuls.call_name(e)} at {sources.source_line(e)}" for e, _ in call.survey.opaque
        )
        planner = dataclasses.replace(call.planner, options=settings.without_insisting())
        steps = all_steps(planner.plan(call.survey))
        counts = collections.Counter(filter(None, (step.describe() for step in steps)))
        rewrites = tuple(f"{n} x {text}" for text, n in counts.items())
        regions = tuple(attentions_in(call)), tuple(whole_logits_in(call))
        return Explanation(rows, flop_shares(rows), opaque, rewrites, *regions)

    return explained


def flop_shares(rows: Sequence[MatmulInfo]) -> dict[str, float]:
    flops: collections.Counter[str] = collections.Counter()
    for row in rows:
        flops[row.dtype] += row.flops
    return {dtype: count / flops.total() for dtype, count in flops.most_common() if count}


def describe(site: Matmul, choice: Choice) -> MatmulInfo:
    result = site.eqn.outvars[0].aval.dtype
    if choice.step and not choice.why_wide:
        result = choice.step.recipe.result
    return MatmulInfo(
        name=next(filter(None, site.names), f"#{site.number}"),
        scope=site.scope_name,
        paths=tuple(map(str, site.paths)),
        source=sources.source_line(site.eqn),
        shapes=tuple(aval.shape for aval in site.operands),
        dtype=choice.step.recipe.name if choice.step else site.written_dtype.name,
        reason=choice.reason,
        flops=site.flops,
        result_dtype=result.name,
        result_reason=choice.why_wide or "",
    )
