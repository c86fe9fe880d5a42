"""Trains a small network whose parameters are stored in float16, and exports it in float32.

This example writes its own step from the library's parts. It needs only the base install.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scaling as js

POLICY = js.get_policy("p=f16,c=f16,o=f32")
BATCH = 64


def init_params(key: jax.Array) -> Any:
    def dense(key: jax.Array, rows: int, columns: int) -> Any:
        return {"w": jax.random.normal(key, (rows, columns)) / rows**0.5, "b": jnp.zeros(columns)}

    keys = jax.random.split(key, 3)
    return {
        "input": dense(keys[0], 8, 32),
        "norm": {"gain": jnp.ones(32), "bias": jnp.zeros(32)},
        "hidden": dense(keys[1], 32, 32),
        "output": dense(keys[2], 32, 4),
    }


def predict(params: Any, x: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[name]["w"] + params[name]["b"]

    h = jax.nn.gelu(dense("input", x))
    normed = jax.nn.standardize(h) * params["norm"]["gain"] + params["norm"]["bias"]
    return dense("output", h + jax.nn.gelu(dense("hidden", normed)))


def loss_fn(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((predict(params, x) - y) ** 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--export", metavar="FILE.npz", help="where to write the float32 weights")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    x = rng.normal(size=(4096, 8)).astype(np.float32)
    y = (3 * np.sin(x @ rng.normal(size=(8, 4)) / 3)).astype(np.float32)
    tx = js.mixed_precision(optax.chain(js.clip_by_global_norm(1.0), optax.adam(3e-3)), POLICY)

    @jax.jit
    def step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> Any:
        value_and_grad = js.scaled_value_and_grad(js.autocast(loss_fn, POLICY), opt_state)
        loss, grads = value_and_grad(js.cast_floating(params, jnp.float32), x, y)
        before = js.get_loss_scale(opt_state)
        updates, opt_state = tx.update(grads, opt_state, params)
        after = js.get_loss_scale(opt_state)
        norm = js.global_norm(grads) / before.scale
        metrics = js.StepMetrics(
            loss, None, ~after.found_inf, before.scale, norm, after.consecutive_skips
        )
        return optax.apply_updates(params, updates), opt_state, metrics

    params = POLICY.cast_to_param(init_params(jax.random.key(0)))
    opt_state = tx.init(params)
    with js.Monitor(progress=False) as monitor:
        for _ in range(options.epochs):
            for rows in rng.permutation(len(x)).reshape(-1, BATCH):
                params, opt_state, metrics = step(params, opt_state, x[rows], y[rows])
                monitor.update(metrics)
            line = "epoch {epoch:2}  loss {loss:.4f}  scale {loss_scale:g}  skipped {skipped}"
            print(line.format(**monitor.end_epoch()))

    exported = js.cast_floating(params, jnp.float32)
    dtypes = params["input"]["w"].dtype, exported["input"]["w"].dtype
    print("stored in {}, exported in {}: loss {:.4f}".format(*dtypes, loss_fn(exported, x, y)))
    if options.export:
        named = {f"{layer}/{k}": v for layer, group in exported.items() for k, v in group.items()}
        np.savez(options.export, **named)


if __name__ == "__main__":
    main()
