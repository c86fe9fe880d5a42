import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scaling as js
from jmp_scaling._quantized.packing import unpack
from tests.helpers import bits, error, mlp_batch, mlp_loss, mlp_params, normal, poisoned

PARAMS = {"w": normal(0, 64, 128), "thin": normal(1, 4100, 3), "b": jnp.ones(128)}


def size_of(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def updates_over(tx, grads, params):
    def body(state, g):
        updates, state = tx.update(g, state, params)
        return state, updates

    return jax.lax.scan(body, tx.init(params), grads)


def test_adam_takes_under_2_1_bytes_a_parameter_and_small_leaves_are_left():
    large = {name: PARAMS[name] for name in ("w", "thin")}
    tx = js.with_quantized_state(optax.adam(1e-3))
    assert size_of(tx.init(large)) < 2.1 * size_of(large) / 4
    assert tx.init(PARAMS).inner_state[0].nu["b"].dtype == jnp.float32


def test_the_stored_format():
    codes = jnp.int8([[-127, 0, 64], [-128, -77, 127]])
    expected = [[-4, 0, 4 * (64 / 127) ** 4], [0, 8 / 5**4, 8]]
    stored = (codes, jnp.array([[4], [-8]], jnp.bfloat16))
    np.testing.assert_allclose(unpack(*stored), expected, rtol=1e-6)


# With a spread, neighbours' second moments differ 10000-fold, and the small ones get coarse codes.
@pytest.mark.parametrize("spread, tolerance", [(0, 0.02), (1, 0.06)])
def test_it_follows_adam_through_a_30_fold_fall_in_the_gradient(spread, tolerance):
    fall = jnp.where(jnp.arange(3000) < 300, 1, 1 / 30)[:, None]
    grads = (1 + normal(0, 3000, 4096)) * jnp.exp(spread * normal(1, 4096)) * fall
    exact, ours = (
        updates_over(wrap(optax.adam(1.0)), grads, jnp.zeros(4096))[1].reshape(10, -1).mean(1)
        for wrap in (lambda tx: tx, js.with_quantized_state)
    )
    np.testing.assert_allclose(ours, exact, rtol=tolerance)


def test_a_tiny_gradient_beside_a_large_one_takes_no_giant_step():
    grads = normal(0, 200, 4096) * 10.0 ** -(jnp.arange(4096) % 8)
    _, updates = updates_over(js.with_quantized_state(optax.adam(1.0)), grads, jnp.zeros(4096))
    assert jnp.abs(updates).max() < 0.1 / 0.001**0.5  # Adam's own bound.


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1),
        optax.sgd(0.1, momentum=0.9),
        optax.rmsprop(0.1),
        optax.adagrad(0.1),
        optax.adam(0.1, mu_dtype=jnp.bfloat16),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.masked(optax.adam(0.1), {"w": True, "thin": False, "b": True}),
        optax.contrib.schedule_free_adamw(0.1),
    ],
)
def test_any_optimizer(inner):
    grads = {name: normal(5, 10, *x.shape) for name, x in PARAMS.items()}
    state, ours = updates_over(js.with_quantized_state(inner), grads, PARAMS)
    exact_state, exact = updates_over(inner, grads, PARAMS)
    assert error(ours, exact) < 0.04
    assert size_of(state) < 0.7 * size_of(exact_state)
    assert jax.tree.structure(js.inner_state(state)) == jax.tree.structure(exact_state)


@pytest.mark.parametrize(
    "wrap",
    [
        js.with_master_weights,
        js.with_kahan_summation,
        lambda tx: js.with_stochastic_rounding(tx, jax.random.key(0)),
    ],
)
def test_it_goes_inside_or_outside_a_wrapper_for_16_bit_weights(wrap):
    adam, sizes = optax.adam(1e-2), []
    for tx in (wrap(js.with_quantized_state(adam)), js.with_quantized_state(wrap(adam))):
        init, step = js.make_train_step(mlp_loss, tx, "bfloat16")
        state, first = step(init(mlp_params(1024)), mlp_batch())
        for _ in range(20):
            state, last = step(state, mlp_batch())
        assert last.loss < first.loss / 2
        sizes.append(size_of(state.opt_state))
    assert sizes[0] == sizes[1]


def test_copies_of_the_parameters_keep_their_bits():
    tx = js.with_quantized_state(optax.contrib.schedule_free_adamw(0.1))
    assert bits(tx.init(PARAMS).inner_state.z) == bits(PARAMS)


def test_a_skip_changes_no_bit_and_a_restored_run_is_the_same():
    init, step = js.make_train_step(
        mlp_loss, js.with_quantized_state(optax.adam(1e-2)), "mixed_bfloat16", donate=False
    )
    state, _ = step(init(mlp_params(1024)), mlp_batch())
    skipped, _ = step(state, poisoned(mlp_batch()))
    assert bits(skipped.opt_state.inner_state) == bits(state.opt_state.inner_state)
    restored = jax.tree.map(np.asarray, state)
    assert bits(step(restored, mlp_batch())) == bits(step(state, mlp_batch()))


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(
    "shape, spec",
    [((64, 128), ("d", None)), *((s, (None, "d")) for s in [(16, 256), (66, 64), (128, 128)])],
)
def test_it_follows_sharding(mode, shape, spec):
    tx, w = js.with_quantized_state(optax.adam(1.0)), normal(0, *shape)
    expected = jax.jit(tx.update)(w, tx.init(w))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (mode,), devices=jax.devices("cpu"))):
        w = jax.device_put(w, jax.P(*spec))
        ours = jax.jit(tx.update)(w, first := tx.init(w))
    assert bits(ours) == bits(expected)
    for state in (first, ours[1]):
        assert state.inner_state[0].nu.sharding.is_equivalent_to(w.sharding, 2)


def test_nnx():
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    tx = js.mixed_precision(js.with_quantized_state(optax.adam(1e-2)), "mixed_int8")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = js.nnx.make_train_step(lambda model, x: jnp.mean(model(x) ** 2), "mixed_int8")
    losses = [step(model, optimizer, normal(0, 64, 64)).loss for _ in range(10)]
    assert losses[-1] < losses[0] / 2
    assert size_of(nnx.state(optimizer)) < 2.5 * 64 * 64
    optimizer.update(model, nnx.state(model))
    assert js.inner_state(optimizer.opt_state)[0].mu["kernel"].dtype == jnp.float32


def test_map_params_reaches_the_codes():
    tx = js.with_quantized_state(optax.adam(1.0))
    mapped = optax.tree.map_params(tx, lambda x: x.dtype.name, tx.init(PARAMS))
    assert mapped.inner_state[0].mu == {"w": "int8", "thin": "int8", "b": "float32"}


def test_a_loss_scaler_inside_is_refused():
    with pytest.raises(ValueError, match=r"Use with_loss_scaling\(with_quantized_state"):
        js.with_quantized_state(js.with_loss_scaling(optax.adam(1.0))).init(PARAMS)


@pytest.mark.parametrize("bias_correction", [False, True])
def test_centered_rmsprop_keeps_its_moments_and_its_momentum_is_quantized(bias_correction):
    inner = optax.rmsprop(1, eps=1e-4, centered=True, momentum=0.5, bias_correction=bias_correction)
    tx, w = js.with_quantized_state(inner), normal(0, 64, 64)
    state, update = tx.init(w), jax.jit(tx.update)
    for i in range(60):
        updates, state = update(w + normal(i, 64, 64) / 50 * (i > 0), state)
    assert jnp.isfinite(updates).all()
    assert [x.dtype for x in jax.tree.leaves(state.inner_state) if x.ndim] == ["f4", "f4", "i1"]
