"""What `saved_activations="int8"` saves in a real process, and the error that it adds."""

import argparse
import functools
import multiprocessing
import resource
from typing import Any

import jax
import numpy as np
import reference_models as models
import workloads
from measuring import example, interleaved, repeatable, report

import jmp_scaling as js

CHOICES = (None, "int8")
POLICIES = ("mixed_bfloat16", "float32")
PRETRAINED = {"distilbert/distilgpt2": "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct": "llama"}
Row = dict[str, Any]


def peak_resident_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.


def run_steps(policy: str, saved: str | None) -> Row:
    """Takes a few steps of a GPT. Only a new process has a peak of its own."""
    workload = workloads.gpt2(layers=8, width=256, vocab=256, batch=256, length=64)
    init, step = workloads.our_step(workload, policy, saved_activations=saved)
    params, tokens = models.materialise(workload.args)
    state = init(params)
    compiled = step.lower(state, tokens).compile()
    before = peak_resident_mib()
    ms, _ = interleaved({"step": repeatable(compiled, state, tokens)}, rounds=2)["step"]
    return {"policy": policy, "saved": saved, "step ms": ms} | {
        "peak MiB before the first step": before,
        "process peak MiB": peak_resident_mib(),
    }


def memory() -> list[Row]:
    jobs = [(policy, saved) for policy in POLICIES for saved in CHOICES]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(run_steps, jobs, chunksize=1)
    without = {row["policy"]: row["process peak MiB"] for row in rows if not row["saved"]}
    return [row | {"ratio": row["process peak MiB"] / without[row["policy"]]} for row in rows]


def distance(a: Any, b: Any) -> float:
    """The L2 distance between two gradients, relative to the second."""
    pairs = list(zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))
    return float(js.global_norm([x - y for x, y in pairs]) / js.global_norm(b))


def errors() -> list[Row]:
    """On 2 x 64 tokens. A CPU would skip some roundings to bfloat16, unless it is told not to."""
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    rows = []
    for name, module in PRETRAINED.items():
        params, loss, tokenizer = example(module).load(name)
        params = jax.tree.map(lambda x: x.astype("float32"), params)
        text = example("corpus").read_text(None)[:5000]
        tokens = np.array(tokenizer.encode(text).ids[:130]).reshape(2, 65)
        exact_loss, exact = jit(jax.value_and_grad(loss))(params, tokens)
        plain_loss, plain = jit(jax.value_and_grad(js.autocast(loss, POLICIES[0])))(params, tokens)
        for policy, (value, without) in zip(
            POLICIES, [(plain_loss, plain), (exact_loss, exact)], strict=True
        ):
            fn = js.autocast(loss, policy, saved_activations="int8")
            new_value, grads = jit(jax.value_and_grad(fn))(params, tokens)
            rows.append(
                {"model": name, "policy": policy, "same loss": bool(new_value == value)}
                | {"error": f"{distance(without, exact):.2%}"}
                | {"error with int8": f"{distance(grads, exact):.2%}"}
                | {"change of the gradient": f"{distance(grads, without):.2%}"}
            )
    return rows


if __name__ == "__main__":
    tables = {"memory": memory, "errors": errors}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    report(tables[parser.parse_args().table]())
