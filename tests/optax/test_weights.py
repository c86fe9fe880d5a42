import jax
import jax.numpy as jnp
import optax
import pytest

import jmp_scaling as js
from tests.helpers import bits, flat


def stochastic(inner):
    return js.with_stochastic_rounding(inner, jax.random.key(0))


def add_repeatedly(tx, params, amount, times=1024):
    def body(carry, _):
        grads = jax.tree.map(lambda p: jnp.full(p.shape, -amount), params)
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(body, (params, tx.init(params)), length=times)[0][0]


@pytest.mark.parametrize("wrap", [js.with_master_weights, js.with_kahan_summation, stochastic])
@pytest.mark.parametrize(
    "dtype, start, amount",
    [(jnp.bfloat16, 1, 2**-10), (jnp.float16, 8, 2**-10), (jnp.float16, 2**-20, 2**-28)],
)
def test_small_updates_add_up(wrap, dtype, start, amount):
    params = {"narrow": jnp.full(4096, start, dtype), "wide": jnp.full(1, start, jnp.float32)}
    assert flat(add_repeatedly(optax.sgd(1.0), params["narrow"], amount)).mean() == start
    result, expected = add_repeatedly(wrap(optax.sgd(1.0)), params, amount), start + 1024 * amount
    assert result["narrow"].dtype == dtype and result["wide"] == expected
    if wrap is stochastic:
        values = flat(result["narrow"])
        assert 0 < abs(values.mean() - expected) < 4 * values.std() / 64
    else:
        assert set(flat(result["narrow"])) == {expected}


def test_a_parameter_changed_elsewhere_replaces_its_master(run):
    tx, w = js.with_master_weights(optax.sgd(1.0)), jnp.ones(2, jnp.bfloat16)
    _, state = tx.update(jnp.full(2, 2**-12), tx.init(w), w)
    _, state = run(tx.update)(jnp.zeros(2), state, w.at[1].set(5))
    assert state.master_params.tolist() == [1 - 2**-12, 5]


def test_mixed_precision_adds_masters_only_where_they_are_missing():
    params = {name: jnp.ones(2, jnp.bfloat16) for name in "ab"} | {"c": jnp.ones(2)}
    groups = {"kahan": js.with_kahan_summation(optax.sgd(1.0)), "plain": optax.sgd(1.0)}
    tx = js.mixed_precision(
        optax.partition(groups, {"a": "kahan", "b": "plain", "c": "plain"}), "bf16"
    )
    masters = tx.init(params).inner_state.master_params
    assert [name for name, m in masters.items() if m is not None] == ["b"]
    assert set(flat(add_repeatedly(tx, params, 2**-10))) == {2}
    for inner in (stochastic(optax.sgd(1.0)), js.with_master_weights(optax.sgd(1.0))):
        assert bits(js.mixed_precision(inner, "bf16").init(params).inner_state) == bits(
            inner.init(params)
        )


def test_masters_work_inside_multi_steps():
    tx = js.mixed_precision(optax.MultiSteps(js.with_master_weights(optax.sgd(1.0)), 2), "bf16")
    assert add_repeatedly(tx, jnp.ones((), jnp.bfloat16), 2**-10) == 1.5


@pytest.mark.parametrize(
    "wrap",
    [js.with_master_weights, js.with_kahan_summation, lambda tx: js.mixed_precision(tx, "f16")],
)
def test_misuse(wrap):
    tx, w = wrap(optax.sgd(1.0)), jnp.ones(2, jnp.float16)
    with pytest.raises(ValueError, match=r"update\(grads, opt_state, params\)"):
        tx.update(w, tx.init(w))
    for first, then in [(w.astype(jnp.float32), w), (w, w.astype(jnp.float32))]:
        with pytest.raises(ValueError, match="Cast them first"):
            tx.update(w, tx.init(first), then)


def test_stochastic_rounding_keys():
    w = jnp.ones(2, jnp.bfloat16)
    old_style = js.with_stochastic_rounding(optax.sgd(1.0), jax.random.PRNGKey(0))
    assert bits(old_style.init(w)) == bits(stochastic(optax.sgd(1.0)).init(w))
    with pytest.raises(TypeError, match="jax.random.key"):
        js.with_stochastic_rounding(optax.sgd(1.0), 0)


@pytest.mark.parametrize("wrap", [js.with_master_weights, js.with_kahan_summation, stochastic])
@pytest.mark.parametrize(
    "outside, message",
    [
        (lambda tx: optax.chain(tx, optax.scale(0.25)), "Wrap the whole chain"),
        (lambda tx: optax.named_chain(("a", tx), ("b", optax.ema(0.5))), "Wrap the whole chain"),
        (lambda tx: optax.inject_hyperparams(lambda b2: tx)(0.999), "Put it inside"),
    ],
)
def test_part_of_the_optimizer_outside_the_wrapper_is_refused(wrap, outside, message):
    with pytest.raises(ValueError, match=message):
        js.make_train_step(jnp.sum, outside(wrap(optax.sgd(1.0))), "bf16")[0](jnp.ones(2))
    init, _ = js.make_train_step(jnp.sum, wrap(outside(optax.sgd(1.0))), "bf16")
    assert js.all_finite(init(jnp.ones(2)))


@pytest.mark.parametrize("inner", [optax.adam(1.0), js.with_kahan_summation(optax.adam(1.0))])
def test_states_can_be_laid_out_from_the_parameters(inner):
    tx, params = js.mixed_precision(inner, "bf16"), {"w": jnp.ones(2, jnp.bfloat16)}
    state = tx.init(params)
    marked = optax.tree.map_params(tx, lambda _: "parameter", state)
    assert sum(isinstance(x, str) for x in jax.tree.leaves(marked)) == 3
    from_shapes = tx.init(jax.eval_shape(lambda: params))
    assert [x.dtype for x in jax.tree.leaves(from_shapes)] == [
        x.dtype for x in jax.tree.leaves(state)
    ]
