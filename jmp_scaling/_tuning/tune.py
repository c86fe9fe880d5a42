"""`tune`: checks its arguments, estimates the errors, runs the search and builds the report."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.scopes import compute_policy
from jmp_scaling._base.checks import as_choice, as_flag, as_number, as_scale, check_callable
from jmp_scaling._base.extras import needs
from jmp_scaling._base.tree import PyTree
from jmp_scaling._measure.passes import Passes
from jmp_scaling._policy import Policy, PolicyLike, recipe_of
from jmp_scaling._reports.explain import describe, flop_shares
from jmp_scaling._train.frozen import Filter, Trainable
from jmp_scaling._tuning.alternatives import Alternative, Alternatives, Setting
from jmp_scaling._tuning.costs import Costs
from jmp_scaling._tuning.error_meter import ErrorMeter
from jmp_scaling._tuning.report import Tuning
from jmp_scaling._tuning.search import Frontier


def tune(
    fn: Callable[..., PyTree],
    candidates: Sequence[PolicyLike],
    *,
    max_error: float,
    by: Literal["gradient", "outputs"] = "gradient",
    several: bool = False,
    batch_factor: float = 1,
    loss_scale: float | None = None,
    trainable: Trainable = None,
    progress: bool = True,
    **options: Any,
) -> Callable[..., Tuning]:
    """Finds the cheapest policy and rules that keep the error against float32 within a budget.

    Two passes estimate every matmul's error in every candidate, and a few more measure whole
    choices. They run one operation at a time, so call it outside `jit`.

    Args:
        fn: The loss function as written, as for `diagnose`. With `by="outputs"`, any function.
        candidates: Policies, narrowest first.
        max_error: The budget for the relative L2 error: 0.05 is 5%.
        by: Which error to measure: that of the first argument's "gradient", or for inference that
            of all the floating-point "outputs".
        several: Whether to tune on several batches. Each argument after the first that is a list
            then holds one value for each batch, and the budget holds for every batch.
        batch_factor: How many times larger your real batch on one device is than the one given
            here. It changes only the costs: a weight's scaling pays off over many rows.
        loss_scale: The loss scale to measure at. By default 1, or 1024 if a candidate is float16.
        trainable: As for `make_train_step`.
        progress: Whether to show a progress bar, which needs tqdm.
        **options: Any of `autocast`'s options. Matmuls that `rules` or a scope covers are not
            tuned.

    Returns:
        A function of `fn`'s arguments that returns a `Tuning`.

    Examples:
        >>> params, x = {"hidden": jnp.eye(8), "out": jnp.eye(8) / 3}, jnp.ones((4, 8))
        >>> model = lambda p, x: x @ p["hidden"] @ p["out"]
        >>> options = dict(max_error=1e-4, by="outputs", progress=False)
        >>> report = js.tune(model, ["mixed_bfloat16", "float32"], **options)(params, x)
        >>> report.policy, report.rules
        ('mixed_bfloat16', {'^out$': 'float32'})
    """
    check_callable(fn)
    policies, budget = _as_candidates(candidates), as_number(max_error, "max_error")
    if not 0 < budget < math.inf:
        raise ValueError(f"max_error must be positive and finite, such as 0.05, not {max_error}.")
    of_outputs = as_choice(by, "by", "gradient", "outputs") == "outputs"
    if not 0 < (factor := as_number(batch_factor, "batch_factor")) < math.inf:
        raise ValueError(f"batch_factor must be positive and finite, such as 64, not {factor}.")
    if loss_scale is None:
        loss_scale = 1024 if any(p.compute_dtype == jnp.float16 for p in policies.values()) else 1
    scale = 1 if of_outputs else as_scale(loss_scale, "loss_scale")
    settings, find_frozen = Options.create(next(iter(policies)), **options), Filter(trainable)
    several, progress = as_flag(several, "several"), as_flag(progress, "progress")

    def tuned(params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> Tuning:
        calls = _batches(args, kwargs) if several else [(args, kwargs)]
        batches = [
            Passes.of(fn, settings, find_frozen, (params, *a), k, not of_outputs) for a, k in calls
        ]
        times = Costs.create(
            policies.values(), () if of_outputs else batches[0].call.trained, factor
        )
        with _progress_bar(progress) as advance:
            meter = ErrorMeter(batches, scale, of_outputs, advance)
            return _tune(Alternatives(batches[0].call, policies), meter, times, budget)

    return tuned


class _Measurement(NamedTuple):
    cost: float
    error: float
    setting: Setting


def _tune(alternatives: Alternatives, meter: ErrorMeter, times: Costs, budget: float) -> Tuning:
    matmuls, planner = alternatives.call.analysis.matmuls, alternatives.call.planner
    if not matmuls:
        raise ValueError("The function has no matmul or convolution, so there is nothing to tune.")
    # `table`, `squares` and `costs` have a row for each matmul and an entry for each alternative.
    table = [alternatives.of(matmul) for matmul in matmuls]
    squares = meter.estimates([[x.rewrite for x in row] for row in table])
    cost_as_written = sum(times.of(matmul, None) for matmul in matmuls)
    costs = [
        np.array([times.of(matmul, x.rewrite) / cost_as_written for x in row])
        for matmul, row in zip(matmuls, table, strict=True)
    ]
    frontier = Frontier(costs, squares)
    measured: list[_Measurement] = []

    def measure(selection: list[int]) -> float:
        setting = alternatives.setting([row[i] for row, i in zip(table, selection, strict=True)])
        cost = float(sum(row[i] for row, i in zip(costs, selection, strict=True)))
        error = meter.error(setting.applied_to(planner.options))
        measured.append(_Measurement(cost, error, setting))
        return error

    frontier.search(lambda index: measure(frontier.selection(index)), budget)
    # An estimated error of zero keeps a matmul narrow all along the frontier, and may be wrong. So
    # before giving up, try every matmul at its widest.
    bits = [np.array([x.bits for x in row]) for row in table]
    widest = [int(np.lexsort((s, -b))[0]) for b, s in zip(bits, squares, strict=True)]
    if all(m.error > budget for m in measured) and widest != frontier.selection(-1):
        measure(widest)
    # Take the cheapest within the budget, or else the most accurate.
    best = min(measured, key=lambda m: (max(m.error, budget), m.cost))
    final = dataclasses.replace(planner, options=best.setting.applied_to(planner.options))
    rows = tuple(describe(matmul, final.choose(matmul)) for matmul in matmuls)
    return Tuning(
        *best.setting,
        error=best.error,
        max_error=budget,
        cost=best.cost,
        flop_shares=flop_shares(rows),
        matmuls=rows,
        sensitivities=tuple(map(_errors_by_format, table, squares)),
        curve=tuple(sorted((m.cost, m.error) for m in measured)),
        estimated_curve=tuple(zip(frontier.costs.tolist(), frontier.errors.tolist(), strict=True)),
        in_loops=tuple(matmul.number for matmul in matmuls if matmul.location.repeats > 1),
        no_gain=tuple(i for i, each in enumerate(zip(bits, costs, strict=True)) if _no_gain(*each)),
    )


def _no_gain(bits: np.ndarray, costs: np.ndarray) -> bool:
    """Whether a matmul has alternatives of 8 bits or fewer, and a wider one beats them all."""
    narrow, wide = costs[bits <= 8], costs[bits > 8]
    return bool(narrow.size and wide.size and wide.min() <= narrow.min())


def _errors_by_format(row: Sequence[Alternative], squares: np.ndarray) -> dict[str, float]:
    pairs = zip(row, squares, strict=True)
    return {x.rewrite.recipe.name: math.sqrt(square) for x, square in pairs if x.rewrite}


def _as_candidates(candidates: object) -> dict[str, Policy]:
    """Returns the policies by name. Raises unless they are a list from narrowest to widest."""
    if isinstance(candidates, str) or not isinstance(candidates, Sequence) or not candidates:
        raise TypeError(
            "candidates must be a list of policies, such as ['mixed_float8', 'mixed_bfloat16'], "
            f"not {candidates!r}."
        )
    policies = {
        c if isinstance(c, str) else str(compute_policy(c)): compute_policy(c) for c in candidates
    }
    bits = {name: recipe_of(policy).forward.lhs.bits for name, policy in policies.items()}
    if any(bits[a] > bits[b] for a, b in itertools.pairwise(bits)):
        raise ValueError(
            f"candidates must go from the narrowest to the widest: "
            f"{sorted(bits, key=bits.__getitem__)}."
        )
    return policies


def _batches(
    args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> list[tuple[Sequence[PyTree], dict[str, PyTree]]]:
    """Returns each batch's arguments: its item of every list, and the other arguments whole."""
    is_list = lambda x: isinstance(x, list)
    counts = {len(x) for x in (*args, *kwargs.values()) if is_list(x)}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            "With several=True, pass each argument that differs between the batches as a list, all "
            f"of one length. Their lengths here are {sorted(counts)}."
        )
    pick = lambda x, i: x[i] if is_list(x) else x
    return [
        ([pick(x, i) for x in args], {k: pick(x, i) for k, x in kwargs.items()})
        for i in range(counts.pop())
    ]


@contextlib.contextmanager
def _progress_bar(is_shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the number of passes done, and a guess at the number left."""
    if not is_shown:
        yield lambda done, left: None
        return
    with needs("tqdm", "progress", "tune's progress bar (progress=False hides it)"):
        from tqdm.auto import tqdm

    def advance(done: int, left: int) -> None:
        bar.total = done + left
        bar.update(done - bar.n)

    with tqdm(desc="tune", unit="pass") as bar:
        yield advance
        advance(bar.n, 0)
        bar.refresh()
