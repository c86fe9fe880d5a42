"""Fine-tunes a float32 GPT-2 under a policy, after comparing its first gradient with float32's."""

from typing import Any

import finetuning
import gpt2
import jax
import numpy as np
import optax
from corpus import read_text
from reference import in_float32

import jmp_scaling as js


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
    options = finetuning.make_parser(
        __doc__, "distilbert/distilgpt2", "mixed_float16", 30
    ).parse_args()
    text = read_text(options.text)
    params, loss_fn, tokenizer = gpt2.load(options.model)
    data, policy = finetuning.Data.of(text, tokenizer), js.get_policy(options.policy)
    compare_gradients(loss_fn, params, data.batch(0), policy, dict(options.rule or ()))
    finetuning.finetune(loss_fn, params, data, 5e-5, options)


if __name__ == "__main__":
    main()
