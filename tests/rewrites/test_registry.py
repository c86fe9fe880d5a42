"""The list of rewrites, the switch in each interface, and the errors that name a rewrite."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scaling as js
from jmp_scaling._rewrites.attention import softmax_from_result
from tests.helpers import NOISE, ROOT, equations, error, matmul_dtypes, normal

BF16, NAME = "mixed_bfloat16", "softmax_from_result"
PARAMS, X = {"keys": normal(0, 8, 16), "values": normal(1, 16, 8)}, normal(2, 4, 8)


def loss(p, x):
    return jnp.sin(jax.nn.softmax(x @ p["keys"][...]) @ p["values"][...]).sum()


class Model(nnx.Module):
    def __init__(self):
        self.keys, self.values = nnx.Param(PARAMS["keys"]), nnx.Param(PARAMS["values"])


def nnx_loss(model, x):
    return loss({"keys": model.keys, "values": model.values}, x)


def core_step(**options):
    init, step = js.make_train_step(loss, optax.sgd(0.1), BF16, **options)
    return step(init(PARAMS), X)


def nnx_step(**options):
    model = Model()
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(0.1), BF16), wrt=nnx.Param)
    return js.nnx.make_train_step(nnx_loss, BF16, **options)(model, optimizer, X)


TUNE = dict(max_error=0.1, progress=False)
INTERFACES = {
    "autocast": lambda **o: js.autocast(loss, BF16, **o)(PARAMS, X),
    "make_train_step": core_step,
    "explain": lambda **o: js.explain(loss, BF16, **o)(PARAMS, X),
    "diagnose": lambda **o: js.diagnose(loss, BF16, **o)(PARAMS, X),
    "tune": lambda **o: js.tune(loss, [BF16, "float32"], **TUNE, **o)(PARAMS, X),
    "nnx.autocast": lambda **o: js.nnx.autocast(nnx_loss, BF16, **o)(Model(), X),
    "nnx.make_train_step": nnx_step,
    "nnx.diagnose": lambda **o: js.nnx.diagnose(nnx_loss, BF16, **o)(Model(), X),
    "nnx.tune": lambda **o: js.nnx.tune(nnx_loss, [BF16, "float32"], **TUNE, **o)(Model(), X),
}


def fail(*args):
    raise KeyError("a fault")


def assert_names_the_rewrite(run):
    with pytest.raises(KeyError, match="a fault") as raised:
        run()
    assert f"pass rewrites={{'{NAME}': False}}" in "".join(raised.value.__notes__)


@pytest.mark.parametrize("name", INTERFACES)
def test_a_rewrite_that_fails_is_named_and_can_be_turned_off(name, monkeypatch):
    monkeypatch.setattr(softmax_from_result, "find", fail)
    assert_names_the_rewrite(INTERFACES[name])
    INTERFACES[name](rewrites={NAME: False})
    INTERFACES[name](rewrites=False)


@pytest.mark.parametrize("part", ["NarrowSoftmax.apply", "mark"])
def test_a_failure_in_a_rewrite_or_in_its_derivative_is_named_too(part, monkeypatch):
    monkeypatch.setattr(f"{softmax_from_result.__name__}.{part}", fail)
    assert_names_the_rewrite(lambda: jax.grad(jax.jit(js.autocast(loss, BF16)))(PARAMS, X))


def test_an_error_in_the_users_function_names_no_rewrite():
    with pytest.raises(KeyError) as raised:
        js.autocast(lambda p, x: fail(loss(p, x)), BF16)(PARAMS, X)
    assert "rewrite" not in "".join(getattr(raised.value, "__notes__", ()))


@pytest.mark.parametrize("name", INTERFACES)
def test_an_unknown_name_lists_the_names(name):
    with pytest.raises(ValueError, match="no rewrite 'fused_los'.*fused_loss.*int8_activations"):
        INTERFACES[name](rewrites={"fused_los": False})


@pytest.mark.parametrize(
    "options, kind, message",
    [
        (dict(rewrites=["fused_loss"]), TypeError, "True, False or a dict"),
        (dict(rewrites=None), TypeError, "True, False or a dict"),
        (dict(rewrites={"fused_loss": "off"}), TypeError, r"rewrites\['fused_loss'\]"),
        (dict(rewrites={"fused_attention": False}, attention="fused"), ValueError, "needs the"),
    ],
)
def test_bad_switches(options, kind, message):
    with pytest.raises(kind, match=message):
        js.autocast(loss, BF16, **options)


def test_explain_names_what_fired():
    def fired(rewrites):
        return js.explain(loss, BF16, rewrites=rewrites)(PARAMS, X).fired

    assert {NAME, "rematerialization"} <= set(fired(True))
    assert set(fired({NAME: False})) == set(fired(True)) - {NAME}
    assert fired(False) == ()
    assert f"1 x {NAME}:" in js.explain(loss, BF16)(PARAMS, X).details()


def test_explain_says_why_code_was_left_as_written():
    def second_reader(p, x):
        weights = jax.nn.softmax(x @ p["keys"])
        return (weights @ p["values"]).sum() + jnp.log(weights).sum()

    report = js.explain(second_reader, BF16)(PARAMS, X)
    assert NAME not in report.fired
    assert re.search(rf"Left as written: {NAME} at test_registry.py:\d+: something", str(report))


def test_with_no_rewrites_only_the_casts_remain(as_if_on_gpu):
    def by_hand(p, x):
        def dot(a, b):
            return (a.astype(jnp.bfloat16) @ b.astype(jnp.bfloat16)).astype(jnp.float32)

        return jnp.sin(dot(jax.nn.softmax(dot(x, p["keys"])), p["values"])).sum()

    gradient = jax.grad(js.autocast(loss, BF16, rewrites=False))
    names = {eqn.primitive.name for eqn in equations(jax.make_jaxpr(gradient)(PARAMS, X))}
    assert not any("remat" in name or "checkpoint" in name for name in names)
    assert matmul_dtypes(gradient, PARAMS, X) == {"bfloat16"}
    assert error(gradient(PARAMS, X), jax.grad(by_hand)(PARAMS, X)) < 0.01


def test_an_option_that_asks_for_a_rewrite_counts_with_the_others_off():
    def head(w, x):
        return jax.nn.logsumexp(x @ w, -1).mean()

    args = normal(0, 8, 4096), normal(1, 1024, 8)
    assert js.explain(head, BF16, rewrites=False)(*args).fired == ()
    assert "fused_loss" in js.explain(head, BF16, rewrites=False, logits="blockwise")(*args).fired


def test_with_no_rewrites_a_quantized_weight_is_still_expanded():
    params = PARAMS | {"keys": js.quantize(PARAMS["keys"], "int8")}
    ours = js.autocast(loss, BF16, rewrites=False)(params, X)
    assert NOISE < error(ours, loss(js.dequantize(params), X)) < 0.02


@pytest.mark.parametrize("factor", [0, np.nan, 2])
def test_diagnose_names_the_rewrite_that_spoils_a_leaf(factor, monkeypatch):
    apply = softmax_from_result.NarrowSoftmax.apply

    def spoiled(self, subgraph, args):
        same_value = jax.custom_jvp(lambda x: x)
        same_value.defjvps(lambda tangent, *_: tangent * factor)
        return apply(self, subgraph, [same_value(args[0]), *args[1:]])

    def with_a_large_leaf(p, x):  # The spoiled leaf is a thousandth of the whole gradient.
        return loss(p, x) + 1000 * p["values"].sum()

    sound = js.diagnose(with_a_large_leaf, BF16)(PARAMS, X)
    assert sound.cause is None and 0 < sound.compiled_error < 0.01
    monkeypatch.setattr(softmax_from_result.NarrowSoftmax, "apply", spoiled)
    report = js.diagnose(with_a_large_leaf, BF16)(PARAMS, X)
    assert (report.cause, report.rewrites_at_fault) == ("rewrite", (NAME,))
    assert f"rewrites={{'{NAME}': False}}" in str(report)


@pytest.mark.parametrize("name, docstring", js.list_rewrites().items(), ids=js.list_rewrites())
def test_each_docstring_has_the_code_the_conditions_and_the_gain(name, docstring):
    assert re.search(r"\n\n    \S.*\n\nConditions: .*\n\nGain: ", docstring, re.S)


def test_the_manual_lists_each_rewrite():
    page = (ROOT / "docs/rewrites.md").read_text("utf-8")
    assert re.findall(r"^\| `([a-z0-9_]+)` \|", page, re.M) == list(js.list_rewrites())
