import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jmp_scaling as js
from tests.constructs import CONSTRUCTS, W, X, layer
from tests.helpers import (
    bits,
    error,
    matmul_dtypes,
    matmuls,
    mlp_batch,
    mlp_loss,
    mlp_params,
    normal,
    poisoned,
)

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
TOLERANCE = 0.12  # Three mantissa bits in the operands and two in the cotangent give about 0.06.


@pytest.fixture(params=["tensor", "row"])
def policy(request):
    return f"c=bf16,fp8={request.param}:1"


def pullback(fn):
    def both(a, b):
        out, back = jax.vjp(fn, a, b)
        return out, *back(normal(9, *out.shape))

    return both


def test_a_dense_layer_is_three_fp8_dots(policy):
    fn = pullback(js.autocast(jnp.matmul, policy))
    assert matmuls(fn, X, W) == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]


def test_the_result_is_the_product_of_the_quantized_operands(run, policy):
    axes = (1, 0) if "row" in policy else (None, None)
    x, w = (
        np.float64(js.dequantize(js.quantize(a, E4M3, axis)))
        for a, axis in zip((X, W), axes, strict=True)
    )
    np.testing.assert_allclose(run(js.autocast(jnp.matmul, policy))(X, W), x @ w, rtol=2**-8)


@pytest.mark.parametrize(
    "layout",
    [
        "mk,kn->mn",
        "km,nk->mn",
        "abk,kn->abn",
        "ajk,knj->an",
        "bmk,nkb->bmn",
        "mbak,abkn->abmn",
        "k,kn->n",
    ],
)
def test_any_layout(run, policy, layout):
    sizes = dict(m=8, k=16, n=12, a=3, b=5, j=4)
    args = [
        normal(i, *map(sizes.get, axes)) for i, axes in enumerate(layout.split("->")[0].split(","))
    ]
    fn = lambda a, b: jnp.einsum(layout, a, b)
    cast = pullback(js.autocast(fn, "float32", rules={"": policy}))
    assert matmul_dtypes(cast, *args) == {E4M3, E5M2}
    for ours, exact in zip(run(cast)(*args), pullback(fn)(*args), strict=True):
        assert ours.shape == exact.shape and error(ours, exact) < TOLERANCE


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_constructs(policy, name):
    fn = CONSTRUCTS[name](layer)
    cast = pullback(js.autocast(fn, policy))
    assert (E4M3 in matmul_dtypes(cast, W, X)) == (name != "custom_jvp")
    assert error(jax.jit(cast)(W, X), pullback(fn)(W, X)) < TOLERANCE


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize(
    "wrap",
    [lambda f, axes: pullback(jax.vmap(f, axes)), lambda f, axes: jax.vmap(pullback(f), axes)],
)
def test_vmap(policy, in_axes, wrap):
    args = [
        x if axis is None else jnp.stack([x, -x / 2])
        for x, axis in zip((W, X), in_axes, strict=True)
    ]
    cast = wrap(js.autocast(layer, policy), in_axes)
    assert matmul_dtypes(cast, *args) == {E4M3, E5M2}
    assert error(jax.jit(cast)(*args), wrap(layer, in_axes)(*args)) < TOLERANCE


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharding_changes_only_rounding(policy, mode):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (mode,) * 2, devices=jax.devices("cpu"))
    grad = jax.jit(jax.grad(js.autocast(lambda w, x: jnp.sin(x @ w).sum(), policy), (0, 1)))
    expected = grad(W, X)
    with jax.set_mesh(mesh):
        assert (
            error(grad(*jax.device_put((W, X), (jax.P(None, "b"), jax.P("a")))), expected) < 2**-7
        )


def test_the_backward_pass_keeps_fp8(policy):
    _, back = jax.vjp(js.autocast(jnp.matmul, policy), X, W)
    assert [x.dtype.name for x in jax.tree.leaves(back) if x.size >= X.size] == [E4M3] * 2


@pytest.mark.parametrize("size", [448.0, 1e-15, 1e15])
def test_extreme_operands(run, policy, size):
    x = jnp.full((8, 512), size).at[0].set(0)
    fn = pullback(lambda a, b: a @ b.T)
    ours = run(pullback(js.autocast(lambda a, b: a @ b.T, policy)))(x, x)
    assert not ours[0][0].any()
    assert all(error(a, b) < TOLERANCE for a, b in zip(ours, fn(x, x), strict=True))


@pytest.mark.parametrize("bad", [jnp.inf, jnp.nan])
def test_non_finite_operands_and_cotangents_skip_the_step(policy, bad):
    init, step = js.make_train_step(mlp_loss, optax.sgd(0.1), policy)
    batch = mlp_batch()
    for name in "xy":
        state, metrics = step(init(mlp_params()), {**batch, name: batch[name].at[0, 0].set(bad)})
        assert not metrics.applied and bits(state.params) == bits(mlp_params())
    assert (
        step(state, batch)[1].applied and not step(init(mlp_params()), poisoned(batch))[1].applied
    )


def test_forward_mode_uses_bfloat16_tangents(run, policy):
    jvp = lambda f: lambda w: jax.jvp(lambda w: f(w, X), (w,), (w.T,))[1]
    cast = jvp(js.autocast(layer, policy))
    assert error(run(cast)(W), jvp(layer)(W)) < TOLERANCE
    jacobians = [jax.jacfwd(f)(W, X) for f in (js.autocast(layer, policy), layer)]
    assert error(*jacobians) < TOLERANCE


def test_second_derivatives_are_refused(policy):
    with pytest.raises(TypeError, match="first derivatives only.*precision_scope"):
        jax.hessian(js.autocast(lambda w: layer(w, X).sum(), policy))(W)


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
        ("bfloat16", "not FP8: a batched product"),
        ("bfloat16", "not FP8: neither operand is a weight"),
        ("bfloat16", "not FP8: smaller than min_dim=64"),
        ("bfloat16", "not FP8: a convolution"),
    ]
    cast = js.autocast(model, "mixed_float8", rules={"scores|thin": "fp8", "dense": "bf16"})
    assert [pair[0] for pair in matmuls(cast, *args)] == [
        "bfloat16",
        E4M3,
        "bfloat16",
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


def test_the_linearised_function_can_be_differentiated(policy):
    jacobians = [
        jax.jacfwd(jax.linearize(lambda w, f=f: f(w, X), W)[1])(W)
        for f in (js.autocast(layer, policy), layer)
    ]
    assert error(*jacobians) < TOLERANCE


@pytest.mark.parametrize("spec", [jax.P(None, "d"), jax.P(reduced={"d"})])
def test_operands_sharded_unlike_the_result(policy, spec):
    loss = lambda w, x: jnp.sin(
        jnp.dot(x, jax.sharding.reshard(w, spec), out_sharding=jax.P("d"))
    ).sum()
    expected = jax.grad(lambda w: jnp.sin(X @ w).sum())(W)
    with jax.set_mesh(
        jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        grad = jax.jit(jax.grad(js.autocast(loss, policy)))(
            *jax.device_put((W, X), (jax.P(), jax.P("d")))
        )
    assert error(grad, expected) < TOLERANCE
