"""Inputs on which casting a whole model goes wrong, and matmuls that must be left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scaling as js
from tests.helpers import NOISE, bits, error, lowered, matmul_dtypes, matmuls, normal

F16, BF16 = "mixed_float16", "mixed_bfloat16"
EYE = jnp.eye(4)


@pytest.mark.parametrize(
    "variance",
    [
        lambda h: jnp.mean(h * h, -1),
        lambda h: jnp.var(h, -1),
        lambda h: jnp.einsum("bd,bd->b", h, h) / 4,
    ],
)
def test_norms_near_300(run, variance):
    def norm(x):
        h = x @ EYE
        return h * lax.rsqrt(variance(h))[:, None]

    x = jnp.array([[300.0, -310, 290, -305]])
    np.testing.assert_allclose(run(lowered(norm, F16))(x), norm(x), rtol=1e-6)


@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min])
def test_a_fully_masked_row(run, fill):
    attend = lambda q: jax.nn.softmax(jnp.where(q > 9, q @ q.T, fill)) @ EYE
    assert (run(lowered(attend, F16))(EYE) == 0.25).all()


def test_cross_entropy_over_a_large_vocabulary(run):
    loss = lambda w: -jax.nn.log_softmax(jnp.ones((1, 2)) @ w)[0, 0]
    assert run(lowered(loss, F16))(jnp.ones((2, 128000))) == pytest.approx(11.76, abs=1e-3)


@pytest.mark.parametrize(
    "outer", [lambda a, b: jnp.einsum("i,j->ij", a, b), lambda a, b: a[:, None] @ b[None]]
)
def test_rotary_angles(run, outer):
    sines = lambda position, x: (jnp.sin(outer(position, jnp.ones(2))), x @ x)
    sine, _ = run(lowered(sines, BF16))(jnp.array([257.0]), EYE)
    np.testing.assert_allclose(sine, -0.5734, atol=1e-4)


def test_an_embedding_row_used_a_thousand_times(run):
    loss = lambda table: (table[jnp.zeros(1000, int)] @ EYE).sum()
    assert (run(jax.grad(lowered(loss, BF16)))(EYE)[0] == 1000).all()


def test_float32_between_matmuls_does_not_spread():
    fn = js.autocast(lambda x: (((x @ x + jnp.zeros(4)) / np.sqrt(4)) @ x).sum(), F16)
    assert matmuls(jax.grad(fn), EYE) == [("float16", "float16")] * 6


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_carry_keeps_its_dtype(run, dtype):
    loop = lambda x: lax.scan(lambda c, _: ((c @ EYE).astype(dtype), None), x, length=2)[0]
    x = EYE.astype(dtype)
    assert bits(run(js.autocast(loop, F16))(x)) == bits(x)
    assert matmul_dtypes(js.autocast(loop, F16), x) == {"float16"}


@pytest.mark.parametrize("scale", [1, 256])
def test_gradient_penalty(run, scale):
    f = lowered(lambda w: (w @ w.T).sum(), F16)
    objective = lambda w: f(w) + jnp.sum(jax.grad(f)(w) ** 2)
    state = js.init_loss_scale(js.LossScaleConfig(init_scale=scale))
    _, grad = run(js.scaled_value_and_grad(objective, state))(jnp.array([[1.0, 0], [0, 0]]))
    assert js.unscale(grad, state)[0, 0] == 2 + 8 * 2  # The sum of w @ w.T counts two rows.
    f = lowered(lambda w: w @ w, F16)
    _, grad = run(js.scaled_value_and_grad(objective, state))(jnp.array([1.0, 0]))
    assert js.unscale(grad, state).tolist() == [10, 0]


def with_default_precision(x):
    with jax.default_matmul_precision("highest"):
        return x @ x


UNTOUCHED = {
    "highest": lambda x: jnp.dot(x, x, precision="highest"),
    "high": lambda x: jnp.dot(x, x, precision="high"),
    "algorithm": lambda x: jnp.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32),
    "default precision": with_default_precision,
    "complex": lambda x: (x * 1j) @ x,
    "integer": lambda x: (x * 999).astype(int) @ (x * 999).astype(int),
    "own casts": lambda x: x.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16),
    "expm": jax.scipy.linalg.expm,
    "pinv": jnp.linalg.pinv,
    "matrix_power": lambda x: jnp.linalg.matrix_power(x, 3),
    "lstsq": lambda x: jnp.linalg.lstsq(x, x.T)[0],
    "cg": lambda x: jax.scipy.sparse.linalg.cg(lambda v: x.T @ (x @ v) + v, x[0])[0],
}


@pytest.mark.parametrize("fn", UNTOUCHED.values(), ids=UNTOUCHED)
def test_left_as_written_with_a_warning(run, fn):
    x = normal(0, 4, 4)
    with pytest.warns(UserWarning, match="could downcast none"):
        assert bits(run(js.autocast(fn, F16))(x)) == bits(run(fn)(x))
    beside_another = js.autocast(lambda x: (fn(x), x @ x), F16)
    assert matmuls(beside_another, x) == [*matmuls(fn, x), ("float16", "float16")]


@pytest.mark.parametrize(
    "fn", [jnp.linalg.pinv, jnp.linalg.inv, lambda x: jnp.linalg.qr(x)[0], jnp.linalg.det]
)
def test_derivatives_of_linear_algebra_are_left_too(fn):
    loss = lambda x: jnp.sin((fn(x) * x) @ EYE).sum()
    for grad in (jax.grad(js.autocast(loss, F16)), js.autocast(jax.grad(loss), F16)):
        # Only the product with `EYE` and its derivative.
        assert matmuls(grad, normal(0, 4, 4)).count(("float16", "float16")) == 2


def test_float64_is_left_alone():
    with jax.enable_x64():
        fn = js.autocast(lambda a, b: (a @ a, b @ b), F16)
        assert matmuls(fn, jnp.eye(2), EYE) == [("float64",) * 2, ("float16",) * 2]


@pytest.mark.parametrize(
    "fn, shapes",
    [
        (lambda x, w: lax.conv(x, w, (2, 1), "SAME"), [(2, 3, 8, 8), (4, 3, 3, 3)]),
        (lambda x, w: lax.conv_transpose(x, w, (2,), "SAME"), [(2, 8, 3), (3, 3, 4)]),
        (lambda x, w: lax.ragged_dot(x, w, jnp.array([2, 4])), [(6, 8), (2, 8, 4)]),
        (lambda q, k: jax.nn.dot_product_attention(q, k, k, is_causal=True), [(2, 8, 2, 4)] * 2),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_each_kind_forward_and_backward(run, fn, shapes, recompute):
    loss, args = (
        lambda *xs: jnp.sin(fn(*xs)).sum(),
        [normal(i, *s, scale=0.5) for i, s in enumerate(shapes)],
    )
    exact = jax.value_and_grad(loss, (0, 1))
    cast = jax.value_and_grad(js.autocast(loss, F16, recompute=recompute), (0, 1))
    assert matmuls(cast, *args) == [("float16", "float16")] * len(matmuls(exact, *args))
    with jax.default_matmul_precision("highest"):  # TF32 rounds as float16 does.
        expected = jax.jit(exact)(*args)[1]
    assert NOISE < error(run(cast)(*args)[1], expected) < 3e-3


def test_attention_gives_no_gradient_to_a_shift_of_the_scores():
    attend = lambda scores, v: (jax.nn.softmax(scores) @ v).sum()
    grad = jax.grad(lowered(attend, BF16))(normal(0, 4, 32), 100 + normal(1, 32, 2))
    assert jnp.abs(grad.sum(-1)).max() < 1e-3


def test_softmax_with_a_row_masked_by_where():
    attend = lambda s: (jax.nn.softmax(s, where=jnp.zeros((4, 4), bool)) @ EYE).sum()
    assert bits(jax.grad(lowered(attend, F16))(EYE)) == bits(jax.grad(attend)(EYE))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("along", [0, -1])
@pytest.mark.usefixtures("on_cpu")
def test_softmax_under_vmap_along_any_axis(axis, along):
    attend = jax.vmap(lambda s, v: jax.nn.softmax(s, along) @ v, (axis, 0))
    loss = lambda s: jnp.sin(attend(s, normal(1, 4, 4, 4))).sum()
    assert (
        NOISE
        < error(
            jax.grad(js.autocast(loss, F16))(normal(0, 4, 4, 4)), jax.grad(loss)(normal(0, 4, 4, 4))
        )
        < 3e-3
    )


def test_grouped_query_attention():
    loss = lambda q, k: jnp.sin(jax.nn.dot_product_attention(q, k, k)).sum()
    args = normal(0, 3, 5, 6, 4), normal(1, 3, 7, 2, 4)
    ours, exact = (jax.jit(jax.grad(f, (0, 1)))(*args) for f in (js.autocast(loss, F16), loss))
    assert NOISE < error(ours, exact) < 3e-3


@pytest.mark.parametrize("setting", ["tensorfloat32", "high", "BF16_BF16_F32"])
def test_a_default_precision_that_stops_all_lowering_is_named(setting):
    cast = js.autocast(lambda x: x @ x, BF16)
    with jax.default_matmul_precision(setting):
        with pytest.warns(UserWarning, match=f"jax_default_matmul_precision is '{setting}'.*Unset"):
            jax.eval_shape(cast, EYE)
        with jax.default_matmul_precision(None):
            assert matmul_dtypes(cast, EYE) == {"bfloat16"}
