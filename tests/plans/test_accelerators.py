"""What the GPU and TPU compilers make of our programs. `make test-plans` installs them."""

import re

import compilers
import jax
import jax.numpy as jnp
import optax
import pytest
import reference_models as models
import step_plans
from reference_models import f32

import jmp_scaling as js
from tests.helpers import needs_compiler

MLP = models.mlp_args(layers=1, width=256, hidden=1024, tokens=8192)
WEIGHT_MIB = 3 * 256 * 1024 * 2 / 2**20  # In 16 bits.


def fp8_gradient(layout):
    loss = lambda x, w: jnp.sin(jnp.einsum(layout, x, w)).sum()
    return jax.value_and_grad(js.autocast(loss, "mixed_float8"), (0, 1))


@needs_compiler("v5e")
@pytest.mark.parametrize("chip, kernels", [("v5e", 0), ("tpu7x", 3)])
def test_only_a_tpu_with_fp8_has_fp8_kernels(chip, kernels):
    plan = compilers.plan(fp8_gradient("mk,kn->mn"), f32(256, 256), f32(256, 256), chip=chip)
    report = js.fp8_kernels(plan.compiled)
    assert (report.cublaslt + report.triton, len(report.fell_back)) == (kernels, 3 - kernels)
    assert "Triton" not in str(report)


@needs_compiler("H100")
def test_a_dot_that_is_split_along_the_contraction_is_no_fallback():
    args = f32(8, 2048, 256), f32(256, 4, 64)
    plan = compilers.plan(fp8_gradient("btk,khd->bthd"), *args, triton=True)
    assert js.fp8_kernels(plan.compiled).fell_back == ()


@needs_compiler("H100")
def test_fp8_gradients_get_the_exact_accumulator_with_triton_on():
    plan = compilers.plan(fp8_gradient("mk,kn->mn"), f32(512, 512), f32(512, 512), triton=True)
    exact = (
        "{highest,highest}" if jax.__version_info__ >= (0, 12) else '"ALG_DOT_ANY_F8_ANY_F8_F32"'
    )
    assert plan.hlo.count(exact) == 2


@needs_compiler("H100")
@pytest.mark.parametrize(
    "dtype, cards, is_shared, result",
    [
        ("float32", 1, True, "f32"),
        ("float32", 1, False, "bf16"),  # With no other reader, the gradient may be rounded.
        ("bfloat16", 1, True, "bf16"),
        ("float32", 8, True, "bf16"),
    ],
)
def test_an_fp8_kernel_writes_a_float32_weights_gradient_itself(dtype, cards, is_shared, result):
    def loss(w, x):
        return jnp.sin(x @ w).sum() + (jax.lax.stop_gradient(w).sum() if is_shared else 0)

    mesh = compilers.mesh("H100", cards)
    w = compilers.placed(jax.ShapeDtypeStruct((256, 512), dtype), mesh)
    grad = jax.jit(jax.grad(js.autocast(loss, "mixed_float8")))
    plan = compilers.compile_plan(grad.lower(w, compilers.placed(f32(8192, 256), mesh, split=True)))
    assert re.findall(r"= \((\w+)\[256,512\].*matmul\$f8", plan.hlo) == [result]
    is_widened = dtype == "float32" and result == "bf16"
    assert bool(re.search(r"= f32\[256,512\]\S* fusion", plan.hlo)) == is_widened


@needs_compiler("A100")
def test_fp8_compiles_for_a_card_without_it():
    plan = compilers.plan(fp8_gradient("mk,kn->mn"), f32(512, 512), f32(512, 512), chip="A100")
    assert len(js.fp8_kernels(plan.compiled).fell_back) == 3


@needs_compiler("B200")
@pytest.mark.parametrize("name, chip", [("mxfp8", "B200"), ("nvfp4", "B200"), ("int8", "A100")])
@pytest.mark.parametrize("cards", [1, 8])
def test_every_matmul_is_a_narrow_kernel(name, chip, cards):
    mesh = compilers.mesh(chip, cards)
    args = compilers.placed(MLP[0], mesh), compilers.placed(MLP[1], mesh, split=True)
    grad = jax.jit(jax.grad(js.autocast(models.mlp_loss, f"mixed_{name}")))
    plan = compilers.compile_plan(grad.lower(*args), chip, triton=chip == "B200")
    report = js.fp8_kernels(plan.compiled)
    assert report.cublaslt + report.triton == (6 if name == "int8" else 7)  # XLA merges two.
    assert report.fell_back == ()
    assert plan.collective_mib("all-gather") == 0


@needs_compiler("B200")
def test_a_block_format_compiles_within_shard_map():
    mesh, dense = compilers.mesh("B200", 8), js.autocast(lambda w, x: x @ w, "mixed_mxfp8")
    fn = jax.shard_map(dense, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    args = compilers.placed((f32(2048, 256), f32(2048, 256)), mesh, split=True)
    plan = compilers.compile_plan(jax.jit(fn).lower(*args), "B200", triton=True)
    assert len(js.fp8_kernels(plan.compiled).fell_back) == 1


@needs_compiler("H100")
def test_experts_get_fp8_kernels():
    loss = lambda w, x, sizes: jnp.sin(jax.lax.ragged_dot(x, w, sizes)).sum()
    args = f32(4, 256, 512), f32(1024, 256), jax.ShapeDtypeStruct((4,), "int32")
    plan = compilers.plan(jax.grad(js.autocast(loss, "mixed_float8"), (0, 1)), *args, triton=True)
    report = js.fp8_kernels(plan.compiled)
    assert (report.cublaslt + report.triton, report.fell_back) == (3, ())


@needs_compiler("H100")
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_sharded_weights_are_gathered_once_in_16_bits(policy):
    args = compilers.placed(MLP, compilers.mesh("H100", 8), split=True)
    like_params = jax.tree.map(lambda x: x.sharding, args[0])
    grad = jax.jit(jax.grad(js.autocast(models.mlp_loss, policy)), out_shardings=like_params)
    assert compilers.compile_plan(grad.lower(*args)).collective_mib("all-gather") == WEIGHT_MIB


@needs_compiler("H100")
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float8", "c=bf16,fp8=row"])
def test_microbatches_gather_nothing_and_sum_the_gradients_once(policy):
    plan = step_plans.step_plan(
        models.mlp_loss, MLP, optax.sgd(1.0), policy, cards=8, microbatches=4
    )
    assert not re.search(r" all-gather(-start)?\(", plan.hlo)
    assert plan.collective_mib("all-reduce") == pytest.approx(WEIGHT_MIB, rel=0.05)
