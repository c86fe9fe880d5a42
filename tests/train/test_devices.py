"""Four simulated devices against one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jmp_scaling as js
from tests.helpers import (
    compilations,
    error,
    flat,
    mlp_batch,
    mlp_loss,
    mlp_params,
    pairwise,
    poisoned,
)

SPECS = {"w1": P(None, "d"), "b": P(), "w2": P("d")}
either_check = pytest.mark.parametrize("check_vma", [True, False])


def make_mesh(mode=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), (mode,), devices=jax.devices("cpu"))


def optimizer(**axes):
    return optax.chain(js.clip_by_global_norm(0.5, **axes), optax.sgd(0.1, momentum=0.9))


def train(step, state, place=lambda batch: batch):
    history = []
    for batch in (mlp_batch(), poisoned(mlp_batch(), row=15), mlp_batch(seed=3)):
        state, metrics = step(state, place(batch))
        history.append(
            [
                float(x)
                for x in (metrics.applied, metrics.loss_scale, metrics.grad_norm, metrics.loss)
            ]
        )
    return state, np.array(history)


@functools.cache
def train_on_one_device():
    init, step = js.make_train_step(mlp_loss, optimizer(), "mixed_float16")
    return train(step, init(mlp_params()))


def assert_matches_one_device(state, history):
    expected, expected_history = train_on_one_device()
    assert history[:, :2].tolist() == [[1, 65536], [0, 65536], [1, 32768]]
    np.testing.assert_allclose(history[::2], expected_history[::2], rtol=1e-3)
    assert error(state.params, expected.params) < 1e-4


@pairwise(mode=[AxisType.Explicit, AxisType.Auto], sharded=[True, False], microbatches=[2, 1])
def test_under_jit(mode, sharded, microbatches):
    def loss(params, batch):
        explicit = sharded and mode == AxisType.Explicit
        return mlp_loss(jax.sharding.reshard(params, P()) if explicit else params, batch)

    init, step = js.make_train_step(loss, optimizer(), "mixed_float16", microbatches=microbatches)
    with jax.set_mesh(make_mesh(mode)):
        state = init(jax.device_put(mlp_params(), SPECS if sharded else P()))
        before = [(x.sharding, x.ndim) for x in jax.tree.leaves(state)]
        state, history = train(step, state, lambda batch: jax.device_put(batch, P("d")))
    assert all(
        x.sharding.is_equivalent_to(*b) for x, b in zip(jax.tree.leaves(state), before, strict=True)
    )
    assert_matches_one_device(state, history)


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_step_compiles_once_and_gathers_nothing(mode):
    mesh = make_mesh(mode)
    init, step = js.make_train_step(
        lambda p: sum(jnp.sum(x**2) for x in p.values()), optimizer(), "bf16"
    )
    state = init(
        {k: jax.device_put(x, jax.NamedSharding(mesh, SPECS[k])) for k, x in mlp_params().items()}
    )
    with jax.set_mesh(mesh):
        assert "all-gather" not in step.lower(state).compile().as_text()
        state, _ = step(state)
        with compilations() as seen:
            step(state)
    assert not seen


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
def test_each_slice_is_spread_over_the_devices(mode):
    init, step = js.make_train_step(mlp_loss, optimizer(), "float32", microbatches=4)
    with jax.set_mesh(make_mesh(mode)):
        arguments = (
            init(jax.device_put(mlp_params(), P())),
            jax.device_put(mlp_batch(rows=48), P("d")),
        )
        text = step.lower(*arguments).compile().as_text()
    assert set(re.findall(r"f32\[(\d+),8\]\S* tanh", text)) == {"3"}


@either_check
@pytest.mark.parametrize("layout", ["replicated", "loss already averaged", "sharded", "sliced"])
def test_in_shard_map(check_vma, layout):
    sharded = layout == "sharded"

    def loss(params, batch):
        if sharded:
            gather = lambda name, axis: lax.all_gather(params[name], "d", axis=axis, tiled=True)
            params = params | {"w1": gather("w1", 1), "w2": gather("w2", 0)}
        value = mlp_loss(params, batch)
        return lax.pmean(value, "d") if layout == "loss already averaged" else value

    specs = SPECS if sharded and not check_vma else None
    tx = optimizer(axis_name="d", specs=specs) if sharded else optimizer()
    slices = (
        dict(microbatches=2, microbatch_weight=lambda b: len(b["x"])) if layout == "sliced" else {}
    )
    init, step = js.make_train_step(
        loss, tx, "mixed_float16", axis_name="d", param_specs=specs, **slices
    )
    state = init(mlp_params())
    spec_of = lambda path, _: SPECS.get(getattr(path[-1], "key", None), P()) if sharded else P()
    layouts = jax.tree.map_with_path(spec_of, state)
    mapped = jax.shard_map(
        step,
        mesh=make_mesh(),
        in_specs=(layouts, P("d")),
        out_specs=(layouts, P()),
        check_vma=check_vma,
    )
    assert_matches_one_device(*train(jax.jit(mapped), state))


def test_a_step_in_shard_map_needs_its_axis():
    init, step = js.make_train_step(mlp_loss, optimizer(), "mixed_float16")
    mapped = jax.shard_map(step, mesh=make_mesh(), in_specs=(P(), P("d")), out_specs=P())
    with pytest.raises(ValueError, match="Pass axis_name"):
        jax.jit(mapped)(init(mlp_params()), mlp_batch())


@either_check
def test_own_data_parallel_step_gets_the_one_device_gradient(check_vma):
    scale = js.init_loss_scale()

    def gradient(params, batch):
        _, grads = js.scaled_value_and_grad(lambda p: lax.pmean(mlp_loss(p, batch), "d"), scale)(
            params
        )
        return js.unscale(lax.pmean(grads, "d"), scale)

    mapped = jax.shard_map(
        gradient, mesh=make_mesh(), in_specs=(P(), P("d")), out_specs=P(), check_vma=check_vma
    )
    assert (
        error(
            jax.jit(mapped)(mlp_params(), mlp_batch()),
            jax.grad(mlp_loss)(mlp_params(), mlp_batch()),
        )
        < 1e-6
    )


@either_check
def test_inf_on_one_shard_skips_every_shard(run, check_vma):
    tx = js.with_loss_scaling(optax.adam(1.0), axis_name="d")

    def update(grads):
        state = tx.init(grads)
        updates, state = tx.update(grads * state.loss_scale.scale, state)
        return updates, state.loss_scale.scale[None]

    mapped = jax.shard_map(
        update, mesh=make_mesh(), in_specs=P("d"), out_specs=P("d"), check_vma=check_vma
    )
    updates, scales = run(mapped)(jnp.array([1, 1, jnp.inf, 1]))
    assert updates.tolist() == [0] * 4 and scales.tolist() == [32768] * 4


@either_check
@pytest.mark.parametrize("unit", [1.0, 1e30])
def test_the_norm_is_global_and_counts_a_replica_once(check_vma, unit):
    specs = [P("d"), P()]

    def clip(grads):
        return js.clip_grad_norm(grads, 1.0, axis_name="d", specs=None if check_vma else specs)

    mapped = jax.jit(
        jax.shard_map(
            clip, mesh=make_mesh(), in_specs=(specs,), out_specs=(specs, P()), check_vma=check_vma
        )
    )
    for replica, norm in [(0.0, 2), (1.5, 2.5)]:
        clipped, before = mapped([jnp.full(4, unit), jnp.array(replica * unit)])
        np.testing.assert_allclose([before / unit, js.global_norm(clipped)], [norm, 1], rtol=1e-6)


def test_a_norm_that_would_have_to_guess_is_refused():
    norm = jax.shard_map(
        lambda g: js.global_norm(g, axis_name="d"),
        mesh=make_mesh(),
        in_specs=P("d"),
        out_specs=P(),
        check_vma=False,
    )
    with pytest.raises(ValueError, match="Pass `specs`"):
        jax.jit(norm)(jnp.ones(4))


@either_check
def test_a_slice_of_weight_zero_on_one_device(check_vma):
    def token_mean(w, x, mask):
        return (((x @ w - 1) ** 2).sum(-1) * mask).sum() / jnp.maximum(mask.sum(), 1)

    def loss(w, mean, x, mask):
        return token_mean(lax.all_gather(w, "d", tiled=True), x, mask), mean + lax.pmean(
            x.mean(), "d"
        )

    w, x, mask = mlp_params()["w1"], mlp_batch()["x"], jnp.arange(16) >= 2
    options = dict(microbatches=2, microbatch_weight=lambda x, mask: mask.sum(), has_state=True)
    init, step = js.make_train_step(
        loss, optax.sgd(1.0), "f32", axis_name="d", param_specs=P("d"), **options
    )

    def once(w, x, mask):
        state, _ = step(init(w, 0.0), x, mask)
        return state.params, state.model_state[None]

    mapped = jax.shard_map(
        once, mesh=make_mesh(), in_specs=P("d"), out_specs=P("d"), check_vma=check_vma
    )
    new, means = jax.jit(mapped)(w, x, mask)
    assert error(w - new, jax.grad(token_mean)(w, x, mask)) < 1e-6
    np.testing.assert_allclose(means, 2 * x.mean(), rtol=1e-5)


@either_check
def test_a_model_axis_must_be_named_too(check_vma):
    mesh = jax.make_mesh((2, 2), ("d", "m"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    whole = lambda w, x: jnp.sum((x @ w) ** 2, -1).mean()
    w, x, spec = mlp_params()["w1"], mlp_batch()["x"], P(None, "m")

    def gradient(axes):
        loss = lambda w, x: lax.psum(whole(w, x), "m")
        init, step = js.make_train_step(
            loss, optax.sgd(1.0), "f32", axis_name=axes, param_specs=spec
        )
        once = lambda w, x: w - step(init(w), x)[0].params
        return jax.jit(
            jax.shard_map(
                once, mesh=mesh, in_specs=(spec, P("d")), out_specs=spec, check_vma=check_vma
            )
        )(w, x)

    assert error(gradient(("d", "m")), jax.grad(whole)(w, x)) < 1e-6
    with pytest.raises(ValueError, match="split along .'m',.*every axis"):
        gradient("d")


def test_slices_on_an_explicit_mesh_that_is_not_set():
    place = lambda tree, spec: jax.device_put(
        tree, jax.NamedSharding(make_mesh(AxisType.Explicit), spec)
    )
    init, step = js.make_train_step(mlp_loss, optimizer(), "mixed_float16", microbatches=2)
    assert_matches_one_device(
        *train(step, init(place(mlp_params(), P())), lambda b: place(b, P("d")))
    )


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "count, shape",
    [
        (2, (32, 3)),
        (3, (48,)),
        (8, (64, 2, 3)),
        (2, (8, 4)),
        (2, (8, 3)),
        (4, (8, 2)),
        (2, (16, 0)),
    ],
)
def test_a_sharded_slice_holds_consecutive_rows(mode, count, shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    init, step = js.make_train_step(
        lambda w, x: (w * x.sum(), x), optax.sgd(1.0), "f32", has_aux=True, microbatches=count
    )
    with jax.set_mesh(make_mesh(mode)):
        _, metrics = step(init(1.0), jax.device_put(x, P("d")))
    np.testing.assert_array_equal(metrics.aux, np.stack(np.split(x, count)))


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
def test_slicing_gathers_nothing(mode):
    init, step = js.make_train_step(mlp_loss, optimizer(), "float32", microbatches=2)
    with jax.set_mesh(make_mesh(mode)):
        state, batch = init(jax.device_put(mlp_params(), P())), mlp_batch(rows=64)
        text = step.lower(state, jax.device_put(batch, P("d"))).compile().as_text()
    assert "all-gather" not in text


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.usefixtures("without_gpu_rewrites")
def test_fp8_microbatches_on_a_mesh_match_one_device(mode, scaling):
    init, step = js.make_train_step(
        mlp_loss, optax.sgd(1.0), f"c=bf16,fp8={scaling}:1", microbatches=2
    )

    def movement(place):
        state, _ = step(init(place(mlp_params(), P())), place(mlp_batch(rows=32), P("d")))
        return flat(state.params) - flat(mlp_params())

    expected = movement(lambda tree, _: tree)
    with jax.set_mesh(make_mesh(mode)):
        assert error(movement(jax.device_put), expected) < 2**-7


@either_check
@pytest.mark.parametrize("ahead", [[], [optax.scale(1.0)]])
def test_a_clip_in_a_mapped_step_uses_the_global_norm_wherever_it_stands(check_vma, ahead):
    tx = optax.chain(*ahead, js.clip_by_global_norm(1.0), optax.sgd(1.0))
    loss = lambda w, g: lax.psum((w * g).sum(), "d")
    init, step = js.make_train_step(loss, tx, "f32", axis_name="d", param_specs=P("d"))
    once = lambda g: -step(init(0 * g), g)[0].params
    mapped = jax.shard_map(
        once, mesh=make_mesh(), in_specs=P("d"), out_specs=P("d"), check_vma=check_vma
    )
    np.testing.assert_allclose(
        jax.jit(mapped)(jnp.array([3.0, 4, 0, 0])), [0.6, 0.8, 0, 0], rtol=1e-6
    )
