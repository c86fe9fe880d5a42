"""The fused kernels in programs for CUDA and for a TPU."""

import functools
import re

import compilers
import jax
import jax.numpy as jnp
import optax
import plans
import pytest
import reference_models as models
from measuring import example
from reference_models import f32

import jmp_scaling as js
from tests.helpers import needs_compiler
from tests.spellings import TREATMENTS, by_einsum, extras, qkv

BF16 = "mixed_bfloat16"
LLAMA = models.llama_args(width=256, hidden=256, vocab=256, batch=4, length=1024, kv_heads=2)


def cudnn_calls(traced):
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"__cudnn\$(fmha\w+)", text), text


@needs_compiler("H100")
@pytest.mark.parametrize("name", TREATMENTS)
@pytest.mark.parametrize("policy", [BF16, "mixed_float16"])
def test_each_treatment_lowers_to_cudnn(name, policy):
    def loss(q, k, v, bias, others):
        treat = lambda s: TREATMENTS[name](s, others | {"bias": bias})
        return jnp.sin(by_einsum(q, k, v, treat)).sum()

    args = qkv(heads=4, kv_heads=2)
    others = extras(*args[:2])
    grad = jax.jit(jax.value_and_grad(js.autocast(loss, policy), (0, 1, 2, 3)))
    calls, _ = cudnn_calls(grad.trace(*args, others["bias"], others))
    assert {call.endswith("Backward") for call in calls} == {False, True}


@needs_compiler("H100")
@pytest.mark.parametrize("stacked", [False, True])
def test_a_train_step_lowers_to_causal_cudnn_calls(stacked):
    params, tokens = models.scanned(LLAMA, "layers") if stacked else LLAMA
    init, step = js.make_train_step(models.llama_loss, optax.adam(1e-3), BF16)
    calls, text = cudnn_calls(step.trace(jax.eval_shape(init, params), tokens))
    assert set(calls) == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert "CAUSAL" in text
    assert "x1024x1024xf32" not in text


@needs_compiler("H100")
@pytest.mark.parametrize("mode", ["Auto", "Explicit", "shard_map"])
def test_cudnn_on_a_mesh(mode):
    kind = jax.sharding.AxisType["Explicit" if mode == "Explicit" else "Auto"]
    mesh, spec = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu")), jax.P("d")
    fn = models.grouped_attention
    fn = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec) if mode == "shard_map" else fn
    grad = jax.jit(jax.grad(js.autocast(lambda *xs: jnp.sin(fn(*xs)).sum(), BF16), (0, 1, 2)))
    with jax.set_mesh(mesh):
        _, text = cudnn_calls(grad.trace(*jax.device_put([jnp.ones((4, 32, 2, 64))] * 3, spec)))
    assert ("CustomSPMDPartitioning" if mode == "Auto" else "fmhaSoftmaxBackward") in text
    assert "dot_general" not in text


@needs_compiler("H100")
def test_the_main_job_lowers_to_cudnn():
    lm = example("train_lm")
    size = lm.SIZES["medium"]
    tokens = jax.ShapeDtypeStruct((size.rows, size.length), "int32")
    params = jax.eval_shape(functools.partial(lm.init_params, model=size.model), tokens)
    calls, _ = cudnn_calls(jax.jit(jax.grad(js.autocast(size.loss_fn, BF16))).trace(params, tokens))
    assert "fmhaSoftmaxBackward" in calls


@needs_compiler("H100")
def test_the_gpt2_example_lowers_to_cudnn():
    gpt2, config = example("gpt2"), {"n_layer": 1, "n_head": 2, "n_embd": 128, "n_positions": 64}
    config |= {"vocab_size": 50257, "layer_norm_epsilon": 1e-5}
    loss, params = gpt2.make_loss(config), {k: f32(*v) for k, v in gpt2.shapes(config).items()}
    traced = jax.jit(jax.grad(js.autocast(loss, BF16))).trace(params, jnp.zeros((2, 65), int))
    assert "fmhaSoftmaxBackward" in cudnn_calls(traced)[0]


@needs_compiler("H100")
def test_asking_for_cudnn_in_float32_says_what_to_do():
    kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    args = [f32(1, 32, 2, 64)] * 3
    with pytest.raises(Exception, match="cast_inputs"):
        jax.eval_shape(js.autocast(kernel, BF16), *args)
    assert jax.eval_shape(js.autocast(js.cast_inputs(kernel), BF16), *args).dtype == jnp.float32


@needs_compiler("v5e")
@pytest.mark.parametrize("cards", [1, 4])
def test_splash_compiles_and_its_forward_kernel_runs_once(cards):
    plan = plans.step_plan(models.llama_loss, LLAMA, optax.sgd(1.0), BF16, chip="v5e", cards=cards)
    assert plan.calls["tpu_custom_call"] == 2 * 3  # In each layer: forward, dq, and dk with dv.
    assert "all-gather" not in plan.hlo


@needs_compiler("H100")
def test_blockwise_logits_are_never_whole():
    args = models.llama_args(1, 128, 128, vocab=32768, length=4096, kv_heads=1)
    loss = js.autocast(models.llama_loss, BF16, attention="blockwise", logits="blockwise")
    assert not re.search(r"(4096|8192),(32768|4096)\]", compilers.plan(jax.grad(loss), *args).hlo)
