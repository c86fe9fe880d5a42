"""`tune`'s choice on a pretrained model, beside uniform formats.

Errors are on batches that `tune` did not see. Held-out losses are measured in float32.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np
import optax
from measuring import example, report

import jmp_scaling as js
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import analyze_call
from jmp_scaling._tuning.costs import Costs

NARROW, WIDE = "mixed_float8", "mixed_bfloat16"
MODELS = {
    "distilgpt2": ("gpt2", "distilbert/distilgpt2", 0.08),
    "SmolLM2": ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", 0.15),
}
UNSEEN = range(1000, 1004)
BATCH_FACTOR = 128  # The costs are for 16384 tokens.


def cost(loss_fn: Any, args: Any, policy: str, rules: Any) -> float:
    call = analyze_call(Options.create(policy, rules=rules, widen_params=True), loss_fn, args, {})
    trained = [x.number for x in call.inputs if x.is_parameter]
    costs = Costs.create([js.get_policy(NARROW)], trained, BATCH_FACTOR)
    as_written = sum(costs.of(matmul, None) for matmul, _ in call.choices)
    return sum(costs.of(matmul, choice.rewrite) for matmul, choice in call.choices) / as_written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    module, name, budget = MODELS[options.model]
    params, loss_fn, tokenizer = example(module).load(name)
    params, in_float32 = js.cast_floating(params, "float32"), example("reference").in_float32
    data = example("finetuning").Data.of(example("corpus").read_text(None), tokenizer)

    start = time.perf_counter()
    tuned = js.tune(loss_fn, [NARROW, WIDE], max_error=budget, batch_factor=BATCH_FACTOR)(
        params, data.batch(0)
    )
    print(f"{tuned}\n\ntune took {time.perf_counter() - start:.0f} s.\n", flush=True)
    ways = {
        "FP8": (NARROW, {}),
        "tune": (tuned.policy, tuned.rules),
        "bfloat16": (WIDE, {}),
    }
    exact = jax.jit(jax.grad(in_float32(loss_fn)))
    references, evaluate = (
        [exact(params, data.batch(i)) for i in UNSEEN],
        jax.jit(in_float32(loss_fn)),
    )
    optimizer, rows = optax.chain(js.clip_by_global_norm(1.0), optax.adamw(5e-5)), []

    @jax.jit
    def update(params: Any, opt_state: Any, grads: Any) -> Any:
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    @jax.jit
    def error(ours: Any, exact: Any) -> jax.Array:
        return js.global_norm(optax.tree.sub(ours, exact)) / js.global_norm(exact)

    for way, (policy, rules) in ways.items():
        # Without this option a CPU skips roundings that an accelerator makes.
        gradient = jax.jit(
            jax.grad(js.autocast(loss_fn, policy, rules=rules)),
            compiler_options={"xla_allow_excess_precision": False},
        )
        errors = [
            error(gradient(params, data.batch(i)), g)
            for i, g in zip(UNSEEN, references, strict=True)
        ]
        state = params, optimizer.init(params)
        for step in range(options.steps):
            state = jax.block_until_ready(update(*state, gradient(state[0], data.batch(step))))
        rows.append(
            {
                "way": way,
                "cost": cost(loss_fn, (params, data.batch(0)), policy, rules),
                "mean error": f"{np.mean(errors):.1%}",
                "worst error": f"{np.max(errors):.1%}",
                "held-out loss": f"{evaluate(state[0], data.held_out):.4f}",
            }
        )
    report(rows)


if __name__ == "__main__":
    main()
