"""What the compilers plan for a GPU, eight of them and a TPU. Needs none of the hardware."""

import argparse
import ast
import collections
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import compilers
import jax
from measuring import example, report, write_json
from plans_attention import lengths, masks
from plans_devices import devices, main_job, tpu, tpu_main_job
from plans_formats import tune_costs, widths
from plans_memory import lora, merged_lora, microbatched, microbatches, storage
from plans_rewrites import rewrites
from step_plans import FUSED, POLICY, Rows, plan_of, plans_in_each_pipeline
from workloads import WORKLOADS, TrainStep, Workload, expert_step, our_step, tokamax_step


def slowest_kernels(plan: compilers.Plan, count: int) -> Rows:
    """Kernels of one name and result, such as each layer's copy, share a row."""
    groups = collections.defaultdict(list)
    for kernel in plan.kernels:
        groups[kernel.kind, kernel.signature].append(kernel)
    rows = [
        {
            "estimate ms": sum(kernel.ms for kernel in group),
            "plan traffic MiB": sum(kernel.traffic_mib for kernel in group),
            "runs": sum(kernel.repeats for kernel in group),
            "kind": kind,
            "kernel": signature,
        }
        for (kind, signature), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["estimate ms"])[:count]


def _row(
    own: Mapping[str, compilers.Plan], expert: Mapping[str, compilers.Plan]
) -> dict[str, object]:
    """Compares each pipeline's plan with the expert's in the same, and takes the worse ratios."""
    times = {pipeline: own[pipeline].ms / expert[pipeline].ms for pipeline in own}
    plan = own[worse := max(times, key=times.__getitem__)]
    by_kind = dict.fromkeys(("matmul ms", "attention ms", "other ms"), 0.0)
    for kernel in plan.kernels:
        by_kind[f"{kernel.kind} ms"] += kernel.ms
    exchanged = [own[x].exchanged_mib / mib for x in own if (mib := expert[x].exchanged_mib)]
    return {
        "pipeline": worse,
        "estimate ms": plan.ms,
        "plan temp MiB": plan.temp_mib,
        "time ratio": times[worse],
        "temp ratio": max(own[x].temp_mib / expert[x].temp_mib for x in own),
        "exchange ratio": max(exchanged, default=""),
    } | by_kind


def workloads(
    names: Sequence[str] = tuple(WORKLOADS),
    policies: Sequence[str] = (POLICY,),
    chip: str = "H100",
    options: Mapping[str, object] = {},
    sizes: Mapping[str, object] = {},
    kernels: int = 0,
) -> Rows:
    """Each workload's step, as the expert's and under each policy, in the worse pipeline."""
    rows: Rows = []
    for name in names:
        workload = WORKLOADS[name](**sizes)
        steps, has_kernel = {"expert": expert_step(workload)}, workload.has_attention
        if by_hand := tokamax_step(workload):
            steps["expert, with tokamax"] = by_hand
            has_kernel |= "attention" in workload.with_tokamax
        chosen = {**(FUSED if has_kernel else {}), **options}
        steps |= {policy: our_step(workload, policy, **chosen) for policy in policies}
        plans = {way: plans_in_each_pipeline(x, workload, chip) for way, x in steps.items()}
        for way, own in plans.items():
            rows.append({"chip": chip, "workload": name, "way": way} | _row(own, plans["expert"]))
            for pipeline, plan in own.items() if kernels else ():
                print(f"The slowest kernels of {name}, {way}, with {pipeline}. ", end="")
                report(slowest_kernels(plan, kernels))
                print()
    return rows


def compile_time() -> Rows:
    """The CPU seconds to trace the whole `gpt2` step and compile it."""

    def from_cold(make: Callable[[Workload], TrainStep], layers: int) -> float:
        jax.clear_caches()
        workload, start = WORKLOADS["gpt2"](layers=layers), time.process_time()
        plan_of(make(workload), workload.args)
        return time.process_time() - start

    makers = expert_step, functools.partial(our_step, policy=POLICY, **FUSED)
    for make in makers:  # The first compilation also loads the libraries.
        from_cold(make, 1)
    rows: Rows = []
    for layers in (4, 12, 24):
        expert, ours = (from_cold(make, layers) for make in makers)
        rows.append({"layers": layers, "expert s": expert, "ours s": ours, "ratio": ours / expert})
    return rows


def tables(flags: argparse.Namespace) -> dict[str, tuple[Callable[[], Rows], str]]:
    """Each table, with a chip whose compiler it needs."""
    chip, options, sizes = flags.chip, dict(flags.option), dict(flags.size)
    on_gpu = {
        "workloads": lambda: workloads(
            flags.workload, flags.policy, chip, options, sizes, flags.kernels
        ),
        "masks": lambda: masks(chip, options, sizes),
        "rewrites": lambda: rewrites(flags.rewrite),
        "widths": widths,
        "tune_costs": tune_costs,
        "merged_lora": lambda: merged_lora(sizes),
        "main_job": lambda: main_job(flags.policy, chip),
    }
    on_gpu |= {f.__name__: f for f in (lengths, lora, storage, devices, microbatches, compile_time)}
    on_gpu["microbatched"] = microbatched
    on_tpu = {f.__name__: (f, "v5e") for f in (tpu, tpu_main_job)}
    return {name: (table, chip) for name, table in on_gpu.items()} | on_tpu


def assignment(text: str) -> tuple[str, object]:
    """Reads NAME=VALUE. A value that is no Python literal is a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, and got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    table = parser.add_argument("table", nargs="*")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--rewrite", nargs="+", default=[], help="for rewrites: only these")
    add = parser.add_argument_group("for workloads").add_argument
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--kernels", type=int, default=0, metavar="N", help="list each step's N slowest kernels")
    add = parser.add_argument_group(
        "for workloads and masks, and --size for merged_lora"
    ).add_argument
    assignments = dict(nargs="+", type=assignment, default=[], metavar="NAME=VALUE")
    add("--option", **assignments, help="of autocast, such as recompute=True")
    add("--size", **assignments, help="such as batch=4")
    add = parser.add_argument_group("for workloads and main_job").add_argument
    add("--policy", nargs="+", type=example("flags").policy_name, default=[POLICY])
    add("--chip", choices=compilers.GPUS, default="H100", help="also for masks")
    table.help = f"any of {', '.join(tables(parser.parse_args([])))} (default: all)"
    return parser


def main() -> None:
    parser = make_parser()
    flags = parser.parse_args()
    known = tables(flags)
    if unknown := set(flags.table) - set(known):
        parser.error(f"unknown table {sorted(unknown)}: choose from {list(known)}")
    rows: Rows = []
    for name in flags.table or known:
        table, chip = known[name]
        if chip in compilers.TPUS and (needed := compilers.missing(chip)):
            print(f"\nSkipped the table {name}: it needs {needed}.")
            continue
        compilers.require(chip)
        print(f"\n## {name}\n", flush=True)
        report(new := table())
        rows += new
    write_json(rows, flags.json)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
