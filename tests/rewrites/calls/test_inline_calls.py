"""An inner `jit` hides nothing from the rewrites."""

import jax
import jax.numpy as jnp
import pytest

import jmp_scaling as js
from tests.helpers import NOISE, equations, error, normal

BF16 = "mixed_bfloat16"
WEIGHTS, X = [normal(i, 16, 16, scale=0.25) for i in range(3)], normal(3, 2, 32, 16)


def scores(ws, x):
    return (x @ ws[0]) @ (x @ ws[1]).mT / 4


def mixed(ws, weights, x):
    return weights @ (x @ ws[2])


def model(first=scores, second=mixed, wrap=lambda layer: layer):
    layer = wrap(lambda ws, x: x + second(ws, jax.nn.softmax(first(ws, x)), x))
    return lambda ws, x: jnp.sin(layer(ws, layer(ws, x))).mean()


def jit_calls(fn):
    jaxpr = jax.make_jaxpr(js.autocast(fn, BF16))(WEIGHTS, X)
    return sum(eqn.params.get("name") == "<lambda>" for eqn in equations(jaxpr))


@pytest.mark.parametrize(
    "fn",
    [
        model(first=jax.jit(scores)),
        model(second=jax.jit(mixed)),
        model(first=jax.jit(scores), wrap=jax.checkpoint),
        jax.jit(model(first=jax.jit(scores), wrap=jax.jit)),
    ],
    ids=["scores", "average", "in a checkpoint", "nested"],
)
def test_an_attention_across_calls_gets_its_kernel(twin, fn):
    assert "fused_attention" in js.explain(fn, BF16)(WEIGHTS, X).fired
    apart = js.explain(fn, BF16, rewrites={"inline_calls": False})(WEIGHTS, X)
    assert "fused_attention" not in apart.fired
    found = jax.jit(jax.grad(js.autocast(fn, BF16)))(WEIGHTS, X)
    assert NOISE < error(found, jax.jit(jax.grad(fn))(WEIGHTS, X)) < 0.03


def test_a_repeated_layer_stays_a_call():
    assert jit_calls(model(wrap=jax.jit)) == 2
    assert jit_calls(jax.jit(model())) == 0


def test_an_eager_call_stays_compiled(caplog):
    fn = jax.jit(lambda ws, x: jnp.arcsinh(x @ ws[0]).sum())
    with jax.log_compiles():
        js.autocast(fn, BF16)(WEIGHTS, X)
    assert "<lambda>" in caplog.text and "asinh" not in caplog.text
