"""Compiles a whole train step for a chip. The tables of `plans.py` are built on this."""

from collections.abc import Callable, Sequence
from typing import Any

import compilers
import jax
import optax
from workloads import TrainStep

import jmp_scaling as js

POLICY = "mixed_bfloat16"
FUSED = {"attention": "fused"}  # The default takes a kernel only on a live device.
Loss = Callable[..., jax.Array]
Rows = list[dict[str, object]]


def plan_of(
    train_step: TrainStep, args: Sequence[Any], chip: str = "H100", cards: int = 1
) -> compilers.Plan:
    """The plan of a whole step on `(params, *batch)`, with the batch split over `cards`."""
    lowered = _lowered(train_step, args, chip, cards)
    return compilers.compile_plan(lowered, chip, triton=chip == "B200")  # For its block formats.


def plans_in_each_pipeline(
    train_step: TrainStep, args: Sequence[Any], chip: str = "H100"
) -> dict[str, compilers.Plan]:
    """The plans with XLA's Triton matmuls, which are its default, and with cuBLASLt's alone."""
    lowered = _lowered(train_step, args, chip, 1)
    pipelines = {"Triton": True} if chip == "B200" else {"Triton": True, "cuBLASLt": False}
    return {name: compilers.compile_plan(lowered, chip, flag) for name, flag in pipelines.items()}


def _lowered(
    train_step: TrainStep, args: Sequence[Any], chip: str, cards: int
) -> jax.stages.Lowered:
    mesh = compilers.mesh(chip, cards)
    state = compilers.placed(jax.eval_shape(train_step.init, args[0]), mesh)
    with compilers.as_if_on(chip):
        return train_step.step.lower(state, *compilers.placed(args[1:], mesh, split=True))


def step_plan(
    loss: Loss,
    args: Sequence[Any],
    optimizer: optax.GradientTransformation,
    policy: str,
    chip: str = "H100",
    cards: int = 1,
    **options: object,
) -> compilers.Plan:
    """The plan of `make_train_step`'s step."""
    train_step = TrainStep(*js.make_train_step(loss, optimizer, policy, **options))
    return plan_of(train_step, args, chip, cards)
