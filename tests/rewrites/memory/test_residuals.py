"""What the backward pass keeps, with JAX's present checkpoints and with `jax_remat3`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jmp_scaling as js
from tests.helpers import equations, error, normal

W, X = normal(0, 64, 64, scale=0.1), normal(1, 96, 64)


@pytest.fixture(params=[False, True], ids=["remat2", "remat3"])
def remat(request):
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


def layer(x, w):
    return jax.nn.gelu(jax.nn.standardize(jnp.tanh(x @ w)) @ w)


MODELS = {
    "unrolled": lambda w, x: layer(layer(x, w), w),
    "jit": lambda w, x: jax.jit(layer)(jax.jit(layer)(x, w), w),
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, w]))[0],
}


def kept_bytes_per_activation(fn):
    residuals = jax.eval_shape(lambda w: jax.vjp(lambda w: fn(w, X), w)[1], W)
    large = [x for x in jax.tree.leaves(residuals) if x.shape[-2:] == X.shape]
    return sum(x.size * x.dtype.itemsize for x in large) // X.size


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_only_the_matmuls_operands_and_results_are_kept(remat, model):
    def kept(policy="mixed_bfloat16", **options):
        return kept_bytes_per_activation(js.autocast(lambda *xs: model(*xs) @ W, policy, **options))

    # Four matmuls. Each keeps two bytes of its result, and two of its input unless it recomputes.
    assert kept() == 4 * (2 + 2)
    assert 4 * 2 <= kept(recompute=True) <= 4 * 2 + 2 * 4  # It starts from a float32 input.
    assert kept("mixed_float8") == 4 * (2 + 1)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_recomputing_repeats_no_matmul_and_changes_no_derivative(remat, model):
    loss = lambda w, x: jnp.sum(model(w, x) ** 2)
    cast = js.autocast(loss, "mixed_float16")
    count = lambda f: sum(
        e.primitive.name == "dot_general" for e in equations(jax.make_jaxpr(jax.grad(f))(W, X))
    )
    assert count(cast) == count(loss)

    def derivatives(f):
        batched = jax.grad(lambda w: jax.vmap(f, (None, 0))(w, X.reshape(2, 48, 64)).sum())
        return jax.jit(lambda: [batched(W), *jax.jvp(jax.grad(lambda w: f(w, X)), [W], [W.T])])()

    assert all(
        1e-5 < error(*pair) < 5e-3 for pair in zip(*map(derivatives, (cast, loss)), strict=True)
    )


def test_recomputation_keeps_each_equations_mesh(remat, twin):
    loss = lambda w, x: (jax.nn.softmax(x @ x.mT) @ (x @ w)).mean()
    x = normal(2, 2, 256, 64, scale=0.3)
    expected, explicit = jax.grad(loss)(W, x), (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), explicit, devices=jax.devices("cpu")[:2])):
        args = jax.device_put((W, x), (jax.P(), jax.P("d")))
        assert error(jax.jit(jax.grad(js.autocast(loss, "mixed_float16")))(*args), expected) < 5e-3
    assert twin
