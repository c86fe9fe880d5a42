"""With micro-batches, a loss is the whole batch's or is refused. The error names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import jmp_scaling as js
import jmp_scaling.nnx
from tests.helpers import normal
from tests.train.splitting.test_whole_batch import (
    MASK,
    SGD,
    W,
    X,
    check,
    errors,
    masked,
    once,
    whole,
)

A, B, EXPERTS = normal(1, 3, 3), normal(2, 3, 3), normal(3, 3, 3, 2)

pytestmark = pytest.mark.usefixtures("on_cpu")


def as_keras(e, m):
    divide = lambda a, b: jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
    size = lambda x: jnp.prod(jnp.array(x.shape)).astype(float)
    return divide((e * jnp.where(m > 0, divide(size(m), m.sum()), 0)).sum(), size(e))


def classes(m):
    return m.sum(1).astype(int) % 3


def score(m):
    """A number for each row, which comes from the batch."""
    return m @ jnp.array([0.3, -1, 2])


def balance(e):
    """The load-balancing loss of a mixture of experts."""
    return 3 * (jax.nn.softmax(e).mean(0) * jax.nn.one_hot(e.argmax(1), 3).mean(0)).sum()


def sorted_by_expert(e, m):
    order = jnp.argsort(ids := classes(m))
    y = lax.ragged_dot(e[order], EXPERTS, jnp.bincount(ids, length=3))
    return ((y - m[order, :2]) ** 2).mean()


def two_experts_for_each_row(e, m, put_back):
    gates, ids = lax.top_k(jax.nn.softmax(e), 2)
    order = jnp.argsort(ids.ravel())
    y = lax.ragged_dot(e[order // 2], EXPERTS, jnp.bincount(ids.ravel(), length=3))
    return masked((put_back(y, order).reshape(-1, 2, 2) * gates[..., None]).sum(1), m[:, :2])


def preferred_and_rejected_in_one_call(e, m):
    preferred, rejected = jnp.split(jnp.tanh(jnp.concatenate([e, e * m]) @ A), 2)
    return jax.nn.softplus(rejected - preferred).mean()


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
    "squared norm": lambda e, m: jnp.linalg.norm(e * m) ** 2 + jnp.linalg.norm(e + 1) ** 2.0,
    "sorted by expert": sorted_by_expert,
    "experts, gathered back": lambda e, m: two_experts_for_each_row(
        e, m, lambda y, order: y[jnp.argsort(order)]
    ),
    "experts, scattered back": lambda e, m: two_experts_for_each_row(
        e, m, lambda y, order: jnp.zeros_like(y).at[order].set(y)
    ),
    "einsum of three": lambda e, m: jnp.sin(jnp.einsum("bi,ij,jk->bk", e, A, B)).sum(),
    "multi_dot": lambda e, m: masked(jnp.sin(jnp.linalg.multi_dot([e, A, B])), m),
    "map in batches": lambda e, m: lax.map(lambda r: 2 * r @ A, e, batch_size=3).sum(),
    "map in even batches": lambda e, m: masked(lax.map(jnp.sin, e, batch_size=4), m),
    "resized mask": lambda e, m: masked(e[:, :2], jax.image.resize(m, (len(m), 2), "linear")),
    "a term over the length": lambda e, m: (e + e**2 / len(e)).sum(),
    "softmax of the batch": lambda e, m: (e[:, 0] * jax.nn.softmax(score(m))).sum(),
    "standardized advantages": lambda e, m: (
        e[:, 0] * jax.nn.standardize(a := score(m)) / a.std()
    ).mean(),
    "over the largest weight": lambda e, m: (e[:, 0] * score(m) / score(m).max()).mean(),
    "no mask": lambda e, m: masked(e, jnp.ones_like(e)) + masked(e, np.ones(e.shape)),
    "neighbours in pairs": lambda e, m: jax.nn.softplus(e[::2] - e[1::2]).mean(),
    "groups of two": lambda e, m: (jax.nn.softmax(g := e.reshape(-1, 2, 3), 1) * g).sum(),
    "both in one call": preferred_and_rejected_in_one_call,
    "time first": lambda e, m: masked(e.T.ravel(), m.T.ravel()),
    "positions in a row": lambda e, m: (e.ravel() * jnp.tile(jnp.arange(3), len(e))).sum(),
    "one-hot by scatter": lambda e, m: (
        e * jnp.zeros_like(e).at[jnp.arange(len(e)), classes(m)].set(1)
    ).mean(),
    "NumPy's positions": lambda e, m: e[np.arange(len(e)), classes(m)].mean(),
    "a recurrence": lambda e, m: lax.scan(
        lambda h, x: (jnp.tanh(h @ A + x[:, None]), None), jnp.zeros_like(e), e.T
    )[0].mean(),
    "a Gaussian": lambda e, m: jax.scipy.stats.multivariate_normal.logpdf(
        e, jnp.zeros(3), A @ A.T + jnp.eye(3)
    ).mean(),
    "a stack of rows": lambda e, m: jnp.stack([row @ row for row in e]).sum(),
    "a mean in a branch": lambda e, m: lax.cond(A[0, 0] > 0, jnp.mean, lambda e: -e.mean(), e),
}
NONLINEAR, ROWS_MEET = "nonlinear function of a sum", "combines different rows"
REFUSED = {
    "root": (lambda e, m: jnp.sqrt(e.mean()), f"'sqrt' .* {NONLINEAR}"),
    "a root beside a sum": (lambda e, m: e.sum() + jnp.log(e.sum()), f"'log' .* {NONLINEAR}"),
    "Dice": (lambda e, m: (e * m).sum() / (e.sum() + m.sum()), f"'div' .* {NONLINEAR}"),
    "load balancing": (lambda e, m: masked(e, m) + balance(e), f"'mul' .* {NONLINEAR}"),
    "nan_to_num": (lambda e, m: jnp.nan_to_num(masked(e, m)), NONLINEAR),
    "count from the model": (lambda e, m: masked(e, e > 0.1), NONLINEAR),
    "branch on a sum": (lambda e, m: lax.cond(e.sum() > 9, jnp.sum, jnp.mean, e), NONLINEAR),
    "largest": (lambda e, m: e.max(), "'reduce_max' .* compares"),
    "first row": (lambda e, m: e[0].sum(), "only some rows"),
    "all but the last row": (lambda e, m: e[:-1].mean(), "only some rows"),
    "a stride": (lambda e, m: jnp.tile(e, 3).ravel()[::19].mean(), "only some rows"),
    "by indices": (
        lambda e, m: e[np.array([0, 3, 4, 7])[: len(e) // 2]].sum(),
        "by their position",
    ),
    "variance": (lambda e, m: e.var(0).sum(), "each row reads that"),
    "standardized": (lambda e, m: (jax.nn.standardize(e, 0) * m).mean(), "each row reads that"),
    "a context from all rows": (lambda e, m: jnp.sin((e + e.mean(0)) @ A).sum(), "each row reads"),
    "InfoNCE": (lambda e, m: -jax.nn.log_softmax(e @ e.T).diagonal().mean(), ROWS_MEET),
    "halves": (lambda e, m: jax.nn.softplus(jnp.subtract(*jnp.split(e, 2))).mean(), ROWS_MEET),
    "mixup": (lambda e, m: ((e + e[::-1]) ** 2).mean(), ROWS_MEET),
    "shifted": (lambda e, m: (e * jnp.roll(m, 1, 0)).mean(), ROWS_MEET),
    "two orders": (lambda e, m: ((e[:, 0].sort() - score(m).sort()) ** 2).mean(), ROWS_MEET),
    "python loop": (lambda e, m: sum(row.sum() for row in e), ROWS_MEET),
    "hardest half": (lambda e, m: e[:, 0].sort()[len(e) // 2 :].mean(), "by their rank"),
    "ranks": (lambda e, m: (e[:, 0] * score(m).argsort().argsort()).mean(), "'sort' .* ranks"),
    "partners from the batch": (lambda e, m: (e * e[classes(m)]).mean(), "'gather' .* along"),
    "running sum": (lambda e, m: e.cumsum(0).sum(), "'cumsum' .* along the rows"),
    "by position": (lambda e, m: (e[:, 0] * jnp.arange(len(e))).sum(), "position"),
    "a carry": (lambda e, m: lax.scan(lambda c, r: (c / 2 + r[0], None), 0.0, e)[0], "carries"),
    "one size": (lambda e, m: e.reshape(6).sum(), "raises for all the rows"),
    "code for large batches": (lambda e, m: (jnp.sin(e) if len(e) > 4 else e).sum(), "some sizes"),
    "code for small batches": (lambda e, m: (jnp.sin(e) if len(e) < 4 else e).sum(), "some sizes"),
    "a power of the size": (lambda e, m: (e ** len(e)).sum(), "some sizes"),
    "a count in a branch": (lambda e, m: lax.cond(m.any(), masked, jnp.vdot, e, m), "a branch"),
    "fixed groups": (
        lambda e, m: lax.ragged_dot(e, EXPERTS, jnp.array([1, 1, 6])).mean(),
        "group sizes",
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    loss = of_errors(EXACT[name])
    check(once(loss, X, MASK, microbatches=4), whole(loss, X, MASK))


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    fn, cause = REFUSED[name]
    init, step = js.make_train_step(of_errors(fn), SGD, "float32", microbatches=4)
    with pytest.raises(ValueError, match=cause) as raised:
        step.trace(init(W), X, MASK)
    assert "microbatched(fn, 4)" in str(raised.value) and "microbatch_reduction" in str(
        raised.value
    )
    assert name == "one size" or "test_" in str(raised.value)


def test_rows_that_come_sorted_by_expert_get_their_own_group_sizes():
    def loss(w, x, ids):
        return (lax.ragged_dot(x @ w, EXPERTS, jnp.bincount(ids, length=3)) ** 2).mean()

    ids = np.array([0, 0, 0, 1, 1, 2, 2, 2])
    check(once(loss, X, ids, microbatches=4), whole(loss, X, ids))


def test_rows_may_meet_in_aux():
    def loss(w, x, m):
        e = errors(w, x)
        return e.mean(), (e @ e.T).max()

    expected = whole(lambda *xs: loss(*xs)[0], X, MASK)
    check(once(loss, X, MASK, has_aux=True, microbatches=4), expected)


def test_aux_keeps_the_weights_of_its_slice_and_the_model_runs_once():
    def loss(w, x, m):
        value = (jnp.sinh(x @ w) * ((m + 1) / (m + 1).sum())).sum()
        return value, value

    init, step = js.make_train_step(loss, SGD, "float32", has_aux=True, microbatches=4)
    assert step.lower(init(W), X, MASK).as_text().count("sinh ") == 1
    check(result := step(init(W), X, MASK), whole(lambda *xs: loss(*xs)[0], X, MASK))
    own = [loss(W, X[i : i + 2], MASK[i : i + 2])[1] for i in range(0, 8, 2)]
    np.testing.assert_allclose(result[1].aux, own, rtol=1e-5)


@pytest.mark.parametrize("is_masked", [False, True])
def test_batch_norm_stays_in_its_slice_and_the_counts_do_not(is_masked):
    norm = linen.BatchNorm(use_running_average=False, epsilon=0.1)
    variables = norm.init(jax.random.key(0), X)

    def model(w, x, m):
        mask = (m[:, :1] >= 0) if is_masked else None
        return errors(w, norm.apply(variables, x @ w @ w.T, mask=mask, mutable=True)[0])

    def by_slice(w, x, m):
        e = jax.vmap(model, (None, 0, 0))(w, x.reshape(2, 4, 5), m.reshape(2, 4, 3))
        return masked(e.reshape(8, 3), m)

    loss = lambda w, x, m: as_keras(model(w, x, m), m)
    check(once(loss, X, MASK, microbatches=2), whole(by_slice, X, MASK))


def test_a_parameter_after_it_makes_no_batch_norm_of_a_standardized_loss():
    def with_task_weights(w, x, m):
        return (errors(w, x) * jax.nn.standardize(m, 0) * jnp.exp(w[0])).mean()

    def correlation(w, x, m):
        return (jax.nn.standardize(errors(w, x), 0) * m * w[0, 0]).mean()

    check(once(with_task_weights, X, MASK, microbatches=4), whole(with_task_weights, X, MASK))
    with pytest.raises(ValueError, match="each row reads that"):
        once(correlation, X, MASK, microbatches=4)


def test_a_key_for_each_row():
    def loss(w, x, key):
        keys = jax.random.split(key, len(x))
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.5, (3,)))(keys)
        return masked(errors(w, x), kept), kept

    state, metrics = once(loss, X, jax.random.key(0), has_aux=True, microbatches=4)
    check((state, metrics), whole(lambda w: masked(errors(w, X), metrics.aux.reshape(8, 3))))


def test_nnx():
    class Net(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.array(W))

    def step(fn):
        loss = lambda model, *xs: of_errors(fn)(model.w[...], *xs)
        return js.nnx.make_train_step(loss, "float32", microbatches=4)(model, optimizer, X, MASK)

    model = Net()
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(1), "float32"), wrt=nnx.Param)
    with pytest.raises(ValueError, match=NONLINEAR):
        step(lambda e, m: balance(e))
    metrics = step(as_keras)
    check(
        (js.TrainState(0, model.w[...], None, None), metrics), whole(of_errors(as_keras), X, MASK)
    )
