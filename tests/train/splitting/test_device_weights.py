"""With `axis_name`, the step gives the loss of all the devices' rows together, or refuses."""

import jax
import numpy as np
import pytest
from jax import P, lax

import jmp_scaling as js
from tests.helpers import pairwise
from tests.train.splitting.test_loss_terms import EXACT, of_errors
from tests.train.splitting.test_whole_batch import (
    MASK,
    REDUCTIONS,
    SGD,
    W,
    X,
    check,
    decay,
    errors,
    masked,
    masked_loss,
    mean_of_slices,
    whole,
)

pytestmark = pytest.mark.usefixtures("on_cpu")


def on_devices(loss, *args, shape=(2,), specs=None, check_vma=True, **options):
    names = ("d", "other")[: len(shape)]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[: np.prod(shape)], shape), names)
    init, step = js.make_train_step(loss, SGD, "float32", axis_name=names, **options)
    specs = (P(), *(specs or [P("d")] * len(args)))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
    return jax.jit(mapped)(init(W), *args)


@pairwise(
    name=["masked", "sum", "mixed", "labels", "guarded", "as Keras", "softmax of the batch"],
    check_vma=[True, False],
    split=[(4, 1), (2, 2)],
)
def test_the_loss_is_the_whole_batchs(name, check_vma, split):
    def loss(w, x, m):
        return of_errors((REDUCTIONS | EXACT)[name])(w, x, m) + (name != "sum") * decay(w)

    result = on_devices(loss, X, MASK, shape=split[:1], microbatches=split[1], check_vma=check_vma)
    check(result, whole(loss, X, MASK))


def global_mean(w, x, m):
    total, count = lax.psum(((errors(w, x) * m).sum(), m.sum()), "d")
    return total / count + decay(w)


@pytest.mark.parametrize("microbatches, check_vma", [(1, True), (2, True), (2, False)])
def test_a_loss_with_its_own_collective_keeps_its_value(microbatches, check_vma):
    options = dict(microbatches=microbatches, check_vma=check_vma)
    check(on_devices(global_mean, X, MASK, **options), whole(masked_loss, X, MASK))
    averaged = on_devices(lambda *xs: lax.pmean(masked_loss(*xs), "d"), X, MASK, **options)
    check(averaged, whole(mean_of_slices(masked_loss, 2), X, MASK))


def contrastive(e):
    return -jax.nn.log_softmax(e @ e.T).diagonal().mean()


def test_a_loss_that_compares_rows_is_refused_and_has_two_ways_out():
    loss = lambda w, x, m: contrastive(errors(w, x))
    with pytest.raises(ValueError, match="over the devices along 'd', because 'dot_general'"):
        on_devices(loss, X, MASK)
    each = on_devices(loss, X, MASK, microbatch_reduction="mean")
    check(each, whole(mean_of_slices(loss, 2), X, MASK))
    gathered = lambda w, x, m: contrastive(lax.all_gather(errors(w, x), "d", tiled=True))
    check(on_devices(gathered, X, MASK), whole(loss, X, MASK))


def test_a_synchronized_batch_norm_and_a_mean_in_aux_are_no_collectives_of_the_loss():
    def loss(w, x, m, mean=lambda x: lax.pmean(x.mean(0), "d")):
        x = x @ w @ w.T
        x = (x - mean(x)) * lax.rsqrt(mean(x**2) - mean(x) ** 2 + 0.1)
        return masked_loss(w, x, m), mean(x)

    expected = whole(lambda *xs: loss(*xs, lambda x: x.mean(0))[0], X, MASK)
    check(on_devices(loss, X, MASK, has_aux=True), expected)


def test_an_axis_that_the_batch_is_not_split_along_does_not_count_it_twice():
    loss = lambda w, x, m: errors(w, x).sum()
    check(on_devices(loss, X, MASK, shape=(2, 2)), whole(loss, X, MASK))


@pytest.mark.parametrize("check_vma", [True, False])
def test_arguments_that_are_not_the_batch(check_vma):
    def loss(w, x, m, gains, keys):
        return masked(errors(w, x) * gains, m) + 0 * jax.random.normal(keys.squeeze(0))

    args = X, MASK, np.arange(3.0), jax.random.split(jax.random.key(0), 2)
    options = dict(specs=[P("d"), P("d"), P(), P("d")], check_vma=check_vma)
    if not check_vma:  # Then the types do not say which arrays are split.
        with pytest.raises(ValueError, match="batch_argnums"):
            on_devices(loss, *args, **options)
        options["batch_argnums"] = 0, 1, 3
    check(on_devices(loss, *args, **options), whole(loss, *args[:3], args[3][:1]))


@pytest.mark.parametrize("devices, slices, check_vma", [(4, 1, True), (2, 2, False), (1, 4, True)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_no_two_parts_draw_the_same_mask(devices, slices, check_vma, is_masked):
    def with_mask(w, x, kept):
        return masked(errors(w, x), kept) if is_masked else (errors(w, x) * kept).mean()

    def loss(w, x, step):
        @jax.checkpoint
        def draw(_, key):
            return None, jax.random.bernoulli(key, 0.5, (len(x), 3))

        keys = jax.random.split(jax.random.fold_in(jax.random.key(0), step))
        kept = lax.scan(draw, None, keys)[1][0] | (x[:, :3] > 99)
        return with_mask(w, x, kept), lax.all_gather(kept, "d", to="invarying")

    x = np.tile(X, (4, 1))
    options = dict(shape=(devices,), microbatches=slices, check_vma=check_vma, has_aux=True)
    state, metrics = on_devices(loss, x, 7, specs=[P("d"), P()], **options)
    kept = metrics.aux.reshape(slices, devices, -1).swapaxes(0, 1).reshape(4, -1)
    assert len(np.unique(kept, axis=0)) == 4
    check((state, metrics), whole(with_mask, x, kept.reshape(32, 3)))
