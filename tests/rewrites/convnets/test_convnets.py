"""The patterns between convolutions: norms, the residual stream and max pools."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference_models as models
from flax import nnx
from jax import lax

import jmp_scaling as js
import jmp_scaling.nnx
from jmp_scaling._rewrites.convnets.max_pool import MaxPool, Window
from tests.helpers import NOISE, equations, error, flat, normal, whole_error

POLICY = "mixed_bfloat16"
NORM, STREAM = "x batch_norm", "x resnet_stream"
RECOMPUTED, POOL = "x recomputed_norm", "a max pool"
AXES = (0, 1, 2)
X = normal(0, 4, 6, 6, 8)


def layers(count):
    return [
        dict(w=normal(i, 3, 3, 8, 8, scale=0.1), g=1 + normal(i + 50, 8) / 4, b=normal(i + 99, 8))
        for i in range(1, count + 1)
    ]


def conv(p, x):
    return lax.conv_general_dilated(
        x, p["w"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def batch_norm(p, x):
    return jax.nn.standardize(x, AXES) * p["g"] + p["b"]


def written_out(p, x):
    centred = x - x.mean(AXES)
    return p["b"] + p["g"] * centred / jnp.sqrt(jnp.mean(centred**2, AXES) + 1e-5)


def flax_norm(module):
    def norm(p, x):
        statistics = dict(mean=jnp.zeros(8), var=jnp.ones(8))
        variables = dict(params=dict(scale=p["g"], bias=p["b"]), batch_stats=statistics)
        return module.apply(variables, x, mutable=["batch_stats"])[0]

    return norm


NORMS = {
    "standardize": batch_norm,
    "written out": written_out,
    "jitted": jax.jit(batch_norm),
    "BatchNorm": flax_norm(nn.BatchNorm(use_running_average=False)),
    "GroupNorm": flax_norm(nn.GroupNorm(2)),
}


def pool(x):
    return nn.max_pool(x, (3, 3), (2, 2), "SAME")


def block(p, x, norm=batch_norm):
    return jax.nn.relu(x + norm(p, conv(p, x)))


def net(params, x, block=block):
    x = pool(jax.nn.relu(batch_norm(params[0], conv(params[0], x))))
    for p in params[1:]:
        x = block(p, x)
    return jnp.mean(jnp.square(conv(params[0], x)))


def count(text, fn, *args, policy=POLICY, **options):
    found = js.explain(fn, policy, **options)(*args).rewrites
    return sum(int(line.split()[0]) for line in found if text in line)


def grad(fn, *args):
    return jax.jit(jax.grad(fn))(*args)


@pytest.mark.parametrize("name", NORMS)
def test_a_combined_norm_has_the_same_derivatives(name):
    def loss(p, x, y):  # Only the norm reads `x`, whose mean is far above its spread.
        return jnp.sum(NORMS[name](p, x) ** 3) + lax.stop_gradient(0 * conv(p, y).sum())

    def derivatives(fn):
        return jax.jit(lambda p, x: jax.jvp(jax.value_and_grad(fn, (0, 1)), (p, x, X), (p, X, X)))

    (p,), x = layers(1), X[::-1] + 3
    assert count(NORM, loss, p, x, X) == 1
    assert error(derivatives(js.autocast(loss, POLICY))(p, x), derivatives(loss)(p, x)) < NOISE


@pytest.mark.parametrize("name", ["standardize", "jitted", "BatchNorm", "GroupNorm"])
def test_a_norms_gradient_takes_two_sums(name):
    def loss(p, x):
        return conv(p, NORMS[name](p, conv(p, x)))[0, 0, 0, 0]

    eqns = equations(jax.make_jaxpr(jax.grad(js.autocast(loss, POLICY)))(*layers(1), X))
    sums = [e for e in eqns if e.primitive.name == "reduce_sum" and e.invars[0].aval.size == X.size]
    assert len(sums) == 2 + 2  # The forward pass has two as well.


def test_layer_norm_and_float32_are_left_alone():
    layer_norm = lambda p, x: jax.nn.standardize(conv(p, x)) * p["g"] + p["b"]
    assert not count(NORM, layer_norm, *layers(1), X)
    assert not js.explain(net, "float32")(layers(3), X).rewrites


@pytest.mark.parametrize("name", NORMS)
def test_a_resnets_stream_is_rounded(name):
    fn = functools.partial(net, block=functools.partial(block, norm=NORMS[name]))
    assert count(STREAM, fn, layers(3), X) == 2


def test_the_stream_between_jitted_blocks_is_rounded_too():
    assert count(STREAM, functools.partial(net, block=jax.jit(block)), layers(3), X) == 2


def scanned(p, x):
    return lax.scan(lambda x, _: (block(p, jnp.tanh(x)), None), x, length=50)[0]


KEPT_IN_FLOAT32 = {
    "only a norm reads it": lambda p, x: x + batch_norm(p, conv(p, batch_norm(p, x))),
    "no norm": lambda p, x: x + conv(p, x),
    "a step size": lambda p, x: x + 1e-3 * batch_norm(p, conv(p, x)),
    "a root as the step size": lambda p, x: x + batch_norm(p, conv(p, x)) / jnp.sqrt(1e6),
    "a step for each example": lambda p, x: x + x[:, :1, :1, :1] * batch_norm(p, conv(p, x)),
    "shared weights": lambda p, x: block(p, block(p, x)),
    "a loop": scanned,
}


@pytest.mark.parametrize("name", KEPT_IN_FLOAT32)
def test_other_streams_stay_in_float32(name):
    assert not count(STREAM, functools.partial(net, block=KEPT_IN_FLOAT32[name]), layers(3), X)


def test_a_very_deep_stream_and_one_under_float16_stay_in_float32():
    assert not count(STREAM, net, [dict(layers(1)[0]) for _ in range(42)], X)
    assert not count(STREAM, net, layers(3), X, policy="mixed_float16")


def test_a_norms_result_is_not_saved():
    def loss(params, x):
        for p in params:
            x = jax.nn.relu(batch_norm(p, conv(p, x)))
        return conv(params[0], x).mean()

    _, backward = jax.eval_shape(lambda p: jax.vjp(js.autocast(loss, POLICY), p, X), layers(3))
    saved = [x.dtype for x in jax.tree.leaves(backward) if x.shape == X.shape]
    assert saved == [jnp.bfloat16] * 4  # The input, and three convolutions' results.
    assert count(RECOMPUTED, loss, layers(3), X) == 3


def test_a_resnets_gradient_is_as_accurate_as_a_hand_casts():
    args = models.materialise(models.convnet_args(blocks=4, channels=8, batch=8, size=8))
    assert count(STREAM, models.convnet_loss, *args) == 2
    exact = grad(models.convnet_loss, *args)
    ours = grad(js.autocast(models.convnet_loss, POLICY), *args)
    by_hand = grad(models.cast_by_hand(models.convnet_loss), *args)
    assert NOISE < whole_error(ours, exact) <= whole_error(by_hand, exact)
    assert error(ours, exact) < 1.1 * error(by_hand, exact)


def on_mesh(fn, x, kind=jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])):
        return jax.jit(fn)(jax.device_put(np.asarray(x), jax.P("d")))


def in_shard_map(fn, params, x):
    def body(params, x):
        return lax.pmean(fn(lax.pcast(params, "d", to="varying"), x), "d")

    sharded = jax.shard_map(body, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    return on_mesh(lambda x: jax.grad(sharded)(params, x), x)


def under_remat3(fn, params, x):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        return grad(fn, params, x)
    finally:
        jax.config.update("jax_remat3", before)


TRANSFORMS = {
    "forward mode": lambda f, p, x: jax.jit(lambda p: jax.jvp(f, (p, x), (p, x[::-1])))(p),
    "grad of grad": lambda f, p, x: grad(lambda p: jnp.sum(jax.grad(f, 1)(p, x) ** 2), p),
    "vmap": lambda f, p, x: jax.jit(jax.vmap(jax.grad(f), (None, 0)))(p, jnp.stack([x, -x])),
    "checkpoint": lambda f, p, x: grad(jax.checkpoint(f), p, x),
    "remat3": under_remat3,
    "mesh": lambda f, p, x: on_mesh(lambda x: jax.grad(f)(p, x), x, jax.sharding.AxisType.Auto),
    # There JAX cannot differentiate a convolution by its weight.
    "explicit mesh": lambda f, p, x: on_mesh(lambda x: jax.grad(f, 1)(p, x), x),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    params = jax.tree.map(np.asarray, layers(2))
    assert all(count(text, net, params, X) for text in (NORM, STREAM, POOL))
    ours, exact = (TRANSFORMS[name](fn, params, X) for fn in (js.autocast(net, POLICY), net))
    assert NOISE < error(ours, exact) < 0.1


class Block(nnx.Module):
    def __init__(self, rngs):
        self.convs = nnx.List(nnx.Conv(8, 8, (3, 3), rngs=rngs) for _ in range(3))
        self.norm = nnx.BatchNorm(8, momentum=0.0, rngs=rngs)

    def __call__(self, x):
        x = pool(self.convs[0](x))
        return jnp.mean(self.convs[2](nnx.relu(x + self.norm(self.convs[1](x)))) ** 2)


def test_the_nnx_step_updates_the_weights_and_the_statistics():
    def change(policy):
        model = Block(nnx.Rngs(0))
        before = flat(nnx.state(model))
        optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(1.0), policy), wrt=nnx.Param)
        js.nnx.make_train_step(Block.__call__, policy)(model, optimizer, X)
        return flat(nnx.state(model)) - before

    graphdef, state = nnx.split(Block(nnx.Rngs(0)))
    assert count(STREAM, lambda state, x: nnx.merge(graphdef, state, copy=True)(x), state, X) == 1
    assert NOISE < error(change(POLICY), change("float32")) < 0.05


@pytest.mark.usefixtures("on_cpu")
def test_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    gradient, params = jax.jit(jax.grad(js.autocast(net, POLICY))), layers(2)
    exported = jax.export.export(gradient)(params, models.f32(batch, *X.shape[1:]))
    assert error(exported.call(params, X), gradient(params, X)) < NOISE


WINDOWS = [
    Window((1, 3, 3), (1, 2, 2), ((0, 0), (1, 1), (0, 1))),
    Window((1, 2, 2), (1, 2, 2), ((0, 0),) * 3),  # It leaves out the last row.
    Window((3, 3, 1), (1, 1, 1), ((1, 1), (2, 0), (0, 0))),
    Window((1, 2, 5), (2, 3, 2), ((0, 0), (3, 4), (2, 2))),  # Gaps, and windows of only padding.
]


@pytest.mark.parametrize("window", WINDOWS)
def test_a_max_pools_derivatives_are_jaxs(window):
    x = jnp.round(normal(0, 3, 47, 8))  # With many ties.

    def derivatives(fn):
        loss = lambda x: jnp.sum(jnp.maximum(fn(x), -8) ** 3)
        return fn(x), jax.jvp(jax.grad(loss), [x], [x[::-1]])

    plain = lambda x: lax.reduce_window(x, -np.inf, lax.max, *window)
    assert MaxPool(window).supports(jax.typeof(x))
    ours, exact = (jax.jit(derivatives, static_argnums=0)(f) for f in (MaxPool(window), plain))
    jax.tree.map(np.testing.assert_array_equal, ours, exact)


def test_a_max_pool_passes_on_nan():
    x = jnp.zeros((1, 4, 4)).at[0, 1, 0].set(jnp.nan)
    assert jnp.isnan(jax.jit(lambda x: jax.vjp(MaxPool(WINDOWS[1]), x)[0])(x)[0, 0, 0])


def test_only_a_tpu_scatters_and_it_gets_no_barrier():
    traced = jax.jit(jax.grad(js.autocast(net, POLICY))).trace(layers(2), X)
    tpu, cpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("tpu", "cpu"))
    assert "select_and_scatter" in tpu and "optimization_barrier" not in tpu
    assert "select_and_scatter" not in cpu
