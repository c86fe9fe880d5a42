"""Recurrences, products of activations and float16 outliers are right with no rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import jmp_scaling as js
from tests import delicate_models
from tests.delicate_models import MODELS
from tests.helpers import error, matmuls, normal

BF16, F16 = "mixed_bfloat16", "mixed_float16"
W, X = normal(0, 64, 64, scale=0.1), normal(1, 16, 64)


def as_written(x, w, wide=False):
    return x @ w


def in_float32(x, w, wide=False):
    return jnp.matmul(x, w, precision="highest")


def by_hand(dtype, x, w, wide=False):
    x, w = x.astype(dtype), w.astype(dtype)
    return (in_float32(jnp.float32(x), jnp.float32(w)) if wide else x @ w).astype(jnp.float32)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
@pytest.mark.usefixtures("on_cpu")
def test_within_twice_the_error_of_a_careful_hand_cast(model):
    dtype, limit, w, x = MODELS[model]

    def output_and_gradient(fn):
        out, pullback = jax.vjp(lambda w: fn(w, x), w)
        scale = lax.stop_gradient(1 / jnp.abs(out).mean())
        return out, pullback(scale * np.sin(np.arange(out.size)).reshape(out.shape))

    with jax.default_matmul_precision("highest"):
        exact, careful = (
            jax.jit(lambda dense=dense: output_and_gradient(functools.partial(model, dense)))()
            for dense in (in_float32, functools.partial(by_hand, dtype))
        )
    cast = js.autocast(functools.partial(model, as_written), f"mixed_{dtype}")
    ours = jax.jit(lambda: output_and_gradient(cast))()
    assert 1e-5 < error(ours[0], exact[0]) < limit
    for mine, theirs, true in zip(ours, careful, exact, strict=True):
        assert error(mine, true) < 2 * error(theirs, true)


@pytest.mark.parametrize("name", ["state_space", "outlier_channel"])
def test_both_train_steps(name):
    dtype, limit, w, x = MODELS[model := getattr(delicate_models, name)]
    loss, policy = lambda w, x: jnp.mean(model(as_written, w, x) ** 2), f"mixed_{dtype}"
    expected = jax.jit(jax.value_and_grad(loss))(w, x)
    tx = js.with_loss_scaling(optax.sgd(1.0), js.LossScaleConfig(init_scale=1024))
    init, step = js.make_train_step(loss, tx, policy)
    module = nnx.Dict({key: nnx.Param(jnp.array(value)) for key, value in w.items()})
    nnx_step = js.nnx.make_train_step(lambda m, x: loss({k: m[k][...] for k in w}, x), policy)
    for metrics in (
        step(init(w), x)[1],
        nnx_step(module, nnx.Optimizer(module, tx, wrt=nnx.Param), x),
    ):
        assert error(metrics.loss, expected[0]) < limit
        assert error(metrics.grad_norm, optax.tree.norm(expected[1])) < 2 * limit


@pytest.mark.parametrize(
    "cell",
    [linen.LSTMCell, linen.OptimizedLSTMCell, linen.GRUCell, linen.SimpleCell, linen.MGUCell],
)
def test_ordinary_recurrent_networks_run_in_16_bits(cell):
    module, x = linen.RNN(cell(64)), jnp.ones((2, 50, 64))
    params = jax.eval_shape(module.init, jax.random.key(0), x)
    assert js.explain(module.apply, BF16)(params, x).flop_shares == {"bfloat16": 1}


@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("unrolled", [True, False])
def test_a_transformer_with_shared_weights_is_no_recurrence(norm_first, unrolled):
    before, after = (jax.nn.standardize, lambda x: x)[:: 1 if norm_first else -1]

    def layer(w, x):
        h = before(x)
        x = after(x + jax.nn.softmax((h @ w[0]) @ (h @ w[1]).T) @ (h @ w[2]) @ w[3])
        h = before(x)
        return after(x + (jax.nn.silu(h @ w[4]) * (h @ w[5])) @ w[6])

    def model(w, x):
        if unrolled:
            return functools.reduce(lambda x, _: layer(w, x), range(8), x)
        return lax.fori_loop(0, 8, lambda _, x: layer(w, x), x)

    assert js.explain(model, BF16)([W] * 7, X).flop_shares == {"bfloat16": 1}


def scanned(step, length=100):
    return lambda w, x: lax.scan(lambda h, _: (step(w, h), None), x, length=length)[0]


RECURRENCES = {
    "two factors": scanned(lambda w, h: h @ w[0] @ w[1]),
    "weight on the left": scanned(lambda w, h: (w[0] @ (w[1] @ h.T)).T),
    "beside a nonlinear term": scanned(lambda w, h: h @ w[0] @ w[1] + jnp.tanh(h)),
    "with resets": scanned(lambda w, h: jnp.where(X > 1, 0, jax.jit(jnp.matmul)(h, w[0])) @ w[1]),
    "while": lambda w, x: lax.while_loop(lambda h: h.sum() > 0, lambda h: h @ w[0] @ w[1], x),
    "two states": lambda w, x: lax.scan(
        lambda s, _: ((s[1] @ w[0], s[0] @ w[1]), None), (x, x), length=100
    )[0],
}


@pytest.mark.parametrize("fn", RECURRENCES.values(), ids=RECURRENCES)
def test_other_ways_to_write_a_linear_recurrence(fn):
    report = js.explain(fn, "mixed_float8")([W, W], X)
    assert [(row.role, row.dtype) for row in report.rows] == [("linear recurrence", "float32")] * 2


def test_a_readout_in_the_loop_and_a_short_loop_are_lowered():
    def model(w, x):
        step = lambda carry, _: ((carry[0] @ w[0], carry[1] + carry[0] @ w[1]), None)
        return scanned(lambda w, h: h @ w[2], 3)(w, lax.scan(step, (x, x), length=9)[0][1])

    dtypes = [row.dtype for row in js.explain(model, BF16)([W] * 3, X).rows]
    assert dtypes == ["float32", "bfloat16", "bfloat16"]


def test_explain_gives_their_share_and_a_rule_or_a_scope_lowers_them():
    def model(w, x):
        h = jnp.tanh(x @ w)
        with jax.named_scope("mix"):
            return h @ (h.T @ h)

    report = js.explain(model, BF16)(W, X)
    assert report.unsafe_share == pytest.approx(2 / 3)
    assert report.unsafe_share == pytest.approx(2 / 3)
    assert "FLOPs: neither operand is a weight. Fix: " in str(report)
    assert js.explain(model, BF16, rules={"mix": BF16})(W, X).flop_shares == {"bfloat16": 1}
    assert js.explain(js.precision_scope(BF16)(model), BF16)(W, X).unsafe_share == 0


def test_a_gradient_inside_autocast_follows_its_forward_matmul():
    def loss(w, x):
        h = jnp.tanh(x @ w)
        return jnp.sin(h.T @ jnp.cos(h)).sum()

    dtypes = [pair[0] for pair in matmuls(js.autocast(jax.grad(loss), BF16), W, X)]
    assert dtypes == ["bfloat16", "float32", "float32", "float32", "bfloat16"]


@pytest.mark.parametrize(
    "weight",
    [
        lambda w, a, b: a @ b,
        lambda w, a, b: w / jnp.linalg.norm(w, axis=0),
        lambda w, a, b: w / (a[:, 0] @ w @ b[0]),
        lambda w, a, b: jax.nn.standardize(w) * jnp.exp(b[:1]),
    ],
)
def test_a_weight_that_the_model_computes_is_lowered(weight):
    model = lambda v, x, *parts: jnp.tanh(x @ v) @ weight(*parts)
    assert js.explain(model, BF16)(W, X, W, W[:, :8], W[:8]).rows[-1].dtype == "bfloat16"


STREAMS = {
    "bias and dropout": lambda f, w, x: x + jnp.where(X > 1, 0, (f(x) + w[0]) / 0.9),
    "in a call": lambda f, w, x: x + jax.jit(f)(x),
    "parallel branches": lambda f, w, x: x + jnp.tanh(x @ w) @ w + f(x),
    "scaled": lambda f, w, x: 0.5 * x + 0.5 * f(x),
    "normalised first": lambda f, w, x: x + delicate_models.rms(f(x)),
    "added in the next iteration": lambda f, w, x: lax.scan(
        lambda s, _: ((t := s[0] + s[1], f(delicate_models.rms(t))), None), (x, x), length=2
    )[0][0],
}


@pytest.mark.parametrize("add", STREAMS.values(), ids=STREAMS)
def test_a_float16_result_that_joins_a_residual_stream_does_not_overflow(add):
    def model(w, x):
        branch = lambda x: (300 * jnp.tanh(x @ w)) @ (1e4 * w)
        return delicate_models.rms(add(branch, w, x)) @ w

    assert error(jax.jit(js.autocast(model, F16))(W, X), jax.jit(model)(W, X)) < 5e-3
    assert js.explain(model, F16)(W, X).flop_shares == {"float16": 1}
    assert "residual" not in str([row.result_reason for row in js.explain(model, BF16)(W, X).rows])


@pytest.mark.parametrize("policy", ["float32", BF16])
def test_a_float16_scope_needs_a_loss_scale(policy):
    loss = js.precision_scope(F16)(lambda w, x: 1e-8 * jnp.tanh(x @ w).sum())
    init, step = js.make_train_step(loss, optax.sgd(1.0), policy)
    with pytest.raises(ValueError, match="does not scale the loss.*with_loss_scaling"):
        step(init(W), X)
    init, step = js.make_train_step(loss, js.with_loss_scaling(optax.sgd(1.0)), policy)
    assert error(step(init(W), X)[1].grad_norm, jnp.linalg.norm(jax.grad(loss)(W, X))) < 5e-3


@pytest.mark.usefixtures("on_cpu")
def test_linear_attention_on_queries_keys_and_values_that_are_inputs():
    def attend(q, k, v):
        q, k = jax.nn.relu(q), jax.nn.relu(k)
        return q @ (k.mT @ v) / (q * k.sum(1, keepdims=True)).sum(-1, keepdims=True)

    args = [4 + normal(i, 2, 8192, 8) for i in range(3)]
    assert 1e-7 < error(jax.jit(js.autocast(attend, F16))(*args), jax.jit(attend)(*args)) < 1e-3
