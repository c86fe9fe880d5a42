"""Times a workload's train step on this machine's GPU: ours, the expert's and compiled PyTorch's.

Each contender runs in a process of its own. So it has all of the card's memory, and its first step
gains nothing from the autotuning of an earlier contender.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax
import layouts
import reference_models as models
import roofline
import workloads
from measuring import example, interleaved, peak_mib, repeatable, report
from workloads import WORKLOADS, Workload

EXPERT, PYTORCH = "expert", "PyTorch, compiled"  # Any other contender is a policy of ours.
SECONDS = 440  # For all contenders, so that `gpu.py` does not stop the part before its table.
Row = dict[str, object]


def estimate_on(device_kind: str, hlo: str) -> float | str:
    """The estimated milliseconds, or a blank for a card whose peaks are unknown."""
    try:
        return roofline.estimate_ms(hlo, chip) if (chip := roofline.chip_of(device_kind)) else ""
    except Exception as error:  # Another XLA may print what the parser cannot read.
        warnings.warn(f"No estimate: {error!r}", stacklevel=1)  # The timing is still worth having.
        return ""


def time_jax(contender: str, workload: Workload, rounds: int) -> Row:
    device = jax.devices()[0]
    if contender == EXPERT:
        init, step = workloads.expert_step(workload, "cudnn" if device.platform == "gpu" else "xla")
    else:
        init, step = workloads.our_step(workload, contender)
    params, *batch = models.materialise(workload.args)
    state, mesh = init(params), layouts.mesh_of(workload.layout, jax.devices())
    del params
    placement = layouts.shardings(workload.layout, mesh, state, batch)
    state, batch = jax.block_until_ready(jax.device_put((state, batch), placement, donate=True))
    start = time.perf_counter()
    with jax.set_mesh(mesh):
        step = jax.jit(step, donate_argnums=0, out_shardings=(placement[0], None))
        executable = step.lower(state, *batch).compile()
    call = repeatable(executable, state, *batch)
    _, (loss, _) = call()
    loss = float(loss)
    first_seconds = time.perf_counter() - start
    ms, spread = interleaved({contender: call}, rounds)[contender]
    hlo = executable.as_text()
    return {
        "ms": ms,
        "estimate ms": estimate_on(device.device_kind, hlo),
        "spread": f"{spread:.0%}",
        "peak MiB": peak_mib(executable),
        "cuDNN attention": "__cudnn$fmha" in hlo if workload.has_attention else "",
        "first loss": loss,
        "first step s": first_seconds,
    }


def time_pytorch(workload: Workload, rounds: int, toy: bool) -> Row:
    os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    import torch
    import torch_amp

    on_gpu = torch.cuda.is_available() or not toy
    args = models.seeded(workload.args)
    step = torch_amp.make_step(workload.loss.__name__, args, "cuda" if on_gpu else "cpu")
    start = time.perf_counter()
    loss = step()
    first_seconds = time.perf_counter() - start
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # Autotuning's buffers are no part of a step.
    ms, spread = interleaved({PYTORCH: step}, rounds)[PYTORCH]
    return {
        "ms": ms,
        "spread": f"{spread:.0%}",
        "peak MiB": torch.cuda.max_memory_allocated() / 2**20 if on_gpu else "",
        "first loss": loss,
        "first step s": first_seconds,
    }


def time_here(contender: str, flags: argparse.Namespace) -> Row:
    workload = workloads.toy(flags.workload) if flags.toy else WORKLOADS[flags.workload]()
    if contender == PYTORCH:
        return time_pytorch(workload, flags.rounds, flags.toy)
    jax.config.update("jax_enable_compilation_cache", False)
    return time_jax(contender, workload, flags.rounds)


def time_apart(contender: str, flags: argparse.Namespace, seconds: float) -> Row:
    """A contender's columns from a new process, or a note on why there are none."""
    if contender == PYTORCH and not importlib.util.find_spec("torch"):
        return {"note": "not installed"}
    command = [sys.executable, __file__, flags.workload, "--rounds", str(flags.rounds)]
    command += ["--contender", contender, *(["--toy"] if flags.toy else [])]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"note": "out of time"}
    # Standard output is what the report keeps, and a kernel's fallback is only a warning.
    for line in done.stderr.splitlines()[-30 if done.returncode else 0 :]:
        if done.returncode or "Warning" in line:
            print(f"{contender}: {line}")
    if done.returncode:
        return {"note": f"failed with status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def compare(flags: argparse.Namespace) -> list[Row]:
    peers = [EXPERT, PYTORCH] if flags.workload in workloads.IN_PYTORCH else [EXPERT]
    contenders, deadline = [*flags.policy, *peers], time.monotonic() + flags.seconds
    rows: dict[str, Row] = {}
    for index, contender in enumerate(contenders):
        # A slow contender leaves each later one half of an even share of the time.
        reserved = (len(contenders) - index - 1) * flags.seconds / len(contenders) / 2
        columns = time_apart(contender, flags, deadline - reserved - time.monotonic())
        rows[contender] = {"workload": flags.workload, "contender": contender} | columns
    for row in rows.values():
        for column, ratio in [("ms", "over expert"), ("estimate ms", "estimate over expert")]:
            if row.get(column) and rows[EXPERT].get(column):
                row[ratio] = row[column] / rows[EXPERT][column]
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--policy", nargs="+", type=example("flags").policy_name, default=["mixed_bfloat16"])
    add("--toy", action="store_true", help="tiny sizes, to rehearse on a CPU")
    add("--rounds", type=example("flags").positive, default=21)
    add("--seconds", type=float, default=SECONDS, help="for all contenders together")
    add("--json", type=Path, metavar="FILE")
    add("--contender", help="time only this one, in this process, and print its row as JSON")
    flags = parser.parse_args()
    if flags.contender:
        print(json.dumps(time_here(flags.contender, flags)))
        return
    rows = compare(flags)
    report(rows, flags.json)
    # PyTorch is a peer: a machine that cannot run it does not fail the comparison.
    if failed := [r["contender"] for r in rows if "note" in r and r["contender"] != PYTORCH]:
        raise SystemExit(f"error: no timing for {', '.join(failed)}")


if __name__ == "__main__":
    main()
