"""The optimizers of `optax.contrib`, in a train step and in a plain optax loop."""

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import jmp_scaling as js
from tests.helpers import bits, error

KEYS = jax.random.split(jax.random.key(0), 3)
PARAMS = {"a": jax.random.normal(KEYS[0], (8, 8)) / 3, "b": jax.random.normal(KEYS[1], (8, 4)) / 3}
X = jax.random.normal(KEYS[2], (16, 8))


def loss_fn(params, x, factor=1.0):
    return factor * jnp.mean((jnp.tanh(x @ params["a"]) @ params["b"] - 1) ** 2)


def sam(rate=0.1, rho=0.3, **options):
    return contrib.sam(optax.sgd(rate), optax.chain(contrib.normalize(), optax.sgd(rho)), **options)


def change(params):
    return jax.tree.map(jnp.subtract, params, PARAMS)


def by_optax(optimizer, name=None, factor=1.0):
    loss = lambda params: loss_fn(params, X, factor)

    @jax.jit
    def step(params, state):
        offered = dict(value=loss(params), obj_fn=loss, grad_fn=lambda p, _: jax.grad(loss)(p))
        extra = {name: offered[name]} if name else {}
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(4):
        params, state = step(params, state)
    return change(params)


def by_step(optimizer, policy, factor=1.0, **options):
    loss = lambda params, x: loss_fn(params, x, factor)
    init, step = js.make_train_step(loss, optimizer, policy, **options)
    state = init(PARAMS)
    for _ in range(4):
        state, metrics = step(state, X)
        assert metrics.applied
    return change(state.params)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("optimizer", "extra"),
    {
        **{
            name: (getattr(contrib, name)(0.01), None)
            for name in "acprop ademamix adopt galore madgrad muon schedule_free_adamw".split()
        },
        "cocob": (contrib.cocob(), None),
        "dadapt_adamw": (contrib.dadapt_adamw(estim_lr0=0.01), None),
        "prodigy": (contrib.prodigy(estim_lr0=0.01), None),
        "dowg": (contrib.dowg(), None),
        "mechanize": (contrib.mechanize(optax.adam(1.0), s_init=0.01), None),
        "momo_adam": (contrib.momo_adam(), "value"),
        "sophia": (contrib.sophia(0.01, gamma=10, update_interval=1), "obj_fn"),
        "sam": (sam(), None),
        "opaque sam": (sam(opaque_mode=True, sync_period=3), "grad_fn"),
    }.values(),
)
def test_each_optimizer_gets_what_it_asks_for(optimizer, extra):
    assert error(by_step(optimizer, "float32"), by_optax(optimizer, extra)) < 1e-3


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("opaque_mode", [False, True])
def test_sam_sees_unscaled_gradients_that_would_underflow_float16(opaque_mode, microbatches):
    optimizer = sam(1e6, opaque_mode=opaque_mode)
    expected = by_optax(optimizer, "grad_fn", 1e-7)
    assert (
        error(by_step(optimizer, "mixed_float16", 1e-7, microbatches=microbatches), expected) < 5e-3
    )
    assert error(by_optax(optax.sgd(1e6), None, 1e-7), expected) > 5e-2


def test_sophias_hessian_is_right_in_float16():
    optimizer = contrib.sophia(1e-3, gamma=10, update_interval=1)
    expected = by_optax(optimizer, "obj_fn", 1e-3)
    assert error(by_step(optimizer, "mixed_float16", 1e-3), expected) < 2e-2


def test_an_overflow_at_the_adversarial_point_skips_the_step_and_lowers_the_scale():
    clipped = optax.chain(optax.clip(1.0), optax.sgd(0.1))
    optimizer = contrib.sam(clipped, optax.sgd(1e5), opaque_mode=True)
    init, step = js.make_train_step(lambda p, x: loss_fn(p, x, 0.1), optimizer, "mixed_float16")
    state, metrics = step(init(PARAMS), X)
    assert jnp.isfinite(metrics.grad_norm) and not metrics.applied
    assert bits(state.params) == bits(PARAMS)
    assert js.get_loss_scale(state).scale == metrics.loss_scale / 2
    assert metrics.consecutive_skips == 1


def test_an_optimizer_of_per_example_gradients_is_refused():
    with pytest.raises(ValueError, match="each example's gradient"):
        by_step(contrib.dpsgd(0.1, 1.0, 0.1, 0), "mixed_bfloat16")
