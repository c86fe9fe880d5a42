"""Recognising attention, and running it in a kernel or in blocks."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

import jmp_scaling as js
from tests import spellings
from tests.attention_cases import MASKS
from tests.attention_checks import BF16, F16, check, largest_array, results, spelt, with_extras
from tests.helpers import NOISE, equations, error, in_turn, normal
from tests.spellings import PRODUCTS, SOFTMAXES, TREATMENTS, by_einsum, qkv

IDLE = "found no attention that it could take"
LONG = 300  # Two blocks and a rest.


CAUSAL = spelt(by_einsum, TREATMENTS["causal"])


@pytest.mark.parametrize("name", TREATMENTS)
def test_each_treatment_in_a_kernel(twin, name):
    info = check(spelt(by_einsum, TREATMENTS[name]), *with_extras(*qkv()), way="twin")
    assert twin
    is_causal = name.startswith("causal") or name in (
        "documents",
        "left padding",
        "bias, then causal",
    )
    assert ("causal" in info.form) == is_causal
    assert ("window of 8 back" in info.form) == name.endswith("window")


@pytest.mark.kernel_trial
@pytest.mark.parametrize(
    "name, sizes, policy",
    [
        ("none", {"rows": 17, "keys": 40, "features": 20}, F16),
        ("causal", {"heads": 6, "kv_heads": 2}, BF16),
        ("window", {"rows": LONG}, F16),
        ("documents", {}, BF16),
        ("bias, then causal", {}, F16),
        ("holes", {"rows": 131}, BF16),
        ("causal holes", {"rows": 131}, F16),
        ("causal alibi", {}, BF16),
    ],
)
def test_a_sound_kernel_passes_its_trial(twin, name, sizes, policy):
    report = js.explain(spelt(by_einsum, MASKS[name]), policy)(*with_extras(*qkv(**sizes)))
    assert report.attentions[0].way == "twin" and twin


@pytest.mark.parametrize("name", TREATMENTS)
def test_each_treatment_in_blocks(name):
    check(
        spelt(by_einsum, TREATMENTS[name]),
        *with_extras(*qkv(LONG)),
        way="blockwise",
        attention="blockwise",
    )


@pytest.mark.parametrize("name", PRODUCTS)
def test_scale_and_grouping_are_read_from_the_graph(twin, name):
    args = with_extras(*qkv(heads=6, kv_heads=2))
    info = check(spelt(PRODUCTS[name], TREATMENTS["causal"]), *args, way="twin", policy=BF16)
    scale = {"by_einsum": 0.3536, "by_matmul": 0.25, "keys_first": 1, "grouped": 0.3, "folded": 0.2}
    assert info.form == f"scale {scale[name]}, causal, 6 heads on 2"


@given(
    st.sampled_from(list(PRODUCTS)),
    st.sampled_from(list(TREATMENTS)),
    st.sampled_from(list(SOFTMAXES)),
    st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
    st.sampled_from([(32, 32), (16, 40), (140, 140), (131, 131), (130, 150)]),
    st.sampled_from(["auto", "blockwise"]),
)
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_random_spellings(twin, product, treatment, softmax, heads, lengths, attention):
    fn = spelt(PRODUCTS[product], TREATMENTS[treatment], SOFTMAXES[softmax])
    args = with_extras(*qkv(*lengths, *heads))
    (info,) = js.explain(fn, F16, attention=attention)(*args).attentions
    assert info.way != "plain" or "one block" in info.reason
    check(fn, *args, way=info.way, attention=attention)


@pytest.mark.parametrize(
    "lengths, features, value_features", [((33, 33), 24, 16), ((17, 40), 8, 24), ((32, 19), 20, 20)]
)
def test_any_length_and_any_width_of_a_head(twin, features, value_features, lengths):
    q, k, _ = qkv(*lengths, features=features)
    v = normal(2, *k.shape[:3], value_features)
    check(functools.partial(by_einsum, treat=lambda s: s), q, k, v, way="twin")


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_jaxs_own_attention_with_no_mask(twin, kv_heads):
    fn = lambda *xs: jax.nn.dot_product_attention(*xs)
    info = check(fn, *qkv(heads=4, kv_heads=kv_heads), way="twin")
    assert info.form == f"scale 0.3536, no mask, 4 heads on {kv_heads}"


def test_a_softmax_whose_sums_are_transposed_is_no_softmax(twin):
    def misaligned(s):
        exp = jnp.exp(s)
        return exp / exp.sum(-1, keepdims=True).swapaxes(0, 1)

    check(functools.partial(by_einsum, treat=lambda s: s, softmax=misaligned), *qkv(), way="plain")


def test_a_group_of_heads_that_is_folded_into_the_queries(twin):
    def fn(q, k, v):
        scores = q.reshape(2, 2, -1, 8) @ k.mT
        weights = jax.nn.softmax(spellings.causal(scores.reshape(2, 2, 3, 32, 32)))
        return weights.reshape(scores.shape) @ v

    args = normal(0, 2, 6, 32, 8) / 3, normal(1, 2, 2, 32, 8), normal(2, 2, 2, 32, 8)
    assert check(fn, *args, way="twin").form == "scale 1, causal, 6 heads on 2"


@pytest.mark.parametrize("shape", [(65536, 16, 2, 8), (2, 16, 65536, 8)])
def test_a_batch_or_a_head_count_beyond_cudas_grid_is_plain(twin, shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    (info,) = js.explain(lambda *xs: CAUSAL(*xs, None), BF16)(x, x, x).attentions
    assert (info.way, "above 65535" in info.reason) == ("plain", True)


def test_sinks_run_in_blocks():
    def fn(q, k, v, sinks):
        def softmax(s):
            column = jnp.broadcast_to(sinks[None, :, None, None], (*s.shape[:3], 1))
            return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]

        return by_einsum(q, k, v, spellings.causal, softmax)

    info = check(fn, *qkv(LONG), normal(3, 2), way="blockwise", attention="blockwise")
    assert "sinks" in info.reason


@pytest.mark.parametrize("attention", ["blockwise", "fused"])
def test_an_option_that_reaches_nothing_warns(attention):
    with pytest.warns(match=f"attention='{attention}' {IDLE}"):
        js.autocast(jnp.matmul, BF16, attention=attention)(normal(0, 4, 4), normal(1, 4, 4))


def in_shard_map(f):
    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:2], "d"), jax.P("d")
    return jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)


WRAPS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda q, k, v: lax.scan(lambda q, _: (f(q, k, v), None), q, length=2)[0],
    "vmap": lambda f: lambda *xs: jax.vmap(f, 1, 1)(*(jnp.stack([x, -x], 1) for x in xs)),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", WRAPS)
@pytest.mark.parametrize("way", ["twin", "blockwise"])
def test_inside_transformations_with_a_mask_made_outside(twin, name, way):
    def fn(q, k, v):
        mask = jnp.tri(q.shape[1], dtype=bool)
        soften = jnp.tanh if way == "blockwise" else lambda s: s
        treat = lambda s: jnp.where(mask, soften(s), -1e9)
        return WRAPS[name](functools.partial(by_einsum, treat=treat))(q, k, v)

    info = check(fn, *qkv(LONG), way=way, attention="blockwise")
    assert way == "blockwise" or "causal" in info.form


DERIVATIVES = {
    "jvp": lambda f: lambda q: jax.jvp(f, (q,), (jnp.cos(q),)),
    "second order": lambda f: jax.grad(lambda q: jnp.sum(jax.grad(f)(q) ** 2)),
    "forward over reverse": lambda f: lambda q: jax.jvp(jax.grad(f), (q,), (q,)),
    "reverse over forward": lambda f: jax.grad(lambda q: jax.jvp(f, (q,), (q,))[1]),
    "vmap of grad": lambda f: lambda q: jax.vmap(jax.grad(f))(jnp.stack([q, -q])),
    "grad of vmap": lambda f: jax.grad(lambda q: jax.vmap(f)(jnp.stack([q, q / 2])).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize(
    "name, treatment, attention",
    [(*case, "auto") for case in in_turn(DERIVATIVES, ["causal, then holes in floats", "causal"])]
    + [(*case, "blockwise") for case in in_turn(DERIVATIVES, ["causal", "left padding"])],
)
def test_derivatives_that_a_kernel_lacks(twin, name, treatment, attention):
    q, _, v, e = with_extras(*qkv(130))
    loss = lambda q: jnp.sin(spelt(by_einsum, MASKS[treatment])(q, q[::-1], v * q, e)).sum()
    ours, exact = (
        jax.jit(DERIVATIVES[name](f))(q)
        for f in (js.autocast(loss, F16, attention=attention), loss)
    )
    assert NOISE < error(ours, exact) < 5e-3


@pytest.mark.parametrize("name", ["left padding", "bias"])
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_a_vmap_around_autocast_joins_the_kernels_batch(twin, name, order):
    q, k, v, e = with_extras(*qkv())
    attend = spelt(by_einsum, TREATMENTS[name])
    loss = lambda q, bias: jnp.sin(attend(q, k, v, e | {"bias": bias})).sum()

    def grads(f):
        if order == "vmap of grad":
            return jax.vmap(jax.grad(f, (0, 1)), (0, None))
        return jax.grad(lambda *xs: jax.vmap(f, (0, None))(*xs).sum(), (0, 1))

    args = jnp.stack([q, -q, q / 2]), e["bias"]
    ours = jax.jit(grads(js.autocast(loss, F16, attention="fused")))(*args)
    assert NOISE < error(ours, jax.jit(grads(loss))(*args)) < 3e-3
    assert (6, 32, 2, 8) in [form.queries for form in twin]


def test_eagerly(twin):
    args = with_extras(*qkv())
    assert error(js.autocast(CAUSAL, F16)(*args), CAUSAL(*args)) < 2e-3
    assert twin


@pytest.mark.parametrize("attention", ["auto", "blockwise"])
@pytest.mark.parametrize("added", [False, True])
def test_a_row_with_every_position_masked(twin, attention, added):
    def fn(q, k, v, mask):
        return by_einsum(q, k, v, lambda s: s + ~mask * -1e9 if added else jnp.where(mask, s, -1e9))

    args = *qkv(130), jnp.tri(130, k=-2, dtype=bool)
    ours = results(js.autocast(fn, F16, attention=attention), *args)
    assert js.all_finite(ours)
    assert NOISE < error(ours[0][:, :2], jnp.stack([args[2].mean(1)] * 2, 1)) < 3e-3


def with_dropout(x):
    keep = jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
    return jnp.where(keep, 2 * jax.nn.softmax(x), 0)


def softmax_over(axis):
    return functools.partial(jax.nn.softmax, axis=axis)


@pytest.mark.parametrize(
    "treat, softmax, reason, in_blocks",
    [
        (lambda s: 5 * jnp.tanh(s / 5), jax.nn.softmax, "a soft cap", True),
        (lambda s: jnp.where(spellings.distance(s) < 0, -1e9, s), with_dropout, "dropout", True),
        (lambda s: jnp.where(spellings.distance(s) < 0, -3.0, s), jax.nn.softmax, "select_n", True),
        (
            lambda s: jnp.tanh(jnp.where(spellings.distance(s) < 0, -1e9, s)),
            jax.nn.softmax,
            "tanh",
            True,
        ),
        (lambda s: s, jax.nn.sigmoid, "no plain softmax", True),
        (lambda s: s, lambda s: jax.nn.relu(s) / 9, "no plain softmax", True),
        (lambda s: s, softmax_over(1), "not over the keys", True),
        (lambda s: s, softmax_over(-2), "not over the keys", False),
    ],
)
def test_what_no_kernel_can_express(twin, treat, softmax, reason, in_blocks):
    fn = functools.partial(by_einsum, treat=treat, softmax=softmax)
    args = [x.astype(jnp.float16).astype(jnp.float32) for x in qkv(LONG)]
    assert reason in js.explain(fn, F16)(*args).attentions[0].reason
    with contextlib.nullcontext() if in_blocks else pytest.warns(match=IDLE):
        check(fn, *args, way="blockwise" if in_blocks else "plain", attention="blockwise")
    assert not twin


@pytest.mark.parametrize("attention", ["auto", "blockwise"])
@pytest.mark.usefixtures("on_cpu")
def test_probabilities_that_are_also_returned(twin, attention):
    def fn(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights

    args = qkv(LONG)
    report = js.explain(fn, F16, attention=attention)(*args)
    assert report.attentions[0].way == "plain"
    assert "also returned" in str(report)
    with contextlib.nullcontext() if attention == "auto" else pytest.warns(match=IDLE):
        assert NOISE < error(js.autocast(fn, F16, attention=attention)(*args), fn(*args)) < 3e-3


@pytest.mark.parametrize(
    "name", ["none", "causal", "window", "documents", "padding, added", "alibi"]
)
def test_blocks_hold_nothing_that_grows_with_the_square_of_the_length(name):
    def loss(q, k, v, lengths):
        return by_einsum(
            q, k, v, lambda s: TREATMENTS[name](jnp.tanh(s), {"lengths": lengths})
        ).sum()

    grad = jax.grad(js.autocast(loss, BF16, attention="blockwise"), (0, 1, 2))
    short, long = (largest_array(grad, *qkv(n), jnp.ones(2, int)) for n in (1024, 4096))
    assert long <= 4 * short


@pytest.mark.parametrize("name, share", [("none", 1), ("causal", 0.625), ("window", 136 / 1024)])
def test_blocks_that_a_fixed_mask_rules_out_are_skipped(name, share):
    fn = lambda *xs: by_einsum(*xs, lambda s: TREATMENTS[name](jnp.tanh(s), None))
    jaxpr = jax.make_jaxpr(js.autocast(fn, BF16, attention="blockwise"))(*qkv(1024))
    scans = [e for e in equations(jaxpr) if e.primitive.name == "scan"]
    tanhs = [
        (e, next(x for x in equations(e.params["jaxpr"]) if x.primitive.name == "tanh"))
        for e in scans
    ]
    assert sum(e.params["length"] * x.outvars[0].aval.size for e, x in tanhs) == share * 4 * 1024**2


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(
    "way, name",
    [("twin", "causal"), ("twin", "bias"), ("twin", "left padding"), ("blockwise", "documents")],
)
def test_a_sharded_batch_and_heads_are_not_gathered(twin, mode, way, name):
    loss = lambda q, k, v, e: jnp.sin(
        spellings.grouped(q, k, v, lambda s: TREATMENTS[name](s, e))
    ).sum()
    args = with_extras(*qkv(130, heads=4, kv_heads=2))
    cast = js.autocast(loss, F16, attention="auto" if way == "twin" else way)
    grad = lambda f: jax.jit(
        lambda *xs: jax.grad(lambda q, k, b: f(q, k, xs[2], xs[3] | {"bias": b}), (0, 1, 2))(
            *xs[:2], xs[3]["bias"]
        )
    )
    expected, spec = grad(loss)(*args), jax.P("b", None, "h")
    with jax.set_mesh(jax.make_mesh((2, 2), ("b", "h"), (mode,) * 2, devices=jax.devices("cpu"))):
        args = jax.device_put(
            args,
            (spec, spec, spec, dict.fromkeys(args[3], jax.P("b")) | {"bias": jax.P(None, "h")}),
        )
        compiled = grad(cast).lower(*args).compile()
        assert NOISE < error(compiled(*args), expected) < 3e-3
    assert "all-gather" not in compiled.as_text()
    assert way == "blockwise" or (1, 130, 1, 8) in [form.keys for form in twin]


def test_a_sharded_sequence_is_right(twin):
    args = qkv()
    fn = lambda *xs: CAUSAL(*xs, None)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), "s")):
        ours = results(js.autocast(fn, F16), *jax.device_put(args, jax.P(None, "s")))
    assert NOISE < error(ours, results(fn, *args)) < 3e-3


def test_an_export_holds_no_kernel(twin):
    args = with_extras(*qkv())
    exported = jax.export.export(
        jax.jit(js.autocast(CAUSAL, F16)), platforms=["cpu", "cuda", "tpu"]
    )(*args)
    assert not twin
    assert NOISE < error(exported.call(*args), CAUSAL(*args)) < 2e-3


def test_a_symbolic_batch_is_left_as_written(twin):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32, 2, 8"), jnp.float32)
    fn = lambda *xs: CAUSAL(*xs, None)
    with pytest.warns(match=IDLE):
        cast = jax.jit(js.autocast(fn, F16, attention="blockwise"))
        exported = jax.export.export(cast)(*[shape] * 3)
    assert NOISE < error(exported.call(*qkv()), fn(*qkv())) < 2e-3


def test_plain_is_as_written(twin):
    check(CAUSAL, *with_extras(*qkv()), way="plain", attention="plain")
    assert not twin


def test_diagnose_finds_a_fault_inside(twin):
    loss = lambda p: CAUSAL(p["q"], p["k"], p["v"] * 1e5, None).sum()
    report = js.diagnose(loss, F16, attention="blockwise")(dict(zip("qkv", qkv(130), strict=True)))
    assert (report.cause, report.fault.matmul) == ("forward_overflow", 1)


@pytest.mark.parametrize(
    "option, choices",
    [
        ("attention", "'auto', 'fused', 'blockwise' or 'plain'"),
        ("logits", "'auto', 'whole' or 'blockwise'"),
    ],
)
def test_an_unknown_way_lists_the_choices(option, choices):
    with pytest.raises(ValueError, match=f"{option} must be {choices}, not 'flash'"):
        js.autocast(jnp.sum, F16, **{option: "flash"})
