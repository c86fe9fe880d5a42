"""Rules, scopes and `explain`."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.experimental import sparse

import jmp_scaling as js
from tests.helpers import bits, matmuls, normal

F16 = "mixed_float16"
W = normal(0, 4, 4)
PARAMS = {"embed": W, "h": [{"gain": W[0], "kernel": W}] * 2, "stack": jnp.stack([W] * 3)}
TOKENS = jnp.arange(4)


@jax.jit
def block(p, x):
    return (x * p["gain"]) @ p["kernel"].astype(x.dtype).T


def model(params, tokens):
    x = params["embed"][tokens]
    for p in params["h"]:
        x = block(p, x)
    x, _ = lax.scan(lambda x, w: (x @ w, None), x, params["stack"])
    with jax.named_scope("head"):
        return (x @ params["embed"].T).sum()


def chosen(fn, *args):
    return [pair[0][-2:] if pair[0] != "bfloat16" else "bf" for pair in matmuls(fn, *args)]


@pytest.mark.parametrize(
    "rules, expected",
    [
        ({"^h/1/kernel$": "float32"}, "16 32 16 16"),
        ({"stack": "bf16"}, "16 16 bf 16"),
        ({"head": "float32"}, "16 16 16 32"),
        ({"embed": "float32"}, "16 16 16 32"),
        ({"h/0": "bf16", "kernel": "float32"}, "bf 32 16 16"),
        ({"kernel": "float32", "h/0": "bf16"}, "32 32 16 16"),
    ],
)
def test_rules(rules, expected):
    assert chosen(js.autocast(model, F16, rules=rules), PARAMS, TOKENS) == expected.split()


def test_rules_reach_derivative_rules():
    dense = jax.custom_vjp(lambda w, x: x @ w)
    dense.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, ct: (r[1].T @ ct, ct @ r[0].T))
    loss = js.autocast(lambda p: dense(p["w"], p["x"]).sum(), "float32", rules={"w": F16})
    assert chosen(jax.grad(loss), {"w": W, "x": W[:2]}) == ["16"] * 3


def test_rules_see_the_leaves_of_a_callable_model():
    mlp = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))
    assert chosen(js.autocast(mlp, F16, rules={"layers/1": "float32"}), W[0]) == ["16", "32"]


def test_bad_rules():
    with pytest.raises(ValueError, match=r"(?s)'gain' matches no.*h/0/kernel.*head"):
        js.autocast(model, F16, rules={"gain": "float32"})(PARAMS, TOKENS)
    with pytest.raises(ValueError, match="not a regular expression"):
        js.autocast(model, F16, rules={"(": "float32"})
    with pytest.raises(ValueError, match="Unknown policy"):
        js.autocast(model, F16, rules={"h": "float"})
    with pytest.raises(TypeError, match="must be a dict"):
        js.autocast(model, F16, rules=["h"])
    with pytest.raises(ValueError, match="need scaling"):
        js.autocast(model, jnp.float8_e4m3fn)


def test_the_innermost_scope_wins():
    square = jax.jit(lambda x: x @ x)
    dense = jax.jit(lambda x: x @ W)

    @js.precision_scope("float32")
    def region(x):
        x = square(x)
        with js.precision_scope("bf16"):
            return square(x)

    fn = lambda x: dense(region(region(square(x)))).sum()
    assert chosen(js.autocast(fn, F16), W) == "16 32 bf 32 bf 16".split()
    assert chosen(js.autocast(fn, "float32", rules={"": F16}), W) == "16 32 bf 32 bf 16".split()
    assert (
        chosen(js.autocast(jax.grad(lambda x: region(x).sum()), F16), W)
        == "32 bf bf bf 32 32".split()
    )
    assert chosen(fn, W) == ["32"] * 6


@pytest.mark.parametrize(
    "inner, expected",
    [
        ({"policy": "bf16"}, "bf"),
        ({"policy": "f32"}, "32"),
        ({"policy": F16, "enabled": False}, "32"),
    ],
)
def test_an_inner_autocast_wins(inner, expected):
    square = js.autocast(lambda x: x @ x, **inner)
    assert chosen(js.autocast(lambda x: square(x) @ x, F16), W) == [expected, "16"]


def test_disabled_is_the_function_as_written(run):
    assert bits(run(js.autocast(model, F16, enabled=False))(PARAMS, TOKENS)) == bits(
        run(model)(PARAMS, TOKENS)
    )


def test_explain():
    abstract = jax.eval_shape(lambda: (PARAMS, TOKENS))
    report = js.explain(model, F16, rules={"head": "float32"})(*abstract)
    assert [(r.name, r.dtype, r.reason, r.flops) for r in report.rows] == [
        ("h/0/kernel", "float16", "policy", 128),
        ("h/1/kernel", "float16", "policy", 128),
        ("stack", "float16", "policy", 384),
        ("embed", "float32", "rule 'head'", 128),
    ]
    assert report.rows[3].source == f"{__file__}:{model.__code__.co_firstlineno + 6}"
    assert report.rows[3].scope == "head" and report.rows[3].shapes == ((4, 4), (4, 4))
    assert "83.3% float16, 16.7% float32" in str(report)


def test_explain_counts_the_flops_of_a_convolution_and_runs_nothing():
    calls = []

    def fn(x, w):
        jax.debug.callback(lambda: calls.append(1))
        return lax.conv(x, w, (1, 1), "VALID")

    (row,) = js.explain(fn, F16)(jnp.ones((2, 3, 8, 8)), jnp.ones((5, 3, 3, 3))).rows
    assert (row.name, row.flops, calls) == ("w", 2 * (2 * 5 * 6 * 6) * 27, [])


def test_explain_escapes_names():
    page = js.explain(lambda p: p["<b>"] @ p["<b>"], F16)({"<b>": W})._repr_html_()
    assert "<table>" in page and "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize(
    "rules, expected",
    [
        ({"#0": "f16", "#1": "f32"}, "32 32 bf bf 32 32 32"),
        ({"^a": "f16", "^b": "f32"}, "16 32 bf bf 32 32 32"),
    ],
)
def test_a_derivative_rule_takes_the_widest_policy_that_may_apply(rules, expected):
    two = jax.custom_vjp(lambda p: (W @ p["a"] @ p["b"]).sum())
    two.defvjp(lambda p: jax.vjp(two.fun, p), lambda pullback, ct: pullback(ct))
    loss = js.autocast(lambda p: two(p) + (W @ p["c"]).sum(), "bf16", rules=rules)
    assert " ".join(chosen(jax.grad(loss), dict.fromkeys("abc", W))) == expected


def test_sparse_products_are_listed_as_not_looked_into():
    report = js.explain(lambda w: sparse.BCOO.fromdense(w, nse=16) @ w, F16)(W)
    assert report.opaque[0].startswith("bcoo_dot_general at")


def test_explain_shows_what_the_patterns_found():
    attend = lambda q: jax.nn.softmax(q @ q.T) @ q
    line = "1 x softmax_from_result: a softmax keeps only its float16 result"
    assert line in js.explain(attend, F16)(W).rewrites


@pytest.mark.parametrize(
    "make",
    [
        js.explain,
        js.diagnose,
        js.nnx.autocast,
        js.nnx.diagnose,
        js.nnx.make_train_step,
        lambda fn, policy, **options: js.make_train_step(fn, optax.sgd(1.0), policy, **options),
    ],
)
def test_every_option_of_autocast_is_taken_everywhere(make):
    parameters = inspect.signature(js.autocast).parameters.values()
    options = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    del options["loss_scale"]  # It is for trainers that take the gradient themselves.
    assert make(jnp.sum, F16, **options)
    with pytest.raises(TypeError, match="'rule'"):
        make(jnp.sum, F16, rule={})


def test_a_train_step_says_where_its_loss_scale_is_set():
    with pytest.raises(TypeError, match="wrap the optimizer in with_loss_scaling"):
        js.make_train_step(jnp.sum, optax.sgd(1.0), F16, loss_scale=1024)
