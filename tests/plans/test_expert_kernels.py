"""The six products of a stack of experts become narrow kernels."""

import functools

import compilers
import jax
import pytest

import jmp_scaling as js
from tests import experts
from tests.helpers import needs_compiler

pytestmark = needs_compiler("H100")


@pytest.mark.parametrize(
    "policy, chip, form",
    [("mixed_float8", "H100", "dispatched"), ("mixed_int8", "A100", "dense, stacked")],
)
def test_no_product_falls_back(policy, chip, form):
    loss = js.autocast(
        functools.partial(experts.moe_loss, form), policy, rules={"first": "float32"}
    )
    plan = compilers.plan(jax.grad(loss), *experts.moe_args(), chip=chip)
    kernels = js.fp8_kernels(plan.compiled)
    assert (kernels.cublaslt, kernels.fell_back) == (6, ())
