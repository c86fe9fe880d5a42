import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js

SCALE = js.init_loss_scale(js.LossScaleConfig(init_scale=2**15))


def test_the_loss_is_true_and_the_gradients_scaled(run):
    loss, grad = run(js.scaled_value_and_grad(lambda w: (w / 2).astype(jnp.float16), SCALE))(8.0)
    assert (loss, grad) == (4, 2**14)


def test_aux_argnums_and_keywords(run):
    fn = js.scaled_value_and_grad(
        lambda a, b, c, *, k: (a * c * k, b), SCALE, has_aux=True, argnums=(0, -1)
    )
    assert run(fn)(2.0, 7, 3.0, k=1.0) == ((6, 7), (3 * 2**15, 2**16))


def test_leaves_without_gradients_get_none():
    _, grads = js.scaled_value_and_grad(lambda p: p[0](p[1]), SCALE)([jnp.sin, 0.0, jnp.arange(2)])
    assert grads == [None, 2**15, None]


@pytest.mark.parametrize(
    "fn, options, message",
    [
        (lambda w: (w, w), {}, "has_aux=True"),
        (lambda w: w, {"has_aux": True}, r"\(loss, aux\)"),
        (lambda w: w[None], {}, "shape"),
        (lambda w: w, {"argnums": 1}, "argnums"),
    ],
)
def test_bad_functions(fn, options, message):
    with pytest.raises(TypeError, match=message):
        js.scaled_value_and_grad(fn, SCALE, **options)(1.0)


def test_one_loss_with_partitioned_optimizers(run):
    groups = {"a": optax.sgd(1.0), "b": optax.sgd(0.1)}
    tx, params = (
        js.with_loss_scaling(optax.partition(groups, {"a": "a", "b": "b"})),
        {"a": 1.0, "b": 2.0},
    )

    @run
    def updates(factor):
        state = tx.init(params)
        _, grads = js.scaled_value_and_grad(lambda p: p["a"] + p["b"] * factor, state)(params)
        return tx.update(grads, state)[0]

    np.testing.assert_allclose(list(updates(1.0).values()), [-1, -0.1])
    assert updates(jnp.inf) == {"a": 0, "b": 0}


def test_two_losses_skip_separately(run):
    tx = js.with_loss_scaling(optax.sgd(1.0))

    def update(loss, w):
        state = tx.init(w)
        return tx.update(js.scaled_value_and_grad(loss, state)(w)[1], state)

    (good, first), (bad, second) = run(lambda w: (update(jnp.square, w), update(jnp.sqrt, w - 1)))(
        1.0
    )
    assert (good, bad) == (-2, 0)
    assert (first.loss_scale.scale, second.loss_scale.scale) == (65536, 32768)
