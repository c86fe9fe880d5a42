"""Runs the tests, the benchmarks and the main job on this machine's GPU, and writes one report.

It installs nothing and needs no network. Each part is stopped after eight minutes, and one whose
packages are missing is skipped.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SECONDS = 470
# Named here because `workloads.py` imports the package, which only the parts have on their path.
WORKLOADS = tuple(
    """
    gpt2 llama_1b llama_8b_layers vit_b resnet_50 gpt2_data gpt2_shard_map llama_fsdp llama_tensor
    in_bfloat16 behind_jit logits_in_aux dpo soft_cap dropout experts maml
    """.split()
)
_DESCRIBE = """
import jax
first = jax.devices()[0]
gib = (first.memory_stats() or {}).get("bytes_limit", 0) >> 30
kind = f"{first.device_kind} ({gib} GiB)"
print(f"{first.platform}: {jax.device_count()} x {kind}, jax {jax.__version__}")
"""


class Part(NamedTuple):
    arguments: list[str]  # For Python.
    needs: tuple[str, ...] = ()


def parts(toy: bool, card: str = "") -> dict[str, Part]:
    def tests(*paths: str) -> Part:
        options = ["-q", "--tb=short", "--skip-missing", "-m", "not slow"]
        if importlib.util.find_spec("xdist"):
            options += ["-n", str(min(os.cpu_count() or 1, 8))]
        options += ["--rehearse-gpu"] if toy else []
        return Part(["-m", "pytest", *options, *paths], ("pytest", "hypothesis"))

    def benchmark(script: str, *arguments: str) -> Part:
        return Part([f"benchmarks/{script}.py", *arguments, *(["--toy"] if toy else [])])

    gib = int(found[1]) if (found := re.search(r"(\d+) GiB", card)) else 0
    size = "large" if gib >= 70 else "medium"
    job = ["--steps", "3"] if toy else ["--size", size, "--steps", "40"]
    job += ["--policy", "float32", "mixed_bfloat16", "mixed_float16", "mixed_float8"]
    return {
        "tests-autocast": tests("tests/autocast", "tests/roles"),
        "tests-rewrites": tests("tests/rewrites", "tests/plans/test_tokamax.py"),
        "tests-training": tests("tests/train", "tests/nnx"),
        "tests-other": tests(
            *(
                f"--ignore=tests/{name}"
                for name in "autocast roles rewrites train nnx project plans".split()
            )
        ),
        **{name: benchmark("time_workloads", name) for name in WORKLOADS},
        "updates": benchmark("run", "--work", "small batch", "update"),
        "formats": benchmark("formats"),
        "main-job": Part(["examples/train_lm.py", *job], ("flax", "tqdm")),
    }


def run(part: Part, seconds: float = SECONDS) -> tuple[str, str]:
    """How a part ended, and what it printed."""
    if missing := [name for name in part.needs if not importlib.util.find_spec(name)]:
        return f"skipped, as {missing[0]} is not installed", ""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=out, stderr=err, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "failed: out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Workers would hold on to the GPU.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0), err.seek(0)
        printed = out.read() + ("" if outcome == "passed" else err.read()[-4000:])
    return f"{outcome} in {time.monotonic() - start:.0f} s", printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", nargs="*", help=f"any of {', '.join(parts(False))} (default: all)")
    add("--report", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    add("--toy", action="store_true", help="rehearse on a CPU, at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.part) - set(parts(options.toy)):
        parser.error(f"unknown part {sorted(unknown)}: choose from {list(parts(options.toy))}")
    # Asked of another process, since this one would hold GPU memory to the end.
    machine = run(Part(["-c", _DESCRIBE]))[1].strip()
    if not options.toy and not machine.startswith("gpu"):
        raise SystemExit(
            f"error: JAX sees no GPU ({machine}). Use `make gpu`, or rehearse with --toy."
        )
    known, outcomes = parts(options.toy, machine), []
    with options.report.open("w", encoding="utf-8", buffering=1) as report:
        report.write(f"# jmp_scaling on {machine}\n")
        for name in options.part or known:
            outcome, printed = run(known[name])
            outcomes.append(outcome)
            print(f"{name}: {outcome}", flush=True)
            report.write(f"\n## {name}: {outcome}\n\n```text\n{printed.strip()}\n```\n")
    print(f"The report is in {options.report}.")
    sys.exit(any(outcome.startswith("failed") for outcome in outcomes))


if __name__ == "__main__":
    main()
