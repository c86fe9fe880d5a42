"""Times train steps side by side with the peers', and prints one table."""

import argparse
import importlib.util
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import compilers
import contenders
import jax
import jax.numpy as jnp
import reference_models as models
from measuring import interleaved, peak_mib, report

HALVES = ("float16", "bfloat16")
FUSED = "by hand, cuDNN attention"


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

    halves = HALVES if gpu else ("bfloat16",)
    gpt = sized(models.gpt_args, (1, 64, 256, 2, 32), (2, 256, 1024, 4, 128))
    convnet = sized(models.convnet_args, (1, 4, 2, 8), (2, 32, 8, 28))
    stack = sized(models.stack_args, (2, 16), ())
    main = {
        "transformer": Work(models.gpt_loss, gpt, (*halves, "float8") if gpu else halves),
        "convnet": Work(models.convnet_loss, convnet, halves),
        "small batch": Work(models.stack_loss, stack, halves if gpu else (None,)),
        "update": update(2, 16) if toy else update(20, 1024),
    }
    rivals = ("ours, make_train_step", contenders.BASELINE)
    if gpu:
        llama = sized(models.llama_args, (1, 128, 64, 256, 2, 32, 1), ())
        experts = (*rivals, FUSED, "PyTorch, eager", "PyTorch, compiled")
        return main | {"llama": Work(models.llama_loss, llama, ("bfloat16",), experts)}
    larger = {
        "update, 10x": update(20, 3238, rivals),
        "100 leaves": update(100, 64, rivals),
        "1000 leaves": update(1000, 64, rivals),
    }
    return main if toy else main | larger


class Entrant(NamedTuple):
    name: str
    dtype: str | None
    make: Any  # A contender, or None for PyTorch.


def entrants(work: Work, gpu: bool) -> list[Entrant]:
    found = [Entrant("float32", None, contenders.float32)] + [
        Entrant(name, dtype, make)
        for name, make in contenders.installed().items()
        for dtype in work.dtypes
        if dtype != "float8" or name == "ours, make_train_step"
    ]
    for dtype in (d for d in work.dtypes if gpu and d in HALVES):
        if work.loss in (models.gpt_loss, models.llama_loss):
            found.append(Entrant(FUSED, dtype, contenders.with_fused_attention))
        if torch_device():
            found += [Entrant(f"PyTorch, {mode}", dtype, None) for mode in ("eager", "compiled")]
    # If time runs out, the main comparison has been made.
    found.sort(key=lambda entrant: (entrant.dtype != "bfloat16", entrant.make is None))
    return [entrant for entrant in found if not work.only or entrant.name in work.only]


def torch_device() -> str | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if jax.default_backend() == "cpu":
        return "cpu"
    return "cuda" if torch.cuda.is_available() else None


def prepare(entrant: Entrant, work: Work, args: Any) -> tuple[Callable[[], Any], float]:
    """A compiled step to call again and again, and its peak MiB."""
    if entrant.make is None:
        import torch_amp

        compiled = entrant.name.endswith("compiled")
        return torch_amp.make_step(
            work.loss.__name__, args, entrant.dtype, torch_device(), compiled
        )
    init, step = entrant.make(work.loss, entrant.dtype)
    state = init(jax.tree.map(jnp.copy, args[0]))
    executable = step.lower(state, args[1]).compile()

    def call() -> Any:
        nonlocal state
        state, result = executable(state, args[1])
        return state, result

    return call, peak_mib(executable)


def planned(entrant: Entrant, work: Work) -> dict[str, Any]:
    """The step in XLA's plan for an H100."""
    init, step = entrant.make(work.loss, entrant.dtype)
    state = jax.eval_shape(init, work.args[0])
    plan = compilers.plan(lambda *xs: step(*xs), state, work.args[1], donate_argnums=0)
    count = sum(x.size for x in jax.tree.leaves(work.args[0]))
    branches = " conditional(" in plan.hlo  # Traffic inside a branch is not counted.
    return {
        "H100 plan temp MiB": plan.temp_mib,
        "H100 plan bytes/param": "branches" if branches else plan.traffic_mib * 2**20 / count,
    }


def cold_seconds(title: str, index: int, options: argparse.Namespace) -> float:
    """From nothing to the end of a first step. For a process of its own.

    Within one process, XLA would reuse what it learnt from autotuning the earlier contenders.
    """
    os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    jax.config.update("jax_enable_compilation_cache", False)
    work = works(options.gpu, options.toy)[title]
    entrant, args = entrants(work, options.gpu)[index], models.materialise(work.args)
    start = time.perf_counter()
    jax.block_until_ready(prepare(entrant, work, args)[0]())
    return time.perf_counter() - start


def measure(
    title: str, work: Work, options: argparse.Namespace, deadline: float
) -> list[dict[str, Any]]:
    args = None if options.cold else models.materialise(work.args)
    rows, calls = {}, {}
    for index, entrant in enumerate(entrants(work, options.gpu)):
        row = {"work": title, "contender": entrant.name, "dtype": entrant.dtype or "float32"}
        rows[entrant[:2]] = row
        if time.monotonic() > deadline:
            row["note"] = "out of time"
            continue
        print(", ".join(row.values()), file=sys.stderr)
        try:
            if options.cold:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    row["cold s"] = pool.apply(cold_seconds, (title, index, options))
                continue
            calls[entrant[:2]], peak = prepare(entrant, work, args)
        except Exception as error:  # A peer that this machine cannot run must not cost the table.
            if entrant.name.startswith("ours"):
                raise
            row["note"] = f"failed: {type(error).__name__}: {str(error).strip()[:80]!r}"
            continue
        row |= {"ms": "", "spread": "", "over by hand": ""}
        row["peak MiB"] = peak if math.isfinite(peak) else ""
        if compilers.available("H100") and not options.gpu and not work.only:
            row |= planned(entrant, work)

    times = interleaved(calls, options.rounds)
    for key, (median, spread) in times.items():
        rows[key] |= {"ms": median, "spread": f"{spread:.0%}"}
        for dtype in (None, "bfloat16", key[1]):  # The baseline in the same dtype, if there is one.
            if baseline := times.get((contenders.BASELINE, dtype)):
                rows[key]["over by hand"] = median / baseline[0]
        if fused := times.get((FUSED, key[1])):
            rows[key]["over cuDNN by hand"] = median / fused[0]
    return list(rows.values())


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves room for PyTorch.
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gpu", action="store_true", help="real sizes, every dtype and PyTorch (default on a GPU)")
    add("--toy", action="store_true", help="tiny sizes, to test the benchmark itself")
    add("--cold", action="store_true", help="time each first step, in a process of its own")
    add("--work", nargs="+", metavar="NAME", help="only these rows")
    add("--rounds", type=int, default=21)
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    options.gpu |= jax.default_backend() != "cpu"
    chosen = works(options.gpu, options.toy)
    if unknown := set(options.work or ()) - set(chosen):
        parser.error(f"unknown work {sorted(unknown)}: choose from {list(chosen)}")
    # No compilation starts after five minutes, so that a run on a GPU ends within eight.
    deadline = start + 5 * 60 if options.gpu else math.inf
    rows = [
        row
        for title in options.work or chosen
        for row in measure(title, chosen[title], options, deadline)
    ]
    report(rows, options.json)


if __name__ == "__main__":
    main()
