"""Frozen parameters, and parameters that are stored in 16 bits."""

import pickle
import re

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jmp_scaling as js
from tests.helpers import bits, compilations, equations, error, matmul_dtypes, normal

F16, BF16 = "mixed_float16", "mixed_bfloat16"
TOKENS = jnp.arange(32).reshape(8, 4) % 11


def make_params():
    base = {"embed": normal(0, 11, 24), "w": normal(1, 3, 24, 24) / 5}
    lora = {"a": normal(2, 3, 24, 2) / 5, "b": normal(3, 3, 2, 24) / 5}
    return {"base": js.cast_floating(base, jnp.bfloat16), "lora": lora}


def loss_fn(params, tokens):
    def layer(x, p):
        w, a, b = p
        return x + jnp.tanh(x @ w + x @ a @ b), None

    base, lora = params["base"], params["lora"]
    x, _ = lax.scan(layer, base["embed"][tokens], (base["w"], lora["a"], lora["b"]))
    return jax.nn.logsumexp(x @ base["embed"].T / 9, -1).mean()


def exact_gradient(params, fn=loss_fn):
    with jax.default_matmul_precision("highest"):
        return jax.grad(fn)(js.cast_floating(params, jnp.float32), TOKENS)


def one_step(params, policy=F16, fn=loss_fn, trainable="lora", **options):
    """The state, the metrics, and the gradient that was applied."""
    scale = js.LossScaleConfig(init_scale=256)
    optimizer = js.with_loss_scaling(optax.trace(0.0), scale)
    init, step = js.make_train_step(fn, optimizer, policy, trainable=trainable, **options)
    state, metrics = step(init(params), TOKENS)
    return state, metrics, js.inner_state(state.opt_state).trace


@pytest.mark.parametrize("policy", [F16, BF16, "bfloat16", "float16", "float32", "mixed_float8"])
@pytest.mark.filterwarnings("ignore:.*smaller than min_dim")
def test_a_frozen_leaf_is_the_very_array_that_was_given(policy):
    params = make_params()
    state, metrics, grads = one_step(params, policy)
    assert metrics.applied
    assert state.params["base"]["w"] is params["base"]["w"]
    assert bits(state.params["base"]) == bits(make_params()["base"])
    assert grads["base"] == {"embed": None, "w": None}


@pytest.mark.parametrize(
    "trainable",
    [
        "^lora/",
        re.compile("LORA", re.I),
        lambda path, leaf: path.startswith("lora/") and leaf.ndim == 3,
        {"base": False, "lora": True},
    ],
)
@pytest.mark.parametrize("microbatches", [1, 4])
def test_the_gradient_and_its_norm_are_those_of_the_trained_leaves(trainable, microbatches):
    _, metrics, grads = one_step(make_params(), trainable=trainable, microbatches=microbatches)
    exact = exact_gradient(make_params())["lora"]
    assert error(grads["lora"], exact) < 3e-3
    assert metrics.grad_norm == pytest.approx(float(optax.tree.norm(exact)), rel=3e-3)


def test_a_bfloat16_base_runs_in_the_policys_dtype():
    init, step = js.make_train_step(loss_fn, optax.sgd(1.0), F16, trainable="lora")
    assert matmul_dtypes(step, init(make_params()), TOKENS) == {"float16"}


def test_a_frozen_leaf_whose_gradient_would_be_nan():
    fn = lambda p, tokens: loss_fn(p, tokens) + jnp.sqrt(p["zero"])
    assert one_step(make_params() | {"zero": jnp.zeros(())}, fn=fn)[1].applied


def test_integers_and_quantized_leaves_are_frozen_whatever_the_filter_says():
    def fn(p, tokens):
        base = p["base"] | {"w": js.dequantize(p["q"])}
        return loss_fn(p | {"base": base}, p["order"][tokens])

    params = make_params()
    extra = {"q": js.quantize(params["base"]["w"], jnp.float8_e4m3fn), "order": np.arange(11)}
    with pytest.warns(UserWarning, match="such as 'q', but quantized weights are always frozen"):
        state, _, grads = one_step(params | extra, fn=fn, trainable="lora|q|order")
    assert bits(state.params["q"]) == bits(extra["q"])
    assert len(jax.tree.leaves(grads)) == 2


def float32_shapes(step, *args):
    eqns = equations(step.trace(*args).jaxpr)
    avals = (v.aval for eqn in eqns for v in eqn.outvars)
    return {aval.shape for aval in avals if getattr(aval, "dtype", None) == jnp.float32}


WRAPS = {"bare": lambda f: f, "jit": jax.jit, "checkpoint": jax.checkpoint}
WRAPS["cond"] = lambda f: lambda p, tokens: lax.cond(tokens[0, 0] < 5, f, f, p, tokens)


@pytest.mark.parametrize("name", WRAPS)
def test_no_frozen_leaf_is_widened_as_a_whole(name):
    init, step = js.make_train_step(WRAPS[name](loss_fn), optax.adam(1.0), BF16, trainable="lora")
    assert not float32_shapes(step, init(make_params()), TOKENS) & {(3, 24, 24), (11, 24), (24, 24)}


@pytest.mark.parametrize("name", WRAPS)
def test_stacked_bfloat16_weights_get_bfloat16_gradients(name):
    fn = js.autocast(WRAPS[name](loss_fn), BF16, widen_params=True)
    grad = jax.jit(jax.grad(fn))
    assert not float32_shapes(grad, make_params(), TOKENS) & {(3, 24, 24), (24, 24)}
    assert error(grad(make_params(), TOKENS), exact_gradient(make_params())) < 1e-2


ROWS = 1024
SUMS = {
    "embedding": lambda w: w[jnp.zeros(ROWS, int)].sum(),
    "bias": lambda w: (jnp.zeros((ROWS, 2, 2)) + w)[:, 0].sum(),
    "tied": lambda w: (jnp.eye(2) @ w)[0].sum() * 1020 + sum(w.T[:, 0].sum() for _ in range(4)),
    "scan constant": lambda w: lax.scan(
        lambda total, x: (total + (x @ w).sum(), None), 0.0, jnp.eye(2)[jnp.zeros(ROWS, int)]
    )[0],
}


@pytest.mark.parametrize("name", SUMS)
def test_what_must_be_summed_in_float32_is(name):
    init, step = js.make_train_step(SUMS[name], optax.trace(0.0), "bfloat16")
    state, _ = step(init(jnp.ones((2, 2))))
    assert js.inner_state(state.opt_state).trace[0].tolist() == [ROWS, ROWS]


def test_microbatches_of_bfloat16_gradients_are_summed_in_float32():
    options = {"microbatches": 512, "microbatch_reduction": "sum"}
    fn = lambda w, x: (x @ w).sum()
    init, step = js.make_train_step(fn, optax.trace(0.0), "bfloat16", **options)
    state, _ = step(init(jnp.ones((2, 2))), jnp.ones((512, 2)))
    assert js.inner_state(state.opt_state).trace[0, 0] == 512


def test_blocks_of_logits_sum_a_bfloat16_weights_gradient_in_float32():
    loss = js.autocast(
        lambda w, x: jax.nn.logsumexp(x @ w, -1).sum(), BF16, widen_params=True, logits="blockwise"
    )
    grad = jax.jit(jax.grad(loss))(jnp.zeros((2, 16), jnp.bfloat16), jnp.ones((1024 * 512, 2)))
    assert grad[0, 0] == 1024 * 512 / 16


@pytest.mark.parametrize("policy", [F16, BF16, "float32"])
@pytest.mark.parametrize("kind", ["ragged", "convolution", "both stored", "highest", "returned"])
@pytest.mark.filterwarnings("ignore:autocast could downcast none")
def test_other_uses_of_a_stored_weight(policy, kind):
    x, w = normal(0, 8, 4), normal(1, 2, 4, 4).astype(jnp.bfloat16)
    fn = {
        "ragged": lambda w: lax.ragged_dot(x, w, jnp.array([3, 5])),
        "convolution": lambda w: lax.conv(x.T[None], w, (1,), "SAME"),
        "both stored": lambda w: jnp.matmul(*jnp.unstack(w)),
        "highest": lambda w: jnp.matmul(x, w, precision="highest"),
        "returned": lambda w: w,
    }[kind]
    ours = js.autocast(fn, policy, widen_params=True)
    assert ours(w).dtype == jnp.float32
    results = lambda f, w: jax.jit(jax.value_and_grad(lambda w: jnp.square(f(w)).sum()))(w)
    assert error(results(ours, w)[1], results(fn, w.astype(jnp.float32))[1]) < 1e-2


def test_widening_also_holds_when_autocast_is_disabled():
    fn = js.autocast(lambda w: w, BF16, widen_params=True, enabled=False)
    assert fn(jnp.ones(1, jnp.bfloat16)).dtype == jnp.float32


def test_it_compiles_once_and_resumes_exactly():
    init, step = js.make_train_step(loss_fn, optax.adam(0.1), F16, trainable="lora")
    state, _ = step(init(make_params()), TOKENS)
    stored = flax.serialization.to_bytes(state), pickle.dumps(state)
    with compilations() as seen:
        after = step(state, TOKENS)[0]
    assert not seen
    restored = flax.serialization.from_bytes(init(make_params()), stored[0])
    assert bits(step(restored, TOKENS)[0]) == bits(after)
    assert bits(step(pickle.loads(stored[1]), TOKENS)[0]) == bits(after)


def test_compiled_ahead_of_time_and_under_scan():
    init, step = js.make_train_step(loss_fn, optax.sgd(0.1), BF16, trainable="lora")
    expected = step(init(make_params()), TOKENS)[0].params
    compiled = step.lower(jax.eval_shape(init, make_params()), TOKENS).compile()
    assert error(compiled(init(make_params()), TOKENS)[0].params, expected) < 1e-6
    assert error(lax.scan(step, init(make_params()), TOKENS[None])[0].params, expected) < 1e-6


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "step in shard_map", "loss in shard_map"])
def test_a_sharded_base(mode):
    kind = jax.sharding.AxisType["Explicit" if mode == "Explicit" else "Auto"]
    mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
    params = {"w": normal(0, 8, 8).astype(jnp.bfloat16), "lora": normal(1, 8, 8)}
    x, specs = normal(2, 8, 8), {"w": jax.P("d"), "lora": jax.P()}

    def fn(p, x):
        w = lax.all_gather(p["w"], "d", tiled=True) if "shard_map" in mode else p["w"]
        w = jax.reshard(w, jax.P()) if mode == "Explicit" else w
        loss = jnp.square(x @ w @ p["lora"]).mean()
        return lax.pmean(loss, "d") if mode == "loss in shard_map" else loss

    exact = jax.grad(lambda a: jnp.square(x @ params["w"] @ a).mean())(params["lora"])
    with jax.set_mesh(mesh):
        options = {"axis_name": "d", "param_specs": specs} if mode == "step in shard_map" else {}
        if mode == "loss in shard_map":
            fn = jax.shard_map(fn, in_specs=(specs, jax.P("d")), out_specs=jax.P())
        init, step = js.make_train_step(fn, optax.trace(0.0), BF16, trainable="lora", **options)
        state = init(jax.device_put(params, specs))
        if options:
            own = js.TrainState(jax.P(), specs, jax.P(), None)
            step = jax.jit(
                jax.shard_map(step, in_specs=(own, jax.P("d")), out_specs=(own, jax.P()))
            )
        state, _ = step(state, jax.device_put(x, jax.P("d")))
    assert error(js.inner_state(state.opt_state).trace, exact) < 1e-2
    assert state.params["w"].sharding.spec[0] == "d"


def test_an_equinox_filter():
    model = js.cast_floating(eqx.nn.MLP(4, 1, 8, 1, key=jax.random.key(0)), jnp.bfloat16)
    spec = eqx.tree_at(lambda m: m.layers[1].weight, jax.tree.map(lambda _: False, model), True)
    fn = lambda model, tokens: jax.vmap(model)(tokens / 9).sum()
    state, _, grads = one_step(model, fn=fn, trainable=spec)
    assert [x.shape for x in jax.tree.leaves(grads)] == [(1, 8)]
    assert state.params.layers[0].weight is model.layers[0].weight


def test_diagnose():
    report = js.diagnose(loss_fn, F16, trainable="lora", loss_scale=256)(make_params(), TOKENS)
    assert list(report.gradient_errors) == ["lora/a", "lora/b"]
    assert 0 < report.gradient_error < 3e-3


@pytest.mark.parametrize(
    "trainable, message",
    [
        ("adapter", "(?s)selects nothing.*base/embed.*lora/b"),
        (False, "selects nothing"),
        ("(", "not a regular expression"),
        (["lora"], "must be a regular expression"),
        ({"lora": True}, "not a prefix"),
        (
            lambda path, leaf: leaf.dtype == jnp.float32 or "w" in path,
            "other leaves once they are cast",
        ),
    ],
)
def test_bad_filters(trainable, message):
    with pytest.raises((TypeError, ValueError), match=message):
        one_step(make_params(), "bfloat16", trainable=trainable)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: js.mixed_precision(tx, BF16)])
def test_freezing_through_optax_gets_a_pointer(wrap):
    optimizer = optax.selective_transform(
        optax.adam(0.1), freeze_mask={"base": True, "lora": False}
    )
    with pytest.warns(UserWarning, match="freezes 2 of 4 parameters.*trainable="):
        js.make_train_step(loss_fn, wrap(optimizer), BF16)[0](make_params())


def test_a_mask_for_weight_decay_gets_none(recwarn):
    optimizer = optax.adamw(0.1, mask={"base": True, "lora": False})
    js.make_train_step(loss_fn, optimizer, BF16)[0](make_params())
    assert not recwarn


def test_rules_on_a_part_of_the_model():
    part = lambda w, x: x @ w
    fn = js.autocast(part, F16, rules={"head": "float32"}, strict_rules=False)
    assert matmul_dtypes(fn, jnp.eye(2), jnp.eye(2)) == {"float16"}


def test_labels_are_not_booleans():
    init, _ = js.make_train_step(jnp.sum, optax.sgd(1.0), BF16, trainable=lambda *_: "freeze")
    with pytest.raises(TypeError, match="not the label 'freeze'"):
        init(jnp.ones(2))


def adapted(params, x):
    return jnp.mean((x @ js.dequantize(params["base"]) + x @ params["adapter"]) ** 2)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "int8"])
def test_a_quantized_leaf_is_frozen_and_never_cast_without_a_filter(format):
    params = {"base": js.quantize(normal(0, 64, 64), format, 0), "adapter": jnp.zeros((64, 64))}
    assert bits(js.cast_floating(params, jnp.bfloat16)["base"]) == bits(params["base"])
    x, before = normal(1, 8, 64), bits(params["base"])
    init, step = js.make_train_step(adapted, optax.sgd(1.0), BF16)
    state, _ = step(init(params), x)
    assert bits(state.params["base"]) == before
    exact = jax.grad(lambda a: adapted(params | {"adapter": a}, x))(params["adapter"])
    assert error(-state.params["adapter"], exact) < 0.01
    assert js.diagnose(adapted, BF16)(params, x).cause is None


def test_an_fp8_leaf_is_frozen():
    base = js.quantize(normal(0, 8, 8), jnp.float8_e4m3fn)
    init = lambda **kw: js.make_train_step(adapted, optax.adam(1.0), BF16, **kw)[0](
        {"base": base, "adapter": jnp.zeros((8, 8))}
    )
    assert bits(init().params["base"]) == bits(base)
    assert bits(init(trainable=True).params["base"]) == bits(base)
