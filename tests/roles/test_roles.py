"""Each matmul's role follows from what it computes, and from nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax

import jmp_scaling as js
from tests.constructs import CONSTRUCTS
from tests.helpers import bits, error, matmul_dtypes, normal

FP8, E4M3 = "mixed_float8", "float8_e4m3fn"
W, X = normal(0, 128, 128, scale=0.1), normal(1, 64, 128)


def roles(fn, *args, **options):
    return [row.role for row in js.explain(fn, "mixed_bfloat16", **options)(*args).rows]


def decisions(fn, policy, *args, **options):
    rows = js.explain(fn, policy, **options)(*args).rows
    return [(row.role, row.dtype, row.result_dtype) for row in rows]


def transformer(p, tokens):
    x = p["table"][tokens]
    q, k, v = (x @ p[name] for name in "qkv")
    x += jax.nn.softmax(q @ k.T) @ v @ p["o"]
    gates, _ = lax.top_k(x @ p["router"], 1)
    x += gates * (jax.nn.gelu(x @ (p["up"] + p["a"] @ p["b"])) @ p["down"])
    return -jax.nn.log_softmax(x @ p["table"].T)[:, 0].mean()


TRANSFORMER = dict.fromkeys(["table", *"qkvo", "router", "up", "down"], W) | {
    "a": W[:, :8],
    "b": W[:8],
}
ROLES = [
    *["attention projection"] * 3,
    "attention scores",
    "attention average",
    "attention projection",
    "router",
    *["weight product"] * 4,  # The adapter is applied apart from its weight.
    "head",
]


@pytest.mark.parametrize("tokens", [1, 2, 300])
@pytest.mark.parametrize("widen_params", [False, True])
def test_a_transformers_roles_at_any_length(tokens, widen_params):
    assert (
        roles(transformer, TRANSFORMER, np.zeros(tokens, int), widen_params=widen_params) == ROLES
    )


def test_neither_the_order_of_arguments_nor_a_closure_changes_a_role():
    tokens = np.arange(8)
    assert roles(lambda tokens, p: transformer(p, tokens), tokens, TRANSFORMER) == ROLES
    copies = jax.tree.map(np.array, TRANSFORMER)
    assert (
        roles(lambda tokens: transformer(jax.tree.map(jnp.asarray, copies), tokens), tokens)
        == ROLES
    )


def test_explain_prints_the_roles():
    assert "attention scores" in str(js.explain(transformer, FP8)(TRANSFORMER, np.arange(8)))


VARIED = X * np.logspace(-2, 2, 64, dtype=np.float32)[np.arange(64) * 27 % 64, None]
SPELLINGS = {
    "params first": lambda cast, f: cast(lambda w, x: f(x) @ w)(W, VARIED),
    "batch first": lambda cast, f: cast(lambda x, w: f(x) @ w)(VARIED, W),
    "closed over": lambda cast, f: cast(lambda x: f(x) @ W)(VARIED),
    "weight on the left": lambda cast, f: cast(lambda x, w: w @ f(x).T)(VARIED, W.T).T,
}


@pytest.mark.parametrize(
    "rows", [lambda x: x, lambda x: x[np.arange(64)]], ids=["input", "computed"]
)
def test_nvfp4_keeps_rows_of_varied_scale_however_the_layer_is_called(rows):
    cast = lambda fn: jax.jit(js.autocast(fn, "mixed_nvfp4"))
    first, *others = (spelling(cast, rows) for spelling in SPELLINGS.values())
    assert all(error(other, first) < 1e-6 for other in others)
    assert 0.1 < np.mean(list(map(error, np.array(first), np.array(VARIED @ W)))) < 0.15


def test_the_train_step_knows_its_parameters():
    def loss(p, x):  # Only the step knows that these factors are no data.
        return jnp.sum(jnp.tanh(x @ p["thin"])) + jnp.sum(jnp.tanh(x @ W) @ (p["a"] @ p["b"]))

    params = {"thin": W[:, :8], "a": W[:, :8], "b": W[:8]}
    thin, _, factors, product = js.explain(loss, FP8, widen_params=True)(params, X).rows
    assert thin.reason.endswith("smaller than min_dim=64")
    assert (factors.role, product.dtype) == ("weight factors", E4M3)
    init, step = js.make_train_step(lambda p, x: jnp.tanh(x @ p).sum(), optax.sgd(1.0), FP8)
    with pytest.warns(UserWarning, match="smaller than min_dim"):
        assert matmul_dtypes(step, init(W[:, :8]), X) == {"bfloat16"}


LOGGED = {
    "median": lambda h: jnp.median(lax.stop_gradient(h)),
    "median with a gradient": jnp.median,
    "argmax": lambda h: h.argmax(1),
    "entropy": lambda h: jax.nn.softmax(h).max(),
    "itself": lambda h: h,
}


def mlp(p, x, log=None):
    hidden = jnp.tanh(x @ p[0]) @ p[1]
    out = jnp.tanh(hidden) @ p[2]
    return jnp.mean(out**2), log and (log(hidden), log(out))


@pytest.mark.parametrize("log", LOGGED.values(), ids=LOGGED)
@pytest.mark.parametrize("policy", [FP8, "mixed_float16"])
def test_a_logged_value_changes_nothing(log, policy):
    expected = decisions(mlp, policy, [W] * 3, X)
    assert decisions(lambda *xs: mlp(*xs, log), policy, [W] * 3, X) == expected
    assert {dtype for _, dtype, _ in expected} == {E4M3 if policy == FP8 else "float16"}


def test_the_gradient_keeps_its_bits_when_a_median_is_logged():
    def grad(log):
        cast = js.autocast(lambda p: mlp(p, X, log), FP8)
        return jax.jit(jax.grad(cast, has_aux=True))([W] * 3)[0]

    assert bits(grad(LOGGED["median"])) == bits(grad(None))


def test_statistics_beside_other_results_or_in_a_callback_change_nothing():
    def model(w, x, log):
        out = jnp.tanh(x @ w) @ w
        if log:
            jax.debug.print("{}", jnp.median(out))
        return {"median": LOGGED["median"](out) if log else 0, "out": out}

    with_logs, without = (decisions(model, FP8, W, X, log) for log in (True, False))
    assert with_logs == without


def test_a_head_that_feeds_only_a_second_loss_is_still_a_head():
    def losses(w, x):
        hidden = jnp.tanh(x @ w)
        return jnp.sum(hidden @ w), jax.nn.logsumexp(hidden @ w)

    assert roles(losses, W, X)[-1] == "head"


@pytest.mark.parametrize("outputs", [1024, 1088])
def test_a_wide_regression_layer_is_no_head(outputs):
    params, x = [jnp.ones((256, 256)), jnp.ones((256, outputs))], jnp.ones((8, 256))

    def loss(p, x):
        out = jnp.tanh(x @ p[0]) @ p[1]
        return jnp.mean((out - 1) ** 2), out

    assert decisions(loss, FP8, params, x)[1][:2] == ("weight product", E4M3)


@pytest.mark.parametrize(
    "activation",
    [lambda h: h / (1 + jnp.exp(-h)), lambda h: jax.nn.standardize(h * jnp.exp(-h * h)), jnp.exp],
)
def test_an_mlp_with_exp_is_no_attention(activation):
    report = js.explain(lambda w, x: activation(x @ w) @ w, "mixed_nvfp4")(W, X)
    assert [(row.role, row.dtype) for row in report.rows] == [("weight product", "nvfp4")] * 2
    assert not report.attentions


@pytest.mark.parametrize("policy", ["mixed_mxfp8", "mixed_int8", "c=bf16,fp8=row"])
def test_a_token_gets_the_same_score_in_any_number_of_rows(policy):
    def score(w, x):
        return jax.nn.log_softmax(jnp.tanh(jnp.tanh(x @ w) @ w) @ w)

    # Not jitted: on jax 0.10 a CPU would fuse the larger batch into a kernel that skips a rounding.
    x, cast = normal(2, 256, 128), js.autocast(score, policy)
    whole = np.array(cast(W, x))
    assert np.abs(whole - score(W, x)).max() > 0.02
    for rows in (slice(32), slice(1), 0):
        np.testing.assert_allclose(cast(W, x[rows]), whole[rows], atol=1e-5)


@pytest.mark.parametrize("name", ["mxfp8", "int8"])
def test_one_vector_has_the_gradient_of_one_row(name):
    grad = jax.jit(jax.grad(js.autocast(lambda w, x: (jnp.tanh(x @ w) @ w).sum(), f"mixed_{name}")))
    assert bits(grad(W, X[0])) == bits(grad(W, X[:1]))


@pytest.mark.parametrize(
    "merge",
    [
        lambda w, a, b: w + a @ b,
        lambda w, a, b: 2 * (b.T @ a.T).T + w,
        lambda w, a, b: (w.reshape(128, 2, 64) + (a @ b).reshape(128, 2, 64)).reshape(128, 128),
    ],
)
def test_a_weight_with_an_adapter_is_a_weight(merge):
    model = lambda x, w, a, b: jnp.tanh(x @ w) @ merge(w, a, b)
    rows = js.explain(model, FP8)(X, W, W[:, :64], W[:64]).rows
    assert sorted(row.name for row in rows) == ["a", "b", "w", "w"]
    _, product = (row for row in rows if row.name == "w")
    assert (product.role, product.dtype, product.name) == ("weight product", E4M3, "w")


@pytest.mark.parametrize("rows", [1, 64])
def test_a_bias_or_a_residual_sum_does_not_make_a_weight(rows):
    def model(w, bias, x):
        return (x @ w + bias).T @ jnp.tanh(x @ w), (x + x @ w).T @ jnp.tanh(x @ w)

    assert roles(model, W, W[0], X[:rows]).count("activation product") == 2


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_roles_are_found_through_calls_and_loops(name):
    w, x = W[:8, :8], X[:4, :8]
    route = CONSTRUCTS[name](lambda w, x: x * lax.top_k(x, 1)[0] + 0 * w[0])
    assert roles(lambda w, x: route(w, x @ w) @ w, w, x)[0] == "router"


def test_a_policy_that_reaches_no_matmul_warns():
    image, kernel = jnp.ones((2, 64, 8)), jnp.ones((64, 64, 3))
    convnet = lambda kernel, x: lax.conv(x, kernel, (1,), "SAME")
    with pytest.warns(UserWarning, match="a convolution.*none runs in 8 or 4 bits.*mixed_bfloat16"):
        assert matmul_dtypes(js.autocast(convnet, FP8), kernel, image) == {"bfloat16"}


def flax_attention(tokens):
    module, x = linen.MultiHeadDotProductAttention(2), jnp.ones((1, tokens, 128))
    return module.apply, jax.eval_shape(module.init, jax.random.key(0), x), x


def dispatch_to_experts(tokens):
    def model(w, x):
        x = jnp.tanh(x @ w)
        slots = jax.nn.one_hot((x @ w).argmax(-1), 128)
        return jnp.einsum("te,td->ed", slots, x), (x.sum(1, keepdims=True) * w[0]) @ w

    return model, W, jnp.ones((tokens, 128))


def gather_experts(tokens):
    model = lambda w, x: jnp.einsum("td,tdf->tf", jnp.tanh(x @ w[0]), w[x.argmax(1)])
    return model, jnp.stack([W, W]), jnp.ones((tokens, 128))


@pytest.mark.parametrize("make", [flax_attention, dispatch_to_experts, gather_experts])
@pytest.mark.parametrize("widen_params", [False, True])
def test_one_token_gets_the_roles_and_the_formats_of_many(make, widen_params):
    def in_format(fn, *args):
        rows = js.explain(fn, FP8, widen_params=widen_params)(*args).rows
        return [(row.role, row.dtype == E4M3) for row in rows]

    assert in_format(*make(1)) == in_format(*make(4)) == in_format(*make(300))
