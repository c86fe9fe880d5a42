"""Times each framework's recipe against that framework's own mixed precision, in bfloat16.

The model is a small transformer encoder or a convnet, with dropout and AdamW. A framework that is
not installed is left out.
"""

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from measuring import interleaved, repeatable, report

import jmp_scaling as js

POLICY = "mixed_bfloat16"
SIZES = {"small": (8, 32, 64), "large": (16, 128, 512)}  # Batch, length and width.
Call = Callable[[], Any]


def with_keras(x: np.ndarray, is_ours: bool) -> Call:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    keras.config.set_dtype_policy("float32" if is_ours else POLICY)
    width = x.shape[-1]
    h = inputs = keras.Input(x.shape[1:])
    for _ in range(2):
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, width // 4)(h, h))
        hidden = layers.Dropout(0.1)(layers.Dense(4 * width, "relu")(h))
        h = layers.LayerNormalization()(h + layers.Dense(width)(hidden))
    model = keras.Model(inputs, h)
    model.compile(keras.optimizers.AdamW(), "mse")
    if is_ours:
        js.keras.autocast(model, POLICY)
    return functools.partial(model.train_on_batch, x, x)


def with_nnx(x: np.ndarray, is_ours: bool) -> Call:
    """The two lines for a trainer that takes an optimizer and a loss function."""
    from flax import nnx

    width, shared = x.shape[-1], dict(dtype=None if is_ours else jnp.bfloat16, rngs=nnx.Rngs(0))

    class Block(nnx.Module):
        def __init__(self) -> None:
            self.attend = nnx.MultiHeadAttention(4, width, decode=False, **shared)
            self.up = nnx.Linear(width, 4 * width, **shared)
            self.down = nnx.Linear(4 * width, width, **shared)
            self.first, self.second = (nnx.LayerNorm(width, **shared) for _ in range(2))
            self.drop = nnx.Dropout(0.1, rngs=shared["rngs"])

        def __call__(self, h: jax.Array) -> jax.Array:
            h = self.first(h + self.attend(h))
            return self.second(h + self.down(self.drop(nnx.relu(self.up(h)))))

    loss_fn, tx = lambda model, x: jnp.mean((model(x) - x) ** 2), optax.adamw(1e-3)
    if is_ours:
        loss_fn, tx = js.nnx.autocast(loss_fn, POLICY), js.mixed_precision(tx, POLICY)
    model = nnx.Sequential(Block(), Block())

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(loss_fn)(model, x)
        optimizer.update(model, grads)
        return loss

    return functools.partial(step, model, nnx.Optimizer(model, tx, wrt=nnx.Param), x)


def with_torchax(x: np.ndarray, is_ours: bool) -> Call:
    import torch
    from torch import nn

    width = x.shape[-1]
    block = lambda: [nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()]
    module = nn.Sequential(*block(), *block(), nn.Dropout(0.1), nn.Conv1d(width, width, 1))
    x = x.swapaxes(1, 2).copy()
    if is_ours:
        params, buffers, apply = js.torchax.extract(module)

        def loss_fn(params: Any, buffers: Any, key: jax.Array, x: jax.Array) -> Any:
            out, buffers = apply(params, buffers, key, x)
            return jnp.mean((out - x) ** 2), buffers

        init, step = js.make_train_step(loss_fn, optax.adamw(1e-3), POLICY, has_state=True)
        return repeatable(step, init(params, buffers), jax.random.key(0), x)
    optimizer, batch = torch.optim.AdamW(module.parameters()), torch.tensor(x)

    def own_step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = ((module(batch) - batch) ** 2).mean()
        loss.backward()
        optimizer.step()

    return own_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, rows = parser.parse_args().rounds, []
    for package, make in {"keras": with_keras, "flax": with_nnx, "torchax": with_torchax}.items():
        for size, shape in SIZES.items() if importlib.util.find_spec(package) else ():
            x = np.random.default_rng(0).normal(size=shape).astype("float32")
            times = interleaved({"own": make(x, False), "ours": make(x, True)}, rounds)
            (own, _), (ours, spread) = times["own"], times["ours"]
            row = {"own ms": own, "time ratio": ours / own, "spread": spread}
            rows.append({"framework": package, "size": size} | row)
    report(rows)


if __name__ == "__main__":
    main()
