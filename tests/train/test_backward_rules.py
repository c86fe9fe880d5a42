"""Custom backward rules under a loss scale."""

import jax
import jax.numpy as jnp
import pytest

import jmp_scaling as js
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
