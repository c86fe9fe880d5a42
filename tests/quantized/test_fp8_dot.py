"""What only FP8 does. `test_scaled_dot.py` has what it shares with the other recipes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scaling as js
from tests import emulation
from tests.constructs import CONSTRUCTS, W, X, layer
from tests.helpers import error, matmul_dtypes, matmuls
from tests.quantized.narrow import BFLOAT16_STEP, DENSE, POLICIES, cast, cotangent, dense, pullback

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


@pytest.fixture(params=["fp8 tensor", "fp8 row"])
def policy(request):
    return POLICIES[request.param]


def test_a_dense_layer_is_three_fp8_dots(policy):
    fn = pullback(js.autocast(jnp.matmul, policy))
    assert matmuls(fn, X, W) == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]


def test_the_backward_pass_keeps_fp8(policy):
    _, back = jax.eval_shape(lambda: jax.vjp(js.autocast(jnp.matmul, policy), X, W))
    assert [x.dtype.name for x in jax.tree.leaves(back) if x.size >= X.size] == [E4M3] * 2


@pytest.mark.parametrize("name", ["fp8 tensor", "fp8 row"])
def test_extreme_operands(name):
    both = jax.jit(pullback(cast(dense, name)))
    for size in [448.0, 1e-15, 1e15]:
        x, w = np.array(X) * np.float32(size), np.array(W) * np.float32(size)
        x[0] = 0
        y, dw, dx = both(w, x)
        assert not np.asarray(y)[0].any()
        expected = emulation.products(name, DENSE, x, w, cotangent(*y.shape))
        assert max(map(error, (y, dx, dw), expected)) < BFLOAT16_STEP


def test_a_backward_pass_inside_autocast_has_e5m2_cotangents(policy):
    assert matmuls(js.autocast(pullback(jnp.matmul), policy), X, W)[1:] == [(E5M2, E4M3)] * 2


def test_defaults_and_overrides():
    def model(p, x):
        h = x @ p["dense"]
        with jax.named_scope("scores"):
            scores = jnp.einsum("bqd,bkd->bqk", h, h)
        return scores, h[0] @ h[1], h @ p["thin"], lax.conv(h, p["conv"], (1,), "SAME")

    args = (
        {"dense": jnp.ones((64, 64)), "thin": jnp.ones((64, 8)), "conv": jnp.ones((64, 64, 3))},
        jnp.ones((2, 64, 64)),
    )
    assert [(r.dtype, r.reason) for r in js.explain(model, "mixed_float8")(*args).rows] == [
        (E4M3, "policy"),
        ("float32", "neither operand is a weight"),
        ("float32", "neither operand is a weight"),
        ("bfloat16", "not FP8: smaller than min_dim=64"),
        ("bfloat16", "not FP8: a convolution"),
    ]
    cast = js.autocast(model, "mixed_float8", rules={"scores|thin": "fp8", "dense": "bf16"})
    assert [pair[0] for pair in matmuls(cast, *args)] == [
        "bfloat16",
        E4M3,
        "float32",
        E4M3,
        "bfloat16",
    ]
    assert matmul_dtypes(js.autocast(js.precision_scope("fp8")(layer), "bf16"), W, X) == {E4M3}


@pytest.mark.parametrize("name", ["jit", "scan", "checkpoint"])
def test_cotangents_are_e5m2_inside_transposed_calls(policy, name):
    fn = pullback(CONSTRUCTS[name](layer))
    pairs = matmuls(js.autocast(fn, "float32", rules={"": policy}), W, X)
    assert pairs.count((E5M2, E4M3)) == 2 and set(pairs[:-2]) == {(E4M3, E4M3)}


def test_a_hand_written_backward_rule_is_bfloat16(policy):
    dense = jax.custom_vjp(lambda x, w: x @ w)
    dense.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))
    assert [a for a, _ in matmuls(pullback(js.autocast(dense, policy)), X, W)] == [
        E4M3,
        "bfloat16",
        "bfloat16",
    ]


@pytest.mark.parametrize("name", ["fp8 tensor", "fp8 row"])
def test_the_linearised_function_can_be_differentiated(name):
    fn = lambda w: cast(dense, name)(w, X)
    jacobians = jax.jit(lambda w: (jax.jacfwd(jax.linearize(fn, w)[1])(w), jax.jacfwd(fn)(w)))(W)
    expected = np.einsum("mk,nj->mnkj", emulation.rounded(X, name, 1), np.eye(8))
    assert max(error(jacobian, expected) for jacobian in jacobians) < 1e-6


@pytest.mark.parametrize("name", ["fp8 tensor", "fp8 row"])
@pytest.mark.parametrize("is_reduced", [False, True])
@pytest.mark.filterwarnings("ignore:.*reduced or unreduced sharding")
def test_operands_sharded_unlike_the_result(name, is_reduced):
    spec, g = jax.P(reduced={"d"}) if is_reduced else jax.P(None, "d"), cotangent(4, 8)
    loss = lambda w, x: (jnp.dot(x, jax.reshard(w, spec), out_sharding=jax.P("d")) * g).sum()
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), explicit, devices=jax.devices("cpu"))):
        grad = jax.jit(jax.grad(js.autocast(loss, POLICIES[name])))
        args = jax.device_put((W, X), (jax.P(), jax.P("d")))
        ours, dtypes = grad(*args), matmul_dtypes(grad, *args)
    assert ("bfloat16" if is_reduced else E4M3) in dtypes  # FP8 cannot take a reduced operand.
    in_fp8 = emulation.products(name, DENSE, X, W, g)[2]
    # Each device's partial sum is rounded to bfloat16, and so is their total.
    assert error(ours, emulation.bfloat16(X).T @ g if is_reduced else in_fp8) < 2 * BFLOAT16_STEP
