"""The time and peak memory of `diagnose` on distilgpt2, each beside a jitted float32 gradient's."""

import multiprocessing
import resource
import time
from typing import Any

import jax
import numpy as np
from measuring import example, report

import jmp_scaling as js


def measure(name: str) -> dict[str, Any]:
    read_text = example("corpus").read_text
    params, loss_fn, tokenizer = example("gpt2").load("distilbert/distilgpt2")
    tokens = np.array(tokenizer.encode(read_text(None)[:5000]).ids[:130]).reshape(2, 65)
    diagnosed = js.diagnose(loss_fn, "mixed_float16", loss_scale=1024)
    start = time.perf_counter()
    jax.block_until_ready(
        (diagnosed if name == "diagnose" else jax.jit(jax.grad(loss_fn)))(params, tokens)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
    return {"work": name, "seconds": time.perf_counter() - start, "process peak MiB": peak}


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        report(pool.map(measure, ["float32 gradient", "diagnose"], chunksize=1))
