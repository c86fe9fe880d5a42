"""Trains one float32 transformer under several policies, and compares their held-out losses."""

import argparse
import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from corpus import read_text, sample_batch, split_tokens
from transformer import init_params, loss_fn

import jmp_scaling as js

STEPS, ROWS, LENGTH = 2000, 32, 33
WEIGHTS = {
    "master": js.with_master_weights,
    "kahan": js.with_kahan_summation,
    "stochastic": lambda tx: js.with_stochastic_rounding(tx, jax.random.key(1)),
}


def make_optimizer(steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps)
    return optax.chain(js.clip_by_global_norm(1.0), optax.adamw(schedule))


def load_data(path: Path | None) -> tuple[np.ndarray, np.ndarray]:
    return split_tokens(np.frombuffer(read_text(path).encode(), np.uint8).astype(np.int32), LENGTH)


def held_out_loss(params: Any, rows: np.ndarray) -> float:
    """Always in float32, and on at most 2048 rows, spread evenly."""
    rows = rows[:: -(-len(rows) // 2048)]
    return float(jax.jit(loss_fn)(js.cast_floating(params, "float32"), rows))


@contextlib.contextmanager
def checkpoints(folder: Path, run: dict[str, Any]) -> Iterator[Any]:
    """An orbax manager, which shows a checkpoint only once all of it is written."""
    import orbax.checkpoint as ocp

    settings = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(
            f"error: cannot use {folder}: {error.strerror}. Check --checkpoint."
        ) from None
    with ocp.CheckpointManager(
        folder.resolve(), options=settings, item_handlers=ocp.StandardCheckpointHandler()
    ) as manager:
        latest = manager.latest_step()
        if latest is not None and manager.metadata(latest).custom_metadata != run:
            raise SystemExit(
                f"error: {folder} holds a run with another text, --steps or --weights. Repeat "
                "those, or give --checkpoint a new folder."
            )
        yield manager


def train(policy: str, tokens: np.ndarray, options: argparse.Namespace) -> js.TrainState:
    optimizer = make_optimizer(options.steps)
    if options.weights:
        optimizer = WEIGHTS[options.weights](optimizer)
    init, step = js.make_train_step(loss_fn, optimizer, policy)
    state = init(init_params(sample_batch(tokens, 0, ROWS, LENGTH)))
    run = {
        "text": hashlib.sha256(tokens).hexdigest(),
        "steps": options.steps,
        "weights": options.weights or "",
    }

    with contextlib.ExitStack() as stack:
        manager = None
        if options.checkpoint:
            name = re.sub(r"\W+", "_", str(js.get_policy(policy)))
            manager = stack.enter_context(checkpoints(options.checkpoint / name, run))
            if manager.latest_step() is not None:
                import orbax.checkpoint as ocp

                state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
                print(f"{policy}: resuming after step {state.step}")
        start = int(state.step)
        monitor = stack.enter_context(js.Monitor(options.steps - start, description=policy))
        for done in range(start + 1, options.steps + 1):
            state, metrics = step(state, sample_batch(tokens, done, ROWS, LENGTH))
            monitor.update(metrics)
            if manager and (done % options.save_every == 0 or done == options.steps):
                manager.save(done, state, custom_metadata=run)
    return state


def policy_name(text: str) -> str:
    try:
        js.make_train_step(loss_fn, optax.identity(), text)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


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
    add("--steps", type=positive, default=STEPS)
    add("--weights", choices=WEIGHTS, help="how 16-bit parameters are updated (default: master)")
    add("--checkpoint", type=Path, metavar="DIR", help="save there, and resume from there")
    add("--save-every", type=positive, default=250, metavar="STEPS")
    options = parser.parse_args()

    tokens, held_out = load_data(options.text)
    lines = [f"{'policy':<24}{'held-out loss':>14}{'final scale':>14}{'skipped':>10}"]
    for policy in options.policy or ["float32", "mixed_float16", "mixed_bfloat16"]:
        state = train(policy, tokens, options)
        loss, scale = held_out_loss(state.params, held_out), js.get_loss_scale(state.opt_state)
        lines.append(f"{policy:<24}{loss:>14.4f}{scale.scale:>14g}{scale.total_skips:>10}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
