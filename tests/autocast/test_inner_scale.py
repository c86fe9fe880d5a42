import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmp_scaling as js
from tests.helpers import NOISE, error, normal

W, X = normal(0, 16, 16, scale=0.3), normal(1, 32, 16)


def test_callers_see_true_gradients_that_would_underflow_without_it(run):
    def total(weights, cast):
        def model(w):  # It closes over one weight, and returns the other as it is.
            return {"mean": jnp.mean(jnp.tanh(jnp.tanh(X @ w) @ weights[1]) ** 2), "w": w, "n": 1}

        out = cast(model)(weights[0])
        return 1e-6 * out["mean"] + 1e-10 * jnp.sum(out["w"] ** 2)

    def gradient(**options):
        cast = lambda fn: js.autocast(fn, "mixed_float16", **options)
        return run(jax.grad(lambda weights: total(weights, cast)))([W, W.T])

    expected = jax.grad(total)([W, W.T], lambda fn: fn)
    assert NOISE < error(gradient(loss_scale=2**20), expected) < 3e-3
    assert error(gradient(), expected) > 0.5


def test_it_takes_an_nnx_model_with_state():
    def loss_fn(model):
        return 1e-6 * jnp.mean(jnp.tanh(model(X)) ** 2)

    def gradient(fn):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs))
        return jax.tree.leaves(nnx.jit(nnx.grad(fn))(model)), model.layers[0].mean[...]

    ours = gradient(js.nnx.autocast(loss_fn, "mixed_float16", loss_scale=2**20))
    assert error(ours, gradient(loss_fn)) < 3e-3


def test_forward_mode_ignores_the_scale():
    def tangent(**options):
        return jax.jvp(js.autocast(lambda w: X @ w, "mixed_float16", **options), [W], [W])[1]

    assert jnp.array_equal(tangent(loss_scale=2**20), tangent())
    assert error(tangent(), X @ W) < 1e-3


def test_a_bad_scale_is_refused():
    with pytest.raises(ValueError, match="loss_scale"):
        js.autocast(jnp.matmul, "mixed_float16", loss_scale=0)


def _directional(f, w, x):
    return jax.jvp(lambda w: f(w, x), [w], [jnp.cos(w)])[1]


SECOND_ORDER = {
    "gradient penalty": lambda f: jax.grad(
        lambda w, x: (jax.grad(f, 1)(w, x) ** 2).sum() + f(w, x)
    ),
    "reverse over reverse": lambda f: jax.grad(lambda w, x: jnp.sin(jax.grad(f)(w, x)).sum()),
    "reverse over forward": lambda f: jax.grad(lambda w, x: _directional(f, w, x)),
    "forward over reverse": lambda f: lambda w, x: _directional(jax.grad(f), w, x),
    "primal of a jvp": lambda f: jax.grad(lambda w, x: jax.jvp(lambda x: f(w, x), [x], [x])[0]),
}


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_derivatives_are_true(name, run):
    def fn(w, x):
        return jnp.tanh(x @ w).sum()

    w, x = jnp.sin(jnp.arange(12.0)).reshape(4, 3) / 2, jnp.cos(jnp.arange(8.0)).reshape(2, 4)
    scaled = js.autocast(fn, "mixed_float16", loss_scale=128)
    assert error(run(SECOND_ORDER[name](scaled))(w, x), SECOND_ORDER[name](fn)(w, x)) < 5e-3
