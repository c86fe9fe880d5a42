"""Loop controls, averages of coordinates and fixed operators stay in float32."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jmp_scaling as js
from tests.helpers import error, matmul_dtypes, normal

BF16 = "mixed_bfloat16"
MLP = {"up": normal(0, 16, 64, scale=0.25), "down": normal(1, 64, 16, scale=0.125)}
X = normal(2, 8, 16)


def mlp(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"]


def roles(fn, *args):
    return [(row.role, row.dtype) for row in js.explain(fn, BF16)(*args).rows]


def test_odeint_takes_no_more_steps():
    evaluations = []

    def field(y, t, p):
        jax.debug.callback(lambda: evaluations.append(1))
        return mlp(p, y)

    def loss(p, x):
        return (odeint(field, x, jnp.array([0, 2.0]), p, rtol=1e-6, atol=1e-6) ** 2).mean()

    def gradient_and_count(fn):
        evaluations.clear()
        grads = jax.block_until_ready(jax.jit(jax.grad(fn))(MLP, X))
        jax.effects_barrier()
        return grads, len(evaluations)

    (ours, our_count), (exact, count) = map(gradient_and_count, (js.autocast(loss, BF16), loss))
    assert our_count <= 1.5 * count and error(ours, exact) < 0.01


def test_a_fixed_point_layer_and_not_the_layers_around_it():
    def model(p, x):
        x = mlp(p, x)
        step = lambda c: (jnp.tanh(mlp(p, c[0]) / 4 + x), c[0])
        z, _ = lax.while_loop(lambda c: jnp.abs(c[0] - c[1]).max() > 1e-5, step, (x, x + 1))
        return mlp(p, z)

    assert [dtype for _, dtype in roles(model, MLP, X)] == 2 * ["bfloat16"] + 2 * [
        "float32"
    ] + 2 * ["bfloat16"]
    assert roles(model, MLP, X)[2][0] == "loop control"


@pytest.mark.parametrize(
    "sample",
    [
        lambda logits: logits.argmax(-1),
        lambda logits: jax.random.categorical(jax.random.key(0), logits),
        lambda logits: (jax.nn.softmax(logits).cumsum(-1) < 0.5).sum(-1),
    ],
)
def test_a_sampling_loop_keeps_its_16_bit_matmuls(sample):
    def generate(p, tokens):
        step = lambda c: (c[0] + 1, sample(mlp(p, p["down"][c[1]])))
        return lax.while_loop(lambda c: (c[0] < 9) & (c[1] != 3).any(), step, (0, tokens))[1]

    assert matmul_dtypes(js.autocast(generate, BF16), MLP, jnp.arange(8)) == {"bfloat16"}


@pytest.mark.parametrize("columns", [jnp.arange(640.0), np.arange(640.0)[:, None], None])
def test_a_softmax_that_averages_coordinates(columns):
    def disparity(a, b):
        at = jnp.arange(640.0) if columns is None else columns
        return jax.nn.softmax(a @ b.T) @ at - at

    a = normal(0, 640, 32)
    b = jnp.roll(a, 5, 0) / 3
    assert np.abs(js.autocast(disparity, BF16)(a, b) - disparity(a, b)).max() < 0.05
    assert roles(disparity, a, b) == [("coordinate average", "float32")] * 2


def cosines(xp):
    return xp.cos(np.pi / 256 * (xp.arange(256)[:, None] + 0.5) * xp.arange(256))


@pytest.mark.parametrize(
    "operator",
    [
        lambda: cosines(np),
        lambda: cosines(jnp),
        lambda: np.polynomial.legendre.legvander(np.linspace(-1, 1, 256), 31),
        lambda: np.diff(np.eye(256), 2),
    ],
)
def test_a_product_with_a_fixed_operator(operator):
    spectrum = cosines(np) / (1 + np.arange(256)) ** 2
    params = {"gain": jnp.ones(256), "mix": normal(0, 64, 64, scale=0.125)}

    def loss(p, x, y):
        field = ((x @ p["mix"]) ** 2).mean() * p["gain"] * y
        return jnp.log(((field @ operator()) ** 2).mean(0) + 1e-12).mean()

    args = params, normal(1, 512, 64), jnp.asarray(normal(2, 16, 256) @ spectrum.T)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jmp_scaling._autocast.delicate._SMALL_SHARE", 0)
        assert roles(loss, *args)[-1] == ("fixed operator", "float32")
        ours = jax.grad(js.autocast(loss, BF16))(*args)
    assert error(ours, jax.grad(loss)(*args)) < 0.02


def test_weights_that_are_closed_over_are_no_operators():
    assert roles(lambda x: mlp(MLP, x), X) == [("weight product", "bfloat16")] * 2


LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)


@pytest.mark.parametrize(
    "differences",
    [
        lambda u: jax.scipy.signal.convolve2d(u, LAPLACIAN, "valid"),
        lambda u: lax.conv(u[None, None], LAPLACIAN[None, None], (1, 1), "VALID"),
        lambda u: jnp.convolve(u[0], jnp.array([1.0, -2, 1]), "valid"),
        lambda u: u @ np.diff(np.eye(16)),
    ],
)
def test_differences_of_a_trained_field(differences):
    loss, field = lambda p: (differences(100 + p) ** 2).mean(), normal(0, 16, 16, scale=0.1)
    with warnings.catch_warnings(action="ignore"):  # No matmul is left to lower.
        ours = jax.grad(js.autocast(loss, BF16, widen_params=True))(field)
    assert error(ours, jax.grad(loss)(field)) < 1e-3
