"""An output layer and its loss, in blocks of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests.helpers import equations, error, lowered, normal

F16, BF16 = "mixed_float16", "mixed_bfloat16"
VOCABULARY, BATCH, LENGTH = 200, 4, 23
PARAMS = {"embed": normal(0, VOCABULARY, 8), "bias": normal(1, VOCABULARY)}
TOKENS = jnp.asarray(np.random.default_rng(0).integers(0, VOCABULARY, (BATCH, LENGTH)))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def smoothed(logits, y):
    return optax.softmax_cross_entropy(
        logits, optax.smooth_labels(jax.nn.one_hot(y, VOCABULARY), 0.1)
    ).mean()


def with_accuracy(logits, y):
    loss = cross_entropy(logits, y).mean()
    return (
        loss
        + 0.1 * jnp.mean(logits.argmax(-1) == y)
        + 1e-2 * jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)
    )


def indexed(logits, y):
    return -jax.nn.log_softmax(logits.reshape(-1, VOCABULARY))[jnp.arange(y.size), y.ravel()].mean()


LOSSES = {
    "plain": lambda logits, y: cross_entropy(logits, y).mean(),
    "masked": lambda logits, y: (cross_entropy(logits, y) * (y > 50)).sum() / (y > 50).sum(),
    "masked vocabulary": lambda logits, y: cross_entropy(
        jnp.where(jnp.arange(VOCABULARY) < 190, logits, -1e9), y % 190
    ).mean(),
    "smoothed": smoothed,
    "shifted": lambda logits, y: cross_entropy(logits[:, :-1], y[:, 1:]).mean(),
    "without the first": lambda logits, y: cross_entropy(logits[:, 2:], y[:, :-2]).mean(),
    "flattened": lambda logits, y: cross_entropy(logits.reshape(-1, VOCABULARY), y.ravel()).mean(),
    "summed at once": lambda logits, y: (
        -jnp.sum(jax.nn.one_hot(y, VOCABULARY) * jax.nn.log_softmax(logits)) / y.size
    ),
    "soft cap": lambda logits, y: cross_entropy(9 * jnp.tanh(logits / 9), y).mean(),
    "with accuracy": with_accuracy,
}


def model(loss, flat=False):
    def fn(params, tokens):
        x = jnp.tanh(params["embed"][tokens[:, ::-1]])
        return loss((x.reshape(-1, 8) if flat else x) @ params["embed"].T + params["bias"], tokens)

    return fn


def sizes(fn, *args):
    return {v.aval.size for e in equations(jax.make_jaxpr(fn)(*args)) for v in e.outvars}


CASES = {name: model(loss) for name, loss in LOSSES.items()} | {
    "indexed": model(indexed, flat=True),
    "unflattened": model(
        lambda z, y: cross_entropy(z.reshape(BATCH, LENGTH, -1), y).mean(), flat=True
    ),
}


@pytest.mark.parametrize("fn", CASES.values(), ids=CASES)
def test_as_in_float32_and_never_whole(fn):
    cast = jax.value_and_grad(js.autocast(fn, F16, logits="blockwise"))
    ours, exact = (jax.jit(f)(PARAMS, TOKENS) for f in (cast, jax.value_and_grad(fn)))
    assert max(map(error, jax.tree.leaves(ours), jax.tree.leaves(exact))) < 3e-3
    assert max(sizes(cast, PARAMS, TOKENS)) < TOKENS.size * VOCABULARY / 3


def test_the_weights_gradient_is_summed_in_float32(run):
    loss = lambda w, x: jax.nn.logsumexp(x @ w, -1).sum()
    w, x = jnp.zeros((2, 16)), jnp.ones((1, 300_001, 2))
    grad = run(jax.grad(lowered(loss, BF16, logits="blockwise")))(w, x)
    assert set(grad.ravel().tolist()) == {300_001 / 16}


@pytest.mark.parametrize(
    "loss, reason",
    [
        (lambda z, y: jax.nn.softmax(z), "returned"),
        (lambda z, y: cross_entropy(z - z.mean((0, 1)), y).mean(), "reduces across tokens"),
    ],
)
def test_logits_that_must_stay_whole_are_right_and_explained(loss, reason):
    fn = model(loss)
    assert reason in js.explain(fn, F16, logits="blockwise")(PARAMS, TOKENS).whole_logits[0]
    with pytest.warns(UserWarning, match="logits='blockwise' found no output layer"):
        ours = lowered(fn, F16, logits="blockwise")(PARAMS, TOKENS)
    assert error(ours, fn(PARAMS, TOKENS)) < 3e-3


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("shape", [(BATCH, LENGTH), (BATCH * LENGTH,)])
def test_a_sharded_batch_is_not_gathered(mode, shape):
    loss = lambda w, x, y: cross_entropy(x @ w.T, y).mean()
    args = PARAMS["embed"], normal(2, *shape, 8), TOKENS.reshape(shape)
    expected = jax.jit(jax.grad(loss))(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (mode,), devices=jax.devices("cpu"))):
        args = jax.device_put(args, (jax.P(), jax.P("d"), jax.P("d")))
        compiled = jax.jit(jax.grad(lowered(loss, F16, logits="blockwise"))).lower(*args).compile()
        assert error(compiled(*args), expected) < 3e-3
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(("width", "rows"), [(8, 512), (64, 1024), (128, 2048), (1024, 2048)])
def test_a_narrow_layer_has_smaller_blocks(width, rows):
    def loss(w, x, labels):
        return cross_entropy(x @ w, labels).mean()

    shapes = (width, 65536), (16384, width)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    labels = jax.ShapeDtypeStruct((16384,), jnp.int32)
    assert max(sizes(jax.grad(js.autocast(loss, BF16)), *args, labels)) == rows * 65536
