import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jmp_scaling as js
import jmp_scaling.nnx
from tests.helpers import bits, compilations, error, mlp_batch, poisoned, whole_error

BATCH, F16 = mlp_batch(), "mixed_float16"


class Model(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.Linear(16, 4, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))


def loss_fn(model, batch):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def optimizer_for(model, tx=None, wrt=nnx.Param):
    return nnx.Optimizer(
        model, js.mixed_precision(tx or optax.sgd(0.1, momentum=0.9), F16), wrt=wrt
    )


def draws(model):
    return model.dropout.rngs.count[...]


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
@pytest.mark.parametrize(
    "call",
    [
        lambda cast, m: cast(loss_fn)(m, BATCH),
        lambda cast, m: cast(loss_fn)(batch=BATCH, model=m),
        lambda cast, m: cast(m)(BATCH["x"]),
        lambda cast, m: cast(m.__call__)(BATCH["x"]),
        lambda cast, m: nnx.grad(cast(loss_fn))(m, BATCH),
    ],
)
def test_autocast_updates_the_module(transform, call):
    ours, exact = Model(), Model()
    result = transform(lambda m: call(lambda f: js.nnx.autocast(f, F16), m))(ours)
    with jax.default_matmul_precision("highest"):  # TF32 rounds as float16 does.
        assert 0 < error(result, call(lambda f: f, exact)) < 3e-3
    assert draws(ours) == draws(exact) == 1
    statistics = nnx.state(ours, nnx.BatchStat), nnx.state(exact, nnx.BatchStat)
    assert whole_error(*statistics) < 1e-4 and error(*statistics) < 3e-3


def test_rules_new_variables_and_lost_attributes():
    def sowing(model):
        model.seen = nnx.Intermediate(out := model.first(BATCH["x"]))
        return out

    model = Model()
    out = js.nnx.autocast(sowing, F16, rules={"^first/kernel$": "float32"})(model)
    assert bits(out) == bits(model.first(BATCH["x"])) == bits(model.seen[...])
    with pytest.raises(ValueError, match="would be lost"):
        js.nnx.autocast(lambda model: model.eval(), F16)(model)


def test_the_core_autocast_never_loses_a_mutation():
    model = Model()
    for call in (
        lambda: js.autocast(loss_fn, F16)(model, BATCH),
        lambda: js.autocast(model, F16)(BATCH["x"]),
    ):
        with pytest.raises(Exception, match="jmp_scaling.nnx.autocast"):
            call()
    model.eval()
    assert 0 < error(js.autocast(loss_fn, F16)(model, BATCH), loss_fn(model, BATCH)) < 1e-3


@pytest.mark.parametrize("donate", [False, True])
def test_the_step_follows_plain_nnx(donate):
    ours, exact = Model(), Model()
    optimizer, plain = (
        optimizer_for(ours),
        nnx.Optimizer(exact, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param),
    )
    step = js.nnx.make_train_step(loss_fn, F16, rules={"^last/kernel$": "f32"}, donate=donate)
    step(ours, optimizer, BATCH)
    with compilations() as seen:
        step(ours, optimizer, BATCH)
    for _ in range(2):
        plain.update(exact, nnx.grad(loss_fn)(exact, BATCH))
    kinds = nnx.Any(nnx.Param, nnx.BatchStat)
    assert 0 < error(nnx.state(ours, kinds), nnx.state(exact, kinds)) < 1e-3
    assert not seen and optimizer.step[...] == draws(ours) == 2


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_skip_restores_the_statistics_only(microbatches, dtype):
    model, rngs = Model(dtype), nnx.Rngs(1)
    optimizer = optimizer_for(model)
    noisy = lambda model, batch, rngs: (loss_fn(model, batch), jax.random.uniform(rngs()))
    step = js.nnx.make_train_step(noisy, F16, has_aux=True, microbatches=microbatches)
    first = step(model, optimizer, BATCH, rngs)
    kept = lambda: bits((nnx.state(model, nnx.Not(nnx.RngState)), optimizer.opt_state.inner_state))
    before = kept()
    second = step(model, optimizer, poisoned(BATCH), rngs)
    assert first.applied and not second.applied and kept() == before
    assert draws(model) == 2 * microbatches and (first.aux != second.aux).all()
    assert js.get_loss_scale(optimizer).scale == 32768


def test_only_the_optimizers_parameters_train():
    model = Model()
    optimizer = optimizer_for(model, wrt=nnx.All(nnx.Param, lambda path, _: path[0] == "last"))
    js.nnx.make_train_step(loss_fn, F16)(model, optimizer, BATCH)
    assert bits(model.first) == bits(Model().first) and bits(model.last) != bits(Model().last)


def test_own_step_with_the_optimizers_update_and_a_set_scale():
    model = Model()
    optimizer = optimizer_for(model, optax.sgd(1.0))
    optimizer.opt_state = js.set_loss_scale(optimizer.opt_state, scale=8)
    scaled = lambda m: js.scale_loss(
        js.nnx.autocast(loss_fn, F16)(m, BATCH), js.get_loss_scale(optimizer)
    )
    updates = optimizer.update(model, nnx.grad(scaled)(model))
    assert error(updates, optax.tree.scale(-1, nnx.grad(loss_fn)(Model(), BATCH))) < 3e-3
    assert js.state_dict(optimizer)["scale"] == 8


def test_the_optimizer_needs_a_scaler():
    model = Model()
    with pytest.raises(ValueError, match="mixed_precision"):
        js.nnx.make_train_step(loss_fn, F16)(
            model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), BATCH
        )


def test_diagnose_leaves_the_model_as_it_was():
    model = Model()
    report = js.diagnose(loss_fn, F16)(model, BATCH | {"x": BATCH["x"] * 1e6})
    assert report.rules == {"^first/kernel$": "float32"} and draws(model) == 0


class Doubled(nnx.Param):
    def get_value(self, **kwargs):
        return 2 * super().get_value(**kwargs)


class Unusual(nnx.Module):
    """Attention, tied weights, a parameter with a hook, and a frozen matrix."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.a, self.b = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.b.kernel = self.a.kernel
        self.gain, self.frozen = Doubled(jnp.ones(8)), nnx.Variable(jnp.eye(8))

    def __call__(self, x, mode="mean", squared=True):
        out = self.b(self.a(self.attention(x[None]))) * self.gain.get_value() @ self.frozen[...]
        return getattr(jnp, mode)(out**2 if squared else out)


def test_an_unusual_model_with_static_arguments_follows_plain_nnx():
    ours, exact = Unusual(), Unusual()
    metrics = js.nnx.make_train_step(Unusual.__call__, F16)(
        ours, optimizer_for(ours), BATCH["x"], "mean", squared=True
    )
    loss, grads = nnx.value_and_grad(Unusual.__call__)(exact, BATCH["x"])
    nnx.Optimizer(exact, optax.sgd(0.1), wrt=nnx.Param).update(exact, grads)
    assert metrics.applied and error(metrics.loss, loss) < 3e-3
    assert error(nnx.state(ours), nnx.state(exact)) < 1e-3 and ours.a.kernel is ours.b.kernel


def test_its_diagnosis_fits_the_step():
    model, loss = Unusual(), lambda model, x: jnp.tanh(model.b(model.a(x) * 1e6) / 1e6).mean()
    report = js.nnx.diagnose(loss, F16)(model, BATCH["x"])
    assert not {"frozen", "b/kernel"} & set(report.gradient_errors) and report.rules == {
        "#1": "float32"
    }
    optimizer = optimizer_for(model)
    assert js.nnx.make_train_step(loss, F16, rules=report.rules)(
        model, optimizer, BATCH["x"]
    ).applied


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.eval(),
        lambda m: m.first.bias.set_value(m.first.bias[...] + 1),
        lambda m: setattr(m, "seen", nnx.Intermediate(1.0)),
    ],
)
def test_the_step_never_loses_a_change(change):
    model = Model()
    with pytest.raises(ValueError, match="would be lost"):
        js.nnx.make_train_step(lambda m: (change(m), loss_fn(m, BATCH))[1], F16)(
            model, optimizer_for(model)
        )


def test_a_new_variable_does_not_excuse_a_lost_attribute():
    model = Model()
    with pytest.raises(ValueError, match="would be lost"):
        js.nnx.autocast(lambda m: (m.eval(), setattr(m, "seen", nnx.Intermediate(1.0))), F16)(model)
    assert not hasattr(model, "seen")


def test_the_step_can_be_lowered():
    model = Model()
    step = js.nnx.make_train_step(loss_fn, "c=bf16,fp8=tensor:1")
    optimizer = optimizer_for(model)
    compiled = step.lower(model, optimizer, BATCH).compile()
    assert compiled(model, optimizer, BATCH).loss > 0
    kernels = js.fp8_kernels(compiled)
    assert kernels.cublaslt + kernels.triton + len(kernels.fell_back) == 5


def test_the_step_in_shard_map_matches_one_device():
    ours, alone = (nnx.Linear(8, 4, rngs=nnx.Rngs(0)) for _ in range(2))
    js.nnx.make_train_step(loss_fn, F16)(alone, optimizer_for(alone), BATCH)
    mapped = nnx.shard_map(
        js.nnx.make_train_step(loss_fn, F16, axis_name="d"),
        mesh=jax.sharding.Mesh(jax.devices("cpu"), "d"),
        in_specs=(jax.P(), jax.P(), jax.P("d")),
        out_specs=jax.P(),
    )
    nnx.jit(mapped)(ours, optimizer_for(ours), BATCH)
    assert error(nnx.state(ours), nnx.state(alone)) < 1e-4


def lora_model():
    rngs, half = nnx.Rngs(0), {"param_dtype": jnp.bfloat16}
    return nnx.LoRA(8, 2, 4, base_module=nnx.Linear(8, 4, **half, rngs=rngs), rngs=rngs)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_parameters_outside_wrt_are_frozen_and_seen_as_float32(microbatches):
    model, seen = lora_model(), []
    kernel = model.base_module.kernel[...]

    def loss(model, x):
        seen.append(model.base_module.kernel.dtype)
        return jnp.square(model(x)).mean()

    tx = js.mixed_precision(optax.sgd(0.1), "mixed_bfloat16")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
    step = js.nnx.make_train_step(loss, "mixed_bfloat16", microbatches=microbatches)
    first, second = (step(model, optimizer, jnp.ones((4, 8))) for _ in range(2))
    assert second.loss < first.loss
    assert set(seen) == {jnp.dtype("float32")}
    assert model.base_module.kernel[...].unsafe_buffer_pointer() == kernel.unsafe_buffer_pointer()
    report = js.nnx.diagnose(loss, "mixed_bfloat16", wrt=nnx.LoRAParam)(model, jnp.ones((4, 8)))
    assert list(report.gradient_errors) == ["lora_a", "lora_b"]


def test_an_untrained_parameter_that_the_loss_assigns_to_is_state():
    def loss(model, x):
        model.base_module.bias[...] = 1
        return model(x).mean()

    model = lora_model()
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(0.1), "f32"), wrt=nnx.LoRAParam)
    js.nnx.make_train_step(loss, "f32")(model, optimizer, jnp.ones((4, 8)))
    assert model.base_module.bias[...].tolist() == [1] * 4


@pytest.mark.parametrize("make", [optax.lbfgs, optax.contrib.prodigy])
def test_donating_a_state_that_shares_arrays(make):
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, js.mixed_precision(make(), "mixed_bfloat16"), wrt=nnx.Param)
    step = js.nnx.make_train_step(lambda m, x: jnp.mean(m(x) ** 2), "mixed_bfloat16", donate=True)
    assert all(step(model, optimizer, BATCH["x"]).applied for _ in range(2))


def test_a_quantized_weight_is_frozen_outside_wrt_and_refused_inside():
    model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
    model.base = nnx.Param(base := js.quantize(jnp.eye(32), "mxfp8"))
    loss = lambda m, x: jnp.mean(m(x @ js.dequantize(m.base.get_value())) ** 2)
    step = js.nnx.make_train_step(loss, "mixed_bfloat16")
    tx, x = js.mixed_precision(optax.sgd(0.1), "mixed_bfloat16"), jnp.ones((4, 32))
    with pytest.raises(TypeError, match="outside the optimizer's wrt"):
        step(model, nnx.Optimizer(model, tx, wrt=nnx.Param), x)
    assert step(model, nnx.Optimizer(model, tx, wrt=nnx.PathContains("kernel")), x).applied
    assert (js.dequantize(model.base.get_value()) == js.dequantize(base)).all()
