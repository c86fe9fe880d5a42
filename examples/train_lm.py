"""Trains one float32 transformer under several policies, and compares their held-out losses."""

import argparse
import contextlib
import functools
import hashlib
import math
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import checkpoints
import jax
import numpy as np
import optax
from corpus import read_text, sample_batch, split_tokens
from flags import policy_name, positive
from reference import in_float32, peak_mib
from transformer import SMALL, Transformer, init_params, loss_fn

import jmp_scaling as js


class Size(NamedTuple):
    model: Transformer
    rows: int
    length: int  # Of a row, which is one more than the model reads.
    learning_rate: float

    @property
    def loss_fn(self) -> Any:
        return functools.partial(loss_fn, model=self.model)


STEPS, ROWS, LENGTH = 2000, 32, 33
SIZES = {
    "small": Size(SMALL, ROWS, LENGTH, 3e-3),
    "medium": Size(Transformer(width=768, layers=12, heads=12), 8, 1025, 6e-4),
    "large": Size(Transformer(width=2048, layers=16, heads=16), 16, 1025, 2e-4),
}
WEIGHTS = {
    "master": js.with_master_weights,
    "kahan": js.with_kahan_summation,
    "stochastic": lambda tx: js.with_stochastic_rounding(tx, jax.random.key(1)),
}


def make_optimizer(steps: int, size: Size = SIZES["small"]) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, size.learning_rate, steps // 20, steps)
    return optax.chain(js.clip_by_global_norm(1.0), optax.adamw(schedule))


def load_data(path: Path | None, length: int = LENGTH) -> tuple[np.ndarray, np.ndarray]:
    return split_tokens(np.frombuffer(read_text(path).encode(), np.uint8).astype(np.int32), length)


def held_out_loss(params: Any, rows: np.ndarray, size: Size = SIZES["small"]) -> float:
    """Always in float32, and on at most 2048 rows, spread evenly."""
    loss = in_float32(size.loss_fn)

    @jax.jit
    def each(params: Any, rows: jax.Array) -> jax.Array:
        return jax.lax.map(lambda row: loss(params, row[None]), rows, batch_size=size.rows)

    return float(each(params, rows[:: -(-len(rows) // 2048)]).mean())


def train(
    policy: str, tokens: np.ndarray, options: argparse.Namespace
) -> tuple[js.TrainState, float, float]:
    """The last state, the tokens a second after the first step, and the step's peak MiB."""
    size = SIZES[options.size]
    batch = functools.partial(sample_batch, tokens, rows=size.rows, length=size.length)
    optimizer = make_optimizer(options.steps, size)
    if options.weights:
        optimizer = WEIGHTS[options.weights](optimizer)
    settings = {"saved_activations": options.saved_activations, "rewrites": not options.no_rewrites}
    init, step = js.make_train_step(size.loss_fn, optimizer, policy, **settings)
    state = init(init_params(batch(0), size.model, options.seed))
    run = {
        "text": hashlib.sha256(tokens).hexdigest(),
        "steps": options.steps,
        "weights": options.weights or "",
    }
    if options.size != "small":  # A run of the default size records none.
        run["size"] = options.size
    newer = {"seed": options.seed, **{name: str(value) for name, value in settings.items()}}

    with contextlib.ExitStack() as stack:
        manager = None
        if options.checkpoint:
            name = re.sub(r"\W+", "_", str(js.get_policy(policy)))
            manager = stack.enter_context(checkpoints.manager_for(options.checkpoint / name))
            flags = "text, --steps, --size, --weights, --seed, --saved-activations or --no-rewrites"
            state, run = checkpoints.resume(manager, state, run, flags, newer)
            if state.step:
                print(f"{policy}: resuming after step {state.step}")
        start, clock = int(state.step), math.nan
        compiled = step.lower(state, batch(0)).compile()
        monitor = stack.enter_context(js.Monitor(options.steps - start, description=policy))
        for done in range(start + 1, options.steps + 1):
            state, metrics = compiled(state, batch(done))
            monitor.update(metrics)
            if manager and (done % options.save_every == 0 or done == options.steps):
                manager.save(done, state, custom_metadata=run)
            if done == start + 1:
                jax.block_until_ready(state)
                clock = time.perf_counter()
        jax.block_until_ready(state)
        timed = (options.steps - start - 1) * size.rows * (size.length - 1)
        speed = timed / (time.perf_counter() - clock) if timed else math.nan
    return state, speed, peak_mib(compiled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--policy",
        nargs="+",
        action="extend",
        type=policy_name,
        help="default: float32 mixed_float16 mixed_bfloat16",
    )
    add("--text", type=Path, metavar="FILE", help="default: the Python reference in pydoc_data")
    add("--size", choices=SIZES, default="small", help="medium needs 16 GB, large fills an H100")
    add("--steps", type=positive, default=STEPS)
    add("--weights", choices=WEIGHTS, help="how 16-bit parameters are updated (default: master)")
    add("--saved-activations", choices=["int8"], help="how the backward pass stores activations")
    add("--no-rewrites", action="store_true", help="only cast, as with rewrites=False")
    add("--seed", type=int, default=0, help="of the first parameters")
    add("--checkpoint", type=Path, metavar="DIR", help="save there, and resume from there")
    add("--save-every", type=positive, default=250, metavar="STEPS")
    options = parser.parse_args()

    size = SIZES[options.size]
    tokens, held_out = load_data(options.text, size.length)
    columns = ("held-out loss", "final scale", "skipped", "tokens/s", "peak MiB")
    lines = [f"{'policy':<24}" + "".join(f"{name:>14}" for name in columns)]
    for policy in options.policy or ["float32", "mixed_float16", "mixed_bfloat16"]:
        state, speed, peak = train(policy, tokens, options)
        loss, scale = held_out_loss(state.params, held_out, size), js.get_loss_scale(state)
        del state  # The next run needs its memory.
        lines.append(
            f"{policy:<24}{loss:>14.4f}{scale.scale:>14g}{scale.total_skips:>14}"
            f"{speed:>14.0f}{peak:>14.0f}"
        )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
