"""Compiles a whole train step for a chip. The tables of `plans.py` are built on this."""

from collections.abc import Callable, Sequence
from typing import Any

import compilers
import jax
import layouts
import optax
from workloads import TrainStep, Workload

import jmp_scaling as js

POLICY = "mixed_bfloat16"
FUSED = {"attention": "fused"}  # The default takes a kernel only on a live device.
Loss = Callable[..., jax.Array]
Rows = list[dict[str, object]]


def plan_of(
    train_step: TrainStep, args: Sequence[Any], chip: str = "H100", cards: int = 1
) -> compilers.Plan:
    """The plan of a whole step on `(params, *batch)`, with the batch split over `cards`."""
    lowered = _lowered(train_step, args, chip, "data", cards)
    return compilers.compile_plan(lowered, chip, triton=chip == "B200")  # For its block formats.


def plans_in_each_pipeline(
    train_step: TrainStep, workload: Workload, chip: str = "H100"
) -> dict[str, compilers.Plan]:
    """The plans with XLA's Triton matmuls, which are its default, and with cuBLASLt's alone."""
    cards = 1 if workload.layout == "one" else layouts.CARDS
    lowered = _lowered(train_step, workload.args, chip, workload.layout, cards)
    pipelines = {"Triton": True} if chip == "B200" else {"Triton": True, "cuBLASLt": False}
    return {name: compilers.compile_plan(lowered, chip, flag) for name, flag in pipelines.items()}


def _lowered(
    train_step: TrainStep, args: Sequence[Any], chip: str, layout: layouts.Layout, cards: int
) -> jax.stages.Lowered:
    mesh = layouts.mesh_of(layout, list(compilers.mesh(chip, cards).devices))
    given = jax.eval_shape(train_step.init, args[0]), tuple(args[1:])
    state, batch = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        given,
        layouts.shardings(layout, mesh, *given),
    )
    with compilers.as_if_on(chip), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return train_step.step.lower(state, *batch)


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
