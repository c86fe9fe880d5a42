import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmp_scaling as js

BF16, X = "mixed_bfloat16", jnp.ones((4, 4))
either = pytest.mark.parametrize("autocast", [js.autocast, js.nnx.autocast])


@either
@pytest.mark.parametrize(
    "change, name",
    [
        (lambda state, y: state.update(mean=y), r"state\['mean'\]"),
        (lambda state, y: state.update(calls=1), r"state\['calls'\]"),
        (lambda state, y: state.pop("mean"), r"state\['mean'\]"),
        (lambda state, y: state["seen"].append(y), r"state\['seen'\]\[0\]"),
    ],
)
def test_a_lost_change_is_an_error(autocast, change, name):
    def fn(x, state):
        change(state, x + 1)
        return (x @ x).sum()

    with pytest.raises(ValueError, match=f"changes {name} in place"):
        autocast(fn, BF16)(X, state={"mean": X, "seen": []})


@either
def test_a_cache_under_jit(autocast):
    def layer(cache, x):
        cache["keys"] = x @ x
        return cache["keys"] @ x

    with pytest.raises(ValueError, match=r"cache\['keys'\]"):
        jax.jit(lambda x: autocast(layer, BF16)({"keys": x}, x))(X)


@either
@pytest.mark.parametrize("result", [lambda s: s, dict, lambda s: {"y": s["y"]}])
def test_a_change_that_is_returned(autocast, result):
    def fn(state):
        state["y"] = state["y"] @ X
        return result(state)

    assert autocast(fn, BF16)({"y": X})["y"][0, 0] == 4


def test_a_loss_function_owns_its_batch():
    def loss(model, batch):
        labels, batch["x"] = batch.pop("labels"), 2 * batch["x"]
        return jnp.mean(model(batch["x"]) * labels)

    batch, of_weight = {"x": X, "labels": X}, lambda w, batch: loss(lambda x: x @ w, batch)
    init, step = js.make_train_step(of_weight, optax.sgd(1), BF16, donate=False)
    assert step(init(X), batch)[1].loss == 8
    assert jax.value_and_grad(js.autocast(of_weight, BF16))(X, batch)[0] == 8
    model = nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(1), BF16), wrt=nnx.Param)
    assert js.nnx.make_train_step(loss, BF16)(model, optimizer, batch).loss == 8
    assert jax.jit(js.autocast(lambda batch: batch.pop("x") @ X, BF16))(batch)[0, 0] == 4


def test_mutable_collections_of_linen():
    norm = nn.BatchNorm(use_running_average=False)
    apply = js.autocast(norm.apply, BF16)
    _, new = apply(norm.init(jax.random.key(0), X), X, mutable=["batch_stats"])
    assert new["batch_stats"]["mean"][0] > 0
