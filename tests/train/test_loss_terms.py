"""With micro-batches, each term of a loss is exact if the graph shows how it reads the batch."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import jmp_scaling as js
import jmp_scaling.nnx
from tests.train.test_whole_batch import (
    MASK,
    SGD,
    UNCLEAR,
    W,
    X,
    check,
    decay,
    errors,
    masked,
    mean_of_slices,
    once,
    whole,
)


def as_keras(e, m):
    divide = lambda a, b: jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
    size = lambda x: jnp.prod(jnp.array(x.shape)).astype(float)
    return divide((e * jnp.where(m > 0, divide(size(m), m.sum()), 0)).sum(), size(e))


def classes(m):
    return m.sum(1).astype(int) % 3


def balance(e):
    """The load-balancing loss of a mixture of experts."""
    return 3 * (jax.nn.softmax(e).mean(0) * jax.nn.one_hot(e.argmax(1), 3).mean(0)).sum()


def of_errors(fn):
    return lambda w, x, m: fn(errors(w, x), m)


EXACT = {
    "as Keras": as_keras,
    "as Keras in a checkpoint": jax.checkpoint(as_keras),
    "part of a shape": lambda e, m: (e * m / m.sum() * jnp.array(e.shape)[0]).sum(),
    "segments": lambda e, m: jax.ops.segment_sum(e[:, 0], classes(m), 3) @ jnp.arange(1.0, 4),
    "segment means": lambda e, m: (
        jax.ops.segment_sum(e[:, 0], classes(m), 3) / jnp.bincount(classes(m), length=3)
    ).mean(),
    "class weights": lambda e, m: (e[:, 0] / jnp.bincount(i := classes(m), length=3)[i]).sum(),
    "segments in a row": lambda e, m: jax.vmap(lambda v, i: jax.ops.segment_sum(v, i, 2))(
        e, m.astype(int)
    ).mean(),
    "squared norm": lambda e, m: jnp.linalg.norm(e) ** 2 + jnp.linalg.norm(e + 1) ** 2.0,
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.usefixtures("on_cpu")
def test_exact(name):
    loss = of_errors(EXACT[name])
    check(once(loss, X, MASK, microbatches=4), whole(loss, X, MASK))


def check_terms(exact, unclear, combine=lambda a, b: a + 0.5 * b, wrap=lambda f: f):
    exact, unclear = of_errors(exact), of_errors(unclear)
    loss = lambda fn: lambda w, *xs: combine(exact(w, *xs), fn(w, *xs)) + decay(w)
    expected = whole(loss(mean_of_slices(unclear, 4)), X, MASK)
    check(once(wrap(loss(unclear)), X, MASK, microbatches=4), expected)


def test_a_sum_beside_an_unclear_term():
    check_terms(lambda e, m: e.sum(), UNCLEAR["root"])


@pytest.mark.usefixtures("on_cpu")
def test_a_masked_mean_beside_a_balancing_loss():
    weighted = lambda a, b: jnp.stack([a, b]) @ jnp.array([2, 0.5]) / 3
    check_terms(masked, lambda e, m: balance(e), weighted, jax.checkpoint)


def test_many_unclear_terms():
    names = [name for name in UNCLEAR if name not in ("one size", "python loop")]
    check_terms(as_keras, lambda e, m: sum(UNCLEAR[name](e, m) for name in names))


def test_unclear_terms_of_scanned_layers():
    layer = lambda c, gain: ((c[0] * gain, c[1] + balance(c[0])), None)
    check_terms(masked, lambda e, m: lax.scan(layer, (e, 0.0), jnp.arange(2.0, 4))[0][1])


def test_a_masked_mean_in_a_branch_is_one_unclear_term():
    guarded = lambda e, m: lax.cond(m.any(), masked, lambda e, m: 0.0, e, m)
    check_terms(lambda e, m: e.sum(), guarded)


@pytest.mark.usefixtures("on_cpu")
def test_an_unclear_term_that_reads_an_exact_sum():
    loss = of_errors(lambda e, m: (total := e.sum()) + jnp.log(total))
    logs = mean_of_slices(of_errors(UNCLEAR["log of a sum"]), 4)
    expected = whole(lambda w, x, m: errors(w, x).sum() + logs(w, x, m), X, MASK)
    check(once(loss, X, MASK, microbatches=4), expected)


def test_an_unclear_term_keeps_the_counts_of_its_slice():
    check_terms(masked, lambda e, m: jnp.sqrt((e * ((m + 1) / (m + 1).sum())).sum()))


@pytest.mark.parametrize("is_mean", [False, True])
def test_the_two_halves_of_a_contrastive_loss_stay_in_balance(is_mean):
    def loss(w, x, m):
        e = errors(w, x)
        return (jax.nn.logsumexp(e @ e.T, 1).sum() - (e * e).sum()) / (len(e) if is_mean else 1)

    expected = [x * (1 if is_mean else 4) for x in whole(mean_of_slices(loss, 4), X, MASK)]
    check(once(loss, X, MASK, microbatches=4), expected)


def test_normalised_weights_after_batch_norm():
    centred = lambda e: (e - e.mean(0)) ** 2
    loss = of_errors(lambda e, m: as_keras(centred(e), m))
    by_slice = of_errors(
        lambda e, m: masked(jax.vmap(centred)(e.reshape(4, 2, 3)).reshape(8, 3), m)
    )
    check(once(loss, X, MASK, microbatches=4), whole(by_slice, X, MASK))


@pytest.mark.usefixtures("on_cpu")
def test_nnx():
    class Net(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.array(W))

    exact = of_errors(lambda e, m: as_keras(e, m) + EXACT["segments"](e, m))
    unclear = of_errors(lambda e, m: balance(e))
    loss = lambda model, *xs: exact(model.w[...], *xs) + unclear(model.w[...], *xs)
    model = Net()
    optimizer = nnx.Optimizer(model, js.mixed_precision(SGD, "float32"), wrt=nnx.Param)
    metrics = js.nnx.make_train_step(loss, "float32", microbatches=4)(model, optimizer, X, MASK)
    expected = whole(lambda *xs: exact(*xs) + mean_of_slices(unclear, 4)(*xs), X, MASK)
    check((js.TrainState(0, model.w[...], None, None), metrics), expected)
