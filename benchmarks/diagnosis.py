"""The time and peak memory of `diagnose` and `tune` on distilgpt2, beside a float32 gradient's."""

import multiprocessing
import resource
import time
from typing import Any

import jax
import numpy as np
from measuring import example, report

import jmp_scaling as js

CANDIDATES = ["mixed_float8", "mixed_bfloat16", "float32"]
WORK = {
    "float32 gradient": lambda fn: jax.jit(jax.grad(fn)),
    "diagnose": lambda fn: js.diagnose(fn, "mixed_float16", loss_scale=1024),
    "tune": lambda fn: js.tune(fn, CANDIDATES, max_error=0.08, progress=False),
}


def measure(name: str) -> dict[str, Any]:
    read_text = example("corpus").read_text
    params, loss_fn, tokenizer = example("gpt2").load("distilbert/distilgpt2")
    tokens = np.array(tokenizer.encode(read_text(None)[:5000]).ids[:130]).reshape(2, 65)
    start = time.perf_counter()
    jax.block_until_ready(WORK[name](loss_fn)(params, tokens))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
    return {"work": name, "seconds": time.perf_counter() - start, "process peak MiB": peak}


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        report(pool.map(measure, WORK, chunksize=1))
