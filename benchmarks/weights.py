"""The language model of examples/train_lm.py, with each way of storing its parameters."""

import argparse
from typing import Any

import jax
import optax
from measuring import example, report

import jmp_scaling as js

lm = example("train_lm")


def train(policy: str, wrap: Any, tokens: Any, steps: int) -> Any:
    tx = js.with_loss_scaling(wrap(lm.make_optimizer(steps)), js.LossScaleConfig.for_policy(policy))

    @jax.jit
    def step(params: Any, opt_state: Any, batch: Any) -> Any:
        gradient = js.scaled_value_and_grad(js.autocast(lm.loss_fn, policy), opt_state)
        _, grads = gradient(js.cast_floating(params, "float32"), batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = js.get_policy(policy).cast_to_param(
        lm.init_params(lm.sample_batch(tokens, 0, lm.ROWS, lm.LENGTH))
    )
    opt_state = tx.init(params)
    for done in range(1, steps + 1):
        params, opt_state = step(
            params, opt_state, lm.sample_batch(tokens, done, lm.ROWS, lm.LENGTH)
        )
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=lm.STEPS)
    steps = parser.parse_args().steps
    tokens, held_out = lm.load_data(None)
    wraps = {"plain": lambda tx: tx, **lm.WEIGHTS}
    rows: list[dict[str, Any]] = []
    losses = []
    for policy, way in [("float32", "plain")] + [
        (p, w) for p in ("bfloat16", "float16") for w in wraps
    ]:
        losses.append(loss := lm.held_out_loss(train(policy, wraps[way], tokens, steps), held_out))
        rows.append({"parameters": policy, "updates": way, "held-out loss": f"{loss:.4f}"})
        rows[-1]["over float32"] = f"{loss / losses[0] - 1:+.2%}"
    report(rows)


if __name__ == "__main__":
    main()
