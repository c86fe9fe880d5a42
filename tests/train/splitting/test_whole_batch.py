"""With no option, micro-batches give the loss and the gradient of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax
from jax.experimental import pallas
from jax.sharding import AxisType

import jmp_scaling as js
import jmp_scaling.nnx

RNG = np.random.default_rng(0)
W = RNG.normal(size=(5, 3)).astype(np.float32) / 2
X = RNG.normal(size=(8, 5)).astype(np.float32)
MASK = np.float32(np.arange(3) < np.array([0, 0, 1, 0, 3, 3, 2, 3])[:, None])
SGD = optax.sgd(1.0)


def errors(w, x):
    return (jnp.tanh(x @ w) - 1) ** 2


def masked(e, m):
    return (e * m).sum() / m.sum()


def decay(w):
    return 0.3 * (w**2).sum()


def masked_loss(w, x, m):
    return masked(errors(w, x), m) + decay(w)


def over_time(e, m):
    step = lambda c, xs: ((c[0] + (xs[0] * xs[1]).sum(), c[1] + xs[1].sum()), None)
    total, count = lax.scan(step, (0.0, 0.0), (e.T, m.T))[0]
    return total / count


def labelled(e, m):
    labels = jnp.where(m[:, 0] > 0, 1, -100)
    picked = jax.nn.log_softmax(e)[jnp.arange(len(e)), jnp.maximum(labels, 0)]
    return -jnp.where(labels != -100, picked, 0).sum() / (labels != -100).sum()


REDUCTIONS = {
    "mean": lambda e, m: e.mean(),
    "sum": lambda e, m: e.sum(),
    "masked": masked,
    "maximum": lambda e, m: (e * m).sum() / jnp.maximum(m.sum(), 1),
    "large maximum": lambda e, m: (e * m).sum() / jnp.maximum(m.sum(), 8),
    "epsilon": lambda e, m: (e * m).sum() / (m.sum() + 1e-8),
    "where": lambda e, m: jnp.mean(e, where=m > 0),
    "average": lambda e, m: jnp.average(e, weights=m),
    "average of rows": lambda e, m: jnp.average(e, 0, m[:, 0]).sum(),
    "labels": labelled,
    "ratio of means": lambda e, m: (e * m).mean() / m.mean(),
    "reciprocal": lambda e, m: -(1 / m.sum()) * jnp.vdot(e, m),
    "guarded": lambda e, m: jnp.where(m.any(), masked(e, m), 0),
    "cond": lambda e, m: lax.cond(m.sum() > 0, jnp.divide, lambda s, n: s, (e * m).sum(), m.sum()),
    "normalized weights": lambda e, m: (e * (m / jnp.maximum(m.sum(), 1))).sum(),
    "rescaled weights": lambda e, m: (e * (m / m.mean())).mean(),
    "row sums": lambda e, m: e.sum(1).mean(),
    "row means": lambda e, m: ((e * m).sum(1) / jnp.maximum(m.sum(1), 1)).mean(),
    "column means": lambda e, m: e.mean(0).sum(),
    "masked columns": lambda e, m: ((e * m).sum(0) / m.sum(0)).mean(),
    "by length": lambda e, m: e.sum() / e.shape[0],
    "by length first": lambda e, m: (e / len(e)).sum(),
    "by a constant": lambda e, m: e.sum() / 8,
    "by the slice's length": lambda e, m: e.sum() / 2,
    "unbiased": lambda e, m: e.sum() / (e.size - 1),
    "einsum": lambda e, m: jnp.einsum("bt,bt->", e, m),
    "dot": lambda e, m: e[:, 0] @ jnp.full(len(e), 1 / len(e)),
    "vmap": lambda e, m: jax.vmap(jnp.dot)(e, m).sum() / jax.vmap(jnp.sum)(m).sum(),
    "map": lambda e, m: lax.map(jnp.sum, e).sum(),
    "scan": over_time,
    "means in a scan": lambda e, m: lax.scan(
        lambda c, xs: (c + masked(*xs), None), 0.0, (e.T, m.T)
    )[0],
    "mixed": lambda e, m: masked(e, m) + 0.1 * e.sum() - masked(e**2, 1 - m) + e.mean(),
}


def once(loss, *args, policy="float32", state=(), **options):
    init, step = js.make_train_step(loss, SGD, policy, **options)
    return step(init(W, *state), *args)


def check(result, expected, tolerance=1e-5):
    (state, metrics), (loss, grad) = result, expected
    assert metrics.applied
    np.testing.assert_allclose(metrics.loss, loss, rtol=tolerance, atol=tolerance)
    assert np.linalg.norm(W - state.params - grad) <= tolerance * (1 + np.linalg.norm(grad))


def whole(loss, *args):
    return jax.jit(jax.value_and_grad(loss))(W, *args)


@pytest.mark.parametrize("start", range(0, len(REDUCTIONS), 4))
def test_ways_to_write_a_loss(start):
    def loss(w, x, m):  # Four at once, to compile less.
        e = errors(w, x)
        return sum(fn(e, m) for fn in list(REDUCTIONS.values())[start : start + 4]) + decay(w)

    check(once(loss, X, MASK, microbatches=4), whole(loss, X, MASK))


@pytest.mark.parametrize("name", ["sum", "by the slice's length", "labels"])
def test_slices_of_one_row(name):
    loss = lambda w, x, m: REDUCTIONS[name](errors(w, x), m)
    check(once(loss, X, MASK, microbatches=8), whole(loss, X, MASK))


@settings(max_examples=6)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(REDUCTIONS)), st.sampled_from([1, -2.5])),
        min_size=1,
        max_size=2,
    ),
    st.sampled_from([lambda f: f, jax.jit, jax.checkpoint]),
    st.booleans(),
    st.sampled_from([8, 2, 4]),
    st.permutations(range(8)),
)
def test_random_losses(terms, wrap, decays, count, order):
    @wrap
    def loss(w, x, m):
        total = sum(gain * REDUCTIONS[name](errors(w, x), m) for name, gain in terms)
        return total + decay(w) if decays else total

    state, metrics = once(loss, X, MASK[order])
    check(once(loss, X, MASK[order], microbatches=count), (metrics.loss, W - state.params))


def mean_of_slices(loss, count):
    return lambda w, *xs: jax.vmap(loss, (None, 0, 0))(
        w, *(x.reshape(count, -1, x.shape[1]) for x in xs)
    ).mean()


def test_the_reduction_overrides():
    result = once(masked_loss, X, MASK, microbatches=2, microbatch_reduction="mean")
    check(result, whole(mean_of_slices(masked_loss, 2), X, MASK))


def test_float16():
    result = once(lambda *xs: masked_loss(*xs) / 8, X, MASK, policy="mixed_float16", microbatches=4)
    check(result, [x / 8 for x in whole(masked_loss, X, MASK)], 2e-3)


def test_a_symbolic_batch():
    loss = lambda w, x, m: masked_loss(w, x, m) + errors(w, x).mean()
    init, step = js.make_train_step(loss, SGD, "float32", microbatches=2)
    shapes = jax.export.symbolic_args_specs((X, MASK), "2 * b, _")
    check(jax.export.export(step)(init(W), *shapes).call(init(W), X, MASK), whole(loss, X, MASK))


def test_a_kernel_is_refused_until_the_reduction_is_given():
    def loss(w, x, m):
        def kernel(source, target):
            target[...] = source[...] / len(x)

        weights = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(m.shape, m.dtype), interpret=True)
        return (errors(w, x) * weights(m)).sum()

    with pytest.raises(ValueError, match="'pallas_call' at .* cannot see"):
        once(loss, X, MASK, microbatches=2)
    check(once(loss, X, MASK, microbatches=2, microbatch_reduction="mean"), whole(loss, X, MASK))


def test_a_sum_after_batch_norm_is_a_sum():
    loss = lambda w, x, m: errors(w, (x - x.mean(0)) * lax.rsqrt(x.var(0) + 0.1)).sum()
    expected = whole(mean_of_slices(loss, 2), X, MASK)
    check(once(loss, X, MASK, microbatches=2), [2 * x for x in expected])


@pytest.mark.usefixtures("on_cpu")
def test_aux_and_state_are_those_of_each_slice():
    def loss(w, total, x, gains, *, m):
        value = masked(errors(w, x), m) * gains.sum()
        return value, (total + value, m.sum())

    init, step = js.make_train_step(
        lambda w, total, batch, gains, *, scale: loss(
            w, total, batch[0], gains * scale, m=batch[1]
        ),
        SGD,
        "float32",
        has_state=True,
        has_aux=True,
        microbatches=4,
        batch_argnums=0,
    )
    state, metrics = step(init(W, 0.0), (X, MASK), np.ones(4), scale=0.25)
    check((state, metrics), whole(lambda w: masked(errors(w, X), MASK)))
    assert metrics.aux.tolist() == [0, 1, 6, 5]
    means = [masked(errors(W, X[i : i + 2]), MASK[i : i + 2]) for i in (2, 4, 6)]
    np.testing.assert_allclose(state.model_state, sum(means), rtol=1e-5)


def test_a_random_mask_is_counted_as_each_slice_draws_it():
    def loss(w, x, key):
        m = jax.random.bernoulli(key, 0.4, (len(x), 3))
        return masked(errors(w, x), m), m

    state, metrics = once(loss, X, jax.random.key(0), has_aux=True, microbatches=4)
    check((state, metrics), whole(lambda w: masked(errors(w, X), metrics.aux.reshape(8, 3))))


def test_the_model_runs_once():
    seen = []

    @jax.jit
    def loss(w, x, m):
        def step(carry, kept):
            h = jnp.sinh(carry[0] @ w @ w.T / 9)
            jax.debug.callback(seen.append, h)
            return (h, carry[1] + h[:, 0] @ kept, carry[2] + kept.sum()), None

        _, total, count = lax.scan(step, (x, 0.0, 0.0), m.T)[0]
        return total / count

    init, step = js.make_train_step(loss, SGD, "float32", microbatches=4)
    assert str(step.trace(init(W), X, MASK).jaxpr).count("sinh") == 1
    result = jax.block_until_ready(step(init(W), X, MASK))
    jax.effects_barrier()
    assert len(seen) == 4 * 3
    check(result, whole(loss, X, MASK))


@pytest.mark.parametrize("name", ["masked", "sum"])
def test_nnx(name):
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.gains = nnx.Param(jnp.array(W)), nnx.Variable(jnp.arange(1.0, 4))
            self.calls = nnx.BatchStat(jnp.zeros(()))

    def plain(w, x, m, gains):
        return REDUCTIONS[name](errors(w, x), m * gains) + decay(w)

    def loss(model, x, *, m):
        model.calls[...] += 1
        return plain(model.w[...], x, m, model.gains[...])

    model = Net()
    optimizer = nnx.Optimizer(model, js.mixed_precision(SGD, "float32"), wrt=nnx.Param)
    metrics = js.nnx.make_train_step(loss, "float32", microbatches=4)(model, optimizer, X, m=MASK)
    state = js.TrainState(0, model.w[...], None, None)
    check((state, metrics), whole(plain, X, MASK, model.gains[...]))
    assert model.calls[...] == 4


def test_a_mask_from_an_nnx_random_stream():
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.rngs = nnx.Param(jnp.array(W)), nnx.Rngs(0)

    def loss(model, x):
        m = jax.random.bernoulli(model.rngs(), 0.4, (len(x), 3))
        return masked(errors(model.w[...], x), m), m

    model = Net()
    optimizer = nnx.Optimizer(model, js.mixed_precision(SGD, "float32"), wrt=nnx.Param)
    step = js.nnx.make_train_step(loss, "float32", has_aux=True, microbatches=4)
    metrics = step(model, optimizer, X)
    assert len(set(metrics.aux.sum((1, 2)).tolist())) > 1
    expected = whole(lambda w: masked(errors(w, X), metrics.aux.reshape(8, 3)))
    check((js.TrainState(0, model.w[...], None, None), metrics), expected)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind):
    expected = whole(masked_loss, X, MASK)
    with jax.set_mesh(make_mesh(kind)):
        check(once(masked_loss, *jax.device_put((X, MASK), P("d")), microbatches=4), expected)
