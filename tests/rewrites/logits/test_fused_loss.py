"""A large output layer and its loss run in one pass by default: three matmuls, no whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jmp_scaling as js
from jmp_scaling._rewrites.logits import online_softmax
from jmp_scaling._rewrites.logits import search as pattern
from tests.helpers import NOISE, equations, error, normal

F16, BF16 = "mixed_float16", "mixed_bfloat16"
VOCABULARY, WIDTH = 203, 8
PARAMS = {
    "table": normal(0, VOCABULARY, WIDTH),
    "bias": normal(1, VOCABULARY),
    "heat": jnp.ones(()),
}
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (4, 24))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True, scope="module")
def small_logits_count_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pattern, "LEAST_LOGITS", 0)
        yield


def indexed(z, y):
    flat = jax.nn.log_softmax(z).reshape(-1, VOCABULARY)
    return -flat[jnp.arange(y.size), y.ravel()].reshape(y.shape)


LOGITS = {
    "plain": lambda p, z: z,
    "bias": lambda p, z: z + p["bias"],
    "soft cap": lambda p, z: 9 * jnp.tanh(z / 9),
    "learned temperature": lambda p, z: z / p["heat"],
    "masked vocabulary": lambda p, z: jnp.where(jnp.arange(VOCABULARY) == 0, -1e9, z),
}
ROWS = {
    "optax": cross_entropy,
    "by hand": lambda z, y: (
        jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, y[..., None], -1)[..., 0]
    ),
    "one-hot": lambda z, y: -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, VOCABULARY)).sum(-1),
    "z-loss": lambda z, y: cross_entropy(z, y) + 0.1 * jax.nn.logsumexp(z, -1) ** 2,
    "focal": lambda z, y: (1 - jnp.exp(-cross_entropy(z, y))) ** 2 * cross_entropy(z, y),
}
TOTALS = {
    "mean": lambda e, y: e.mean(),
    "sum": lambda e, y: e.sum(),
    "tiny weights": lambda e, y: jnp.sum(e * (1e-9 * y)),
    "ignored labels": lambda e, y: jnp.where(y > 50, e, 0).sum() / jnp.maximum((y > 50).sum(), 1),
    "for each example": lambda e, y: jnp.mean((e * (y > 50)).sum(1) / (y > 50).sum(1)),
    "two terms": lambda e, y: e.mean() - 0.3 * jnp.mean(e**2 / 9),
    "then a root": lambda e, y: jnp.sqrt(e.mean()),
}


def model(rows=cross_entropy, total=TOTALS["mean"], treat=LOGITS["plain"], shift=False):
    def loss(p, tokens):
        z = treat(p, jnp.tanh(p["table"][tokens[:, ::-1]]) @ p["table"].T)
        z, y = (z[:, :-1], tokens[:, 1:]) if shift else (z, tokens)
        return total(rows(z, jnp.maximum(y, 1)), y)

    return loss


def is_fused(fn, *args, policy=BF16, **options):
    return "fused_loss" in js.explain(fn, policy, **options)(*args).fired


def work_and_memory(fn, *args):
    """The FLOPs of the dots over those of the whole logits, and the largest array likewise."""

    def flops(jaxpr):
        def of(eqn):
            if eqn.primitive.name == "dot_general":
                (axes, _), _ = eqn.params["dimension_numbers"]
                return eqn.outvars[0].aval.size * np.prod(
                    [eqn.invars[0].aval.shape[a] for a in axes]
                )
            inner = jax.extend.core.jaxprs_in_params(eqn.params)
            return eqn.params.get("length", 1) * sum(map(flops, inner))

        return sum(map(of, getattr(jaxpr, "jaxpr", jaxpr).eqns))

    jaxpr, whole = jax.make_jaxpr(fn)(*args), TOKENS.size * VOCABULARY
    largest = max(v.aval.size for eqn in equations(jaxpr) for v in eqn.outvars)
    return round(flops(jaxpr) / whole / WIDTH), largest / whole


def one_of(options):
    return st.sampled_from(sorted(options)).map(options.get)


@settings(max_examples=12, phases=[Phase.generate])
@given(one_of(ROWS), one_of(TOTALS), one_of(LOGITS), st.booleans())
def test_random_losses_match_float32(rows, total, treat, shift):
    loss = model(rows, total, treat, shift)
    ours = jax.value_and_grad(js.autocast(loss, F16))
    work, memory = work_and_memory(ours, PARAMS, TOKENS)
    assert work == 3 and memory < 0.3
    found, exact = jax.jit(
        lambda: (ours(PARAMS, TOKENS), jax.value_and_grad(loss)(PARAMS, TOKENS))
    )()
    assert error(found[0], exact[0]) < 1e-3 and 1e-5 < error(found[1], exact[1]) < 2e-3


def flattened(p, tokens):
    z = jnp.tanh(p["table"][tokens.ravel()]) @ p["table"].T
    return -jax.nn.log_softmax(z)[jnp.arange(tokens.size), tokens[::-1].ravel()].mean()


OTHERS = {
    "indexed": model(indexed),
    "flattened and indexed": flattened,
    "smoothed": model(
        lambda z, y: optax.softmax_cross_entropy(
            z, optax.smooth_labels(jax.nn.one_hot(y, VOCABULARY), 0.1)
        )
    ),
    "optax's one-hot": model(
        lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, VOCABULARY))
    ),
    "labels of -100": model(
        lambda z, y: jnp.where(y > 50, cross_entropy(z, jnp.where(y > 50, y, -100)), 0)
    ),
    "weight on the left": lambda p, tokens: cross_entropy(
        (p["table"] @ jnp.tanh(p["table"][tokens.ravel()]).T).T, tokens[::-1].ravel()
    ).mean(),
    "learned weights of the terms": lambda p, tokens: model(
        total=lambda e, y: (e.sum(1) * p["bias"][:4]).sum()
    )(p, tokens),
}


@pytest.mark.parametrize("loss", OTHERS.values(), ids=OTHERS)
def test_other_spellings(loss):
    ours = jax.value_and_grad(js.autocast(loss, F16))
    work, memory = work_and_memory(ours, PARAMS, TOKENS)
    assert work == 3 and memory < 0.3
    found, exact = jax.jit(
        lambda: (ours(PARAMS, TOKENS), jax.value_and_grad(loss)(PARAMS, TOKENS))
    )()
    assert max(map(error, found, exact)) < 2e-3


def test_a_label_out_of_range_gives_nan_as_written():
    loss = model(lambda z, y: cross_entropy(z, y + VOCABULARY))
    assert jnp.isnan(jax.jit(js.autocast(loss, BF16))(PARAMS, TOKENS))


def with_metrics(p, tokens):
    z = jnp.tanh(p["table"][tokens[:, ::-1]]) @ p["table"].T
    rows = cross_entropy(z, tokens)
    accuracy = jnp.mean(z.argmax(-1) == tokens)
    return rows.mean(), {"accuracy": accuracy, "rows": rows, "perplexity": jnp.exp(rows.mean())}


def test_metrics_in_aux_cost_nothing_and_can_still_be_differentiated():
    cast = js.autocast(with_metrics, F16)
    assert work_and_memory(jax.grad(cast, has_aux=True), PARAMS, TOKENS)[0] == 3

    def everything(fn):
        of_aux = lambda p: jnp.sum(fn(p, TOKENS)[1]["rows"] ** 2) + fn(p, TOKENS)[0]
        return jax.jit(lambda p: [*jax.grad(fn, has_aux=True)(p, TOKENS), jax.grad(of_aux)(p)])(
            PARAMS
        )

    assert max(map(error, everything(cast), everything(with_metrics))) < 2e-3


def test_a_frozen_table_takes_two_matmuls():
    loss = lambda x: cross_entropy(jnp.tanh(x[TOKENS]) @ PARAMS["table"].T, TOKENS).mean()
    assert work_and_memory(jax.grad(js.autocast(loss, BF16)), PARAMS["table"])[0] == 2


@pytest.mark.parametrize("total", [TOTALS["mean"], lambda e, y: jnp.sqrt(e.mean(1)).mean()])
@pytest.mark.parametrize("policy, tolerance", [(F16, 3e-3), (BF16, 2e-2)])
def test_forward_mode_second_derivatives_and_vmap(policy, tolerance, total):
    loss = model(total=total, treat=LOGITS["bias"])

    def derivatives(fn):
        of_params, direction = lambda p: fn(p, TOKENS), jax.tree.map(jnp.cos, PARAMS)
        hessian = jax.jvp(jax.grad(of_params), [PARAMS], [direction])[1]
        penalty = jax.grad(lambda p: optax.tree.norm(jax.grad(of_params)(p)))(PARAMS)
        each = jax.vmap(jax.grad(fn), (None, 0))(PARAMS, TOKENS.reshape(2, 2, -1))
        return jax.jvp(of_params, [PARAMS], [PARAMS])[1], hessian, penalty, each

    assert is_fused(loss, PARAMS, TOKENS, policy=policy)
    found, exact = jax.jit(lambda: [derivatives(f) for f in (js.autocast(loss, policy), loss)])()
    assert max(map(error, found, exact)) < tolerance


def test_both_train_steps_with_micro_batches_and_a_loss_scale():
    loss = model(total=TOTALS["ignored labels"])
    expected = optax.tree.norm(jax.jit(jax.grad(loss))(PARAMS, TOKENS))
    init, step = js.make_train_step(loss, optax.sgd(1.0), F16, microbatches=2)
    assert work_and_memory(step, init(PARAMS), TOKENS)[1] < 0.2
    assert error(step(init(PARAMS), TOKENS)[1].grad_norm, expected) < 2e-3
    module = nnx.Dict({name: nnx.Param(x) for name, x in PARAMS.items()})
    optimizer = nnx.Optimizer(module, js.mixed_precision(optax.sgd(1.0), F16), wrt=nnx.Param)
    step = js.nnx.make_train_step(lambda m, x: loss({k: m[k][...] for k in PARAMS}, x), F16)
    assert error(step(module, optimizer, TOKENS).grad_norm, expected) < 2e-3
    module["table"][...] = PARAMS["table"].at[0, 0].set(jnp.inf)
    assert not step(module, optimizer, TOKENS).applied


def dpo(e, y):
    return -jax.nn.log_sigmoid(e[: len(e) // 2].sum(1) / 9 - e[len(e) // 2 :].sum(1) / 9).mean()


def grpo(e, y):
    ratio, advantage = jnp.exp(5 - e / 2), jnp.cos(y[:, :1])
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean(1).prod()


def flat_dpo(p, tokens):
    z = jnp.tanh(p["table"][tokens[:, ::-1].ravel()]) @ p["table"].T
    return dpo(cross_entropy(z.reshape(*tokens.shape, -1), tokens), tokens)


def dpo_with_a_reference(p, tokens):
    losses = model(total=lambda e, y: e)
    frozen = jax.lax.stop_gradient(jax.tree.map(jnp.sin, p))
    return dpo(losses(p, tokens) - losses(frozen, tokens), tokens)


def in_bfloat16(loss):
    return lambda p, tokens: loss(js.cast_floating(p, jnp.bfloat16), tokens)


PER_TOKEN = {  # Each with the number of matmuls in its trace.
    "DPO": (model(total=dpo), 3),
    "GRPO, shifted": (model(total=grpo, shift=True), 3),
    "a soft cap and a z-loss": (model(ROWS["z-loss"], dpo, LOGITS["soft cap"]), 3),
    "flattened": (flat_dpo, 3),
    "a reference model": (dpo_with_a_reference, 4),
    "a bias": (model(total=dpo, treat=LOGITS["bias"]), 3),
    "a temperature": (model(total=dpo, treat=LOGITS["learned temperature"]), 6),
}


def large_arrays(fn, *args):
    """The dtypes of the arrays that are about as large as the logits."""
    avals = (v.aval for eqn in equations(jax.make_jaxpr(fn)(*args)) for v in eqn.outvars)
    return {x.dtype.name for x in avals if x.size > 0.8 * TOKENS.size * VOCABULARY}


@pytest.mark.parametrize("name", PER_TOKEN)
def test_any_function_of_the_tokens_losses_keeps_only_16_bit_gradients(name):
    loss, matmuls = PER_TOKEN[name]
    ours = jax.value_and_grad(js.autocast(loss, F16))
    assert work_and_memory(ours, PARAMS, TOKENS)[0] == matmuls
    kept = jax.eval_shape(lambda p: jax.vjp(js.autocast(loss, F16), p, TOKENS)[1], PARAMS)
    large = [x.dtype for x in jax.tree.leaves(kept) if x.size > 0.8 * TOKENS.size * VOCABULARY]
    assert large == [jnp.float16]
    exact = jax.jit(jax.value_and_grad(loss))(PARAMS, TOKENS)
    assert NOISE < error(jax.jit(ours)(PARAMS, TOKENS), exact) < 1e-2


def test_dpo_with_a_frozen_table_or_in_blocks_keeps_nothing_large():
    frozen = lambda x: dpo(cross_entropy(jnp.tanh(x[TOKENS]) @ PARAMS["table"].T, TOKENS), TOKENS)
    for loss, args, options, matmuls in [
        (frozen, [PARAMS["table"]], {}, 2),
        (model(total=dpo), [PARAMS, TOKENS], {"logits": "blockwise"}, 4),
    ]:
        ours = jax.grad(js.autocast(loss, F16, **options))
        assert work_and_memory(ours, *args)[0] == matmuls and not large_arrays(ours, *args)
        assert error(jax.jit(ours)(*args), jax.jit(jax.grad(loss))(*args)) < 5e-3


def test_returned_logits_cost_nothing_unless_they_are_read():
    def loss(p, tokens):
        z = jnp.tanh(p["table"][tokens[:, ::-1]]) @ p["table"].T
        return cross_entropy(z[:, :-1], tokens[:, 1:]).mean(), z

    ours, whole = jax.grad(js.autocast(loss, F16), has_aux=True), f"f32[4,24,{VOCABULARY}]"
    unread = jax.jit(lambda *args: ours(*args)[0]).lower(PARAMS, TOKENS).compile()
    assert whole not in unread.as_text()
    # One for the whole logits. Two for the gradients, in the loop and in its shorter last block.
    assert jax.jit(ours).lower(PARAMS, TOKENS).as_text().count("dot_general") == 5
    exact = jax.jit(jax.grad(loss, has_aux=True))(PARAMS, TOKENS)
    assert error(jax.jit(ours)(PARAMS, TOKENS), exact) < 2e-3
    assert error(unread(PARAMS, TOKENS), exact[0]) < 2e-3


@pytest.mark.parametrize("total", [TOTALS["mean"], dpo])
def test_a_model_that_casts_itself_is_fused_and_no_less_accurate(total):
    loss = model(lambda z, y: cross_entropy(z.astype(jnp.float32), y), total)
    ours = jax.grad(js.autocast(in_bfloat16(loss), BF16))
    assert "float32" not in large_arrays(ours, PARAMS, TOKENS)
    found, own, exact = (
        jax.jit(f)(PARAMS, TOKENS)["table"]
        for f in (ours, jax.grad(in_bfloat16(loss)), jax.grad(loss))
    )
    assert error(found, exact) < 1.1 * error(own, exact)


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("table", [jax.P(), jax.P("model"), jax.P(None, "data")], ids=str)
@pytest.mark.parametrize("total", [TOTALS["mean"], lambda e, y: jnp.sqrt(e.mean(1)).mean()])
def test_on_a_mesh(mode, table, total):
    w, labels = normal(0, 200, WIDTH), TOKENS % 200

    def loss(w, labels):
        by_row = jax.P("data") if jax.typeof(w).sharding.mesh.explicit_axes else None
        x = jnp.tanh(w.at[labels[:, ::-1]].get(out_sharding=by_row))
        z = jnp.einsum("bld,vd->blv", x, w, out_sharding=by_row and jax.P("data", None, "model"))
        return total(-(jax.nn.log_softmax(z) * jax.nn.one_hot(labels, 200)).sum(-1), labels)

    expected = jax.jit(jax.grad(loss))(w, labels)
    with jax.set_mesh(
        jax.make_mesh((2, 2), ("data", "model"), (mode,) * 2, devices=jax.devices("cpu"))
    ):
        args = jax.device_put((w, labels), (table, jax.P("data")))
        assert {"fused_loss", "bfloat16_exchange"} <= set(js.explain(loss, BF16)(*args).fired)
        assert error(jax.jit(jax.grad(js.autocast(loss, BF16)))(*args), expected) < 2e-2


@pytest.mark.parametrize("policy, options", [("float32", {}), (BF16, {"logits": "whole"})])
def test_logits_stay_whole_if_asked(policy, options):
    assert is_fused(model(), PARAMS, TOKENS)
    assert not is_fused(model(), PARAMS, TOKENS, policy=policy, **options)


def test_the_default_takes_only_large_layers(monkeypatch):
    monkeypatch.setattr(pattern, "LEAST_LOGITS", 2**22)
    assert "small" in js.explain(model(), BF16)(PARAMS, TOKENS).whole_logits[0]
    assert is_fused(model(), PARAMS, np.zeros((64, 512), int))


def test_in_shard_map_and_with_shardings_that_only_jit_knows():
    loss, mesh = model(), jax.sharding.Mesh(jax.devices("cpu"), "d")
    expected, split = jax.jit(jax.grad(loss))(PARAMS, TOKENS), jax.NamedSharding(mesh, jax.P("d"))

    def per_device(p, tokens):
        assert is_fused(loss, p, tokens)
        return jax.grad(lambda p: jax.lax.pmean(js.autocast(loss, F16)(p, tokens), "d"))(p)

    mapped = jax.shard_map(per_device, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    assert error(jax.jit(mapped)(PARAMS, TOKENS), expected) < 2e-3
    jitted = jax.jit(jax.grad(js.autocast(loss, F16)), in_shardings=(None, split))
    compiled = jitted.lower(PARAMS, TOKENS).compile()
    assert error(compiled(PARAMS, TOKENS), expected) < 2e-3
    # A loop over blocks would sum over devices in each. XLA may run a scatter as a loop too.
    assert all("scatter" in line for line in compiled.as_text().splitlines() if " while(" in line)


def test_a_gpus_running_maximum_and_sum_match_float64():
    z = np.array(normal(0, 5, 300, scale=30))
    z[1, :200], z[2], z[3, 7] = -np.inf, -np.inf, np.nan
    largest, total = jax.jit(online_softmax._in_one_pass, static_argnums=0)((1,), z)
    with np.errstate(divide="ignore"):
        expected = np.log(np.exp(np.float64(z)).sum(1))
    np.testing.assert_allclose(largest + jnp.log(total), expected, rtol=1e-6)
