"""States, arguments and optimizers that would train wrongly, and correct ones like them."""

import functools
import logging

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization

import jmp_scaling as js
from tests.helpers import bits
from tests.train.test_guards import SGD, Core, Nnx, Plain, Slotted

BF16, ADAM = "mixed_bfloat16", optax.adam(0.1)
both_steps = pytest.mark.parametrize("trainer", [Core, Nnx])


def total(params):
    return sum(jnp.sum(x) for x in jax.tree.leaves(params))


def two(size=3):
    return {"a": jnp.ones(size), "b": jnp.ones(size)}


@pytest.mark.parametrize(
    "optimizer, trainable, size, where",
    [
        (ADAM, "b", 3, "mu/a is nothing"),
        (ADAM, None, 3, "mu/b is an array"),
        (optax.rmsprop(0.1), "a", 3, "0 is a ScaleByRmsState"),
        (optax.adamw(0.1), "a", 3, "2 is a EmptyState"),
        (ADAM, "a", 1, r"mu/a is an array of shape \(1,\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_untouched(optimizer, trainable, size, where):
    other = js.make_train_step(total, optimizer, BF16, trainable=trainable)[0](two(size))
    state = other._replace(params=two())
    before = bits(state)
    with pytest.raises(ValueError, match=f"does not fit.*{where}.*trainable"):
        js.make_train_step(total, ADAM, BF16, trainable="a")[1](state)
    assert bits(state) == before


def test_an_8_bit_state_from_another_trainable_is_refused():
    make = functools.partial(js.make_train_step, total, js.with_quantized_state(ADAM, min_size=64))
    with pytest.raises(ValueError, match="does not fit"):
        make(BF16, trainable="a")[1](make(BF16, trainable="b")[0](two(64)))


def test_an_nnx_state_that_does_not_fit_is_refused_untouched():
    run = Nnx(lambda w, stat: (w, stat), js.mixed_precision(ADAM, BF16), donate=True)
    run.optimizer.opt_state.inner_state[0].mu["w"].set_raw_value(jnp.zeros(2))
    with pytest.raises(ValueError, match="does not fit.*mu/w"):
        run()
    assert run.values() == (0, 0)


@pytest.mark.parametrize("stage", ["lower", "trace", "export"])
def test_compiling_ahead_of_time_leaves_frozen_arrays_usable(stage):
    init, step = js.make_train_step(lambda p, x: total(p) * x, SGD, BF16, trainable="a")
    state, x = init(params := two()), jnp.ones(())
    compiled = {
        "lower": lambda: step.lower(state, x).compile(),
        "trace": lambda: step.trace(state, x).lower().compile(),
        "export": lambda: jax.export.export(step)(state, x).call,
    }[stage]()
    after = compiled(compiled(state, x)[0], x)[0]
    assert (total(params), total(after.params)) == (6, 0)
    if stage == "lower":
        assert after.params["b"] is params["b"] and state.params["a"].is_deleted()
        assert not js.fp8_kernels(compiled).fell_back


def test_compiling_the_nnx_step_leaves_frozen_arrays_usable():
    model = nnx.Dict(a=nnx.LoRAParam(jnp.ones(3)), b=nnx.Param(frozen := jnp.ones(3)))
    optimizer = nnx.Optimizer(model, js.mixed_precision(SGD, BF16), wrt=nnx.LoRAParam)
    compiled = js.nnx.make_train_step(total, BF16, donate=True).lower(model, optimizer).compile()
    compiled(model, optimizer), compiled(model, optimizer)
    assert (total(frozen), total(model)) == (3, 0)
    assert not js.fp8_kernels(compiled).fell_back


def tied(share):
    first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(2))
    second.kernel = first.kernel
    return nnx.Sequential(first, first if share == "module" else second)


@pytest.mark.parametrize("share", ["variable", "module"])
def test_tied_nnx_weights_are_refused_by_the_core_functions(share):
    with pytest.raises(ValueError, match="layers/0/.*layers/1/.*jmp_scaling.nnx"):
        js.make_train_step(total, SGD, BF16)[0]({"model": tied(share)})
    with pytest.raises(ValueError, match="tied"):
        js.make_train_step(total, SGD, BF16, has_state=True)[0](two(), tied(share))
    with pytest.raises(ValueError, match="tied"):
        js.scaled_value_and_grad(total, js.init_loss_scale())(tied(share))


def test_what_only_looks_tied_is_accepted():
    js.make_train_step(total, SGD, BF16, trainable="bias")[0](tied("variable"))
    init, step = js.make_train_step(lambda p: total(p[0]), SGD, BF16)
    init(nnx.state(tied("variable")))
    assert [total(p) for p in step(init([two()] * 2))[0].params] == [0, 6]


@both_steps
@pytest.mark.parametrize("wrap", [Plain, Slotted, lambda gain: type("Class", (), {"gain": gain})])
def test_a_change_in_nested_objects_is_named(trainer, wrap):
    inner = wrap(1.0)
    config = functools.reduce(lambda x, _: Plain([x]), range(5), inner)
    config.loss, config.itself = config.gain, config
    del config.gain
    run = trainer(lambda w, stat, config: (-w * inner.gain, stat))
    run(config)
    inner.gain = 2.0
    with pytest.raises(ValueError, match=r"\(loss(\.0\.gain){5}\)"):
        run(config)


def test_loggers_and_caches_in_an_argument_are_no_change():
    class Cached:
        twice = functools.cached_property(lambda self: 2.0)

    config = Plain([logging.getLogger("first"), Cached()])
    run = Core(lambda w, stat, config: (-w, stat))
    run(config)
    logging.getLogger("second").info(config.gain[1].twice)
    config.gain[1]._private = 1
    assert run(config).applied


SCALER, CLIP = js.with_loss_scaling(SGD), optax.clip_by_global_norm(1.0)


@pytest.mark.parametrize(
    "tx, harm",
    [
        (optax.chain(CLIP, SCALER), "scaled gradients"),
        (optax.named_chain(("z", CLIP), ("a", SCALER)), "scaled gradients"),
        (optax.chain(optax.chain(optax.add_decayed_weights(0.1), SCALER)), "scaled gradients"),
        (optax.inject_hyperparams(lambda: optax.chain(CLIP, SCALER))(), "scaled gradients"),
        (optax.chain(SCALER, optax.add_decayed_weights(0.1)), "skipped step"),
    ],
)
def test_a_link_beside_the_scaler_is_refused_in_ones_own_step(tx, harm):
    with pytest.raises(ValueError, match=f"{harm}. Move it inside"):
        js.scaled_value_and_grad(total, tx.init(two()))
    optimizer = nnx.Optimizer(nnx.Dict(w=nnx.Param(jnp.ones(2))), tx, wrt=nnx.Param)
    with pytest.raises(ValueError, match=harm):
        js.scaled_value_and_grad(total, optimizer.opt_state)


@both_steps
def test_a_train_step_gives_a_link_before_the_scaler_unscaled_gradients(trainer):
    run = trainer(lambda w, stat: (-w / 2, stat), optax.chain(CLIP, SCALER))
    run()
    assert run.values()[0] == 0.5


@both_steps
@pytest.mark.parametrize(
    "advance",
    [
        lambda old, x: 0.999 * old + 0.001 * x,
        lambda old, x: optax.incremental_update(x, old.astype(float), 0.001),
        lambda old, x: jnp.where(x > 0, old + x, old),
    ],
)
def test_a_running_average_in_16_bits_is_refused(trainer, advance):
    run = trainer(
        lambda w, stat, x: (w, advance(stat, x).astype(stat.dtype)), stat=jnp.ones(2, jnp.bfloat16)
    )
    with pytest.raises(TypeError, match="average in bfloat16.*float32"):
        run(jnp.ones(2))


@both_steps
def test_other_16_bit_model_state_is_accepted(trainer):
    loss = lambda w, stat, x: (w, jnp.maximum(stat, x) + jnp.tanh(stat) + x * stat)
    assert trainer(loss, stat=(ones := jnp.ones(2, jnp.bfloat16)))(ones).applied


def test_an_fp8_weight_that_was_trained_in_float32_goes_on():
    wide = js.cast_floating(js.quantize(jnp.ones((2, 2)), jnp.float8_e4m3fn), jnp.float32)
    init, step = js.make_train_step(lambda q: js.dequantize(q).sum(), ADAM, BF16)
    state = serialization.from_bytes(init(wide), serialization.to_bytes(init(wide)))
    assert step(state)[0].params.scale != wide.scale


def test_nnx_does_not_train_an_fp8_weight():
    model = nnx.Dict(w=nnx.Param(js.quantize(jnp.ones((2, 2)), jnp.float8_e4m3fn)))
    optimizer = nnx.Optimizer(model, js.mixed_precision(SGD, BF16), wrt=nnx.Param)
    with pytest.raises(TypeError, match="cannot be trained"):
        js.nnx.make_train_step(total, BF16)(model, optimizer)
