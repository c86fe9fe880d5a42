import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from tests.helpers import NOISE, error, normal

PARAMS = [normal(i, 32, 32, scale=0.2) for i in range(3)]
TASKS = normal(3, 4, 2, 16, 32)


def regression(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return jnp.square(x - 0.5).mean()


def maml(params, tasks, inner=lambda grads: grads):
    def after_two_steps(x):
        adapted = params
        for _ in range(2):
            grads = inner(jax.grad(regression)(adapted, x[0]))
            adapted = [w - 3 * g for w, g in zip(adapted, grads, strict=True)]
        return regression(adapted, x[1])

    return jax.vmap(after_two_steps)(tasks).mean()


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_a_parameter_is_still_a_weight_after_a_gradient_step(policy):
    report = js.explain(maml, policy, widen_params=True)(PARAMS, TASKS)
    assert "float32" not in report.flop_shares and not report.attentions
    assert [row.name for row in report.rows[-3:]] == ["params/0", "params/1", "params/2"]

    init, step = js.make_train_step(maml, optax.sgd(1.0), policy)
    grads = jax.tree.map(jnp.subtract, PARAMS, step(init(PARAMS), TASKS)[0].params)
    expected = jax.grad(maml)(PARAMS, TASKS)
    assert NOISE < error(grads, expected) < 0.02
    assert error(jax.grad(maml)(PARAMS, TASKS, jax.lax.stop_gradient), expected) > 0.2


def test_data_is_no_weight_after_a_gradient_step():
    def attack(params, x):
        x += jax.grad(regression, 1)(params, x)
        return jnp.sum(x @ jnp.tanh(x @ params[0]).T)

    report = js.explain(attack, "mixed_bfloat16", widen_params=True)(PARAMS, TASKS[0, 0])
    assert report.rows[-1].role == "activation product"
