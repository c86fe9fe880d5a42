import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests.helpers import bits, flat

pytestmark = pytest.mark.usefixtures("strict")


@pytest.fixture(params=["function", "link", "scaled link"])
def clip(request, run):
    def by_link(grads, limit):
        tx = js.clip_by_global_norm(limit)
        if request.param == "scaled link":
            tx = js.with_loss_scaling(tx, js.LossScaleConfig(init_scale=1))
        updates, state = tx.update(grads, tx.init(grads))
        return optax.tree.cast_like(updates, grads), optax.tree.get(state, "grad_norm")

    return run(js.clip_grad_norm if request.param == "function" else by_link)


@pytest.mark.parametrize(
    "dtype, unit",
    [("float32", u) for u in (1, 1e20, 5e37, 1e-20, 1e-37)]
    + [("float16", 100), ("float16", 2**-14), ("bfloat16", 2.0**100), ("complex64", 1)],
)
@pytest.mark.parametrize("leaves", [1, 2])
def test_three_four_five(clip, dtype, unit, leaves):
    limit = min(1, unit)
    grads = jnp.split(jnp.array([3 * unit, 4 * unit], dtype), leaves)
    clipped, norm = clip(grads, float(limit))
    assert clipped[0].dtype == dtype
    np.testing.assert_allclose(norm, 5 * unit, rtol=1e-6)
    values = np.concatenate(clipped).astype(complex)
    np.testing.assert_allclose(
        values, [0.6 * limit, 0.8 * limit], rtol=2 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.parametrize("unit", [1e-300, 1.0, 1e300])
def test_float64(clip, unit):
    with jax.enable_x64():
        clipped, norm = clip(jnp.array([3 * unit, 4 * unit]), 1e-301)
        np.testing.assert_allclose(norm, 5 * unit, rtol=1e-15)
        np.testing.assert_allclose(clipped, [0.6e-301, 0.8e-301], rtol=1e-15)


def test_a_norm_beyond_float32_still_clips(clip):
    clipped, norm = clip(jnp.full(4, 3e38), 1.0)
    np.testing.assert_allclose(clipped, 0.5, rtol=1e-6)
    assert norm == jnp.inf


@pytest.mark.parametrize(
    "values, limit", [([0.5], 10.0), ([0.0, 0.0], 0.0), ([3e38, -0.0], jnp.inf)]
)
def test_within_the_limit_nothing_changes(clip, values, limit):
    clipped, norm = clip(jnp.array(values), limit)
    assert bits(clipped) == bits(jnp.array(values))
    np.testing.assert_allclose(norm, values[0], rtol=1e-6)


def test_sums_are_wide(run):
    norm = run(js.global_norm)
    np.testing.assert_allclose(
        norm(jnp.full(10**6, 1e-4, jnp.float16)), float(np.float16(1e-4)) * 1e3, rtol=1e-5
    )
    assert norm([jnp.ones(4, jnp.bfloat16)] * 400) == 40
    assert norm([jnp.array(3 + 4j), jnp.arange(3), None]) == 5
    assert norm({}) == 0


@pytest.mark.parametrize("bad", [jnp.inf, jnp.nan])
@pytest.mark.parametrize("function", [js.clip_grad_norm, js.clip_grad_value])
@pytest.mark.parametrize("size", [2, 5000])
def test_non_finite_is_not_passed_off(run, function, bad, size):
    clipped, before = run(function)(jnp.ones(size).at[1].set(bad), 1.0)
    assert not jnp.isfinite(before) and not js.all_finite(clipped)


def test_by_value(run):
    tx = js.clip_by_value(2.0)
    grads = [jnp.array([10, -5], jnp.float16), jnp.zeros(0), jnp.array([7])]
    updates, state = run(tx.update)(grads, tx.init(grads))
    assert flat(updates).tolist() == [2, -2, 7] and updates[0].dtype == jnp.float16
    assert state.grad_max_abs == 10
    assert run(js.clip_grad_value)({}, 2.0) == ({}, 0)
    assert run(js.clip_grad_value)(jnp.array(1 - 3j), 2.0) == (1 - 2j, 3)


@pytest.mark.parametrize("limit", [-1, float("nan")])
@pytest.mark.parametrize(
    "use",
    [
        js.clip_by_global_norm,
        js.clip_by_value,
        lambda x: js.clip_grad_norm([], x),
        lambda x: js.clip_grad_value([], x),
    ],
)
def test_bad_limits(use, limit):
    with pytest.raises(ValueError, match="0 or more"):
        use(limit)
