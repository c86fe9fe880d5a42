"""Times train steps side by side with the peers', and prints one table."""

import argparse
import importlib.util
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import h100_plan
import jax
import jax.numpy as jnp
import reference_models as models
from measuring import MIB, compiled, interleaved, peak_mib, report


class Work(NamedTuple):
    loss: Callable[..., Any]
    args: Any
    dtypes: tuple[str | None, ...] = (None,)  # None leaves the loss in float32.
    only: tuple[str, ...] = ()  # Limits the contenders.


def works(gpu: bool, toy: bool) -> dict[str, Work]:
    def update(leaves: int, width: int, only: tuple[str, ...] = ()) -> Work:
        params = [models.f32(width, width)] * leaves
        return Work(contenders.given_gradient, (params, params), only=only)

    def sized(make: Any, toy_sizes: Any, cpu_sizes: Any) -> Any:
        return make(*(toy_sizes if toy else () if gpu else cpu_sizes))

    halves = ("float16", "bfloat16") if gpu else ("bfloat16",)
    gpt = sized(models.gpt_args, (1, 64, 256, 2, 32), (2, 256, 1024, 4, 128))
    convnet = sized(models.convnet_args, (1, 4, 2, 8), (2, 32, 8, 28))
    stack = sized(models.stack_args, (2, 16), ())
    main = {
        "transformer": Work(models.gpt_loss, gpt, (*halves, "float8") if gpu else halves),
        "convnet": Work(models.convnet_loss, convnet, halves),
        "small batch": Work(models.stack_loss, stack, halves if gpu else (None,)),
        "update": update(2, 16) if toy else update(20, 1024),
    }
    rivals = ("ours", "jmp")
    return (
        main
        if gpu or toy
        else main
        | {
            "update, 10x": update(20, 3238, rivals),
            "100 leaves": update(100, 64, rivals),
            "1000 leaves": update(1000, 64, rivals),
        }
    )


def entrants(work: Work) -> list[tuple[str, Any, str | None]]:
    found = [("float32", contenders.float32, None)] + [
        (name, make, dtype)
        for name, make in contenders.installed().items()
        for dtype in work.dtypes
        if dtype != "float8" or name == "ours, make_train_step"
    ]
    return [entrant for entrant in found if entrant[0].startswith(work.only or "")]


def stepper(executable: Any, state: Any, batch: Any) -> Callable[[], Any]:
    def call() -> Any:
        nonlocal state
        state, result = executable(state, batch)
        return state, result

    return call


def planned(init: Any, step: Any, args: Any) -> dict[str, Any]:
    """The step in XLA's plan for an H100."""
    plan = h100_plan.plan(
        lambda *xs: step(*xs), jax.eval_shape(init, args[0]), args[1], donate_argnums=0
    )
    count = sum(math.prod(x.shape) for x in jax.tree.leaves(args[0]))
    branches = " conditional(" in plan.hlo  # Traffic inside a branch is not counted.
    return {
        "H100 temp MiB": plan.temp_bytes / MIB,
        "H100 bytes/param": "branches" if branches else plan.traffic_bytes / count,
    }


def torch_device(gpu: bool) -> str | None:
    if not gpu or not importlib.util.find_spec("torch"):
        return None
    import torch

    return (
        "cpu" if jax.default_backend() == "cpu" else "cuda" if torch.cuda.is_available() else None
    )


def measure(
    title: str, work: Work, options: argparse.Namespace, deadline: float
) -> list[dict[str, Any]]:
    params, batch = models.materialise(work.args)
    rows, calls = {}, {}
    for name, make, dtype in entrants(work):
        key = f"{name} {dtype}"
        rows[key] = row = {"work": title, "contender": name, "dtype": dtype or "float32"}
        if time.monotonic() > deadline:
            row["note"] = "out of time"
            continue
        print(f"{title}: {name}, {row['dtype']}", file=sys.stderr)
        init, step = make(work.loss, dtype)
        state = init(jax.tree.map(jnp.copy, params))
        executable, seconds = compiled(step, state, batch)
        calls[key] = stepper(executable, state, batch)
        row |= {
            "ms": "",
            "spread": "",
            "over jmp": "",
            "compile s": seconds,
            "peak MiB": peak_mib(executable),
        }
        if h100_plan.available() and not options.gpu and not work.only:
            row |= planned(init, step, work.args)
    if (device := torch_device(options.gpu)) and time.monotonic() < deadline:
        import torch_amp

        for dtype in [d for d in work.dtypes if d in ("float16", "bfloat16")]:
            calls[dtype], peak = torch_amp.make_step(
                work.loss.__name__, (params, batch), dtype, device
            )
            rows[dtype] = {"work": title, "contender": "PyTorch AMP", "dtype": dtype}
            rows[dtype]["peak MiB"] = peak if math.isfinite(peak) else ""

    times = interleaved(calls, options.rounds)
    for key, (median, spread) in times.items():
        rows[key] |= {"ms": median, "spread": f"{spread:.0%}"}
        dtype = rows[key]["dtype"]
        rivals = [k for k in (f"jmp {dtype}", f"jmp {work.dtypes[0]}") if k in times]
        if rivals:
            rows[key]["over jmp"] = median / times[rivals[0]][0]
    return list(rows.values())


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves room for PyTorch.
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gpu", action="store_true", help="real sizes, every dtype and PyTorch (default on a GPU)")
    add("--toy", action="store_true", help="tiny sizes, to test the benchmark itself")
    add("--work", nargs="+", metavar="NAME", help="only these rows")
    add("--rounds", type=int, default=21)
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    options.gpu |= jax.default_backend() != "cpu"
    chosen = works(options.gpu, options.toy)
    if unknown := set(options.work or ()) - set(chosen):
        parser.error(f"unknown work {sorted(unknown)}: choose from {list(chosen)}")
    # No compilation starts after seven minutes, so that a run on a GPU ends within eight.
    deadline = start + 7 * 60 if options.gpu else math.inf
    rows = [
        row
        for title in options.work or chosen
        for row in measure(title, chosen[title], options, deadline)
    ]
    report(rows, options.json)


if __name__ == "__main__":
    main()
