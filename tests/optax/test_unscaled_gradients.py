"""A float16 optimizer refuses the gradient of plain `jax.grad`, and no other."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js

W = jnp.array(0.5)
loss = jnp.square  # Its gradient at `W` is 1.


def float16_sgd():
    return js.mixed_precision(optax.sgd(1.0), "mixed_float16")


@pytest.mark.parametrize("make", [float16_sgd, lambda: js.with_loss_scaling(optax.sgd(1.0))])
def test_a_plain_gradient_is_an_error(make, run):
    tx = make()
    with pytest.raises(ValueError, match="scaled_value_and_grad.*in place of jax.grad"):
        run(lambda state: tx.update(jax.grad(loss)(W), state))(tx.init(W))


def test_other_steps_in_the_process_do_not_hide_it():
    other, (init, step) = float16_sgd(), js.make_train_step(loss, optax.sgd(1.0), "mixed_float16")
    own_step = jax.jit(lambda s: other.update(js.scaled_value_and_grad(loss, s)(W)[1], s))
    own_step(other.init(W))
    tx = float16_sgd()
    step(init(W))
    with pytest.raises(ValueError, match="scaled_value_and_grad"):
        tx.update(jax.grad(loss)(W), tx.init(W))


WAYS = {
    "scaled_value_and_grad": lambda s: js.scaled_value_and_grad(loss, s)(W)[1],
    "scale_loss": lambda s: jax.grad(lambda w: js.scale_loss(loss(w), js.get_loss_scale(s)))(W),
    "get_loss_scale": lambda s: jax.grad(loss)(W) * js.get_loss_scale(s).scale,
    "the field": lambda s: jax.grad(lambda w: loss(w) * s.loss_scale.scale)(W),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn])
def test_each_way_to_scale_works_apart_from_the_update_and_after_a_restore(way, wrap, run):
    gradient, tx = wrap(lambda state: WAYS[way](state)), float16_sgd()
    update, state = run(tx.update)(gradient(tx.init(W)), tx.init(W))
    assert update == -1
    # A new optimizer, while `jit` does not trace the gradient again.
    tx, state = float16_sgd(), pickle.loads(pickle.dumps(state))
    assert run(tx.update)(gradient(state), state)[0] == -1


@pytest.mark.parametrize(
    "tx, factor",
    [
        (js.mixed_precision(optax.sgd(1.0), "mixed_bfloat16"), 1),
        (js.with_loss_scaling(optax.sgd(1.0), js.LossScaleConfig(dynamic=False)), 2**16),
        (js.with_loss_scaling(optax.sgd(1.0), js.LossScaleConfig(enabled=False)), 1),
    ],
)
def test_a_scale_that_is_known_need_not_be_read(tx, factor):
    assert tx.update(jax.grad(lambda w: factor * loss(w))(W), tx.init(W))[0] == -1


def test_asking_for_the_shapes_of_an_update_is_no_error():
    tx = float16_sgd()
    assert jax.eval_shape(tx.update, W, tx.init(W))[0].shape == ()
