"""`diagnose` itself."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jmp_scaling._autocast.choice import Choice
from jmp_scaling._autocast.options import Options
from jmp_scaling._base.checks import as_scale, check_callable
from jmp_scaling._diagnosis import precision
from jmp_scaling._diagnosis.advice import fewest_wide, open_to_rules, widening_rules
from jmp_scaling._diagnosis.faults import Fault, Outcome, checked_pass
from jmp_scaling._diagnosis.report import GRADIENTS, VALUES, Cause, Diagnosis, MatmulStats
from jmp_scaling._diagnosis.stats import TensorStats, measure_tensor, overflow_at, safe_scales
from jmp_scaling._diagnosis.tensor_formats import dtype_of, format_of, is_drowned, scale_axes
from jmp_scaling._formats.format import FLOAT32, is_wide
from jmp_scaling._jax.names import Op, op
from jmp_scaling._measure.passes import Passes, relative_errors
from jmp_scaling._policy import PolicyLike
from jmp_scaling._reports.explain import describe
from jmp_scaling._roles.matmul import Matmul
from jmp_scaling._train.frozen import Filter, Trainable


def diagnose(
    fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    loss_scale: float = 1.0,
    trainable: Trainable = None,
    **options: Any,
) -> Callable[..., Diagnosis]:
    """Says why a mixed-precision pass is not finite or is far from float32, and what to change.

    It runs the forward and backward pass one operation at a time, under the policy and as written,
    and again to check any rules that it suggests. So call it outside `jit`, and expect callbacks
    to run more than once. It changes no argument. A `shard_map` counts as one operation.

    Args:
        fn: The loss function as written, without `autocast`. It returns a real scalar, or a tuple
            that starts with one. Its first argument is differentiated.
        policy: As for `autocast`.
        loss_scale: The loss scale to try.
        trainable: As for `make_train_step`.
        **options: Any of those of `autocast`, such as `rules`.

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

    def diagnosed(params: Any, /, *args: Any, **kwargs: Any) -> Diagnosis:
        return _diagnose(Passes.of(fn, settings, find_frozen, (params, *args), kwargs), scale)

    return diagnosed


def _diagnose(passes: Passes, scale: float) -> Diagnosis:
    settings, matmuls = passes.call.planner.options, passes.call.choices
    rows = tuple(MatmulStats(describe(site, choice), {}) for site, choice in matmuls)
    drowned = set()

    def record(x: jax.Array, number: int, role: str) -> None:
        if role in VALUES + GRADIENTS and x.size:
            tensors = rows[number].tensors
            site, choice = matmuls[number]
            format, axes = format_of(site, choice, role), scale_axes(site, role)
            stats = measure_tensor(x, format, axes, scale if role in GRADIENTS else 1)
            tensors[role] = tensors[role].merged(stats) if role in tensors else stats
            if is_drowned(x, site, choice, role):
                drowned.add(number)

    exact, mixed = checked_pass(passes, None, 1, record), checked_pass(passes, settings, scale)
    each, overall = relative_errors(mixed.grads, exact.grads, scale)
    paths = [(passes.call.origins[i] or ("",))[0] for i in passes.trained]
    mixed = mixed._replace(grads=[])

    fault = mixed.fault if exact.finite else exact.fault
    cause = _cause(exact, fault, lambda: scale > 1 and not checked_pass(passes, settings, 1).fault)
    wide: list[int] = []
    if exact.finite and cause in ("forward_overflow", "backward_overflow", "rounding"):
        wide = sorted(_fewest_wide(passes, settings, min(scale, 1), matmuls, rows) or ())
    gradients = [
        (stats, FLOAT32 if number in wide else dtype_of(*matmuls[number], role))
        for number, row in enumerate(rows)
        for role, stats in row.tensors.items()
        if role in GRADIENTS
    ]
    if fault and fault.matmul is not None:
        site, info = matmuls[fault.matmul][0], rows[fault.matmul].info
        fault = dataclasses.replace(
            fault,
            operation=op(site.eqn),
            source=info.source,
            scope=info.scope,
            paths=info.paths,
        )
    low, high = safe_scales(gradients)
    if cause is None and overall > (limit := precision.usual_error(matmuls)):
        cause, wide = precision.explain_error(passes, exact.grads, scale, min(low, high), limit)
    if cause == "loss_scale" and high >= scale:  # What overflows is not a matmul's gradient.
        powers = range(math.ceil(math.log2(scale)))
        high = 2.0 ** (
            bisect.bisect(
                powers, False, key=lambda n: not checked_pass(passes, settings, 2.0**n).finite
            )
            - 1
        )
    return Diagnosis(
        finite=mixed.finite,
        cause=cause,
        fault=fault,
        rules=widening_rules(wide, passes.call) if wide else {},
        loss=mixed.loss,
        float32_loss=exact.loss,
        loss_scale=scale,
        safe_scales=(low, high) if exact.finite else None,
        matmuls=rows,
        gradient_errors=dict(zip(paths, each, strict=True)),
        gradient_error=overall,
        blamed=tuple(wide),
        drowned=tuple(sorted(drowned)),
    )


def _cause(exact: Outcome, fault: Fault | None, fine_unscaled: Callable[[], bool]) -> Cause | None:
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


def _fewest_wide(
    passes: Passes,
    settings: Options,
    scale: float,
    matmuls: Sequence[tuple[Matmul, Choice]],
    rows: Sequence[MatmulStats],
) -> set[int] | None:
    def too_large(number: int, role: str, stats: TensorStats) -> bool:
        factor = scale if role in GRADIENTS else 1
        return stats.largest * factor >= overflow_at(dtype_of(*matmuls[number], role))

    def fault_with(wide: set[int]) -> Fault | None:
        return checked_pass(
            passes, settings.with_rules(widening_rules(wide, passes.call)), scale
        ).fault

    candidates = open_to_rules(matmuls)
    needed = {i for i in candidates if any(too_large(i, *x) for x in rows[i].tensors.items())}
    return fewest_wide(needed, candidates, fault_with)
