"""Code that is almost what a rewrite looks for. Each gradient leaf must be plain JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.lax import stop_gradient

import jmp_scaling as js
from tests.helpers import NOISE, bits, error, matmul_dtypes, normal

BF16 = "mixed_bfloat16"
CLASSES = 4096
PARAMS = {
    "body": normal(0, 16, 16, scale=0.3),
    "out": normal(1, 16, CLASSES, scale=0.3),
    "value": normal(2, 16, 1, scale=0.3),
}
X, LABELS = normal(3, 4, 256, 16), np.random.default_rng(0).integers(0, CLASSES, (4, 256))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def compare(loss, params, *batch, **options):
    """Checks the loss and every gradient leaf, and returns what `explain` reports."""
    cast = js.autocast(loss, BF16, **options)
    ours, exact = (jax.jit(jax.value_and_grad(f))(params, *batch) for f in (cast, loss))
    assert error(ours, exact) < 0.02
    assert "bfloat16" in matmul_dtypes(cast, params, *batch)
    return js.explain(loss, BF16, **options)(params, *batch)


def heads(p, x):
    h = jnp.tanh(x @ p["body"])
    return h @ p["out"], (h @ p["value"])[..., 0]


def actor_critic(p, x, labels):
    z, v = heads(p, x)
    ce = cross_entropy(z, labels)
    advantage = 1 + 0.1 * stop_gradient(ce) - v
    return (ce * stop_gradient(advantage)).mean() + (advantage**2).mean()


def empty_mask(p, x, labels):
    (z, v), mask = heads(p, x), labels < 0
    return jnp.where(mask.any(), cross_entropy(z, labels).mean(where=mask), 0) + (v**2).mean()


def helper_with_two_results(p, x, labels):
    z, v = heads(p, x)
    ce, kept = jax.jit(lambda z, y: (cross_entropy(z, y), y != 0))(z, labels)
    return (ce * kept).sum() / kept.sum() + (v**2).mean()


def helper_with_unread_parameters(p, x, labels):
    z, v = heads(p, x)
    return jax.jit(lambda p, z: cross_entropy(z * p["value"][0], labels).mean())(p, z) + v.var()


def another_sum_of_exponentials(p, x, labels):
    z, v = heads(p, x)
    partition = jnp.exp(z - v[..., None]).sum(-1)
    return jnp.log(partition).mean() + cross_entropy(z, labels).mean()


@pytest.mark.parametrize(
    "loss",
    [
        actor_critic,
        empty_mask,
        helper_with_two_results,
        helper_with_unread_parameters,
        another_sum_of_exponentials,
    ],
)
def test_around_a_large_output_layer(loss, as_if_on_gpu):
    report = compare(loss, PARAMS, X, LABELS)
    assert "fused_loss" in report.fired or report.whole_logits


def attention_with(weights_of):
    def loss(p, x):
        q, k, v = jnp.split(x @ p["qkv"], 3, -1)
        weights, factor = weights_of(q @ k.mT / 4)
        return ((weights @ v) ** 2).mean() * factor

    return loss, {"qkv": normal(0, 16, 48, scale=0.3)}


@pytest.mark.parametrize("attention", ["auto", "blockwise"])
def test_a_helper_returns_the_attention_weights_and_a_count(attention, twin):
    mask = np.tri(256, dtype=bool)
    helper = jax.jit(lambda s, mask: (jax.nn.softmax(jnp.where(mask, s, -1e9)), mask.sum()))
    report = compare(*attention_with(lambda s: helper(s, mask)), X, attention=attention)
    assert "fused_attention" in report.fired


def test_a_mask_that_is_summed_from_512_diagonals():
    def weights_of(scores):
        mask = sum(jnp.eye(512, k=-k) for k in range(512)) > 0
        return jax.nn.softmax(jnp.where(mask, scores, -1e9)), 1

    loss, params = attention_with(weights_of)
    x = normal(1, 1, 512, 16)
    ours = jax.grad(js.autocast(loss, BF16, attention="blockwise"))(params, x)
    assert NOISE < error(ours, jax.grad(loss)(params, x)) < 0.02


@pytest.mark.parametrize("stray", [9, -12])
def test_an_id_out_of_range_trains_no_row_of_an_adapted_table(stray):
    params = {"w": normal(0, 8, 16), "a": normal(1, 8, 2), "b": normal(2, 2, 16)}
    params["out"] = normal(3, 16, 16, scale=0.1)

    def loss(p, ids):
        return jnp.sin((p["w"] + p["a"] @ p["b"])[ids] @ p["out"]).sum()

    ids = jnp.array([1, stray, 2, stray])
    assert "separate_adapters" in compare(loss, params, ids).fired
    grads = jax.grad(js.autocast(loss, BF16))(params, ids)
    assert np.flatnonzero(grads["a"].any(1)).tolist() == [1, 2]


@pytest.mark.optimized  # Without LLVM's optimizations, plain JAX gives NaN here too.
def test_the_derivative_of_a_maximum_finds_that_maximum():
    def weights_of(scores):
        scores = scores / 2.83 + normal(5, 256, 256)
        exp = jnp.exp(scores - scores.max(-1, keepdims=True))
        return exp / exp.sum(-1, keepdims=True), 1 + exp.mean()

    loss, params = attention_with(weights_of)
    compare(loss, params, X)
    # Recomputed scores could differ from the saved maximum in their last bit.
    kept = jax.eval_shape(lambda p: jax.vjp(js.autocast(loss, BF16), p, X)[1], params)
    assert ((4, 256, 256), bool) in [(x.shape, x.dtype) for x in jax.tree.leaves(kept)]


def test_a_backward_rule_that_repeats_its_function_gets_the_same_bits(as_if_on_gpu):
    """A reversible layer subtracts that second result from the first."""

    def block(p, x):
        return x + jnp.tanh(x @ p["a"]) @ p["b"]

    def backward(saved, g):
        again, pull = jax.vjp(block, *saved)
        return pull(g)[0], again  # The input's gradient carries the second result out.

    layer = jax.custom_vjp(block)
    layer.defvjp(lambda p, x: (block(p, x), (p, x)), backward)

    def loss(p, x):
        first = layer(p, x)
        return (first**2).mean(), first

    params = {"a": normal(0, 16, 32), "b": normal(1, 32, 16)}
    second, first = jax.jit(jax.grad(js.autocast(loss, BF16), 1, has_aux=True))(params, X)
    assert bits(first) == bits(second)
    assert error(first, block(params, X)) > NOISE
