"""`microbatched` runs an encoder in slices, and the loss around it sees the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jmp_scaling as js
from tests.helpers import NOISE, equations, error, normal

PARAMS = {"up": normal(0, 8, 32, scale=0.3), "down": normal(1, 32, 8, scale=0.3)}
A, B = normal(2, 64, 8), normal(3, 64, 8)


def encode(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"]


def info_nce(encode):
    def loss(p, a, b):
        a, b = encode(p, a), encode(p, b)
        if jax.typeof(b).sharding.mesh.explicit_axes:
            b = jax.sharding.reshard(b, P())
        return -(jax.nn.log_softmax(a @ b.T) * np.eye(64)).sum(1).mean()

    return loss


def update(loss, policy, *batch, **options):
    tx = js.with_loss_scaling(optax.sgd(1.0), js.LossScaleConfig(1024))
    init, step = js.make_train_step(loss, tx, policy, **options)
    state, metrics = step(init(PARAMS), *batch)
    return metrics, jax.tree.map(np.subtract, PARAMS, state.params)


@pytest.mark.parametrize(
    "policy, least, most",
    [("float32", 0, 1e-5), ("mixed_bfloat16", NOISE, 0.02), ("mixed_float16", NOISE, 0.003)],
)
@pytest.mark.usefixtures("on_cpu")
def test_a_contrastive_loss_is_the_whole_batchs(policy, least, most):
    metrics, grads = update(info_nce(js.microbatched(encode, 4)), policy, A, B)
    expected = jax.value_and_grad(info_nce(encode))(PARAMS, A, B)
    assert least <= error((metrics.loss, grads), expected) < most


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    expected = jax.grad(info_nce(encode))(PARAMS, A, B)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])):
        batch = jax.device_put((A, B), P("d"))
        _, grads = update(info_nce(js.microbatched(encode, 4)), "mixed_bfloat16", *batch)
    assert NOISE < error(grads, expected) < 0.02


def test_no_activation_of_the_whole_batch_exists():
    def shapes(encode):
        gradient = jax.grad(js.autocast(info_nce(encode), "mixed_bfloat16"))
        eqns = equations(jax.make_jaxpr(gradient)(PARAMS, A, B))
        return {v.aval.shape for eqn in eqns for v in eqn.outvars}

    assert (64, 32) in shapes(encode)
    assert shapes(js.microbatched(encode, 4)).isdisjoint([(64, 32), (4, 16, 32)])


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.usefixtures("on_cpu")
def test_each_slice_has_its_own_dropout_and_the_backward_pass_the_same(make_key):
    def with_dropout(p, key, x, rate, *, name):
        kept = jax.random.bernoulli(key, 1 - rate, (len(x), 8))
        return {"y": encode(p, x) * kept, "kept": kept, "name": name}

    def loss(p):
        result = js.microbatched(with_dropout, 4)(p, make_key(0), A, 0.5, name="text")
        assert result["name"] == "text"
        return jnp.sqrt((result["y"] ** 2).mean()), result["kept"]

    grads, kept = jax.grad(loss, has_aux=True)(PARAMS)
    assert (kept[:16] != kept[16:32]).any()
    expected = jax.grad(lambda p: jnp.sqrt(((encode(p, A) * kept) ** 2).mean()))(PARAMS)
    assert error(grads, expected) < 1e-5


def test_an_argument_that_is_not_the_batch():
    fn = js.microbatched(lambda p, x, gains: encode(p, x) * gains, 2, batch_argnums=0)
    assert error(fn(PARAMS, A, B[0]), encode(PARAMS, A) * B[0]) < 1e-3


def test_bad_input():
    with pytest.raises(ValueError, match=r"a result for each row.*16 rows.*loss of shape \(\)"):
        js.microbatched(lambda p, x: {"loss": encode(p, x).sum()}, 4)(PARAMS, A)
    with pytest.raises(ValueError, match="does not divide the batch of 64"):
        js.microbatched(encode, 5)(PARAMS, A)
    with pytest.raises(ValueError, match="n must"):
        js.microbatched(encode, 0)
