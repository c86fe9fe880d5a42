"""The passes over memory that a transformer's layers make on a GPU."""

import pytest
import step_plans
import workloads

from tests.helpers import needs_compiler

pytestmark = needs_compiler("H100")


def plan_of(workload, cards=1, policy="mixed_bfloat16"):
    step = workloads.our_step(workload, policy, **step_plans.FUSED)
    return step_plans.plan_of(step, workload.args, cards=cards)


@pytest.mark.parametrize("cards", [1, 8])
def test_a_vit_neither_transposes_its_stream_nor_writes_wide_cotangents(cards):
    plan = plan_of(workloads.vit(layers=1, width=256, batch=256 * cards, tokens=34), cards)
    results = [x for kernel in plan.kernels for x in kernel.instruction.results]
    assert not [x for x in results if x.dtype == "f32" and x.size == 256 * 34 * 1024]
    assert not [x for x in results if x.shape == (34, 256, 256)]
    assert plan.collective_mib("all-gather") == 0


def test_a_scan_stacks_its_gradients_in_bfloat16():
    sizes = dict(layers=3, width=256, hidden=384, vocab=512, batch=2, length=160, kv_heads=2)
    kernels = plan_of(workloads.llama(**sizes)).kernels
    in_loops = [x for kernel in kernels if kernel.repeats > 1 for x in kernel.instruction.results]
    assert {x.dtype for x in in_loops if x.shape == (3, 256, 384)} == {"bf16"}


def test_matmuls_add_to_the_stream():
    sizes = dict(layers=1, width=256, hidden=384, vocab=512, batch=2, length=160, kv_heads=2)
    kernels = plan_of(workloads.llama(scanned=False, **sizes)).kernels
    adding = [k.instruction for k in kernels if k.kind == "matmul" and k.instruction.operands[2:]]
    sums = [str(x.results[0]) for x in adding if x.results[0].shape == (320, 256)]
    # The last two add up the cotangents of a cast that several matmuls share.
    assert sums == ["f32[320,256]"] * 2 + ["bf16[320,256]"] * 2


@pytest.mark.parametrize("cards", [1, 8])
def test_fp8_writes_no_float32_copy_and_transposes_while_it_quantizes(cards):
    sizes = dict(layers=1, width=512, hidden=1536, vocab=256, length=1024, kv_heads=8)
    workload = workloads.llama(scanned=False, batch=2 * cards, **sizes)
    plan = plan_of(workload, cards, "mixed_float8")
    others = [kernel.instruction for kernel in plan.kernels if kernel.kind == "other"]
    hidden = [x for x in others if x.results[0].size == 2048 * 1536]
    assert hidden and not [x for x in hidden if "f32" in [y.dtype for y in x.results if y.shape]]
    assert not [x for x in hidden if x.operands[0].results[0].bits == 8]
    assert plan.calls["__cublas$lt$matmul$f8"] >= 17 and plan.collective_mib("all-gather") == 0
