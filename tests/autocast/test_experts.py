"""Products by a stack of experts follow an 8-bit or 4-bit policy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jmp_scaling as js
from tests import experts
from tests.helpers import error, normal
from tests.quantized.narrow import BFLOAT16_STEP, POLICIES

PARAMS, X = experts.moe_args()
FP8, E4M3 = "mixed_float8", "float8_e4m3fn"
DISPATCHED = functools.partial(experts.moe_loss, "dispatched")


def formats(fn, policy, *args, **options):
    return [(row.name, row.dtype) for row in js.explain(fn, policy, **options)(*args).rows]


def batched_fp8_dots(jitted, *args):
    return len(re.findall(r"dot_general.*batching_dims.*xf8E", jitted.lower(*args).as_text()))


@pytest.mark.parametrize("form", experts.FORMS)
def test_both_products_follow_the_policy_and_the_router_does_not(form):
    for policy in (FP8, "c=bf16,fp8=tensor:1", "mixed_mxfp8", "mixed_nvfp4", "mixed_int8"):
        found = dict(formats(functools.partial(experts.moe_loss, form), policy, PARAMS, X))
        assert found["up"] == found["down"] == found["first"] != "bfloat16"
        assert found["router"] in ("bfloat16", "float32")


@pytest.mark.parametrize("fn", [experts.stacked, experts.mapped])
def test_tokens_that_come_dispatched(fn):
    assert formats(fn, FP8, PARAMS, X.reshape(4, 8, 64)) == [("up", E4M3), ("down", E4M3)]


@pytest.mark.parametrize("name", ["fp8 row", "int8"])
def test_a_stack_gives_what_its_experts_give_one_by_one(name):
    def one_by_one(p, x):
        return jnp.stack([experts.one_expert(x[i], p["up"][i], p["down"][i]) for i in range(2)])

    def results(fn):
        lowered = js.autocast(fn, POLICIES[name], widen_params=True)
        return jax.jit(lambda *args: (lowered(*args), jax.vjp(lowered, *args)[1](x)))(p, x)

    p, x = {k: PARAMS[k][:2] for k in ("up", "down")}, normal(0, 2, 32, 64)
    pairs = zip(*(jax.tree.leaves(results(f)) for f in (experts.stacked, one_by_one)), strict=True)
    assert all(error(ours, expected) < BFLOAT16_STEP for ours, expected in pairs)


def test_the_backward_products_are_narrow_in_both_steps_and_under_an_inner_grad():
    init, step = js.make_train_step(DISPATCHED, optax.sgd(0.1), FP8)
    assert batched_fp8_dots(step, init(PARAMS), X) == 6
    inner_grad = jax.jit(js.autocast(jax.grad(DISPATCHED), FP8))
    assert batched_fp8_dots(inner_grad, *experts.moe_args(tokens=128)) == 6

    model = nnx.Dict({k: nnx.Param(w) for k, w in PARAMS.items()})
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(0.1), FP8), wrt=nnx.Param)
    loss = lambda model, x: DISPATCHED({k: model[k][...] for k in PARAMS}, x)
    assert batched_fp8_dots(js.nnx.make_train_step(loss, FP8), model, optimizer, X) == 6


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.usefixtures("without_gpu_rewrites")
def test_experts_on_separate_devices(mode):
    loss = js.autocast(lambda *args: (experts.stacked(*args) ** 2).sum(), FP8)
    args = {k: PARAMS[k] for k in ("up", "down")}, X.reshape(4, 8, 64)
    expected = jax.jit(jax.grad(loss))(*args)
    with jax.set_mesh(jax.make_mesh((4,), ("e",), (mode,), devices=jax.devices("cpu"))):
        ours = jax.jit(jax.grad(loss))(*jax.device_put(args, jax.P("e")))
    assert all(error(np.asarray(ours[k]), expected[k]) < BFLOAT16_STEP for k in ours)


def linear_attention(w, q, k, v):
    return (q @ (k.mT @ v)) @ w


def given_keys(w, q, k, v):
    return jax.nn.softmax(jnp.tanh(q @ w) @ k.mT) @ v


def graph_for_each_example(w, adjacency, x, _):
    return adjacency @ jnp.tanh(x @ w)


def gathered_weights(w, x, stack, _):
    return jnp.einsum("td,tdf->tf", jnp.tanh(x[0] @ w), stack[x[0].argmax(1)])


@pytest.mark.parametrize(
    "fn, knows_params",
    [
        (linear_attention, False),
        (given_keys, False),
        (graph_for_each_example, True),
        (gathered_weights, False),
    ],
)
def test_other_batched_products_stay_wide(fn, knows_params):
    args = PARAMS["first"], *normal(0, 3, 2, 64, 64)
    found = formats(fn, FP8, *args, widen_params=knows_params)
    assert [name for name, dtype in found if dtype == E4M3] == ["w"]
