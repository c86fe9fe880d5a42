"""What the fine-tuning examples share: their options, their data and their loop."""

import argparse
import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import checkpoints
import jax
import numpy as np
import optax
from corpus import sample_batch, split_tokens
from flags import policy_name, positive
from reference import in_float32, peak_mib

import jmp_scaling as js

ROWS, LENGTH = 2, 65


def make_parser(description: str, model: str, policy: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", default=model, help="a name on the hub, or a folder")
    add("--policy", default=policy, type=policy_name, help="such as mixed_float16 or mixed_mxfp8")
    add("--rule", nargs=2, action="append", metavar=("REGEX", "POLICY"), help="an autocast rule")
    add("--text", type=Path, metavar="FILE", help="default: the Python reference in pydoc_data")
    add("--steps", type=positive, default=steps)
    add("--checkpoint", type=Path, metavar="DIR", help="save there, and resume from there")
    add("--save-every", type=positive, default=250, metavar="STEPS")
    return parser


class Data(NamedTuple):
    tokens: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, text: str, tokenizer: Any) -> "Data":
        tokens, held_out = split_tokens(np.array(tokenizer.encode(text).ids, np.int32), LENGTH)
        return cls(tokens, held_out[:: -(-len(held_out) // 16)])

    def batch(self, step: int) -> np.ndarray:
        return sample_batch(self.tokens, step, ROWS, LENGTH)


def finetune(
    loss_fn: Any, params: Any, data: Data, rate: float, options: Any, trainable: str | None = None
) -> js.TrainState:
    """Trains with AdamW, and prints the held-out loss before and after. It uses up `params`."""
    evaluate = jax.jit(in_float32(loss_fn))
    rows = max(len(x) for path, x in params.items() if re.match("embed_tokens/|wte/", path))
    if (largest := max(data.tokens.max(), data.held_out.max())) >= rows:
        raise SystemExit(
            f"error: the tokenizer gives the id {largest}, and the model has only {rows}. Use the "
            "tokenizer.json that belongs to it."
        )
    print(f"held-out loss before: {evaluate(params, data.held_out):.4f}")
    # One row of each array tells two models apart.
    model = hashlib.sha256(
        b"".join(np.asarray(x[:1]).tobytes() for x in jax.tree.leaves(params) if x.ndim)
    )
    optimizer = optax.chain(js.clip_by_global_norm(1.0), optax.adamw(rate))
    init, step = js.make_train_step(
        loss_fn, optimizer, options.policy, rules=dict(options.rule or ()), trainable=trainable
    )
    state, manager = init(params), None
    run = {k: str(v) for k, v in vars(options).items() if k in ("policy", "rule", "rank", "base")}
    run |= {"text": hashlib.sha256(data.tokens).hexdigest(), "model": model.hexdigest()}
    with contextlib.ExitStack() as stack:
        if options.checkpoint:
            manager = stack.enter_context(checkpoints.manager_for(options.checkpoint))
            state, _ = checkpoints.resume(
                manager, state, run, "model, text, policy, rule, rank or base"
            )
        if start := int(state.step):
            print(f"resuming after step {start}")
        try:
            compiled = step.lower(state, data.batch(0)).compile()
        except ValueError as error:  # As for a rule that matches nothing.
            raise SystemExit(f"error: {error}") from None
        print(f"a step's memory: {peak_mib(compiled):.0f} MiB")
        remaining = range(start, options.steps)
        monitor = stack.enter_context(js.Monitor(len(remaining), description=options.policy))
        for index in remaining:
            # Not `compiled`, which on jax 0.10 refuses restored 4-bit weights.
            state, metrics = step(state, data.batch(index))
            monitor.update(metrics)
            if manager and ((index + 1) % options.save_every == 0 or index == remaining[-1]):
                manager.save(index + 1, state, custom_metadata=run)
    loss, skips = evaluate(state.params, data.held_out), js.get_loss_scale(state).total_skips
    print(f"held-out loss after: {loss:.4f} ({skips} steps skipped)")
    return state
