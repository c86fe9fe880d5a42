"""Custom backward rules under a loss scale."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from tests.helpers import NOISE, error, normal
from tests.train.test_guards import F16, SGD, Core, Nnx


def loss_with(rule, in_scan=False):
    identity = jax.custom_vjp(lambda x, limit: x)
    identity.defvjp(lambda x, limit: (x, limit), lambda limit, g: (rule(g, limit), None))

    def loss(w, stat):
        x = w * jnp.ones(2)
        if in_scan:
            return -jax.lax.scan(lambda x, _: (identity(x, 4.0), None), x, length=2)[0].sum(), stat
        return -identity(x, 4.0).sum(), stat

    return loss


def clip(g, limit):
    return jnp.clip(g, -limit, limit)


@pytest.mark.parametrize("trainer, in_scan", [(Core, False), (Core, True), (Nnx, False)])
@pytest.mark.parametrize(
    "rule",
    [
        clip,
        lambda g, _: g * jnp.minimum(1, 4 / jnp.linalg.norm(g)),
        lambda g, _: jnp.where(jnp.abs(g) > 4, 0, g),
    ],
)
def test_a_rule_that_clips_scaled_gradients_is_refused(trainer, in_scan, rule):
    with pytest.raises(ValueError, match="backward rule.*constant.*mixed_bfloat16"):
        trainer(loss_with(rule, in_scan), policy=F16)()


def quantized(g, _):
    step = jnp.maximum(jnp.abs(g).max(), 1e-6) / 128
    return jnp.clip(jnp.round(g / step), -128, 128) * step


@pytest.mark.parametrize(
    "rule, tx, policy",
    [
        (quantized, SGD, F16),
        (lambda g, _: jnp.minimum(jnp.nan_to_num(g), 0), SGD, F16),
        (clip, SGD, "mixed_bfloat16"),
        (clip, js.with_loss_scaling(SGD, js.LossScaleConfig(4, dynamic=False)), F16),
    ],
)
def test_rules_that_the_scale_does_not_change_are_accepted(rule, tx, policy):
    run = Core(loss_with(rule), tx, policy)
    run()
    assert run.values()[0] == 2


def with_side_loss(w, stat, x=None):
    """Adds `w**2` to the gradient through a rule, as mixtures of experts add a balancing loss."""
    inject = jax.custom_vjp(lambda y, side: y)
    inject.defvjp(lambda y, side: (y, None), lambda _, g: (g, jnp.ones(())))
    return inject(w * (1 if x is None else x), w**2).mean(), stat


@pytest.mark.parametrize(
    "loss",
    [
        with_side_loss,
        loss_with(lambda g, _: g / (jnp.linalg.norm(g) + 1e-8)),
        loss_with(lambda g, _: jnp.sign(g), in_scan=True),
        loss_with(lambda g, _: jnp.tanh(g)),
        loss_with(lambda g, limit: g + 0.01 * limit),
        loss_with(lambda g, _: g * jnp.abs(g)),
    ],
)
@pytest.mark.parametrize(
    "tx", [SGD, js.with_loss_scaling(SGD, js.LossScaleConfig(4, dynamic=False))]
)
def test_a_rule_that_injects_or_normalizes_a_cotangent_is_refused(loss, tx):
    with pytest.raises(ValueError, match=r"backward rule \(.*test_backward_rules.py.*proportional"):
        Core(loss, tx, F16)()


def test_an_injected_cotangent_is_refused_with_microbatches_and_right_without():
    def gradient(**options):
        loss = lambda w, x: with_side_loss(w, None, x)[0]
        init, step = js.make_train_step(loss, optax.sgd(1.0), "float32", **options)
        return 3 - step(init(jnp.array(3.0)), jnp.ones(4))[0].params

    assert gradient() == 1 + 2 * 3
    for options in {}, {"microbatch_reduction": "mean"}:
        with pytest.raises(ValueError, match="backward rule.*micro-batch"):
            gradient(microbatches=4, **options)


def test_a_gradient_inside_a_float16_loss_does_not_underflow():
    """SAM, with a mean over two million values."""
    params = {"up": normal(0, 16, 32, scale=0.25), "down": normal(1, 32, 512, scale=0.02)}
    x, y = normal(2, 4096, 16), normal(3, 4096, 512, scale=0.02)

    def plain(p, x, y):
        return 0.1 * ((jnp.tanh(x @ p["up"]) @ p["down"] - y) ** 2).mean()

    def sam(p, x, y):
        g = jax.lax.stop_gradient(jax.grad(plain)(p, x, y))
        return plain(optax.tree.add_scale(p, 0.5 / optax.tree.norm(g), g), x, y)

    init, step = js.make_train_step(sam, optax.sgd(100.0), F16)
    state, metrics = step(init(params), x, y)
    ours = jax.tree.map(lambda a, b: (a - b) / 100, params, state.params)
    assert metrics.applied and NOISE < error(ours, jax.grad(sam)(params, x, y)) < 0.01
