"""`diagnose`: runs a pass in float32 and under a policy, and explains how the two differ.

The float32 pass gives the range of each matmul's tensors. The mixed pass gives the first inf or
NaN. More passes then tell the causes apart, and check the rules that the report suggests.
"""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jmp_scaling._autocast.options import Options
from jmp_scaling._base.checks import as_scale, check_callable
from jmp_scaling._base.tree import PyTree
from jmp_scaling._diagnosis.advice import (
    error_limit,
    explain_error,
    fewest_to_widen,
    widenable,
    widening_rules,
)
from jmp_scaling._diagnosis.faults import Fault, Outcome, checked_pass
from jmp_scaling._diagnosis.report import GRADIENTS, VALUES, Cause, Diagnosis, MatmulStats
from jmp_scaling._diagnosis.rewrite_check import check_rewrites
from jmp_scaling._diagnosis.stats import TensorStats, measure_tensor, overflow_at, safe_scales
from jmp_scaling._diagnosis.tensor_formats import dtype_of, format_of, has_zeroed_rows, scale_axes
from jmp_scaling._formats.format import FLOAT32, is_wide
from jmp_scaling._jax.names import Op, op
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._policy import PolicyLike
from jmp_scaling._reports.explain import describe
from jmp_scaling._train.frozen import Filter, Trainable


def diagnose(
    fn: Callable[..., PyTree],
    policy: PolicyLike,
    *,
    loss_scale: float = 1.0,
    trainable: Trainable = None,
    **options: Any,
) -> Callable[..., Diagnosis]:
    """Says why a mixed-precision pass is not finite or is far from float32, and what to change.

    It runs the forward and backward pass one operation at a time, under the policy and as written,
    and again to check any rules that it suggests. So call it outside `jit`, and expect callbacks
    to run more than once. It changes no argument. A `shard_map` counts as one operation. It also
    compiles the gradient as a train step does, and names any rewrite that spoils a leaf of it.

    Args:
        fn: The loss function as written, without `autocast`. It returns a real scalar, or a tuple
            that starts with one. Its first argument is differentiated.
        policy: As for `autocast`.
        loss_scale: The loss scale to try.
        trainable: As for `make_train_step`.
        **options: Any of `autocast`'s options, such as `rules`.

    Returns:
        A function of `fn`'s arguments that returns a `Diagnosis`.

    Examples:
        >>> loss_fn = lambda p, x: jnp.mean(x @ p["w"]) / 1000
        >>> params, x = {"w": jnp.eye(2)}, 1e5 * jnp.eye(2)
        >>> report = js.diagnose(loss_fn, "mixed_float16")(params, x)
        >>> report.cause, report.rules
        ('forward_overflow', {'^w$': 'float32'})
    """
    check_callable(fn)
    settings, scale = Options.create(policy, **options), as_scale(loss_scale, "loss_scale")
    find_frozen = Filter(trainable)

    def diagnosed(params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> Diagnosis:
        def trace(options: Options) -> Passes:
            return Passes.of(fn, options, find_frozen, (params, *args), kwargs)

        return _diagnose(trace, settings, scale)

    return diagnosed


def _diagnose(trace: Callable[[Options], Passes], options: Options, scale: float) -> Diagnosis:
    passes = trace(options)
    settings, choices = passes.call.planner.options, passes.call.choices
    rows = tuple(MatmulStats(describe(matmul, choice), {}) for matmul, choice in choices)
    with_zeroed_rows = set()

    def record(x: jax.Array, number: int, name: str) -> None:
        if name in VALUES + GRADIENTS and x.size:
            tensors = rows[number].tensors
            matmul, choice = choices[number]
            format, axes = format_of(matmul, choice, name), scale_axes(matmul, name)
            stats = measure_tensor(x, format, axes, scale if name in GRADIENTS else 1)
            tensors[name] = tensors[name].merged(stats) if name in tensors else stats
            if has_zeroed_rows(x, matmul, choice, name):
                with_zeroed_rows.add(number)

    def run_at(scale: float) -> Outcome:
        return checked_pass(passes, settings, scale)

    exact, mixed = checked_pass(passes, None, 1, record), run_at(scale)
    errors, total_error = relative_errors(mixed.grads, exact.grads, scale)
    paths = [passes.call.inputs[i].leaf_path for i in passes.call.trained]
    mixed = mixed._replace(grads=[])  # Frees their memory for the passes below.

    fault = mixed.fault if exact.finite else exact.fault
    cause = _cause(exact, fault, lambda: scale > 1 and not run_at(1).fault)
    wide: list[int] = []  # The matmuls to keep in float32.
    if exact.finite and cause in ("forward_overflow", "backward_overflow", "rounding"):
        wide = sorted(_matmuls_to_widen(passes, min(scale, 1), rows))
    if fault and fault.matmul is not None:  # Report the user's matmul, not a cast that we added.
        eqn, info = choices[fault.matmul][0].eqn, rows[fault.matmul].info
        fault = dataclasses.replace(
            fault, operation=op(eqn), source=info.source, scope=info.scope, paths=info.paths
        )
    low, high = safe_scales(
        (stats, FLOAT32 if number in wide else dtype_of(*choices[number], name))
        for number, row in enumerate(rows)
        for name, stats in row.tensors.items()
        if name in GRADIENTS
    )
    limit, check = error_limit(choices), None
    if exact.finite:
        check = check_rewrites(trace, passes, exact.grads, scale, limit)
    if check and check.at_fault:
        cause, fault, wide = "rewrite", None, []
        errors, total_error = check.errors, check.total_error
    if cause is None and total_error > limit:
        cause, wide = explain_error(passes, exact.grads, scale, min(low, high), limit)
    if cause == "loss_scale" and high >= scale:
        # What overflows is not a matmul's gradient, so search for the highest finite scale.
        powers = range(math.ceil(math.log2(scale)))
        high = 2.0 ** (bisect.bisect(powers, False, key=lambda n: not run_at(2.0**n).finite) - 1)
    return Diagnosis(
        finite=math.isfinite(total_error) if cause == "rewrite" else mixed.finite,
        cause=cause,
        fault=fault,
        rules=widening_rules(wide, passes.call) if wide else {},
        loss=mixed.loss,
        float32_loss=exact.loss,
        loss_scale=scale,
        safe_scales=(low, high) if exact.finite else None,
        matmuls=rows,
        gradient_errors=dict(zip(paths, errors, strict=True)),
        gradient_error=total_error,
        blamed=tuple(wide),
        drowned=tuple(sorted(with_zeroed_rows)),
        compiled_error=check.total_error if check else None,
        rewrites_at_fault=check.at_fault if check else (),
    )


def _cause(exact: Outcome, fault: Fault | None, fine_unscaled: Callable[[], bool]) -> Cause | None:
    """Returns a fault's cause. `fine_unscaled()` says whether a loss scale of 1 gives no fault."""
    if fault is None:
        return None
    if fault.phase == "input" or fault.operation == Op.GATHER:  # An index out of range gives NaN.
        return "input"
    if exact.fault and is_wide(jnp.dtype(fault.dtype)):
        return "float32"
    if fault.phase == "backward" and fine_unscaled():
        return "loss_scale"
    is_outside_matmuls = fault.matmul is None and fault.operation != Op.SHARD_MAP
    if is_outside_matmuls and is_wide(jnp.dtype(fault.dtype)):  # No narrow value is out of range.
        return "rounding"
    return "forward_overflow" if fault.phase == "forward" else "backward_overflow"


def _matmuls_to_widen(passes: Passes, scale: float, rows: Sequence[MatmulStats]) -> set[int]:
    """Returns the fewest matmuls to keep in float32 so that a pass at `scale` has no fault."""
    call, choices = passes.call, passes.call.choices

    def too_large(number: int, name: str, stats: TensorStats) -> bool:
        factor = scale if name in GRADIENTS else 1
        return stats.largest * factor >= overflow_at(dtype_of(*choices[number], name))

    def fault_with(wide: set[int]) -> Fault | None:
        options = call.planner.options.with_rules(widening_rules(wide, call))
        return checked_pass(passes, options, scale).fault

    candidates = widenable(choices)
    needed = {i for i in candidates if any(too_large(i, *x) for x in rows[i].tensors.items())}
    return fewest_to_widen(needed, candidates, fault_with)
