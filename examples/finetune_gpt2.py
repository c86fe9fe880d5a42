"""Fine-tunes a float32 GPT-2 under a policy, after comparing its first gradient with float32's."""

import argparse
from pathlib import Path
from typing import Any

import gpt2
import jax
import numpy as np
import optax
from corpus import read_text, sample_batch, split_tokens
from reference import in_float32

import jmp_scaling as js

ROWS, LENGTH = 2, 65


def gradient(loss_fn: Any, params: Any, batch: np.ndarray, config: js.LossScaleConfig) -> Any:
    """The unscaled gradient at the first scale that gives a finite one, as training would find."""

    @jax.jit
    def attempt(params: Any, scale: js.LossScaleState) -> Any:
        return js.unscale(js.scaled_value_and_grad(loss_fn, scale)(params, batch)[1], scale)

    scale = js.init_loss_scale(config)
    while not js.all_finite(grads := attempt(params, scale)):
        if not config.dynamic or scale.scale <= config.min_scale:
            break
        scale = js.update_loss_scale(scale, False, config)
    return grads


def compare_gradients(
    loss_fn: Any, params: Any, batch: np.ndarray, policy: js.Policy, rules: Any
) -> None:
    exact = jax.jit(jax.grad(in_float32(loss_fn)))(params, batch)
    ways = {
        "autocast": js.autocast(loss_fn, policy, rules=rules),
        f"whole model cast to {policy.compute_dtype}": lambda p, b: loss_fn(
            policy.cast_to_compute(p), b
        ),
    }
    for name, fn in ways.items():
        grads = gradient(fn, params, batch, js.LossScaleConfig.for_policy(policy))
        error = js.global_norm(optax.tree.sub(grads, exact)) / js.global_norm(exact)
        print(f"first gradient's error, {name}: {error:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--policy", default="mixed_float16", help="such as mixed_float8 or c=bf16,fp8=row")
    add("--rule", nargs=2, action="append", metavar=("REGEX", "POLICY"), help="an autocast rule")
    add("--text", type=Path, metavar="FILE", help="default: the Python reference in pydoc_data")
    add("--steps", type=int, default=30)
    options = parser.parse_args()
    rules = dict(options.rule or ())
    try:
        policy = js.get_policy(options.policy)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None

    text = read_text(options.text)
    params, loss_fn, tokenizer = gpt2.load(options.model)
    tokens, held_out = split_tokens(np.array(tokenizer.encode(text).ids, np.int32), LENGTH)
    held_out = held_out[:: -(-len(held_out) // 16)]
    compare_gradients(loss_fn, params, sample_batch(tokens, 0, ROWS, LENGTH), policy, rules)

    evaluate = jax.jit(in_float32(loss_fn))
    print(f"held-out loss before: {evaluate(params, held_out):.4f}")
    optimizer = optax.chain(js.clip_by_global_norm(1.0), optax.adamw(5e-5))
    init, step = js.make_train_step(loss_fn, optimizer, policy, rules=rules)
    state = init(params)
    with js.Monitor(options.steps, description=options.policy) as monitor:
        for index in range(options.steps):
            state, metrics = step(state, sample_batch(tokens, index, ROWS, LENGTH))
            monitor.update(metrics)
    loss = evaluate(state.params, held_out)
    print(f"held-out loss after: {loss:.4f} ({js.get_loss_scale(state).total_skips} steps skipped)")


if __name__ == "__main__":
    main()
