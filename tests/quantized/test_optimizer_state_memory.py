"""`with_quantized_state` never holds a moment in float32, and that changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scaling as js
from jmp_scaling._quantized.packing import block_scales, encode, unpack
from tests.helpers import bits, equations, normal

W = jax.ShapeDtypeStruct((256, 512), jnp.float32)


@pytest.mark.optimized
def test_an_update_needs_less_than_one_float32_array_on_a_cpu():
    tx = js.with_quantized_state(optax.adamw(1e-3))

    def step(w, state, grads):
        updates, state = tx.update(grads, state, w)
        return w + updates, state

    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(W, jax.eval_shape(tx.init, W), W)
    assert compiled.compile().memory_analysis().temp_size_in_bytes < 4 * W.size


@pytest.mark.parametrize("in_nnx", [False, True])
def test_only_elementwise_work_is_repeated(in_nnx):
    calls = []

    def logged_product(grads, _):
        jax.debug.callback(calls.append, 1)
        return jax.tree.map(lambda g: g @ g, grads)

    tx = js.with_quantized_state(optax.chain(optax.stateless(logged_product), optax.trace(0.5)))
    w = normal(0, 64, 64)
    if in_nnx:
        model = nnx.Dict(w=nnx.Param(w))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda o, m: o.update(m, nnx.state(m)))(optimizer, model)
        state = nnx.as_pure(optimizer.opt_state)
    else:
        jaxpr = jax.make_jaxpr(tx.update)(w, tx.init(w))
        assert [x.primitive.name for x in equations(jaxpr)].count("dot_general") == 1
        _, state = jax.jit(tx.update)(w, tx.init(w))
    jax.effects_barrier()
    assert len(calls) == 1
    (trace,) = jax.tree.leaves(js.inner_state(state))
    np.testing.assert_allclose(trace, w @ w, rtol=0.04, atol=0.1)


@pytest.mark.parametrize("largest", [2.0**127, 2.0**-126, -(2.0**127), -(2.0**-126)])
def test_the_largest_and_the_smallest_scale(largest):
    x = jnp.zeros(64).at[0].set(largest)
    again = jax.jit(lambda x: unpack(encode(x, scale := block_scales(x)), scale))(x)
    assert bits(again) == bits(x)


@pytest.mark.parametrize("in_nnx", [False, True])
def test_a_checkpointed_scan_makes_no_copy_of_its_stack_and_gives_the_same_step(
    in_nnx, monkeypatch
):
    monkeypatch.setattr("jmp_scaling._autocast.plan.is_probably_on_gpu", lambda x: True)
    params, x = {"stack": normal(0, 3, 64, 64) / 8, "gain": normal(1, 64)}, normal(2, 8, 64)

    def loss(p, x):
        def layer(x, w):
            x = jnp.tanh(x @ w * p["gain"][...])
            return x, x[0]

        x, rows = jax.lax.scan(jax.checkpoint(layer), x, p["stack"][...], reverse=True)
        return (x @ (rows * jnp.arange(3.0)[:, None]).T).mean()

    def stepped(tx):
        if in_nnx:
            model = nnx.Dict(jax.tree.map(lambda w: nnx.Param(w.copy()), params))
            optimizer = nnx.Optimizer(
                model, js.mixed_precision(tx, "mixed_bfloat16"), wrt=nnx.Param
            )
            js.nnx.make_train_step(loss, "mixed_bfloat16")(model, optimizer, x)
            return model["stack"][...]
        init, step = js.make_train_step(loss, tx, "mixed_bfloat16", donate=False)
        text = step.lower(init(params), x).as_text()
        is_cast = "(tensor<3x64x64xf32>) -> tensor<3x64x64xbf16>" in text
        assert is_cast == (tx is plain)
        return step(init(params), x)[0].params["stack"]

    plain = optax.sgd(1.0, momentum=0.9)
    assert bits(stepped(js.with_quantized_state(plain))) == bits(stepped(plain))
