"""Unchanged models on quantized weights."""

import functools
import os

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jmp_scaling as js
from tests.helpers import NOISE, bits, equations, error, in_turn, normal

BF16 = "mixed_bfloat16"
FORMATS = ["nvfp4", "int8", "mxfp4", "float8", "mxfp8"]
KEY, X, W = jax.random.key(0), normal(0, 8, 64), normal(1, 64, 64) / 8
STACK = normal(2, 3, 64, 64) / 8


def is_quantized(x):
    return isinstance(x, js.Quantized)


def quantized_names(tree):
    return {name for name, x in tree.items() if is_quantized(x)}


def test_what_is_quantized():
    tree = {"w": W.astype(jnp.bfloat16), "small": W[:63], "vector": W.ravel(), "name": "dense"}
    tree |= {"ids": jnp.zeros((64, 64), int), "done": js.quantize(W, "mxfp8")}
    new = js.quantize_params(tree, "int8")
    assert quantized_names(new) == {"w", "done"} and bits(new["done"]) == bits(tree["done"])
    assert NOISE < error(js.dequantize(new)["w"], tree["w"]) < 0.01
    assert js.dequantize(new)["small"] is tree["small"] and js.dequantize(W) is W
    prefix = {name: name in ("small", "ids") for name in tree}
    for where in ("small|ids|done", lambda path, leaf: leaf.shape == (63, 64), prefix):
        assert quantized_names(js.quantize_params(tree, "int8", where=where)) == {"small", "done"}


def test_scales_do_not_run_along_a_short_axis():
    kernel = jax.ShapeDtypeStruct((32, 64, 3, 3), jnp.float32)
    assert js.quantize_params(kernel, "nvfp4").scale.values.shape == (32, 4, 3, 3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: js.quantize({"w": W}, "int8"), "not a dict.*quantize_params"),
        (lambda: js.quantize([W, W[0]], "int8"), "not a list.*quantize_params"),
        (lambda: js.quantize(js.quantize(W, "int8"), "nvfp4"), "already quantized"),
        (lambda: js.quantize_params({"w": W}, "int4"), "format must be.*'nvfp4'"),
        (lambda: js.quantize_params({"w": W}, "int8", where="k"), "(?s)where selects nothing.*w"),
        (lambda: js.quantize_params({"w": W}, "int8", where=["w"]), "where must be"),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_float8_is_e4m3():
    assert bits(js.quantize(W, "float8")) == bits(js.quantize(W, jnp.float8_e4m3fn))


def linen():
    model = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64)])
    return model.apply, model.init(KEY, X)


def equinox():
    return lambda model, x: jax.vmap(model)(x), eqx.nn.MLP(64, 64, 64, 1, key=KEY)


def haiku():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([64, 64])(x)))
    return model.apply, model.init(KEY, X)


def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(64, "tanh") for _ in "ab")])
    weights = [variable.value for variable in model.trainable_variables]
    return lambda weights, x: model.stateless_call(weights, [], x)[0], weights


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


@pytest.mark.parametrize("framework, format", in_turn([linen, equinox, haiku, keras], FORMATS))
def test_an_unchanged_model_runs_and_trains(framework, format):
    apply, params = framework()
    params = js.quantize_params(params, format)
    loss = lambda params, x: jnp.mean((apply(params, x) - 1) ** 2)
    wide = eqx.filter_jit(js.dequantize)(params)
    exact, grads = eqx.filter_jit(eqx.filter_value_and_grad(loss))(wide, X)
    init, step = js.make_train_step(loss, optax.trace(0.0), BF16)
    state, metrics = step(init(params), X)
    assert error(metrics.loss, exact) < 0.01
    biases = [x for x in arrays(grads) if x.ndim == 1]
    assert NOISE < error(js.inner_state(state.opt_state).trace, biases) < 0.03
    assert [row.dtype for row in js.explain(loss, BF16)(params, X).rows] == ["bfloat16"] * 2


def test_reports_and_rules_name_the_weight():
    apply, params = linen()
    params, loss = js.quantize_params(params, "int8"), lambda p, x: jnp.mean(apply(p, x) ** 2)
    assert (
        0
        < error(jax.jit(js.autocast(apply, BF16))(params, X), apply(js.dequantize(params), X))
        < 0.01
    )
    for rule in ("0/kernel$", "0/kernel/values$"):
        row = js.explain(loss, BF16, rules={rule: "float32"})(params, X).rows[0]
        assert (row.name, row.dtype) == ("params/layers_0/kernel", "float32")


@pytest.mark.slow
@pytest.mark.slowest
def test_diagnose_and_tune():
    apply, params = linen()
    params, loss = js.quantize_params(params, "int8"), lambda p, x: jnp.mean(apply(p, x) ** 2)
    assert NOISE < js.diagnose(loss, BF16)(params, X).gradient_error < 0.02
    assert js.tune(loss, [BF16, "float32"], max_error=0.02, progress=False)(params, X).met


def test_a_list_of_weights_gets_names_that_are_no_numbers():
    apply, weights = keras()
    for rule in ("^weights/2$", "^2$"):
        rows = js.explain(apply, BF16, rules={rule: "float32"})(weights, X).rows
        assert [(x.name, x.dtype) for x in rows] == [
            ("weights/0", "bfloat16"),
            ("weights/2", "float32"),
        ]


class Scanned(nnx.Module):
    def __init__(self):
        make = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(KEY, 3))

    def __call__(self, x):
        layer = nnx.remat(lambda x, linear: jnp.tanh(linear(x)))
        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


def test_nnx_with_a_quantized_teacher():
    model, teacher = Scanned(), Scanned()
    for module in (model, teacher):
        nnx.update(module, js.quantize_params(nnx.state(module, nnx.Param), "int8"))
    loss = lambda model, teacher, x: jnp.mean((model(x) - teacher(-x)) ** 2)
    exact, before = loss(*js.dequantize((model, teacher)), X), bits(teacher)
    assert 0 < error(js.nnx.autocast(loss, BF16)(model, teacher, X), exact) < 0.01
    biases = nnx.PathContains("bias")
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(1.0), BF16), wrt=biases)
    step = js.nnx.make_train_step(loss, BF16)
    first, second = (step(model, optimizer, teacher, X).loss for _ in range(2))
    assert error(first, exact) < 0.01 and second < first and bits(teacher) == before
    assert sum(map(is_quantized, jax.tree.leaves(model, is_leaf=is_quantized))) == 1


def test_the_whole_batch_is_counted_with_a_quantized_second_argument():
    def loss(bias, base, x, mask):
        return (jnp.square(x @ base + bias).sum(1) * mask).sum() / mask.sum()

    base, mask = js.quantize(W, "int8"), jnp.array([1.0, 0, 0, 0, 1, 1, 1, 1])
    init, step = js.make_train_step(
        loss, optax.sgd(1.0), "f32", microbatches=2, batch_argnums=(1, 2)
    )
    _, metrics = step(init(X[0]), base, X, mask)
    assert error(metrics.loss, loss(X[0], js.dequantize(base), X, mask)) < 1e-5


def test_weights_that_the_function_holds_or_that_come_in_two_halves():
    model = js.quantize_params(eqx.nn.Linear(64, 64, key=KEY), "int8")
    exact = js.dequantize(model)(X[0])
    joined = lambda a, b, x: eqx.combine(a, b)(x)
    halves = eqx.partition(model, lambda x: x.ndim == 1)
    for fn in (model, functools.partial(joined, *halves)):
        assert NOISE < error(js.autocast(fn, BF16)(X[0]), exact) < 0.01
    assert NOISE < error(js.autocast(joined, BF16)(*halves, X[0]), exact) < 0.01
    assert error(js.autocast(joined, BF16, enabled=False)(*halves, X[0]), exact) == 0


def layer(x, w):
    return jnp.tanh(x @ w.astype(x.dtype))


def scanned(w, x, body=layer):
    return lax.scan(lambda x, w: (body(x, w), None), x, w)[0]


STACKED = {
    "scan": scanned,
    "checkpoint": lambda w, x: scanned(w, x, jax.checkpoint(layer)),
    "jit": lambda w, x: jax.jit(scanned)(lax.stop_gradient(w), x),
    "cond": lambda w, x: lax.cond(x[0, 0] < 9, scanned, lambda w, x: x, w, x),
    "transposed": lambda w, x: scanned(w.mT, x),
    "cast": lambda w, x: scanned(w.astype(jnp.bfloat16), x.astype(jnp.bfloat16)),
    "indexed": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "unrolled": lambda w, x: layer(layer(x, w[0]), jnp.unstack(w[1:])[1]),
    "lookup": lambda w, x: layer(x, jnp.take(w, jnp.array([2, 7]), 0, fill_value=0).sum(0)),
}


def float_sizes(jaxpr):
    avals = (v.aval for eqn in equations(jaxpr) for v in eqn.outvars)
    return {x.size for x in avals if x.dtype in (jnp.float32, jnp.bfloat16)}


@pytest.mark.parametrize("name, format", in_turn(STACKED, FORMATS))
def test_a_stack_is_expanded_one_layer_at_a_time(name, format):
    w, loss = js.quantize_params(STACK, format), lambda w, x: jnp.sum(STACKED[name](w, x) * X)
    grad = jax.jit(jax.grad(js.autocast(loss, BF16), 1))
    assert max(float_sizes(grad.trace(w, X).jaxpr)) < STACK.size
    both = lambda w: (js.autocast(STACKED[name], BF16)(w, X), STACKED[name](js.dequantize(w), X))
    assert error(*jax.jit(both)(w)) < 0.02


def test_a_while_loop_and_a_shard_map_take_the_stack_as_it_is_stored():
    def decode(w, x):
        step = lambda carry: (carry[0] + 1, scanned(w, carry[1]))
        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]

    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    fn = jax.shard_map(decode, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    w, cast = js.quantize_params(STACK, "nvfp4"), jax.jit(js.autocast(fn, BF16))
    assert max(float_sizes(cast.trace(w, X).jaxpr)) < STACK.size
    assert NOISE < error(cast(w, X), decode(js.dequantize(w), X)) < 0.02


@pytest.mark.parametrize(
    "policy, dtype", [(BF16, "float32"), ("f32", "float32"), (BF16, "bfloat16")]
)
def test_the_backward_pass_keeps_no_expanded_weight(policy, dtype):
    w, model = js.quantize_params(STACK, "int8"), js.autocast(scanned, policy)
    back = jax.eval_shape(lambda w, x: jax.vjp(lambda x: model(w, x), x)[1], w, X.astype(dtype))
    assert {x.dtype for x in jax.tree.leaves(back) if x.size >= W.size} == {np.dtype("int8")}


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: w[:, 5:40:2],
        lambda w: jax.jit(lambda w: w @ W[:4])(w.reshape(16, 4, 16, 4)),
        lambda w: jnp.split(w, [7], 1),
        lambda w: w.astype(jnp.bfloat16).astype(jnp.float32),
        lambda w: lax.map(lambda column: column @ W, w.T),
        lambda w: w[jnp.array([[1, -1], [99, 3]])],
    ],
)
def test_any_use_sees_the_dequantized_values(fn):
    w = js.quantize_params(W, "nvfp4")
    ours, exact = jax.jit(lambda w: (js.autocast(fn, "f32")(w), fn(js.dequantize(w))))(w)
    assert error(ours, exact) < 1e-6


def test_an_assignment_inside_nnx_remat_is_still_seen():
    @nnx.remat
    def loss(model, x):
        model.bias[...] += 1
        return model(x).sum()

    model = nnx.Linear(64, 4, rngs=nnx.Rngs(0))
    js.nnx.autocast(loss, BF16)(model, X)
    assert (model.bias[...] == 1).all()
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(1.0), BF16), wrt=nnx.Param)
    with pytest.raises(ValueError, match="assigns to a parameter"):
        js.nnx.make_train_step(loss, BF16)(model, optimizer, X)


def test_an_adapter_that_was_quantized_with_its_base_gets_a_warning():
    params = js.quantize_params(
        {"base": W, "lora": {"a": W, "b": W[:, :8]}}, "int8", where="base|/a"
    )
    init, _ = js.make_train_step(
        lambda p: p["lora"]["b"].sum(), optax.sgd(1), BF16, trainable="lora"
    )
    with pytest.warns(UserWarning, match="'lora/a', but quantized weights are always frozen"):
        init(params)
