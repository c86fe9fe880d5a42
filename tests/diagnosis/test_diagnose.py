import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jmp_scaling as js
from tests.constructs import CONSTRUCTS, W, X, layer
from tests.helpers import error, mlp_batch, mlp_loss, mlp_params, poisoned, whole_error

F16 = "mixed_float16"
EYE = jnp.eye(4)


def line_of(fn, offset):
    return f"{fn.__code__.co_filename}:{fn.__code__.co_firstlineno + offset}"


def test_a_healthy_pass():
    params, batch = mlp_params(), mlp_batch()
    report = js.diagnose(mlp_loss, F16, loss_scale=1024)(params, batch)
    assert (report.finite, report.cause, report.fault, report.rules) == (True, None, None, {})
    ours = jax.grad(lambda p: 1024 * js.autocast(mlp_loss, F16)(p, batch))(params)
    with jax.default_matmul_precision("highest"):
        exact = optax.tree.scale(1024, jax.grad(mlp_loss)(params, batch))
    assert report.gradient_error == pytest.approx(whole_error(ours, exact), rel=1e-2)
    assert report.gradient_errors["w2"] == pytest.approx(error(ours["w2"], exact["w2"]), rel=1e-2)
    assert "The pass is finite" in str(report) and "<table>" in report._repr_html_()


def test_bad_input():
    report = js.diagnose(mlp_loss, F16)(mlp_params(), poisoned(mlp_batch()))
    assert (report.cause, report.fault.phase, report.fault.paths) == ("input", "input", ("x",))
    assert "clean or drop" in str(report)


def test_a_fault_that_float32_has_too():
    def forward(p):
        h = EYE @ p["w"]
        with jax.named_scope("head"):
            return jnp.log(h - 2).sum()

    def backward(p):
        h = EYE @ p["w"]
        return jnp.sqrt(h).sum()

    first, second = (js.diagnose(fn, F16)({"w": EYE}) for fn in (forward, backward))
    assert first.cause == second.cause == "float32" and not first.rules
    assert first.fault == js.Fault(
        "forward", "log", line_of(forward, 3), "head", (), "float32", None
    )
    assert (second.fault.phase, second.fault.source) == ("backward", line_of(backward, 2))


def attention(p, mask, gain=1):
    q = EYE @ p["q"] * gain
    return jnp.sum(jax.nn.softmax(mask(q @ q.T)) @ p["v"] * EYE)


MASKS = {
    "where": lambda s: jnp.where(jnp.tri(4) > 0, s, -jnp.inf),
    "added": lambda s: s + np.triu(np.full((4, 4), -np.inf, np.float32), 1),
    "log": lambda s: s + jnp.log(jnp.tri(4)),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_is_not_a_fault_and_takes_no_blame(mask):
    diagnosed = js.diagnose(attention, F16)
    assert diagnosed({"q": EYE, "v": EYE}, mask).cause is None
    report = diagnosed({"q": 300 * EYE, "v": EYE}, mask, gain=300)
    assert (report.cause, report.fault.source) == ("forward_overflow", line_of(attention, 2))
    assert report.rules == {"#1": "float32"}
    fixed = js.diagnose(attention, F16, rules=report.rules)
    assert fixed({"q": 300 * EYE, "v": EYE}, mask, gain=300).finite


def test_a_fully_masked_row_is_blamed_on_the_softmax():
    report = js.diagnose(attention, F16)(
        {"q": EYE, "v": EYE}, lambda s: jnp.where(EYE > 1, s, -jnp.inf)
    )
    assert (report.cause, report.fault.operation) == ("float32", "sub")


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_it_sees_inside(name):
    loss = lambda p, x: jnp.mean(CONSTRUCTS[name](layer)(p["w"], x))
    report = js.diagnose(loss, F16)({"w": W}, X * 1e5)
    assert report.cause == "forward_overflow" and report.rules
    if name != "shard_map":
        assert report.fault.source == line_of(layer, 1) and "w" in report.fault.paths
        assert (
            max(row.tensors["lhs"].largest for row in report.matmuls if row.tensors)
            == jnp.abs(X * 1e5).max()
        )


def test_a_while_loop_and_a_reversed_scan_run_as_written():
    def loss(w):
        x = lax.while_loop(lambda c: c.sum() < 20, lambda c: c @ (2 * EYE), EYE)
        x, ys = lax.scan(lambda x, k: (x @ w + k, x.sum()), x, jnp.arange(3.0), reverse=True)
        return x.sum() + ys[0]

    report = js.diagnose(loss, F16)(EYE / 2)
    assert report.loss == report.float32_loss == loss(EYE / 2)
    assert report.matmuls[1].tensors["result"].size == 3 * 16


def test_a_scale_that_is_too_high_and_the_safe_range():
    at = lambda scale: js.diagnose(mlp_loss, F16, loss_scale=scale)(mlp_params(), mlp_batch())
    low, high = at(1).safe_scales
    assert at(high).finite and at(low).gradient_error < 2e-3 < at(low / 64).gradient_error
    report = at(2 * high)
    assert (report.cause, report.fault.phase, report.rules) == ("loss_scale", "backward", {})
    assert f"at most {high:g}" in str(report) and "Gradients underflow" in str(at(low / 64))


def test_a_backward_overflow_at_scale_one():
    report = js.diagnose(lambda p: 1e6 * (EYE @ p["w"]).sum(), F16)({"w": EYE})
    assert (report.cause, report.rules) == ("backward_overflow", {"^w$": "float32"})


def test_an_overflow_that_ends_finite_is_still_reported():
    report = js.diagnose(lambda w: (jnp.tanh((300 * EYE) @ w / 1e5) @ EYE).sum(), F16)(300 * EYE)
    assert report.finite and report.cause == "forward_overflow"


def test_an_underflow_that_gives_inf_is_found_by_search():
    def loss(p):
        return (
            sum((EYE @ p[k]).sum() for k in "abd")
            + jnp.log(jnp.ones((1, 4)) @ p["c"] * 1e9).sum() / 1e9
        )

    report = js.diagnose(loss, F16)({"a": EYE, "b": EYE, "c": EYE * 1e-9, "d": EYE})
    assert report.rules == {"^c$": "float32"} and report.fault.operation == "log"


def test_the_suggested_rules_train():
    def loss(p, x):
        h = x @ p["in"] * 1000
        h = jax.nn.standardize(h @ p["big.0"])
        return jnp.mean((h @ p["out"] - x) ** 2)

    params = {"in": W, "big.0": 100 * W, "out": W}
    rules = js.diagnose(loss, F16, loss_scale=2**16)(params, X).rules
    assert rules == {r"^big\.0$": "float32"}
    for given in (None, rules):
        init, step = js.make_train_step(loss, optax.adam(0.02), F16, rules=given)
        state = init(params)
        for _ in range(40):
            state, metrics = step(state, X)
        assert (metrics.loss < loss(params, X) / 4) == bool(given)


def test_statistics_against_numpy():
    x = np.float32(2.0 ** np.random.default_rng(0).uniform(-40, 20, (600, 500)))
    x[0] = 0
    report = js.diagnose(lambda w, x: (x @ w).sum() / 2**30, F16, loss_scale=4)(
        jnp.ones((500, 2)), x
    )
    stats, cotangent = (report.matmuls[0].tensors[role] for role in ("lhs", "result_grad"))
    with np.errstate(over="ignore"):
        half = x.astype(np.float16)
    assert (stats.largest, stats.overflow, stats.underflow) == (
        x.max(),
        np.isinf(half).mean(),
        ((half == 0) & (x != 0)).mean(),
    )
    assert stats.histogram == dict(
        zip(*np.unique(np.frexp(x[1:])[1] - 1, return_counts=True), strict=True)
    )
    assert (cotangent.histogram, cotangent.underflow) == ({-30: 1200}, 1)


def test_fp8():
    report = js.diagnose(mlp_loss, "c=bf16,fp8=tensor:1")(mlp_params(), mlp_batch())
    assert report.cause is None and 0.01 < report.gradient_error < 0.12
    assert not any(t.overflow for row in report.matmuls for t in row.tensors.values())


def test_misuse():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(js.diagnose(jnp.sum, F16))(EYE)
    with pytest.raises(TypeError, match="real scalar"):
        js.diagnose(jnp.sin, F16)(EYE)
    with pytest.raises(TypeError, match="parameters first"):
        js.diagnose(jnp.sum, F16)(jnp.arange(2))
    with pytest.raises(ValueError, match="loss_scale"):
        js.diagnose(jnp.sum, F16, loss_scale=0)


@pytest.mark.parametrize(
    "fn, cause",
    [
        (lambda w: jnp.linalg.norm(w * 0), "float32"),
        (lambda w: jnp.take(w, jnp.array([99])).sum(), "input"),
        (lambda w: (w * 1e6).astype(jnp.float16).astype(jnp.float32).sum(), "forward_overflow"),
    ],
)
def test_faults_inside_jaxs_functions_and_the_users_own_casts(fn, cause):
    report = js.diagnose(fn, F16)(EYE)
    assert (report.cause, report.fault.source, report.rules) == (cause, line_of(fn, 0), {})


def test_a_mask_passed_as_an_argument_is_not_bad_data():
    def entropy(w, mask):
        logs = jax.nn.log_softmax(EYE @ w + mask)
        return -(jnp.exp(logs) * logs).sum()

    report = js.diagnose(entropy, F16)(EYE, jnp.array([0, 0, 0, -jnp.inf]))
    assert (report.cause, report.fault.source) == ("float32", line_of(entropy, 2))
    assert js.diagnose(entropy, F16)(EYE, jnp.array([1, 2, 3, -jnp.inf])).cause == "input"


def test_the_safe_range_respects_an_overflow_outside_the_matmuls():
    loss = lambda w: ((EYE @ w).astype(jnp.float16) * 0.01).astype(jnp.float32).sum()
    assert js.diagnose(loss, F16, loss_scale=2**18)(EYE).safe_scales[1] == 2**15


def test_rules_name_the_weight_on_either_side():
    loss = lambda p, x: jax.vmap(lambda row: p["weight"] @ row)(x).mean()
    assert js.diagnose(loss, F16)({"weight": 1e5 * EYE}, EYE).rules == {"^weight$": "float32"}


def test_the_reference_asks_for_true_float32(monkeypatch):
    asked, primitive = set(), jax.extend.core.primitives.dot_general_p
    bind = primitive.bind

    def spy(*operands, **params):
        if operands[0].dtype == jnp.float32 and not isinstance(operands[0], jax.core.Tracer):
            asked.add(params["precision"])
        return bind(*operands, **params)

    monkeypatch.setattr(primitive, "bind", spy)
    js.diagnose(mlp_loss, F16)(mlp_params(), mlp_batch())
    assert asked == {(lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("scaling, lost", [("row", 0), ("tensor", 63 / 64)])
def test_underflow_follows_the_recipes_scales(scaling, lost):
    x = jnp.ones((64, 64)).at[0].set(1e8)
    report = js.diagnose(lambda w, x: (x @ w).mean(), f"c=bf16,fp8={scaling}")(jnp.eye(64), x)
    assert report.matmuls[0].tensors["lhs"].underflow == lost


def test_it_runs_the_plan_that_training_runs():
    loss = lambda p: jnp.sin(jax.nn.softmax(X @ p["a"]) @ (100 + p["b"])).sum()
    params = {"a": W, "b": W}
    with jax.default_matmul_precision("highest"):
        exact = jax.grad(loss)(params)
    expected = error(jax.grad(js.autocast(loss, "mixed_bfloat16"))(params)["a"], exact["a"])
    report = js.diagnose(loss, "mixed_bfloat16")(params)
    assert report.gradient_errors["a"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.usefixtures("on_cpu")
def test_a_nan_that_rounding_caused():
    def spread(p, x):
        mean = x @ p["average"]
        return jnp.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-2).sum()

    args = {"average": jnp.full((2, 1), 0.5)}, jnp.full((4, 2), 19.95)
    report = js.diagnose(spread, "mixed_bfloat16")(*args)
    assert (report.cause, report.rules) == ("rounding", {"^average$": "float32"})
    assert js.diagnose(spread, "mixed_bfloat16", rules=report.rules)(*args).finite


def test_a_finite_pass_far_from_float32_names_the_matmul_to_blame():
    if error(X @ W, np.float64(X) @ np.float64(W)) > 1e-5:
        pytest.skip("A float32 rule gives TF32 here, which is too coarse for this loss too.")

    def loss(p, x):
        healthy = sum(jnp.tanh(x @ p[name]).mean() for name in "abd")
        return healthy + jnp.mean(((x + 300) @ p["c"] - 300 * p["c"].sum(0)) ** 2)

    params = dict.fromkeys("abcd", W)
    report = js.diagnose(loss, "mixed_bfloat16")(params, X)
    assert (report.cause, report.rules, report.blamed) == ("rounding", {"^c$": "float32"}, (3,))
    assert re.match(r"The gradient is \d+% away.*\n.*\nMost to blame: c ", str(report))
    assert js.diagnose(loss, "mixed_bfloat16", rules=report.rules)(params, X).gradient_error < 0.01


def test_a_backward_rule_that_clips_its_cotangent():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    report = js.diagnose(lambda w: clip(X @ w).mean(), F16, loss_scale=65536)(W)
    assert report.cause == "backward_rule"
    assert re.match(r"The gradient is 100% away.*\n.*multiplied by the loss scale", str(report))


def test_underflow_is_told_from_rounding():
    report = js.diagnose(lambda w: 1e-9 * (X @ w).sum(), F16)(W)
    assert (report.cause, report.rules) == ("underflow", {})
