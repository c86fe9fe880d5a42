import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jmp_scaling as js
from jmp_scaling._formats import blocks
from jmp_scaling._jax.target import Target
from jmp_scaling._ops import kernel_check, narrow_kernels
from tests import emulation
from tests.constructs import CONSTRUCTS, W, X, layer
from tests.helpers import bits, error, matmuls, mlp_batch, mlp_loss, mlp_params, normal

# Twice the error that rounding two normal operands gives a product.
TOLERANCES = {"mxfp8": 0.08, "nvfp4": 0.4, "int8": 0.025}
every = pytest.mark.parametrize("name", TOLERANCES)
BFLOAT16_STEP = 2**-8


def cast(fn, name):
    return js.autocast(fn, "float32", rules={"": f"mixed_{name}"})


def cotangent(*shape):
    return normal(9, *shape).astype(jnp.bfloat16).astype(jnp.float32)


def pullback(fn):
    def both(a, b):
        out, back = jax.vjp(fn, a, b)
        return out, *back(cotangent(*out.shape))

    return both


def dense(w, x):
    return x @ w


@pytest.mark.parametrize("name", ["mxfp8", "int8"])
@pytest.mark.parametrize("m, k, n", [(64, 96, 32), (37, 70, 5)])
def test_each_product_matches_float64(run, name, m, k, n):
    x, w, g = normal(0, m, k), normal(1, k, n), cotangent(m, n)
    q = lambda a, axis: emulation.rounded(a, name, axis)
    expected = q(x, 1) @ q(w, 0), q(x, 0).T @ q(g, 0), q(g, 1) @ q(w, 1).T
    for ours, exact in zip(run(pullback(cast(dense, name)))(w, x), expected, strict=True):
        assert error(ours, exact) < BFLOAT16_STEP


def test_nvfp4s_products_match_float64_on_average():
    x, w, g = normal(0, 48, 40), normal(1, 40, 24), np.float64(cotangent(48, 24))
    weight = emulation.rounded(w, "nvfp4", 0, square=True)
    turn = np.kron(np.eye(3), np.float64(blocks.rotated(jnp.eye(16), 0)))
    np.testing.assert_array_equal(turn.T @ turn, np.eye(48))

    turned = lambda a: np.float64((turn @ a).astype(jnp.bfloat16))

    def clipped(a, axis):
        limit = 6 * emulation.scales(a, "nvfp4", axis)
        return np.clip(a, -limit, limit)

    # A power of two changes the random bits and nothing else.
    y, back = jax.vjp(cast(dense, "nvfp4"), w, x)
    draw = lambda n: [part * 2.0**-n for part in back(jnp.float32(g) * 2.0**n)]
    dw, dx = lax.map(draw, jnp.arange(-50, 50))
    assert error(y, emulation.rounded(x, "nvfp4", 1) @ weight) < BFLOAT16_STEP
    means = (
        emulation.rounded(turned(x), "nvfp4", 0).T @ clipped(turned(g), 0),
        clipped(g, 1) @ weight.T,
    )
    for draws, mean in zip((dw, dx), means, strict=True):
        assert error(draws.mean(0), mean) < 1.2 * error(draws[0], mean) / len(draws) ** 0.5


@every
@pytest.mark.parametrize("layout", ["km,nk->mn", "abk,kn->abn", "ajk,knj->an", "mbak,abkn->abmn"])
def test_any_layout(name, layout):
    sizes = dict(m=8, k=20, n=12, a=3, b=5, j=20)
    terms = layout.split("->")[0].split(",")
    args = [normal(i, *map(sizes.get, axes)) for i, axes in enumerate(terms)]
    fn = lambda a, b: jnp.einsum(layout, a, b)
    for ours, exact in zip(
        jax.jit(pullback(cast(fn, name)))(*args), pullback(fn)(*args), strict=True
    ):
        assert 1e-3 < error(ours, exact) < TOLERANCES[name]


@every
@pytest.mark.parametrize("construct", ["scan", "cond", "checkpoint", "custom_vjp", "shard_map"])
def test_constructs_change_nothing(name, construct):
    wrap = CONSTRUCTS[construct]
    ours = jax.jit(pullback(cast(wrap(layer), name)))(W, X)
    assert 1e-4 < error(ours, pullback(wrap(layer))(W, X)) < TOLERANCES[name]


@every
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_vmap(name, in_axes):
    args = [
        x if a is None else jnp.stack([x, -x / 2]) for x, a in zip((W, X), in_axes, strict=True)
    ]
    both = lambda f: (pullback(jax.vmap(f, in_axes))(*args), jax.vmap(pullback(f), in_axes)(*args))
    assert error(jax.jit(lambda: both(cast(layer, name)))(), both(layer)) < TOLERANCES[name]


@every
@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharding_changes_only_rounding(name, mode):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (mode,) * 2, devices=jax.devices("cpu"))
    grad = jax.jit(jax.grad(cast(lambda w, x: jnp.sin(x @ w).sum(), name), (0, 1)))
    args = normal(0, 16, 64, scale=0.2), normal(1, 40, 16)
    expected = grad(*args)
    with jax.set_mesh(mesh):
        ours = grad(*jax.device_put(args, (jax.P(None, "b"), jax.P("a"))))
    assert error(ours, expected) < 2**-7


@every
def test_forward_mode(name):
    jvp = lambda f: jax.jvp(f, (W, X), (W.T, X[::-1]))[1]
    assert error(jvp(cast(layer, name)), jvp(layer)) < TOLERANCES[name]


@every
def test_second_derivatives_are_refused(name):
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.hessian(cast(lambda w: layer(w, X).sum(), name))(W)


@every
def test_the_backward_pass_keeps_the_input_narrow(name):
    x = normal(0, 64, 8)
    _, back = jax.vjp(cast(lambda w: (x + w[0, 0]) @ w, name), W)
    assert [y.dtype.itemsize for y in jax.tree.leaves(back) if y.size == x.size] == [1]


@every
def test_faults_skip_the_step_and_zeros_do_not(name):
    init, step = js.make_train_step(
        mlp_loss, optax.sgd(0.1), f"mixed_{name}", rules={"": f"mixed_{name}"}
    )
    batch = mlp_batch()
    for key, bad in [("x", jnp.inf), ("x", jnp.nan), ("y", jnp.inf), ("y", jnp.nan)]:
        state, metrics = step(init(mlp_params()), {**batch, key: batch[key].at[0, 0].set(bad)})
        assert not metrics.applied
        assert bits(state.params) == bits(mlp_params())
    params = mlp_params()
    assert not step(init({**params, "w1": params["w1"].at[0, 0].set(jnp.inf)}), batch)[1].applied
    assert step(init(optax.tree.zeros_like(mlp_params())), optax.tree.zeros_like(batch))[1].applied


@pytest.mark.parametrize("name", ["mxfp8", "int8"])
@pytest.mark.parametrize("factor", [2.5, 1e6])
def test_other_rows_do_not_move_an_output(name, factor):
    fn, x = jax.jit(cast(dense, name)), normal(0, 16, 8)
    assert bits(fn(W, x)[:12]) == bits(fn(W, x.at[12:].multiply(factor))[:12])


def test_int8_is_three_integer_dots():
    assert matmuls(pullback(cast(dense, "int8")), W, X) == [("int8", "int8")] * 3


def test_a_tpus_compiler_is_given_them_with_int32_sums():
    traced = jax.jit(pullback(cast(dense, "int8"))).trace(W, X)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    dots = re.findall(r"dot_general .*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", text)
    assert dots == [("i8", "i8", "i32")] * 3


@pytest.fixture
def accelerator(monkeypatch):
    """Takes a B200's way through the kernels, on this device."""
    monkeypatch.setattr(Target, "capability", (10, 0))
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    by_target = narrow_kernels.by_target
    monkeypatch.setattr(
        narrow_kernels,
        "by_target",
        lambda default, choose, *args: by_target(
            default, lambda target: choose(target._replace(platform="cuda")), *args
        ),
    )


@every
@pytest.mark.parametrize("layout", ["abk,kn->abn", "bkm,bnk->bmn"])
def test_the_kernels_give_the_plain_forms_numbers(name, layout, request):
    sizes = dict(a=3, b=32, k=64, m=32, n=32)
    terms = layout.split("->")[0].split(",")
    args = [normal(i, *map(sizes.get, axes)) for i, axes in enumerate(terms)]
    fresh = lambda: jax.jit(pullback(cast(lambda a, b: jnp.einsum(layout, a, b), name)))
    plain = fresh()(*args)
    request.getfixturevalue("accelerator")
    assert ("xi32>" if name == "int8" else "xla.scaled_dot") in fresh().lower(*args).as_text()
    assert error(fresh()(*args), plain) < BFLOAT16_STEP
    assert list(kernel_check._verdicts.values()) == [None]


@pytest.mark.parametrize("w_spec", [jax.P(), jax.P("a"), jax.P("b"), jax.P(None, "b")])
def test_the_block_kernel_on_several_devices(accelerator, w_spec):
    grad = jax.jit(pullback(cast(dense, "mxfp8")))
    args = normal(0, 64, 128), normal(1, 4, 32, 64)
    expected, auto = grad(*args), (jax.sharding.AxisType.Auto,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), auto, devices=jax.devices("cpu"))):
        args = jax.device_put(args, (w_spec, jax.P("a")))
        assert grad.lower(*args).as_text().count("@CustomSPMDPartitioning") == 3
        assert error(grad(*args), expected) < BFLOAT16_STEP


def test_a_wrong_kernel_is_not_used(accelerator, monkeypatch):
    monkeypatch.setattr(
        lax, "scaled_dot", lambda a, b, **_: a.astype("bfloat16") @ b.astype("bfloat16").T
    )
    x, w = normal(0, 32, 32), normal(1, 32, 32)
    with pytest.warns(RuntimeWarning, match="scaled dot kernel gives wrong results"):
        assert error(jax.jit(cast(dense, "mxfp8"))(w, x), x @ w) < TOLERANCES["mxfp8"]


@pytest.mark.parametrize("terms", [140_000, 140_009])
def test_a_long_int8_sum_does_not_overflow(accelerator, terms):
    x = jnp.ones((2, terms))
    np.testing.assert_allclose(jax.jit(cast(dense, "int8"))(x.T, x), terms, rtol=BFLOAT16_STEP)
