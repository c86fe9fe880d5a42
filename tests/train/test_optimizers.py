"""Optimizers that need more than a gradient."""

import functools

import jax
import optax
import pytest
from optax import contrib

import jmp_scaling as js
from tests.helpers import bits, error, mlp_batch, mlp_loss, mlp_params, poisoned

OPTIMIZERS = {
    "plateau": optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.5, patience=1, rtol=0.5)),
    "polyak": optax.polyak_sgd(),
    "momo": contrib.momo(0.1),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
}
SCALED = js.LossScaleConfig(init_scale=1024)


@functools.cache
def plain_optax(tx, steps):
    params, fn = mlp_params(), lambda p: mlp_loss(p, mlp_batch())

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(fn)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=fn)
        return optax.apply_updates(params, updates), state

    state = params, tx.init(params)
    for _ in range(steps):
        state = step(*state)
    return state[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("policy, microbatches", [("float32", 2), ("mixed_float16", 1)])
def test_they_match_plain_optax(name, policy, microbatches):
    optimizer = js.with_loss_scaling(OPTIMIZERS[name], SCALED)
    init, step = js.make_train_step(mlp_loss, optimizer, policy, microbatches=microbatches)
    state = init(mlp_params())
    for _ in range(3):
        state, _ = step(state, mlp_batch())
    limit = 1e-4 if policy == "float32" else 1e-2
    assert error(state.params, plain_optax(OPTIMIZERS[name], 3)) < limit


@pytest.mark.parametrize("policy", ["bfloat16", "float16", "mixed_bfloat16"])
def test_a_line_search_with_frozen_and_16_bit_parameters_descends_and_skips(policy):
    optimizer = js.with_loss_scaling(optax.lbfgs(), SCALED)
    init, step = js.make_train_step(mlp_loss, optimizer, policy, trainable="w")
    state, first = step(init(mlp_params()), mlp_batch())
    state, second = step(state, mlp_batch())
    assert second.loss < first.loss
    before = bits(js.inner_state(state.opt_state))
    assert bits(js.inner_state(step(state, poisoned(mlp_batch()))[0].opt_state)) == before


@pytest.mark.parametrize("name", ["lbfgs", "backtracking"])
def test_a_line_search_on_several_devices(name):
    init, step = js.make_train_step(mlp_loss, OPTIMIZERS[name], "float32", axis_name="data")
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    step = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    state, step = init(mlp_params()), jax.jit(step)
    for _ in range(3):
        state, _ = step(state, mlp_batch())
    assert error(state.params, plain_optax(OPTIMIZERS[name], 3)) < 1e-4


def test_a_link_after_the_scaler_gets_the_value_too():
    optimizer = optax.chain(
        js.with_loss_scaling(optax.sgd(0.1), SCALED), contrib.reduce_on_plateau()
    )
    init, step = js.make_train_step(mlp_loss, optimizer, "mixed_float16")
    state, metrics = step(init(mlp_params()), mlp_batch())
    assert js.inner_state(state.opt_state)[1].best_value == metrics.loss


def test_the_users_own_extra_arguments_win():
    init, step = js.make_train_step(mlp_loss, contrib.reduce_on_plateau(), "mixed_bfloat16")
    state, _ = step(init(mlp_params()), mlp_batch(), optimizer_args={"value": 7.0})
    assert js.inner_state(state.opt_state).best_value == 7
    with pytest.raises(TypeError, match="optimizer_args must be a dict"):
        step(state, mlp_batch(), optimizer_args=7.0)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
@pytest.mark.parametrize("wrap", [lambda p: p, optax.LookaheadParams.init_synced])
def test_lookahead_says_why_not(policy, wrap):
    init, _ = js.make_train_step(mlp_loss, optax.lookahead(optax.sgd(0.1), 2, 0.5), policy)
    with pytest.raises(TypeError, match="two sets of parameters"):
        init(wrap(mlp_params()))


def test_lookahead_in_ones_own_step():
    def run(tx, grad):
        params = optax.LookaheadParams.init_synced(mlp_params())
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(grad(state)(params.fast, mlp_batch())[1], state, params)
            params = optax.apply_updates(params, updates)
        return params

    fast = js.mixed_precision(optax.sgd(0.1), "mixed_float16", SCALED)
    ours = run(optax.lookahead(fast, 2, 0.5), lambda s: js.scaled_value_and_grad(mlp_loss, s))
    plain = run(optax.lookahead(optax.sgd(0.1), 2, 0.5), lambda _: jax.value_and_grad(mlp_loss))
    assert error(ours, plain) < 1e-6


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "bfloat16"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        js.with_kahan_summation,
        lambda tx: js.with_stochastic_rounding(tx, jax.random.key(0)),
    ],
)
def test_inner_state_under_any_policy(policy, wrap):
    optimizer = contrib.schedule_free_sgd(0.1)
    init, step = js.make_train_step(mlp_loss, wrap(optimizer), policy)
    state, _ = step(init(mlp_params()), mlp_batch())
    inner = js.inner_state(state.opt_state)
    assert jax.tree.structure(inner) == jax.tree.structure(optimizer.init(mlp_params()))
    assert js.all_finite(contrib.schedule_free_eval_params(inner, state.params))


@pytest.mark.parametrize("moves_it_back", [True, False])
def test_an_optimizer_may_keep_its_state_in_host_memory(moves_it_back):
    adam, spaces = optax.adam(0.1), jax.memory.Space

    def update(grads, state, params=None):
        updates, state = adam.update(grads, jax.device_put(state, spaces.Device))
        return updates, jax.device_put(state, spaces.Host) if moves_it_back else state

    def init_on_host(params):
        return jax.device_put(adam.init(params), spaces.Host)

    def train(optimizer):
        init, step = js.make_train_step(mlp_loss, optimizer, "mixed_bfloat16")
        state = init(mlp_params())
        for batch in (mlp_batch(), poisoned(mlp_batch()), mlp_batch()):
            state, _ = step(state, batch)
        step.trace(state, mlp_batch()).lower(lowering_platforms=("tpu",))  # Its form is a select.
        return state

    ours = train(optax.GradientTransformation(init_on_host, update))
    assert error(ours.params, train(adam).params) < 1e-6
    moments = jax.tree.leaves(js.inner_state(ours.opt_state))
    assert {jax.typeof(x).memory_space for x in moments} == {spaces.Host}
