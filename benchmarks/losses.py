"""The held-out loss of the language model of examples/train_lm.py, in each format and storage."""

import argparse
import re
import sys
from typing import Any

import jax
import numpy as np
import optax
from measuring import example, report

import jmp_scaling as js

lm = example("train_lm")
# By name: a policy, and a wrapper for the optimizer.
WAYS = {
    **{p: (p, None) for p in ("float32", "mixed_bfloat16", "mixed_float16", "mixed_float8")},
    **{p: (p, None) for p in ("mixed_mxfp8", "mixed_int8", "mixed_nvfp4")},
    "8-bit Adam": ("float32", js.with_quantized_state),
    "bfloat16, plain": ("bfloat16", None),
    **{f"bfloat16, {name}": ("bfloat16", wrap) for name, wrap in lm.WEIGHTS.items()},
}


def held_out_losses(policy: str, wrap: Any, steps: int, seeds: int) -> np.ndarray:
    # Not `make_train_step`, which would give the plain way master weights.
    optimizer, (tokens, held_out) = lm.make_optimizer(steps), lm.load_data(None)
    config = js.LossScaleConfig.for_policy(policy)
    tx = js.with_loss_scaling(wrap(optimizer) if wrap else optimizer, config)

    @jax.jit
    def step(params: Any, opt_state: Any, batch: Any) -> Any:
        gradient = js.scaled_value_and_grad(js.autocast(lm.loss_fn, policy), opt_state)
        _, grads = gradient(js.cast_floating(params, "float32"), batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def train(seed: int) -> float:
        batch = lambda done: lm.sample_batch(tokens, seed * steps + done, lm.ROWS, lm.LENGTH)
        params = js.get_policy(policy).cast_to_param(lm.init_params(batch(0), seed=seed))
        opt_state = tx.init(params)
        for done in range(1, steps + 1):
            params, opt_state = step(params, opt_state, batch(done))
        return lm.held_out_loss(params, held_out)

    return np.array([train(seed) for seed in range(seeds)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=lm.STEPS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="REGEX", help="the ways to run")
    options = parser.parse_args()
    losses = {}
    for name, way in WAYS.items():
        if re.search(f"^float32|{options.only}", name):
            losses[name] = held_out_losses(*way, options.steps, options.seeds)
            print(name, losses[name], file=sys.stderr)  # The whole table takes about an hour.
    report(
        [
            {
                "way": name,
                "held-out loss": f"{each.mean():.4f}",
                "over float32": f"{each.mean() / losses['float32'].mean() - 1:+.2%}",
                "by seed": " ".join(f"{x:+.2%}" for x in each / losses["float32"] - 1),
            }
            for name, each in losses.items()
        ]
    )


if __name__ == "__main__":
    main()
