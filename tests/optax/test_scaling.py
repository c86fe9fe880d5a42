import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from jmp_scaling import LossScaleConfig as Config
from tests.helpers import DATA, bits, equations

ONE = Config(init_scale=1, dynamic=False)
W = jnp.array([1.0, -0.0])


@pytest.mark.parametrize("trace", json.loads((DATA / "torch_grad_scaler.json").read_text())["runs"])
def test_pytorch_traces(run, trace):
    inner = optax.chain(js.clip_by_global_norm(1.0), optax.adamw(0.05, weight_decay=0.1))
    tx = js.with_loss_scaling(inner, Config(**trace["config"]))

    @run
    def step(w, state, factor):
        _, grads = js.scaled_value_and_grad(lambda w: jnp.sum(w * w) * factor, state)(w)
        updates, state = tx.update(grads, state, w)
        return optax.apply_updates(w, updates), state

    w = jnp.array([1, -2, 0.5])
    state, scales = tx.init(w), []
    for overflow in trace["overflow"]:
        w, state = step(w, state, jnp.inf if overflow == "1" else 1.0)
        scales.append(float(js.get_loss_scale(state).scale))
    assert scales == trace["scale_after_step"]
    np.testing.assert_allclose(w, trace["final_w"], atol=2e-5)


@pytest.mark.parametrize("bad", [jnp.inf, -jnp.inf, jnp.nan])
def test_a_skip_changes_no_bit(run, bad):
    tx = js.with_loss_scaling(optax.adamw(optax.linear_schedule(0.1, 0, 10), weight_decay=0.1), ONE)
    _, before = tx.update(jnp.ones(2), tx.init(W), W)
    updates, after = run(tx.update)(jnp.array([1, bad]), before, W)
    assert bits(after.inner_state) == bits(before.inner_state)
    assert bits(optax.apply_updates(W, updates)) == bits(W)
    assert after.loss_scale.found_inf and after.loss_scale.scale == 1


def updates_for(run, tx, grads):
    state, update, seen = tx.init(jnp.zeros(())), run(tx.update), []
    for grad in grads:
        value, state = update(jnp.float32(grad), state, jnp.zeros(()))
        seen.append(float(value))
    return seen, js.get_loss_scale(state)


def test_a_schedule_waits_through_a_skip(run):
    tx = js.with_loss_scaling(optax.sgd(lambda count: 0.1 * (count + 1)), ONE)
    np.testing.assert_allclose(updates_for(run, tx, [1, np.inf, 1])[0], [-0.1, 0, -0.2])


def test_a_thousand_skips(run):
    seen, scale = updates_for(
        run, js.with_loss_scaling(optax.sgd(1.0), Config(2**15)), [np.nan] * 1000 + [1]
    )
    assert seen == [0] * 1000 + [-1]
    assert (scale.consecutive_skips, scale.total_skips) == (0, 1000)


def test_the_check_is_of_unscaled_values(run):
    def skips(scale, grads):
        tx = js.with_loss_scaling(optax.sgd(1.0), Config(init_scale=scale, dynamic=False))
        return bool(run(tx.update)(jnp.array(grads), tx.init(W))[1].loss_scale.found_inf)

    assert skips(0.5, [3e38, 0])
    assert skips(2**-100, [1e10, 0])
    assert not skips(1, [3e38, 3e38])
    assert skips(8, [1, complex(1, np.inf)])


def test_the_step_that_grows_is_unscaled_by_the_old_scale(run):
    tx = js.with_loss_scaling(optax.sgd(1.0), Config(init_scale=8, growth_interval=1))
    assert updates_for(run, tx, [8, 16])[0] == [-1, -1]


def test_clipping_does_not_hide_an_overflow(run):
    tx = js.with_loss_scaling(js.clip_by_value(1.0), ONE)
    updates, state = run(tx.update)(jnp.array([jnp.inf, 1]), tx.init(W))
    assert updates.tolist() == [0, 0] and state.loss_scale.found_inf


def test_float16_gradients_reach_adam_in_float32(run):
    tx = js.with_loss_scaling(optax.adam(1e-3), ONE)
    updates, _ = run(tx.update)(jnp.full(2, 1e-3, jnp.float16), tx.init(W), W)
    np.testing.assert_allclose(updates, -1e-3, rtol=1e-4)


@pytest.mark.parametrize("grad", [1.0, jnp.inf])
def test_leaves_without_gradients(run, grad):
    tx = js.with_loss_scaling(optax.identity(), ONE)
    float0 = np.zeros(2, jax.dtypes.float0)

    def update(g):
        updates, _ = tx.update([g, float0, len, None], tx.init([g]))
        assert updates[1] is float0 and updates[2:] == [len, None]
        return updates[0]

    assert run(update)(jnp.float32(grad)) == (grad == 1)


def test_multi_steps_inside_survives_a_bad_microbatch(run):
    tx = js.with_loss_scaling(optax.MultiSteps(optax.sgd(1.0), 2), ONE)
    assert updates_for(run, tx, [1, np.nan, 3, 5, 7])[0] == [0, 0, -2, 0, -6]


@pytest.mark.parametrize(
    "wrap, fix",
    [
        (lambda tx: optax.MultiSteps(tx, 2), r"with_loss_scaling\(optax.MultiSteps"),
        (lambda tx: optax.apply_if_finite(tx, 2), r"with_loss_scaling\(optax.apply_if_finite"),
        (lambda tx: optax.masked(tx, True), r"with_loss_scaling\(optax.masked"),
        (lambda tx: optax.partition({"a": tx}, "a"), r"with_loss_scaling\(optax.partition"),
        (lambda tx: optax.chain(js.clip_by_global_norm(1.0), tx), "Move it inside"),
        (js.with_loss_scaling, "2 loss scalers"),
    ],
)
def test_a_misplaced_scaler_is_refused(wrap, fix):
    tx = wrap(js.with_loss_scaling(optax.sgd(1.0)))
    with pytest.raises(ValueError, match=fix):
        js.scaled_value_and_grad(jnp.sum, tx.init(W))
    with pytest.raises(ValueError, match=fix):
        js.make_train_step(jnp.sum, tx, "mixed_float16")[0](W)


def test_clipping_reuses_the_norm_only_for_the_same_gradients(run):
    def sums(*links):
        tx = js.with_loss_scaling(optax.chain(*links), Config(init_scale=8))
        grads = jnp.array([24.0, 32.0])
        jaxpr = jax.make_jaxpr(tx.update)(grads, tx.init(W))
        norm = optax.tree.get(run(tx.update)(grads, tx.init(W))[1], "grad_norm")
        return sum(e.primitive.name == "reduce_sum" for e in equations(jaxpr)), norm

    assert sums(js.clip_by_global_norm(1.0)) == (sums(optax.identity())[0], 5)
    assert sums(optax.scale(2.0), js.clip_by_global_norm(1.0))[1] == 10


@pytest.mark.parametrize("grad", [1.0, jnp.nan])
def test_the_accelerator_path_gives_the_same_bits(monkeypatch, grad):
    tx = js.with_loss_scaling(optax.chain(js.clip_by_value(1.0), optax.sgd(0.5, momentum=0.5)))
    state = tx.init(W)
    arguments = jnp.array([grad, 3.0]) * js.get_loss_scale(state).scale, state, W
    expected = jax.jit(tx.update)(*arguments)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    jax.clear_caches()
    assert bits(jax.jit(tx.update)(*arguments)) == bits(expected)
    jax.clear_caches()


def test_members_of_a_vmapped_ensemble_skip_separately():
    tx = js.with_loss_scaling(optax.sgd(1.0), ONE)
    updates, _ = jax.vmap(tx.update)(jnp.array([2.0, jnp.inf]), jax.vmap(tx.init)(W))
    assert updates.tolist() == [-2, 0]
