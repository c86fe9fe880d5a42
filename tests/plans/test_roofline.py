"""The estimate of a GPU's time, against answers worked out by hand, and the tables that use it."""

import functools
import json
import sys
import types

import compilers
import jax
import jax.numpy as jnp
import plans
import pytest
import reference_models as models
import roofline
import time_workloads
import workloads
from reference_models import f32

from tests.helpers import needs_compiler

# What an H100 is taken to do in a millisecond.
BYTES, MATMUL_FLOPS, ATTENTION_FLOPS = 3.35e9 * 0.92, 989e9 * 0.78, 989e9 * 0.55
BRANCHES = """
%cheap (a: f32[1048576]) -> f32[1048576] {
  ROOT %a = f32[1048576]{0} parameter(0)
}

%costly (b: f32[1048576]) -> f32[1048576] {
  %b = f32[1048576]{0} parameter(0)
  ROOT %copy = f32[1048576]{0} copy(%b)
}

ENTRY %main (i: s32[], x: f32[1048576]) -> f32[1048576] {
  %i = s32[] parameter(0)
  %x = f32[1048576]{0} parameter(1)
  ROOT %y = f32[1048576]{0} conditional(%i, %x, %x), branch_computations={%cheap, %costly}
}
"""


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def of_kind(plan, kind):
    return [kernel for kernel in plan.kernels if kernel.kind == kind]


@pytest.mark.parametrize("chip, bytes_a_ms", [("H100", BYTES), ("B200", 8e9 * 0.92)])
def test_the_slowest_branch_counts(chip, bytes_a_ms):
    text = BRANCHES.replace("1048576", str(2**24))
    assert roofline.estimate_ms(text, chip) == pytest.approx(2 * 4 * 2**24 / bytes_a_ms)


def test_a_tiny_kernel_takes_a_launch():
    assert roofline.estimate_ms(BRANCHES.replace("1048576", "8"), "H100") == pytest.approx(0.002)


def test_only_a_card_with_known_peaks_has_an_estimate():
    on = functools.partial(time_workloads.estimate_on, hlo=BRANCHES)
    assert on("NVIDIA H100 80GB HBM3") == pytest.approx(2 * 4 * 2**20 / BYTES)
    assert on("NVIDIA H100 PCIe") == ""


def test_a_program_that_cannot_be_read_does_not_cost_its_timing():
    with pytest.warns(UserWarning, match="No estimate"):
        assert time_workloads.estimate_on("NVIDIA H200", "no program") == ""


@needs_compiler("H100")
@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("chip, flops_a_ms", [("H100", MATMUL_FLOPS), ("A100", 312e9 * 0.78)])
def test_a_large_matmul_takes_its_arithmetic(chip, flops_a_ms, triton):
    plan = compilers.plan(jnp.matmul, bf16(8192, 2048), bf16(2048, 4096), chip=chip, triton=triton)
    assert plan.ms == pytest.approx(2 * 8192 * 2048 * 4096 / flops_a_ms)


@needs_compiler("H100")
def test_a_thin_matmul_takes_its_traffic():
    plan = compilers.plan(jnp.matmul, bf16(16, 8192), bf16(8192, 8192))
    assert plan.ms == pytest.approx(2 * (8192 * 8192 + 2 * 16 * 8192) / BYTES)


@needs_compiler("H100")
def test_an_elementwise_pass_reads_and_writes_once():
    fn = lambda x, y: (jnp.tanh(x) * y + x).astype(jnp.bfloat16)
    plan = compilers.plan(fn, f32(4096, 4096), f32(4096, 4096))
    assert plan.traffic_mib == 64 + 64 + 32
    assert plan.ms == pytest.approx(160 * 2**20 / BYTES)


@needs_compiler("H100")
def test_a_loop_repeats_its_matmul():
    fn = lambda x, ws: jax.lax.scan(lambda x, w: (x @ w, None), x, ws)[0]
    (matmul,) = of_kind(compilers.plan(fn, bf16(8192, 2048), bf16(5, 2048, 2048)), "matmul")
    assert matmul.repeats == 5
    assert matmul.ms == pytest.approx(5 * 2 * 8192 * 2048 * 2048 / MATMUL_FLOPS)


@needs_compiler("H100")
def test_a_loop_pays_only_for_the_slices_that_it_touches():
    plan = compilers.plan(lambda xs: jax.lax.map(jnp.tanh, xs), f32(16, 1024, 1024))
    in_loop = sum(kernel.traffic_mib for kernel in plan.kernels if kernel.repeats == 16)
    assert in_loop == pytest.approx(16 * (4 + 4), rel=1e-3)


@needs_compiler("H100")
def test_a_loop_of_unknown_length_has_no_estimate():
    fn = lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: jnp.tanh(x), x)
    plan = compilers.plan(fn, f32(8), jax.ShapeDtypeStruct((), jnp.int32))
    with pytest.raises(ValueError, match="length of the loop"):
        roofline.estimate_ms(plan.hlo, "H100")


@needs_compiler("H100")
@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_two_matmuls_forward_and_five_backward(causal):
    loss = lambda *qkv: models.fused_attention(*qkv, causal).astype(jnp.float32).sum()
    plan = compilers.plan(jax.grad(loss, (0, 1, 2)), *[bf16(2, 4096, 8, 64)] * 3)
    matmul_ms = 2 * (2 * 8 * 4096 * 4096) * 64 / ATTENTION_FLOPS / (2 if causal else 1)
    times = [kernel.ms for kernel in of_kind(plan, "attention")]
    assert times == pytest.approx([2 * matmul_ms, 5 * matmul_ms])


@needs_compiler("H100")
def test_a_convolution_and_its_two_gradients_cost_the_same():
    def loss(x, w):
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
        return jnp.sin(y).sum()

    plan = compilers.plan(jax.grad(loss, (0, 1)), bf16(8, 32, 32, 64), bf16(3, 3, 64, 128))
    flops = 2 * (8 * 32 * 32 * 128) * (3 * 3 * 64)
    assert [kernel.flops for kernel in of_kind(plan, "matmul")] == [flops] * 3


@needs_compiler("H100")
def test_collectives_are_counted_apart_from_the_estimate():
    mesh = compilers.mesh("H100", 8)
    gather = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
    plan = compilers.compile_plan(gather.lower(compilers.placed(f32(4096, 4096), mesh, split=True)))
    assert plan.collective_mib("all-gather") == 64
    assert not any("all-gather" in kernel.signature for kernel in plan.kernels)


@needs_compiler("H100")
def test_a_plan_takes_the_heads_that_its_chip_takes():
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    with pytest.raises(NotImplementedError, match="head dim"):
        compilers.plan(attend, *[bf16(1, 64, 2, 192)] * 3, chip="A100")
    assert compilers.plan(attend, *[bf16(1, 64, 2, 192)] * 3).calls["__cudnn$fmhaSoftmax"] == 1


def table(monkeypatch, tmp_path, arguments):
    path = tmp_path / "rows.json"
    monkeypatch.setattr(sys, "argv", ["plans", *arguments.split(), "--json", str(path)])
    plans.main()
    return json.loads(path.read_text())["rows"]


@needs_compiler("H100")
def test_the_table_of_workloads(monkeypatch, tmp_path, capsys):
    arguments = "workloads --workload vit_b --size layers=1 width=128 batch=2 --kernels 100"
    expert, ours = table(monkeypatch, tmp_path, arguments)
    assert expert["attention ms"] > 0 and ours["attention ms"] > 0
    assert expert["time ratio"] == 1 != ours["time ratio"]
    assert capsys.readouterr().out.count("__cudnn$fmhaSoftmaxBackward") == 2 * 2  # Pipelines.


def test_a_row_has_the_worse_of_the_two_pipelines():
    def plan(ms, temp_mib):
        return types.SimpleNamespace(ms=ms, temp_mib=temp_mib, kernels=[], exchanged_mib=temp_mib)

    expert = {"Triton": plan(10, 100), "cuBLASLt": plan(20, 200)}
    row = plans._row({"Triton": plan(12, 50), "cuBLASLt": plan(18, 180)}, expert)
    assert (row["pipeline"], row["time ratio"], row["temp ratio"]) == ("Triton", 1.2, 0.9)


@needs_compiler("H100")
@pytest.mark.parametrize("name", ["gpt2", "llama_1b"])
def test_we_and_the_expert_run_the_same_matmuls(name):
    workload = workloads.toy(name)
    ours = workloads.our_step(workload, "mixed_bfloat16", attention="fused")
    flops = [
        sum(kernel.flops for kernel in plans.plan_of(step, workload.args).kernels)
        for step in (ours, workloads.expert_step(workload))
    ]
    assert flops[0] == flops[1]


def test_a_table_for_a_tpu_is_skipped_without_libtpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert table(monkeypatch, tmp_path, "tpu") == []
    assert capsys.readouterr().out.strip() == "Skipped the table tpu: it needs libtpu."
