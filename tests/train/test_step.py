import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests.helpers import (
    bits,
    compilations,
    equations,
    error,
    mlp_batch,
    mlp_loss,
    mlp_params,
    poisoned,
    types,
)

CLIPPED = optax.chain(js.clip_by_global_norm(1.0), optax.adamw(1e-2))
OPTIMIZERS = {
    "plain": CLIPPED,
    "own scaler": js.with_loss_scaling(CLIPPED, js.LossScaleConfig(init_scale=256)),
    "scaler in a chain": optax.chain(
        js.with_loss_scaling(CLIPPED, js.LossScaleConfig(256)), optax.ema(0.5)
    ),
}


def stateful_loss(params, state, batch):
    new = {
        "mean": batch["x"].mean(0),
        "calls": state["calls"] + 1,
        "key": jax.random.split(state["key"])[0],
    }
    return mlp_loss(params, batch), (new, {"rows": len(batch["x"]), "top": batch["y"].max()})


def model_state():
    return {"mean": jnp.zeros(8), "calls": 0, "key": jax.random.key(0)}


@pytest.mark.parametrize(
    "policy, tolerance",
    [
        ("float32", 1e-6),
        ("mixed_float16", 2e-3),
        ("mixed_bfloat16", 2e-2),
        ("f16", 2e-3),
        ("bf16", 2e-2),
    ],
)
def test_training_follows_plain_optax(policy, tolerance):
    tx, params, batch = optax.sgd(0.1, momentum=0.9), mlp_params(), mlp_batch()
    init, step = js.make_train_step(mlp_loss, tx, policy)
    state, opt_state = init(params), tx.init(params)
    for _ in range(10):
        state, metrics = step(state, batch)
        loss, grads = jax.value_and_grad(mlp_loss)(params, batch)
        updates, opt_state = tx.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
    assert state.step == 10 and metrics.applied and metrics.aux is None
    assert state.params["w1"].dtype == js.get_policy(policy).param_dtype
    assert error(state.params, params) < tolerance
    np.testing.assert_allclose(
        [metrics.loss, metrics.grad_norm], [loss, optax.tree.norm(grads)], rtol=tolerance
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("policy", ["mixed_float16", "bf16"])
def test_a_skip_changes_only_the_scale_and_the_keys(optimizer, policy):
    init, step = js.make_train_step(stateful_loss, optimizer, policy, has_aux=True, has_state=True)
    state, _ = step(init(mlp_params(), model_state()), mlp_batch())

    def rest(s):
        is_scale = lambda x: isinstance(x, js.LossScaleState)
        opt_state = jax.tree.map(
            lambda x: None if is_scale(x) else x, s.opt_state, is_leaf=is_scale
        )
        return bits((s.params, opt_state, s.model_state | {"key": None}))

    before, key, scale = rest(state), bits(state.model_state["key"]), js.state_dict(state)["scale"]
    state, metrics = step(state, poisoned(mlp_batch()))
    assert rest(state) == before and bits(state.model_state["key"]) != key
    assert (state.step, metrics.consecutive_skips, metrics.loss_scale) == (2, 1, scale)
    assert not metrics.applied and metrics.aux["rows"] == 16
    state, metrics = step(state, mlp_batch())
    assert metrics.applied and state.model_state["calls"] == 2


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_compiled_once_donated_and_free_of_transfers(optimizer):
    init, step = js.make_train_step(lambda p, b: mlp_loss(p, b) * p["weak"], optimizer, "f16")
    params, batch = mlp_params() | {"weak": 1.0}, mlp_batch()
    first = init(params)
    expected = types(first)
    state, _ = step(first, batch)
    state = js.set_loss_scale(state, scale=4)
    with compilations() as seen, jax.transfer_guard("disallow"):
        for _ in range(3):
            state, _ = step(state, batch)
    assert not seen and types(state) == expected and state.params["weak"] != 1
    assert all(x.is_deleted() for x in jax.tree.leaves(first.params))
    assert not params["w1"].is_deleted()


def test_the_optimizers_own_scaler_is_used():
    init, _ = js.make_train_step(mlp_loss, OPTIMIZERS["own scaler"], "mixed_bfloat16")
    assert js.get_loss_scale(init(mlp_params())).scale == 256


def test_a_float16_rule_brings_loss_scaling():
    init, _ = js.make_train_step(mlp_loss, CLIPPED, "float32", rules={"w1": "f16"})
    assert js.get_loss_scale(init(mlp_params())).scale == 65536


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_16_bit_parameters_are_as_safe(optimizer):
    init, step = js.make_train_step(lambda w: jnp.mean(w * w), optimizer, "f16")
    state, metrics = step(
        init(jnp.full(2, 300.0)),
    )
    assert metrics.applied and metrics.loss == 90000
    assert state.params[0] == 300 and optax.tree.get(state.opt_state, "master_params")[0] < 300


def test_tied_integer_and_static_leaves():
    def loss(params, x, mode, *, train):
        assert mode == "text" and train is True
        return params["act"](params["a"] * params["b"] * x)[params["index"]]

    w = jnp.ones(2)
    init, step = js.make_train_step(loss, optax.sgd(1.0), "mixed_bfloat16")
    state, _ = step(
        init({"a": w, "b": w, "index": jnp.array(1), "act": jax.nn.relu}), 0.5, "text", train=True
    )
    assert state.params["a"].tolist() == [1, 0.5]
    assert state.params["index"] == 1 and state.params["act"] is jax.nn.relu


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("policy, dtype", [("mixed_float16", "f16"), ("mixed_bfloat16", "bf16")])
def test_accelerator_programs_have_16_bit_matmuls_and_no_conditional(
    platform, policy, dtype, pytestconfig
):
    init, step = js.make_train_step(mlp_loss, CLIPPED, policy)

    def program(platform):
        return jax.export.export(step, platforms=[platform])(
            init(mlp_params()), mlp_batch()
        ).mlir_module()

    def conditionals(text):
        # jax 0.10 writes the choice of platform as `case`s on constants, which XLA folds. A real
        # one has an index that is converted from a boolean.
        from_flags = set(re.findall(r"(%\w+) = stablehlo.convert .*<i1>\) -> tensor<i32>", text))
        functions = text.split("func.func")
        return [
            index
            for body in functions
            for index in re.findall(r'"stablehlo\.(?:case|if)"\((%\w+)\)', body)
            if index in from_flags and re.search(rf"{index} = stablehlo.convert .*<i1>\)", body)
        ]

    text = program(platform)
    dots = re.findall(r"stablehlo.dot_general.* : \((.*)\) ->", text)
    assert len(dots) == 5
    assert {t for dot in dots for t in re.findall(r"x([a-z]+\d+)>", dot)} == {dtype}
    assert not conditionals(text)
    assert bool(conditionals(program("cpu"))) != pytestconfig.getoption("--rehearse-gpu")
    assert "stablehlo.while" not in text and "callback" not in text


@pytest.mark.parametrize(
    "loss, options, state, message",
    [
        (lambda p: p, {}, (), "shape"),
        (lambda p: (p.sum(), 1), {}, (), "has_aux=True"),
        (lambda p: p.sum(), {}, ({},), "Pass has_state=True"),
        (lambda p, s: p.sum(), {"has_state": True}, (), r"init\(params, model_state\)"),
        (lambda p, s: p.sum(), {"has_state": True}, ({},), r"\(loss, model_state\)"),
        (lambda p, s: (p.sum(), {"new": p}), {"has_state": True}, ({},), "structure"),
        (
            lambda p, s: (p.sum(), {"m": p[0]}),
            {"has_state": True},
            ({"m": 0},),
            "'m' went in as int32",
        ),
    ],
)
def test_bad_loss_functions(loss, options, state, message):
    init, step = js.make_train_step(loss, optax.sgd(1.0), "mixed_float16", **options)
    with pytest.raises(TypeError, match=message):
        step(init(jnp.ones(2), *state))


def test_bad_arguments():
    with pytest.raises(ValueError, match="mixed_float8"):
        js.make_train_step(mlp_loss, CLIPPED, jnp.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"init\(params\)"):
        js.make_train_step(mlp_loss, CLIPPED, "f16")[1](mlp_params(), mlp_batch())


def test_an_optimizer_takes_the_same_path_alone_and_in_a_chain():
    def operations(optimizer):
        init, step = js.make_train_step(mlp_loss, optimizer, "mixed_float16")
        return [
            e.primitive.name for e in equations(step.trace(init(mlp_params()), mlp_batch()).jaxpr)
        ]

    assert operations(OPTIMIZERS["own scaler"]) == operations(optax.chain(OPTIMIZERS["own scaler"]))


def test_the_check_and_the_clip_share_one_norm():
    def norms(optimizer):
        init, step = js.make_train_step(mlp_loss, optimizer, "mixed_float16")
        eqns = equations(step.trace(init(mlp_params()), mlp_batch()).jaxpr)
        return sum(e.params.get("name") == "norm_of_parts" for e in eqns)

    assert norms(CLIPPED) == 1
    assert norms(optax.chain(optax.scale(2.0), CLIPPED)) > 1


def test_a_link_that_takes_no_extra_arguments_gets_none():
    strict = optax.GradientTransformationExtraArgs(optax.identity().init, lambda g, s, p: (g, s))
    init, step = js.make_train_step(
        jnp.sum, optax.chain(js.with_loss_scaling(optax.sgd(1.0)), strict), "f32"
    )
    assert step(init(jnp.ones(1)))[0].params == 0


def test_a_link_outside_the_scaler_runs_once_a_step():
    seen = []
    logging = optax.stateless(
        lambda updates, _: (jax.debug.callback(seen.append, updates), updates)[1]
    )
    tx = optax.chain(js.with_loss_scaling(optax.sgd(0.5)), logging)
    init, step = js.make_train_step(jnp.sum, tx, "mixed_float16")
    step(init(jnp.ones(())))
    jax.effects_barrier()
    assert seen == [-0.5]
