"""NVFP4 leaves the matmuls on either side of an attention in bfloat16."""

import re

import jax
import jax.numpy as jnp
import pytest
import transformer
from jax import lax
from jax.experimental import pallas

import jmp_scaling as js
from tests.constructs import CONSTRUCTS
from tests.helpers import bits, normal
from tests.spellings import PRODUCTS, by_einsum

PROJECTIONS = {"query", "key", "value", "out"}
PARAMS = {
    name: normal(i, 64, 64, scale=0.1)
    for i, name in enumerate(["query", "key", "value", "out", "up", "down"])
}
X = normal(9, 2, 64, 64)


def plain(q, k, v):
    return by_einsum(q, k, v, lambda s: s)


def block(attend=plain, dense=jnp.matmul):
    def layer(p, x):
        heads = (dense(x, p[n]).reshape(*x.shape[:2], 2, 32) for n in ("query", "key", "value"))
        x += dense(attend(*heads).reshape(x.shape), p["out"])
        return x + dense(jnp.tanh(dense(x, p["up"])), p["down"])

    return lambda p, x: layer(p, layer(p, x))


def spared(fn, policy="mixed_nvfp4", args=(PARAMS, X), **options):
    rows = js.explain(fn, policy, **options)(*args).rows
    names = {row.name for row in rows if row.reason.endswith("an attention's projection")}
    assert {row.dtype for row in rows if row.name in names} <= {"bfloat16"}
    return names


def by_blocks_of_keys(q, k, v):
    def add(sums, keys_and_values):
        weights = jnp.exp(jnp.einsum("bqhd,bkhd->bqhk", q, keys_and_values[0]))
        more = jnp.einsum("bqhk,bkhd->bqhd", weights, keys_and_values[1])
        return (sums[0] + more, sums[1] + weights.sum(-1, keepdims=True)), None

    blocks = [jnp.stack(jnp.split(x, 2, 1)) for x in (k, v)]
    return jnp.divide(*lax.scan(add, (jnp.zeros_like(q), jnp.zeros((*q.shape[:3], 1))), blocks)[0])


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def add(*refs):
    refs[-1][...] = sum(ref[...] for ref in refs[:-1])


def mha_forward(*refs):
    add(*refs)


def kernel(body, name=None):
    return lambda *xs: pallas.pallas_call(body, like(xs[0]), name=name, interpret=True)(*xs)


ATTENTIONS = {
    **{name: lambda *xs, f=f: f(*xs, lambda s: s) for name, f in PRODUCTS.items()},
    "jax's": jax.nn.dot_product_attention,
    "normalised queries": lambda q, k, v: plain(jax.nn.standardize(q), k, v),
    "checkpoint": jax.checkpoint(plain),
    "while": lambda q, k, v: lax.while_loop(lambda y: y.sum() < 0, lambda y: plain(q, k, v), q * 0),
    "by blocks of keys": by_blocks_of_keys,
    "a named kernel": kernel(add, "FlashAttention"),
    "a kernel's function": kernel(mha_forward),
    "an FFI call": lambda *xs: jax.ffi.ffi_call("flash_mha_fwd", like(xs[0]))(*xs),
    "after another kernel": lambda q, k, v: plain(kernel(add)(q), kernel(add)(k), v),
}


@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_however_attention_is_written(attend):
    assert spared(block(attend)) == PROJECTIONS


@pytest.mark.parametrize("construct", ["jit", "fori_loop", "checkpoint", "custom_vjp"])
def test_inside_a_call(construct):
    assert spared(CONSTRUCTS[construct](block())) == PROJECTIONS


def test_each_layer_in_a_call_of_its_own():
    assert spared(block(dense=jax.jit(jnp.matmul))) == PROJECTIONS


def test_one_head_and_no_batch():
    def model(p, x):
        weights = jax.nn.softmax((x @ p["query"]) @ (x @ p["key"]).T)
        return jnp.tanh(weights @ (x @ p["value"]) @ p["out"] @ p["up"]) @ p["down"]

    assert spared(model, args=(PARAMS, X[0])) == PROJECTIONS


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, new: lax.dynamic_update_slice(cache, new, (0, 0)),
        lambda cache, new: cache.at[jnp.arange(len(new))].set(new),
    ],
    ids=["slice", "scatter"],
)
def test_the_cache_of_one_head_is_no_weight(write):
    def model(p, x, cache):
        keys, values = (write(cache, x @ p[name]) for name in ("key", "value"))
        return jax.nn.softmax(x @ p["query"] @ keys.T) @ values @ p["out"]

    args = PARAMS, X[0], jnp.zeros((128, 64))
    assert spared(model, args=args) == PROJECTIONS
    *_, scores, average, _ = js.explain(model, "mixed_float8")(*args).rows
    assert scores.dtype == average.dtype == "bfloat16"


def test_flax_attention():
    tokens = jnp.zeros((4, 33), int)
    params = jax.eval_shape(transformer.init_params, tokens)
    names = spared(transformer.loss_fn, args=(params, tokens))
    assert sorted(name.split("/")[-2] for name in names) == sorted([*PROJECTIONS] * 2)


def test_a_soft_mixture_of_experts_is_no_attention():
    def model(p, x):
        experts = jnp.stack([x @ p["up"], x @ p["down"]], -2)
        return jnp.einsum("bte,bted->btd", jax.nn.softmax(x @ p["key"][:, :2]), experts) @ p["out"]

    assert spared(model) == set()


def test_nor_is_another_kernel():
    assert spared(block(kernel(add))) == set()


@pytest.mark.parametrize("name", ["float8", "mxfp8", "int8"])
def test_eight_bits_take_them(name):
    assert spared(block(), f"mixed_{name}") == set()


def test_a_rule_lowers_them():
    assert spared(block(), rules={"query|key": "mixed_nvfp4"}) == {"value", "out"}


def test_the_gradient_is_that_of_the_same_rules():
    loss = lambda p, x: jnp.sin(block()(p, x)).mean()
    rules = {"up|down": "mixed_nvfp4"}
    ours, ruled = js.autocast(loss, "mixed_nvfp4"), js.autocast(loss, "mixed_bfloat16", rules=rules)
    assert bits(jax.jit(jax.grad(ours))(PARAMS, X)) == bits(jax.jit(jax.grad(ruled))(PARAMS, X))


def with_own_rule(fn):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda *xs: jax.vjp(fn, *xs), lambda pullback, cotangent: pullback(cotangent))
    return ruled


def test_a_forward_rule_runs_as_its_function_does():
    ours = js.autocast(with_own_rule(block()), "mixed_nvfp4")
    assert bits(jax.jit(lambda p: jax.vjp(ours, p, X)[0])(PARAMS)) == bits(jax.jit(ours)(PARAMS, X))


def test_a_backward_rule_tells_them_from_the_mlp_by_their_sizes():
    def narrow_products(fn):
        grad = jax.grad(js.autocast(lambda p: fn(p, X).sum(), "mixed_nvfp4"))
        text = jax.jit(grad).lower(params).as_text()
        return len(re.findall(r"stablehlo.convert .* -> tensor<\S*f4E2M1FN>", text))

    params = PARAMS | {"up": normal(0, 64, 192), "down": normal(1, 192, 64)}
    assert narrow_products(with_own_rule(block())) == narrow_products(block()) > 0


def in_bfloat16(x, w):
    return x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)


def test_a_model_that_casts_to_bfloat16_is_told_the_same_reason():
    assert spared(block(dense=in_bfloat16)) == PROJECTIONS


@pytest.mark.parametrize("dense", [jnp.matmul, in_bfloat16])
def test_tune_may_lower_them(dense, monkeypatch):
    monkeypatch.setattr("jmp_scaling._tuning.costs.H100_FLOPS_PER_BYTE", 1e-12)  # Any size gains.
    tune = js.tune(block(dense=dense), ["mixed_nvfp4"], max_error=10, by="outputs", progress=False)
    assert {row.dtype for row in tune(PARAMS, X).matmuls if row.paths} == {"nvfp4"}


def test_one_head_over_keys_and_values_that_are_inputs():
    def model(p, x, memory):
        weights = jax.nn.softmax(jnp.tanh(x @ p["up"]) @ p["query"] @ memory.T)
        return weights @ memory @ p["out"]

    rows = js.explain(model, "mixed_nvfp4")(PARAMS, X[0], X[1]).rows
    assert [row.dtype for row in rows] == ["nvfp4", *["bfloat16"] * 4]


def test_keys_and_values_from_an_earlier_iteration():
    def model(p, x):
        def attend_to_the_last_chunk(memory, x):
            y = jax.nn.softmax(x @ p["query"] @ memory[0].T) @ memory[1] @ p["out"]
            return (x @ p["key"], x @ p["value"]), jnp.tanh(y @ p["up"])

        return lax.scan(attend_to_the_last_chunk, (0 * x[0], 0 * x[0]), x)[1]

    assert spared(model) == PROJECTIONS


def test_without_a_value_or_an_output_projection_the_mlp_is_lowered():
    def model(p, x):
        for _ in range(2):
            normed = jax.nn.standardize(x)
            x += jax.nn.softmax((normed @ p["query"]) @ (normed @ p["key"]).mT) @ normed
            x += jnp.tanh(jax.nn.standardize(x) @ p["up"]) @ p["down"]
        return x

    assert spared(model) == {"query", "key"}
