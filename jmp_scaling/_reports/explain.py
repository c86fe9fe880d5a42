"""`explain`: reports what `autocast` would do to a function, from a trace alone.

It makes the same plan as `autocast`, and describes that plan instead of running it.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jmp_scaling._autocast import interpreter
from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.plan import all_matches
from jmp_scaling._autocast.transform import AnalyzedCall, analyze_call
from jmp_scaling._base.checks import check_callable
from jmp_scaling._base.selection import Selection
from jmp_scaling._base.tree import PyTree
from jmp_scaling._jax import matmuls, sources
from jmp_scaling._jax.derivatives import partial_vjp
from jmp_scaling._jax.evaluate import variables
from jmp_scaling._jax.versions import opened
from jmp_scaling._policy import PolicyLike
from jmp_scaling._reports.left_alone import LeftAlone, dtype_name, left_alone
from jmp_scaling._reports.regions import AttentionInfo, attentions_in, declined_in, whole_logits_in
from jmp_scaling._reports.table import Report, Table, as_text, short_source
from jmp_scaling._rewrites.interface import Plan
from jmp_scaling._rewrites.registry import list_rewrites
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._roles.role import Role
from jmp_scaling._train.frozen import Filter

_MOST_ROWS = 14
_MOST_LEFT_ALONE = 3


@dataclasses.dataclass(frozen=True)
class MatmulInfo:
    """A matmul or a convolution, and the precision that it gets.

    Attributes:
        name: The path of its parameter, or else its scope, or else its number as `#3`.
        scope: The named scopes around it.
        paths: The paths of the arguments' leaves that feed it.
        source: `file:line`.
        shapes: The shapes of its two operands.
        dtype: The name of the dtype that its operands get.
        reason: Why the operands get that dtype.
        flops: In the forward pass. A scan counts each iteration, a while loop counts one, and
            each branch of a conditional counts.
        result_dtype: The name of the dtype that its result is rounded to.
        result_reason: Why the result is float32 although the operands are narrower, or else empty.
        role: What it computes: "weight product", "head", "router", "attention scores", "attention
            average", "attention projection", "activation product", "linear recurrence", "weight
            factors" or "gradient".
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
    role: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The result of `explain`. Print it, or show it in a notebook.

    It starts with a verdict, and folds repeated layers into one row. `details()` has every row.

    Attributes:
        rows: Each matmul and convolution, in order.
        flop_shares: The share of their FLOPs in each dtype, by the dtype's name.
        opaque: The calls that `autocast` does not look into, as "primitive at file:line".
        rewrites: What the rewrites change, in lines such as "2 x max_pool: ...".
        attentions: Each attention, and how it runs.
        whole_logits: The output layers whose logits are not computed in blocks, and why.
        saved_bytes: What the gradient by the first argument keeps from the forward pass, besides
            the arguments. A compiler may keep less. None if there is no such gradient.
        fired: The names of the rewrites that apply on the default device, or on the arrays' mesh.
        declined: Other code that a rewrite recognizes and leaves as written, and why.
        left_alone: The matmuls, attentions and output layers that gain less than the policy offers,
            largest first. Each has `what`, `repeats`, `share`, `reason` and `fix`.
        saved_bytes_as_written: `saved_bytes` without `autocast`.
    """

    rows: tuple[MatmulInfo, ...]
    flop_shares: dict[str, float]
    opaque: tuple[str, ...]
    rewrites: tuple[str, ...] = ()
    attentions: tuple[AttentionInfo, ...] = ()
    whole_logits: tuple[str, ...] = ()
    saved_bytes: int | None = None
    fired: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()
    left_alone: tuple[LeftAlone, ...] = ()
    saved_bytes_as_written: int | None = None

    @property
    def unsafe_share(self) -> float:
        """The share of the FLOPs that stay in float32 because their role is precision-sensitive."""
        unsafe = [row for row in self.rows if row.role and Role(row.role).is_unsafe]
        flops = sum(row.flops for row in unsafe if row.dtype == "float32")
        return flops and flops / sum(row.flops for row in self.rows)

    def details(self) -> str:
        """Returns the report with nothing folded or left out, and with what each rewrite does."""
        parts = [*self._verdict(len(self.left_alone)), *self._tables(fold=False)]
        if self.rewrites:
            parts.append("\n  ".join(["Rewrites:", *self.rewrites]))
        if self.whole_logits:
            parts.append(
                "\n  ".join(["Logits that are not computed in blocks:", *self.whole_logits])
            )
        return as_text(parts)

    def _parts(self) -> list[str | Table]:
        return [*self._verdict(_MOST_LEFT_ALONE), *self._tables(fold=True)]

    def _verdict(self, most: int) -> list[str]:
        """Returns the first paragraph, with up to `most` items of each list."""
        if not self.rows and not self.opaque:
            return ["No matmuls or convolutions."]
        shares = ", ".join(f"{share:.1%} {dtype}" for dtype, share in self.flop_shares.items())
        lines = [f"FLOPs: {shares or 'none'}", f"Rewrites: {', '.join(self.fired) or 'none'}"]
        if self.saved_bytes:
            lines.append(f"Kept for the backward pass: {self.saved_bytes:,} bytes")
            if self.saved_bytes_as_written:
                lines[-1] += (
                    f", {self.saved_bytes / self.saved_bytes_as_written:.0%} of plain JAX's"
                )
        if self.left_alone:
            rest = len(self.left_alone) - most
            lines.append(f"Left alone (and {rest} smaller ones):" if rest > 0 else "Left alone:")
            lines += [f"  {item}" for item in self.left_alone[:most]]
        if self.declined:
            lines.append(f"Left as written: {_counted(self.declined)}")
        if self.opaque:
            fix = "To give a kernel 16-bit arguments, use cast_inputs."
            lines.append(f"Not looked into: {_counted(self.opaque)}. {fix}")
        return ["\n".join(lines)]

    def _tables(self, fold: bool) -> list[str | Table]:
        parts: list[str | Table] = []
        if self.rows:
            table = self._matmul_table(with_scopes=not fold)
            groups = table.repeats(varying=["#", "name"]) if fold else []
            flops = lambda group: sum(self.rows[i].flops for i in group)
            largest = sorted(sorted(groups, key=flops, reverse=True)[:_MOST_ROWS])
            parts.append(table.folded(largest) if fold else table.without_empty_columns())
            if len(groups) > _MOST_ROWS:
                parts.append(f"The largest {_MOST_ROWS} of {len(groups)} rows. See .details().")
        if self.attentions:
            table = self._attention_table()
            parts.append(table.folded(table.repeats(varying=["attention"])) if fold else table)
        return parts

    def _matmul_table(self, with_scopes: bool) -> Table:
        header = ["#", "name", "scope", "source", "shapes", "role", "dtype", "reason", "result"]
        cells = [
            [
                str(number),
                row.name,
                row.scope if with_scopes and row.scope != row.name else "",
                short_source(row.source),
                " x ".join(str(list(shape)) for shape in row.shapes),
                row.role,
                row.dtype,
                row.reason,
                ": ".join(filter(None, [row.result_dtype, row.result_reason])),
            ]
            for number, row in enumerate(self.rows)
        ]
        return Table(header, cells)

    def _attention_table(self) -> Table:
        header = ["attention", "source", "queries x keys", "runs as", "why not fused"]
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
        return Table([*header, "form", "kernels that fit"], cells)


def _counted(lines: Sequence[str]) -> str:
    counts = collections.Counter(lines).items()
    return "; ".join(f"{count} x {line}" if count > 1 else line for line, count in counts)


def explain(
    fn: Callable[..., PyTree], policy: PolicyLike, *, trainable: Selection = None, **options: Any
) -> Callable[..., Explanation]:
    """Reports the precision that `autocast` gives each matmul, without running the model.

    Args:
        fn: The function, as written.
        policy: As for `autocast`.
        trainable: As for `make_train_step`. It implies `widen_params=True`.
        **options: Any of `autocast`'s options but `loss_scale`, such as `rules`.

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
    given, find_frozen = Options.create(policy, **options), Filter(trainable)

    def explained(*args: PyTree, **kwargs: PyTree) -> Explanation:
        settings = given
        if trainable is not None:
            frozen = frozenset(find_frozen(args[0]))
            settings = dataclasses.replace(given, widen_params=True, frozen=frozen)
        call = analyze_call(settings, fn, args, kwargs)
        rows = tuple(describe(matmul, choice) for matmul, choice in call.choices)
        opaque = tuple(
            f"{matmuls.call_name(e)} at {sources.source_line(e)}" for e, _ in call.analysis.opaque
        )
        lenient = call.with_options(settings)
        plan = lenient.plan()
        fired = tuple(call.fired(plan))
        attentions = tuple(attentions_in(call))
        whole_logits = [
            f"#{matmul.number} at {short_source(sources.source_line(matmul.eqn))}: {reason}"
            for matmul, reason in whole_logits_in(call)
        ]
        return Explanation(
            rows,
            flop_shares(rows),
            opaque,
            rewrites=tuple(_rewrite_lines(fired, plan)),
            attentions=attentions,
            whole_logits=tuple(whole_logits),
            saved_bytes=_saved_bytes(call, plan),
            fired=fired,
            declined=tuple(dict.fromkeys(declined_in(lenient))),
            left_alone=left_alone(call, attentions),
            saved_bytes_as_written=_saved_bytes(call, None),
        )

    return explained


def _rewrite_lines(fired: Sequence[str], plan: Plan) -> Iterator[str]:
    """Yields a line for each rewrite, with the number of places. A whole pass counts as one."""
    matches, docstrings = list(all_matches(plan)), list_rewrites()
    for name in fired:
        summary = docstrings[name].partition("\n")[0].removesuffix(".")
        summary = summary[:1].lower() + summary[1:]
        own = [match.rewrite for match in matches if match.name == name]
        # A pattern may replace several equations in each place, by rewrites of several types.
        texts = [x.describe() or summary for x in own if x.describe() or type(x) is type(own[0])]
        texts += [summary for match in matches if name in match.rewrite.includes]
        counts = collections.Counter(texts) or {summary: 1}
        yield from (f"{count} x {name}: {text}" for text, count in counts.items())


def flop_shares(rows: Sequence[MatmulInfo]) -> dict[str, float]:
    """Returns each dtype's share of the FLOPs, largest first."""
    flops: collections.Counter[str] = collections.Counter()
    for row in rows:
        flops[row.dtype] += row.flops
    return {dtype: count / flops.total() for dtype, count in flops.most_common() if count}


def describe(matmul: Matmul, choice: Choice) -> MatmulInfo:
    """Returns the report's row for a matmul and the precision chosen for it."""
    result = matmul.eqn.outvars[0].aval.dtype
    if choice.rewrite and not choice.why_wide:
        result = choice.rewrite.recipe.result
    return MatmulInfo(
        name=next(filter(None, matmul.names), f"#{matmul.number}"),
        scope=matmul.scope_name,
        paths=tuple(matmul.paths),
        source=sources.source_line(matmul.eqn),
        shapes=tuple(aval.shape for aval in matmul.operands),
        dtype=dtype_name(matmul, choice),
        reason=choice.reason,
        flops=matmul.flops,
        result_dtype=result.name,
        result_reason=choice.why_wide or "",
        role=matmul.role.value,
    )


def _saved_bytes(call: AnalyzedCall, plan: Plan | None) -> int | None:
    """Returns what `jax.vjp` by the first argument keeps, besides the arguments themselves.

    Without a plan, the function runs as written. The result is None if there is no such
    derivative, or if a shape is symbolic.
    """
    as_written = functools.partial(interpreter.run, call.traced.jaxpr, (), None)
    run = as_written if plan is None else functools.partial(call.run, plan)

    def residuals(*values: jax.Array) -> list[jax.Array]:
        _, backward = partial_vjp(run, call.trained, values)
        return [x for x in jax.tree.leaves(backward) if isinstance(x, jax.core.Tracer)]

    try:
        body = opened(jax.make_jaxpr(residuals)(*call.values))
    except (ValueError, TypeError, NotImplementedError):
        # JAX has no derivative of a callback or a while loop, and inference needs none.
        return None
    kept = set(variables(body.outvars)).difference(body.invars, body.constvars)
    total = sum(v.aval.size * v.aval.dtype.itemsize for v in kept)
    return total if call.trained and isinstance(total, int) else None
