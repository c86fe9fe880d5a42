"""Attention, compiled with the real cuDNN. A kernel that falls back is an error."""

import functools
import re

import compilers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference_models as models
from measuring import example
from reference_models import f32

import jmp_scaling as js
from jmp_scaling._jax.kernel_check import KernelFallbackWarning
from tests import attention_cases
from tests.attention_cases import MASKS
from tests.attention_checks import BF16, F16
from tests.helpers import in_turn, needs_compiler
from tests.spellings import BY_KEY, by_einsum, causal, extras

pytestmark = needs_compiler("H100")
LLAMA = models.llama_args(width=256, hidden=256, vocab=256, batch=4, length=1024, kv_heads=2)


def kernels(plan):
    """How many forward and backward kernels it has."""
    names = [name for name in plan.calls.elements() if "fmha" in name]
    return sum("Backward" not in name for name in names), sum("Backward" in name for name in names)


def compiled(fn, *args, chip="H100", **jit_options):
    with compilers.as_if_on(chip):
        return compilers.compile_plan(jax.jit(fn, **jit_options).lower(*args), chip)


def gradient(attend, policy=BF16, attention="fused"):
    loss = js.autocast(lambda *xs: jnp.sin(attend(*xs)).sum(), policy, attention=attention)
    return jax.value_and_grad(loss, (0, 1, 2))


def masked(name):
    return lambda q, k, v, e: by_einsum(q, k, v, lambda s: MASKS[name](s, e))


def arguments(batch, length, heads, features, kv_heads=None):
    q, k = (f32(batch, length, n, features) for n in (heads, kv_heads or heads))
    return q, k, k, jax.eval_shape(lambda: extras(q, k, with_bias=length < 1024))


def step_plan(loss, args, policy=BF16, cards=1, **options):
    mesh = compilers.mesh("H100", cards)
    init, step = js.make_train_step(loss, optax.sgd(1.0), policy, attention="fused", **options)
    state = compilers.placed(jax.eval_shape(init, args[0]), mesh)
    return compilers.compile_plan(step.lower(state, *compilers.placed(args[1:], mesh, split=True)))


@pytest.mark.parametrize("name", MASKS)
def test_with_any_mask_at_an_odd_length_each_kernel_runs_once(name):
    policy, chip = [(BF16, "H100"), (F16, "A100"), (F16, "H100"), (BF16, "A100")][len(name) % 4]
    plan = compilers.plan(gradient(masked(name), policy), *arguments(2, 197, 4, 64, 2), chip=chip)
    assert kernels(plan) == (1, 1)
    assert "cublas" not in plan.hlo or "empty_rows" in plan.hlo


@pytest.mark.parametrize("case, chip", in_turn(attention_cases.CASES, ["A100", "H100"]), ids=str)
def test_random_forms_compile(case, chip):
    mesh = case.mesh(compilers.mesh(chip, 4).devices)
    with jax.set_mesh(mesh):
        args = jax.tree.map(
            lambda x, spec: x.update(sharding=jax.NamedSharding(mesh, spec)),
            jax.eval_shape(case.arguments),
            case.specs(),
        )
        plan = compiled(gradient(case.function(mesh), case.policy), *args, chip=chip)
    assert kernels(plan) == (1, 1)
    # Folding sharded heads into the batch takes a gather with or without a kernel.
    assert " all-gather" not in plan.hlo or (case.product == "folded" and case.shards[1] > 1)


def by_lengths(is_causal):
    return lambda q, k, v, e: jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=e["lengths"], is_causal=is_causal
    )


PADDED = {
    name: masked(name)
    for name in BY_KEY
    if "holes" in name and not re.search("log|10000|product|minim|clamp", name)
} | {
    "lengths": by_lengths(False),
    "causal lengths": by_lengths(True),
}


@pytest.mark.parametrize("name", PADDED)
def test_key_padding_takes_linear_memory(name):
    # A constant mask takes long to examine, so those forms run at an eighth of the size.
    is_causal = "causal" in name or "window" in name
    sizes, limit = ((4, 4096, 2, 64), 500 / 8) if is_causal else ((4, 8192, 8, 64), 500)
    plan = compilers.plan(gradient(PADDED[name]), *arguments(*sizes))
    assert plan.temp_mib < limit  # One 16-bit mask of queries by keys would exceed that.
    assert not [kernel for kernel in plan.kernels if kernel.kind == "matmul"]
    assert kernels(plan) == (1, 1)
    assert ("CAUSAL" in plan.hlo) == is_causal


@pytest.mark.parametrize("chip", ["A100", "H100", "B200"])
def test_causal_padding_with_heads_of_128_features(chip):
    plan = compilers.plan(gradient(masked("causal holes")), *arguments(2, 256, 2, 128), chip=chip)
    assert kernels(plan) == (1, 1)


def test_the_widest_heads_need_an_h100():
    grad, args = gradient(masked("causal")), arguments(2, 64, 2, 256)
    assert kernels(compilers.plan(grad, *args)) == (1, 1)
    with pytest.raises(ValueError, match="for cuDNN on this device, a head of 256 features"):
        compilers.plan(grad, *args, chip="A100")


def test_values_narrower_than_the_keys():
    q, v = f32(2, 64, 2, 96), f32(2, 64, 2, 64)
    plan = compilers.plan(
        gradient(functools.partial(by_einsum, treat=causal)), q, q, v, chip="A100"
    )
    assert kernels(plan) == (1, 1)


def test_the_default_does_not_use_a_kernel_that_it_cannot_try():
    with pytest.warns(KernelFallbackWarning, match="attention='fused' uses it untried"):
        plan = compilers.plan(gradient(masked("causal"), attention="auto"), *arguments(2, 64, 2, 8))
    assert kernels(plan) == (0, 0)


@pytest.mark.parametrize("checkpoint, forward", [(False, 1), (True, 2)])
@pytest.mark.parametrize("recompute", [False, True])
def test_in_a_scan_only_a_checkpoint_repeats_the_forward_kernel(checkpoint, forward, recompute):
    def loss(ws, x, kept):
        mask = kept[:, None, None] & jnp.tri(x.shape[1], dtype=bool)

        def layer(x, w):
            return x + by_einsum(x @ w, x, x, lambda s: jnp.where(mask, s, -1e9)), None

        return jnp.sin(jax.lax.scan(jax.checkpoint(layer) if checkpoint else layer, x, ws)[0]).sum()

    args = f32(3, 64, 64), f32(2, 512, 2, 64), jax.ShapeDtypeStruct((2, 512), bool)
    plan = step_plan(loss, args, recompute=recompute)
    assert kernels(plan) == (forward, 1)
    assert "512,512]" not in plan.hlo


@pytest.mark.parametrize(
    "heads, kv_heads, local, gathers", [(32, 4, "2,4,32,64", False), (12, 12, "2,3,32,64", True)]
)
def test_heads_over_eight_cards(heads, kv_heads, local, gathers):
    def attend(*flat):
        return by_einsum(*(x.reshape(2, 32, -1, 64) for x in flat), causal).reshape(flat[0].shape)

    mesh = compilers.mesh("H100", 8)
    sharding = jax.NamedSharding(mesh, jax.P(None, None, "data"))
    args = [f32(2, 32, 64 * n).update(sharding=sharding) for n in (heads, kv_heads, kv_heads)]
    ours, plain = (compiled(gradient(attend, attention=way), *args) for way in ("fused", "plain"))
    assert re.search(rf"= \(bf16\[{local}\].*fmha", ours.hlo)
    assert gathers or ours.collective_mib("all-gather") <= plain.collective_mib("all-gather")


def test_micro_batches_with_fewer_rows_than_cards():
    args = models.llama_args(1, 256, 256, 256, batch=16, length=64, kv_heads=2)
    assert kernels(step_plan(models.llama_loss, args, cards=8, microbatches=4)) == (1, 1)


def test_mxfp8_with_fewer_blocks_of_rows_than_cards():
    mesh = compilers.mesh("B200", 8)
    grad = jax.grad(js.autocast(lambda w, x: jnp.sin(x @ w).sum(), "mixed_mxfp8"))
    args = compilers.placed(f32(256, 256), mesh), compilers.placed(f32(128, 256), mesh, split=True)
    report = js.fp8_kernels(
        compilers.compile_plan(jax.jit(grad).lower(*args), "B200", True).compiled
    )
    assert report.cublaslt + report.triton + len(report.fell_back) == 2


def test_in_shardings_on_arrays_that_carry_no_mesh():
    sharding = jax.NamedSharding(compilers.mesh("H100", 8), jax.P("data"))
    grad = gradient(functools.partial(by_einsum, treat=causal))
    plan = compiled(grad, *[f32(8, 64, 2, 64)] * 3, in_shardings=sharding)
    assert (kernels(plan), plan.collective_mib("all-gather")) == ((1, 1), 0)


def test_six_cards_on_two_axes():
    for shape in [(2, 3), (3, 2)]:
        mesh = jax.sharding.Mesh(compilers.mesh("H100", 6).devices.reshape(shape), ("b", "h"))
        x = f32(6, 64, 6, 64).update(sharding=jax.NamedSharding(mesh, jax.P("b", None, "h")))
        plan = compiled(gradient(functools.partial(by_einsum, treat=causal)), x, x, x)
        assert not re.search(" (all-gather|all-to-all|collective-permute)", plan.hlo)
        assert kernels(plan) == (1, 1)


def test_a_train_step_has_causal_kernels_and_no_scores():
    plan = step_plan(models.llama_loss, LLAMA)
    assert kernels(plan) == (2, 2)
    assert "CAUSAL" in plan.hlo
    assert "1024,1024]" not in plan.hlo


def test_the_main_job_has_kernels():
    lm = example("train_lm")
    size = lm.SIZES["small"]
    tokens = jax.ShapeDtypeStruct((size.rows, size.length), "int32")
    params = jax.eval_shape(functools.partial(lm.init_params, model=size.model), tokens)
    assert kernels(step_plan(size.loss_fn, (params, tokens))) == (2, 2)


def test_the_gpt2_example_has_kernels():
    gpt2, config = example("gpt2"), {"n_layer": 1, "n_head": 2, "n_embd": 128, "n_positions": 64}
    config |= {"vocab_size": 50257, "layer_norm_epsilon": 1e-5}
    params = {k: f32(*v) for k, v in gpt2.shapes(config).items()}
    assert kernels(step_plan(gpt2.make_loss(config), (params, np.zeros((2, 65), "int32")))) == (
        1,
        1,
    )


def test_asking_for_cudnn_in_float32_says_what_to_do():
    kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    args = [f32(1, 32, 2, 64)] * 3
    with pytest.raises(Exception, match="cast_inputs"):
        jax.eval_shape(js.autocast(kernel, BF16), *args)
    assert jax.eval_shape(js.autocast(js.cast_inputs(kernel), BF16), *args).dtype == jnp.float32


@needs_compiler("v5e")
@pytest.mark.parametrize("cards", [1, 4])
def test_splash_compiles_and_its_forward_kernel_runs_once(cards):
    mesh = compilers.mesh("v5e", cards)
    args = compilers.placed(LLAMA[0], mesh), compilers.placed(LLAMA[1], mesh, split=True)
    plan = compiled(jax.grad(js.autocast(models.llama_loss, BF16)), *args, chip="v5e")
    assert plan.calls["tpu_custom_call"] == 2 * 3  # In each layer: forward, dq, and dk with dv.
    assert "all-gather" not in plan.hlo


@pytest.mark.filterwarnings("ignore::jmp_scaling._jax.kernel_check.KernelFallbackWarning")
def test_blockwise_logits_are_never_whole():
    args = models.llama_args(1, 128, 128, vocab=32768, length=4096, kv_heads=1)
    loss = js.autocast(models.llama_loss, BF16, attention="blockwise", logits="blockwise")
    assert not re.search(r"(4096|8192),(32768|4096)\]", compilers.plan(jax.grad(loss), *args).hlo)


def test_an_unrolled_gpt_with_axis_name_in_shard_map():
    params, tokens = models.gpt_args(layers=2, width=128, vocab=512, batch=8, length=256)
    mesh = compilers.mesh("H100", 2)
    (axis,) = mesh.axis_names
    init, step = js.make_train_step(
        models.gpt_loss, optax.sgd(1.0), BF16, attention="fused", axis_name=axis
    )
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P(axis)), out_specs=jax.P())
    state = compilers.placed(jax.eval_shape(init, params), mesh)
    assert kernels(compiled(mapped, state, compilers.placed(tokens, mesh, split=True))) == (2, 2)
