"""Which matmuls the 8-bit and 4-bit policies take, and what the reports say of them."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from tests.helpers import error, normal, whole_error

DTYPES = {"float8": "float8_e4m3fn", "mxfp8": "mxfp8", "nvfp4": "nvfp4", "int8": "int8"}
every = pytest.mark.parametrize("name", DTYPES)
PARAMS = {"router": normal(0, 64, 64), "mlp": normal(1, 64, 64), "head": normal(2, 64, 1024)}
X = normal(3, 64, 64)


def logits(p, x):
    gates, _ = jax.lax.top_k(x @ p["router"], 2)
    return jnp.tanh(x @ p["mlp"] / 8) * gates[:, :1] / 16 @ p["head"] / 8


def loss(p, x):
    return optax.softmax_cross_entropy_with_integer_labels(logits(p, x), jnp.arange(64)).mean()


@every
def test_policies_parse_back_and_pickle(name):
    policy = js.get_policy(f"mixed_{name}")
    assert js.get_policy(str(policy)) == policy
    assert pickle.loads(pickle.dumps(policy)) == policy


def test_bad_policies():
    with pytest.raises(ValueError, match="'mxfp8', 'nvfp4' or 'int8'"):
        js.get_policy("c=bf16,recipe=int4")
    with pytest.raises(ValueError, match="not both"):
        js.get_policy("c=bf16,recipe=int8,fp8=row")
    with pytest.raises(ValueError, match="Set it to bfloat16"):
        js.get_policy("c=f16,recipe=int8")


@every
@pytest.mark.parametrize("fn", [logits, loss])
def test_a_head_and_a_router_stay_in_bfloat16_unless_a_rule_says(name, fn):
    rows = js.explain(fn, f"mixed_{name}")(PARAMS, X).rows
    assert [row.dtype for row in rows] == ["bfloat16", DTYPES[name], "bfloat16"]
    assert [rows[i].reason.split(": ")[1] for i in (0, 2)] == ["a router", "a vocabulary head"]
    ruled = js.explain(fn, f"mixed_{name}", rules={"head|router": f"mixed_{name}"})(PARAMS, X)
    assert ruled.flop_shares == {DTYPES[name]: 1}


@every
def test_a_batch_times_itself_has_no_weight(name):
    (row,) = js.explain(lambda x: x @ x.T, f"mixed_{name}")(X).rows
    assert row.reason.endswith("neither operand is a weight")


@every
def test_scopes_and_diagnose(name):
    scoped = js.precision_scope(f"mixed_{name}")(loss)
    report = js.diagnose(scoped, "mixed_bfloat16")(PARAMS, X)
    cast = js.autocast(scoped, "mixed_bfloat16", widen_params=True)  # As `diagnose` takes it.
    measured = whole_error(jax.grad(cast)(PARAMS, X), jax.grad(loss)(PARAMS, X))
    assert {m.info.dtype for m in report.matmuls} == {DTYPES[name]}
    assert report.gradient_error == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("name", ["float8", "nvfp4", "int8"])
def test_diagnose_points_at_large_padding_rows(name):
    masked = lambda w, x: jnp.sum(jnp.sin(x @ w / 8)[:48])
    report = js.diagnose(masked, f"mixed_{name}")(PARAMS["mlp"], X.at[48:].set(1e6))
    assert "share a scale with far larger ones, such as padding" in str(report)
    assert "padding" not in str(js.diagnose(masked, f"mixed_{name}")(PARAMS["mlp"], X))


def test_a_bfloat16_checkpoints_weights_lie_on_fp8s_ties():
    def flipped(w):
        codes = [js.quantize(w * factor, "mxfp8").values for factor in (1 - 1e-5, 1 + 1e-5)]
        return jnp.mean(codes[0] != codes[1])

    w = normal(0, 256, 256)
    assert flipped(w) < 1e-3
    assert flipped(w.astype(jnp.bfloat16).astype(jnp.float32)) == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "mixed_mxfp8"])
@pytest.mark.parametrize("format", ["nvfp4", "int8"])
def test_a_quantized_weight_is_expanded_again_for_the_backward_pass(policy, format):
    w, x = js.quantize(normal(0, 96, 64), format), normal(1, 128, 64)
    layer = lambda w, x: jnp.tanh(x @ js.dequantize(w).T / 8)
    y, back = jax.vjp(lambda x: js.autocast(layer, policy)(w, x), x)
    assert {z.dtype for z in jax.tree.leaves(back) if z.size == 96 * 64} == {w.values.dtype}
    assert error(back(y), jax.vjp(lambda x: layer(w, x), x)[1](y)) < 0.08


@every
def test_the_backward_pass_keeps_no_float32_product(name):
    layer = js.autocast(lambda w, x: jnp.tanh(x @ w), f"mixed_{name}")
    _, back = jax.vjp(layer, normal(0, 64, 96), normal(1, 128, 64))
    assert [y.dtype for y in jax.tree.leaves(back) if y.shape == (128, 96)] == [jnp.bfloat16]


def test_a_weight_with_a_row_set_to_zero_is_still_one():
    (row,) = js.explain(lambda w, x: x @ w.at[0].set(0), "mixed_int8")(
        jnp.eye(64), jnp.eye(64)
    ).rows
    assert row.dtype == "int8"
