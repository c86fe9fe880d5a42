import itertools
import json
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from matplotlib import pyplot

import jmp_scaling as js
from jmp_scaling._tuning import costs
from tests.helpers import compilations, normal, whole_error

HALF = ["mixed_bfloat16", "float32"]
WIDTHS = [64, 128, 64, 192, 64]
PARAMS = [normal(i, a, b, scale=a**-0.5) for i, (a, b) in enumerate(itertools.pairwise(WIDTHS))]
PARAMS = {"layers": [{"w": w * gain} for w, gain in zip(PARAMS, (3, 1, 0.3, 2), strict=True)]}
X = normal(9, 64, 64)


def model(params, x):
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer["w"])
    return x


def loss(params, x):
    return jnp.mean((model(params, x) - x) ** 2)


def tune(fn, candidates, max_error, **options):
    return js.tune(fn, candidates, max_error=max_error, progress=False, **options)


def gradient_error(policy, rules, x=X):
    cast = js.autocast(loss, policy, rules=rules)
    with jax.default_matmul_precision("highest"):
        exact = jax.grad(loss)(PARAMS, x)
    return whole_error(jax.grad(cast)(PARAMS, x), exact)


@pytest.fixture(scope="module", autouse=True)
def slow_arithmetic():
    """On such a chip even these small matmuls cost only their FLOPs, and so gain from 8 bits."""
    with mock.patch.multiple(costs, H100_FLOPS_PER_BYTE=1e-12, A100_FLOPS_PER_BYTE=1e-12):
        yield


@pytest.mark.usefixtures("on_cpu")
def test_it_is_near_the_best_of_every_choice():
    candidates = {"mixed_float8": 8, "mixed_bfloat16": 16, "float32": 32}
    products = 2, 3, 3, 3  # The first layer's input needs no gradient.
    sizes = [n * a * b for n, (a, b) in zip(products, itertools.pairwise(WIDTHS), strict=True)]
    every = [
        (
            sum(candidates[p] * n for p, n in zip(choice, sizes, strict=True)) / 32 / sum(sizes),
            gradient_error("float32", {f"#{i}": p for i, p in enumerate(choice)}),
        )
        for choice in itertools.product(candidates, repeat=4)
    ]
    for budget in (0.004, 0.02, 0.06, 0.1, 1):
        report = tune(loss, list(candidates), budget)(PARAMS, X)
        assert report.error <= budget
        assert 1 - 1e-9 <= report.cost / min(cost for cost, e in every if e <= budget) < 1.1


@pytest.fixture(scope="module")
def report():
    return tune(loss, ["mixed_int8", "mixed_bfloat16"], 0.012)(PARAMS, X)


def test_the_error_is_that_of_the_stored_rules(report):
    policy, rules = json.loads(json.dumps([report.policy, report.rules]))
    assert report.error == pytest.approx(gradient_error(policy, rules), rel=0.02)
    assert report.flop_shares == js.explain(loss, policy, rules=rules)(PARAMS, X).flop_shares
    assert set(report.flop_shares) == {"int8", "bfloat16"}


def test_each_sensitivity_is_near_that_matmuls_own_error(report):
    own = [gradient_error("float32", {f"#{i}": "mixed_int8"}) for i in range(4)]
    assert [row["int8"] for row in report.sensitivities] == pytest.approx(own, rel=0.35)


def test_it_prints_code_to_paste_and_shows_as_a_table_and_a_plot(report):
    pasted = {}
    exec(str(report).split("\n\n")[1], pasted)
    assert (pasted["policy"], pasted["rules"]) == (report.policy, report.rules)
    assert "error in int8</th>" in report._repr_html_()
    lines = {line.get_label(): line for line in js.plot.tuning(report).lines}
    assert lines["chosen"].get_xydata().tolist() == [[report.cost, report.error]]
    pyplot.close("all")


def test_the_plot_refuses_anything_else():
    with pytest.raises(TypeError, match="needs a Tuning, not a dict"):
        js.plot.tuning({})


def test_a_budget_out_of_reach():
    report = tune(loss, ["mixed_float8", "mixed_bfloat16"], 1e-5)(PARAMS, X)
    assert not report.met
    assert (report.policy, report.rules) == ("mixed_bfloat16", {})
    assert f"The nearest has an error of {100 * report.error:.3g}%" in str(report)


@pytest.mark.usefixtures("on_cpu")
def test_several_batches_all_meet_the_budget():
    batches = [X, 4 * normal(10, 64, 64)]
    report = tune(loss, HALF, 0.004, several=True)(PARAMS, batches)
    errors = [gradient_error(report.policy, report.rules, x) for x in batches]
    assert report.met
    assert report.error == pytest.approx(max(errors), rel=0.02)


def test_by_outputs():
    report = tune(model, HALF, 0.005, by="outputs")(PARAMS, X)
    ours = js.autocast(model, report.policy, rules=report.rules)(PARAMS, X)
    assert 0 < report.error <= 0.005
    assert report.error == pytest.approx(whole_error(ours, model(PARAMS, X)), rel=0.05)


def test_given_rules_stay():
    report = tune(loss, HALF, 1, rules={"layers/2": "float32"})(PARAMS, X)
    assert [row.dtype for row in report.matmuls] == ["bfloat16"] * 2 + ["float32", "bfloat16"]
    assert list(report.rules) == ["layers/2"]


def test_a_matmul_that_overflows_is_kept_wide():
    report = tune(lambda p, x: loss(p, x) / 1e9, ["mixed_float16", "float32"], 0.5)(PARAMS, 1e5 * X)
    assert report.met
    assert report.matmuls[0].dtype == "float32"


def blocks(depth):
    """In each block one matmul is exact in bfloat16, and the other is not."""
    params = [{"exact": jnp.eye(16), "rough": normal(i, 16, 16)} for i in range(depth)]
    fn = lambda p, x: sum(x @ b["exact"] + x @ b["rough"] for b in p["h"])
    return fn, {"h": params}, jnp.ones((8, 16))


def test_one_rule_covers_every_layer_and_depth_costs_no_compilation():
    for depth in (3, 12):
        fn, *args = blocks(depth)
        with compilations() as seen:
            report = tune(fn, HALF, 1e-6, by="outputs")(*args)
    assert (report.policy, report.rules) == ("mixed_bfloat16", {"^h/[0-9]+/rough$": "float32"})
    assert len(seen) < 3


def test_under_scan_one_choice_covers_all_iterations():
    fn = lambda w, x: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0].sum()
    report = tune(fn, HALF, 0.1)(normal(0, 3, 64, 64, scale=0.1), X)
    assert report.in_loops == (0,)
    assert "one choice covers all iterations" in str(report)


def test_frozen_and_quantized_weights():
    params = {"base": js.quantize(normal(0, 64, 64), "int8"), "lora": normal(1, 64, 64)}
    fn = lambda p, x: jnp.mean(jnp.sin(x @ js.dequantize(p["base"]) / 8 @ p["lora"] / 8))
    report = tune(fn, HALF, 0.1, trainable="lora")(params, X)
    assert report.flop_shares == {"bfloat16": 1}
    assert all(row["bfloat16"] > 1e-4 for row in report.sensitivities)


def test_equinox():
    mlp = eqx.nn.MLP(64, 64, 64, 2, jnp.tanh, key=jax.random.key(0))
    fn = lambda mlp, x: jnp.mean(jax.vmap(mlp)(x) ** 2)
    report = tune(fn, HALF, 0.002)(mlp, X)
    grads = [
        eqx.filter_grad(f)(mlp, X) for f in (js.autocast(fn, report.policy, rules=report.rules), fn)
    ]
    assert report.error == pytest.approx(whole_error(*grads), rel=0.05)


@pytest.mark.parametrize("by", ["gradient", "outputs"])
def test_nnx(by):
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)
    )
    fn = lambda net, x: jnp.sin(net(x)) if by == "outputs" else jnp.sin(net(x)).mean()
    report = js.nnx.tune(fn, HALF, max_error=0.1, by=by, progress=False)(net, X)
    assert [row.name for row in report.matmuls] == ["layers/0/kernel", "layers/2/kernel"]
    assert 1e-3 < report.error < 0.1


def test_the_progress_bar_ends_full(capsys):
    js.tune(loss, HALF, max_error=1)(PARAMS, X)
    assert "100%" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: tune(loss, HALF[::-1], 0.1), r"narrowest to the widest: \['mixed_bfloat16', 'f"),
        (lambda: tune(loss, "mixed_float8", 0.1), "a list of policies"),
        (lambda: tune(loss, HALF, 0), "max_error must be positive"),
        (lambda: tune(loss, HALF, float("nan")), "max_error must be positive"),
        (lambda: tune(loss, HALF, 0.1, by="loss"), "'gradient' or 'outputs'"),
        (lambda: tune(loss, HALF, 0.1)(PARAMS, X * jnp.nan), "not finite even in float32"),
        (lambda: tune(loss, HALF, 0.1)(PARAMS, X * 0), "is zero"),
        (lambda: tune(loss, HALF, 0.1, several=True)(PARAMS, X), "as a list"),
        (lambda: tune(jnp.sum, HALF, 0.1)(X), "nothing to tune"),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("format", ["nvfp4", "int8"])
def test_by_outputs_with_every_weight_quantized(format):
    params = {name: js.quantize(normal(i, 64, 64) / 8, format, 0) for i, name in enumerate("ab")}
    model = lambda p, x: jnp.tanh(x @ js.dequantize(p["a"])) @ js.dequantize(p["b"])
    options = dict(max_error=0.01, by="outputs", progress=False)
    report = js.tune(model, ["mixed_float8", "mixed_bfloat16"], **options)(
        params, normal(2, 64, 64)
    )
    assert report.met and report.flop_shares == {"bfloat16": 1}


def test_a_float16_matmul_makes_the_policy_float16_for_its_loss_scale():
    params = {name: normal(i, 64, 64) / 8 for i, name in enumerate("abc")}
    fn = lambda p, x: jnp.mean((x @ p["a"] + (x @ p["b"] + x @ p["c"]) / 100) ** 2)
    tuned = js.tune(fn, ["mixed_float8", "mixed_float16"], max_error=0.01, progress=False)
    report = tuned(params, normal(3, 64, 64))
    assert report.policy == "mixed_float16" and set(report.rules.values()) == {"mixed_float8"}
