"""Resuming a state under another policy than the one that made it."""

import json

import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from tests.helpers import bits
from tests.train.test_guards import F16, SGD, Core, Nnx

BF16 = "mixed_bfloat16"
both_steps = pytest.mark.parametrize("trainer", [Core, Nnx])


def loss(w, stat, x):
    return -w * x, stat


def saved(policy, **changes):
    """The state_dict of a run under `policy`, as the first release wrote it."""
    counts = {"growth_tracker": 0, "consecutive_skips": 0, "total_skips": 0}
    flags = {"enabled": policy != "float32", "found_inf": False, "skip_next": False}
    scale = 1.0 if policy == BF16 else 65536.0
    return {"format_version": 1, "scale": scale} | counts | flags | changes


@both_steps
@pytest.mark.parametrize("policy, scale", [(F16, 65536), (BF16, 1)])
def test_the_policy_protects_a_restored_state(trainer, policy, scale):
    run = trainer(loss, policy=policy)
    for old in saved("float32"), saved(BF16, growth_tracker=7, total_skips=40):
        run.change_optimizer_state(lambda state, old=old: js.load_state_dict(state, old))
        metrics = run(jnp.nan)
        assert (metrics.applied, metrics.loss_scale) == (False, scale)
    assert run(1.0).applied
    assert run.values()[0] == 1


@both_steps
@pytest.mark.parametrize("made_for, wrap", [("float32", optax.chain), (BF16, lambda tx: tx)])
def test_an_optimizer_made_for_another_policy_gets_a_dynamic_scale(trainer, made_for, wrap):
    run = trainer(loss, wrap(js.mixed_precision(SGD, made_for)), F16)
    assert [run(x).loss_scale for x in (jnp.nan, 1.0)] == [65536, 32768]
    assert run.values()[0] == 1


@both_steps
def test_what_the_user_sets_is_kept(trainer):
    run = trainer(loss, policy=F16)

    def set_and_reload(**changes):
        run.change_optimizer_state(lambda state: js.set_loss_scale(state, **changes))
        run.change_optimizer_state(lambda state: js.load_state_dict(state, js.state_dict(state)))

    set_and_reload(enabled=False)
    assert [bool(run(jnp.nan).applied) for _ in range(2)] == [True, True]
    set_and_reload(enabled=True, scale=1)
    assert [run(1.0).loss_scale for _ in range(2)] == [1, 1]
    set_and_reload(scale=2)
    assert [run(jnp.nan).loss_scale for _ in range(3)] == [2, 1, 1]


@both_steps
def test_the_users_own_settings_are_kept_inside_a_chain(trainer):
    tx = optax.chain(js.with_loss_scaling(SGD, js.LossScaleConfig(enabled=False)))
    metrics = trainer(loss, tx, F16)(jnp.nan)
    assert (metrics.applied, metrics.loss_scale) == (True, 1)


@pytest.mark.parametrize("made_for", ["float32", BF16])
def test_in_ones_own_step(made_for):
    tx, w = js.mixed_precision(SGD, F16), jnp.zeros(())
    state, update = js.mixed_precision(SGD, made_for).init(w), jax.jit(tx.update)
    _, gradient = js.scaled_value_and_grad(lambda w: 3 * w, state)(w)
    assert update(gradient * jnp.nan, state)[0] == 0
    updates, state = update(gradient, state)
    assert (updates, js.get_loss_scale(state).scale) == (-3, 65536)


@pytest.mark.parametrize("changes", [{"enabled": False}, {"scale": 1}])
def test_a_choice_survives_json(changes):
    fresh = js.with_loss_scaling(SGD).init(0.0)
    state = js.set_loss_scale(fresh, **changes)
    assert bits(js.load_state_dict(fresh, json.loads(json.dumps(js.state_dict(state))))) == bits(
        state
    )
