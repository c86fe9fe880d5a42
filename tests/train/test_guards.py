"""Ways in which a train step could go wrong in silence, in the core step and the NNX step."""

import argparse
import dataclasses
import functools

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scaling as js
from tests.helpers import bits, compilations, mlp_batch, mlp_loss, mlp_params

SGD, F16 = optax.sgd(1.0), "mixed_float16"


class Core:
    """Trains one scalar `w`, from 0, with `loss(w, stat, *args) -> (loss, stat)`."""

    def __init__(self, loss, tx=SGD, policy="mixed_bfloat16", stat=0.0, **options):
        init, self.step = js.make_train_step(loss, tx, policy, has_state=True, **options)
        self.state = init(0.0, jnp.asarray(stat))

    def __call__(self, *args):
        self.state, metrics = self.step(self.state, *args)
        return metrics

    def values(self):
        return float(self.state.params), self.state.model_state.tolist()

    def change_optimizer_state(self, change):
        self.state = self.state._replace(opt_state=change(self.state.opt_state))


class Nnx:
    def __init__(self, loss, tx=SGD, policy="mixed_bfloat16", stat=0.0, **options):
        def with_module(model, *args):
            value, model.stat[...] = loss(model.w[...], model.stat[...], *args)
            return value

        self.model = nnx.Dict(w=nnx.Param(jnp.zeros(())), stat=nnx.BatchStat(jnp.asarray(stat)))
        tx = js.mixed_precision(tx, policy) if tx is SGD else tx
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)
        self.step = js.nnx.make_train_step(with_module, policy, **options)

    def __call__(self, *args):
        return self.step(self.model, self.optimizer, *args)

    def values(self):
        return float(self.model.w[...]), self.model.stat[...].tolist()

    def change_optimizer_state(self, change):
        self.optimizer.opt_state = change(self.optimizer.opt_state)


@pytest.fixture(params=[Core, Nnx])
def trainer(request):
    return request.param


@dataclasses.dataclass
class Settings:
    gain: float


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: object


class Plain:
    def __init__(self, gain):
        self.gain = gain


class Slotted:
    __slots__ = ("gain",)
    __init__ = Plain.__init__


def gained(w, stat, settings):
    return -w * settings.gain, stat


@pytest.mark.parametrize("kind", [Settings, argparse.Namespace, Plain, Slotted])
def test_an_argument_that_is_changed_in_place_is_refused(trainer, kind):
    run, settings = trainer(gained), kind(gain=1.0)
    run(settings), run(settings)
    settings.gain = 5.0
    with pytest.raises(ValueError, match=rf"'0', a {kind.__name__}.*\(gain\).*frozen dataclass"):
        run(settings)
    assert run.values()[0] == 2


def test_a_change_deep_inside_frozen_settings_is_refused(trainer):
    run, settings = trainer(lambda w, stat, s: (w * s.gain["a"][0], stat)), Frozen({"a": [1.0]})
    run(settings)
    settings.gain["a"][0] = 2.0
    with pytest.raises(ValueError, match="changed in place"):
        run(settings)


def test_an_object_that_changed_while_another_was_in_use_is_not_stale(trainer):
    run, first, second = trainer(gained), Plain(1.0), Plain(10.0)
    run(first), run(second), run(second)
    first.gain = 100.0
    run(first)
    assert run.values()[0] == 121


def test_strings_functions_and_frozen_settings_compile_once(trainer):
    run = trainer(lambda w, stat, name, fn, s: (fn(w) * s.gain * len(name), stat))
    negate = functools.partial(jnp.multiply, -1.0)
    run("ab", negate, Frozen(1.0)), run("ab", negate, Frozen(1.0))
    with compilations() as seen:
        run("ab", negate, Frozen(1.0))
    run("ab", negate, Frozen(2.0))
    assert not seen
    assert run.values()[0] == 10


@pytest.mark.parametrize("bad", [jnp.inf, jnp.nan])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_model_state_that_turns_non_finite_skips_the_step(trainer, bad, microbatches):
    run = trainer(lambda w, stat, x: (-w, stat + x.sum()), microbatches=microbatches)
    assert not run(jnp.array([bad, 1])).applied
    assert run.values() == (0, 0)
    assert run(jnp.ones(2)).applied


def test_an_inf_that_was_already_in_the_model_state_is_no_fault(trainer):
    run = trainer(lambda w, best: (-w, best.at[0].min(w)), stat=[jnp.inf, jnp.inf])
    assert run().applied
    assert run.values() == (1, [0, jnp.inf])


@pytest.mark.parametrize(
    "loss, message",
    [
        (lambda w, stat: (w + jax.lax.stop_gradient(jnp.log(w - 1)), stat), "loss is not finite"),
        (lambda w, stat: (1e22 * w, stat), "too large to square"),
    ],
)
def test_the_monitor_warns_once_of_harm_that_was_not_skipped(trainer, loss, message):
    run = trainer(loss, js.mixed_precision(optax.adam(1e-3), "mixed_bfloat16"))
    with pytest.warns(RuntimeWarning, match=f"Step 0 .*{message}") as caught:
        with js.Monitor(progress=False) as monitor:
            monitor.update(run()), monitor.update(run())
    assert len(caught) == 1


@pytest.mark.parametrize("through", [lambda f: f, jax.jit])
def test_two_integers_that_are_no_key_stay_as_they_are(trainer, through):
    first = through(lambda size: size[0].astype(float))
    run = trainer(lambda w, s, x, size: (w + first(size), s), microbatches=2, batch_argnums=0)
    assert run(jnp.ones(4), np.array([224, 224], np.uint32)).loss == 224


def test_a_raw_key_is_split_also_when_it_is_used_deep_inside(trainer):
    draw = lambda key: jax.lax.scan(lambda k, _: (k, jax.random.uniform(k)), key[::-1], length=1)[1]
    loss = lambda w, seen, x, key: (w, jnp.roll(seen, 1).at[:1].set(draw(key)))
    run = trainer(loss, stat=[0.0, 0.0], microbatches=2)
    run(jnp.ones(4), jax.random.PRNGKey(0))
    assert len(set(run.values()[1])) == 2


@pytest.mark.parametrize("reduction, expected", [("sum", 32), ("mean", 8)])
def test_a_summed_loss(trainer, reduction, expected):
    loss = lambda w, stat, x: (jnp.sum((1 - w) * x), stat)
    run = trainer(loss, microbatches=4, microbatch_reduction=reduction)
    assert run(jnp.ones(32)).loss == expected
    assert run.values()[0] == expected


@pytest.mark.parametrize("options", [{}, {"microbatch_weight": len}])
def test_bad_reductions(trainer, options):
    with pytest.raises(ValueError, match="microbatch_reduction"):
        trainer(gained, microbatch_reduction="sum" if options else "add", **options)


def test_a_learning_rate_set_as_a_python_float_is_traced():
    run = Core(lambda w, stat: (-w, stat), optax.inject_hyperparams(optax.sgd)(1.0))
    with compilations() as seen:
        for rate in range(6):
            run.change_optimizer_state(functools.partial(optax.tree.set, learning_rate=float(rate)))
            run()
    assert sum("jit(step)" in line for line in seen) == 1
    assert run.values()[0] == 15


@flax.struct.dataclass
class Record:
    weight: jax.Array
    number: float


def test_a_python_float_in_a_struct_of_parameters():
    loss, params = lambda p: (p.weight * p.number).sum(), Record(jnp.ones(2), 3.0)
    assert js.scaled_value_and_grad(loss, js.init_loss_scale())(params)[1].number == 2 * 65536
    init, step = js.make_train_step(loss, SGD, "float32")
    with pytest.raises(TypeError, match="'number' is a Python number.*array"):
        step(init(params))


def test_a_python_float_in_a_struct_of_model_state():
    loss = lambda w, record, x: (w, record.replace(number=record.number + x.sum()))
    init, step = js.make_train_step(loss, SGD, "float32", has_state=True, microbatches=2)
    assert step(init(0.0, Record(jnp.ones(2), 3.0)), jnp.ones(4))[0].model_state.number == 7


def test_without_donation_the_old_state_stays_usable():
    init, step = js.make_train_step(mlp_loss, optax.adam(1e-2), F16, donate=False)
    state = init(mlp_params())
    assert bits(step(state, mlp_batch())) == bits(step(state, mlp_batch()))


@pytest.mark.parametrize("policy", ["bfloat16", "float16", "mixed_bfloat16"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_strict_promotion(strict, policy, microbatches):
    init, step = js.make_train_step(mlp_loss, optax.adam(1e-2), policy, microbatches=microbatches)
    assert step(init(mlp_params()), mlp_batch())[1].applied


def test_a_symbolic_batch_with_microbatches():
    init, step = js.make_train_step(mlp_loss, SGD, F16, microbatches=2, donate=False)
    (rows,), state = jax.export.symbolic_shape("2 * b"), init(mlp_params())
    batch = {
        "x": jax.ShapeDtypeStruct((rows, 8), "float32"),
        "y": jax.ShapeDtypeStruct((rows, 4), "float32"),
    }
    exported = jax.export.export(step)(state, batch)
    np.testing.assert_allclose(
        exported.call(state, mlp_batch())[1].loss, step(state, mlp_batch())[1].loss, rtol=1e-5
    )


def test_one_stored_scope_can_be_entered_again_and_again():
    wide = js.precision_scope("float32")

    def fn(x):
        with wide, wide:
            x = x @ x
        x = x @ jnp.eye(2)
        with wide:
            return x @ x

    assert [row.dtype for row in js.explain(fn, F16)(jnp.eye(2)).rows] == [
        "float32",
        "float16",
        "float32",
    ]
