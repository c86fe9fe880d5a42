"""The memory of a whole step with 8-bit Adam and float32 parameters on a GPU."""

import jax
import optax
import pytest
import reference_models as models
import step_plans

import jmp_scaling as js
from tests.helpers import needs_compiler

pytestmark = needs_compiler("H100")


@pytest.mark.parametrize("policy, gradient_bytes", [("mixed_float16", 4), ("mixed_bfloat16", 2)])
def test_a_step_holds_little_more_than_the_gradients(policy, gradient_bytes):
    def loss(stack, x):
        layer = jax.checkpoint(lambda x, w: (jax.nn.relu(x @ w), None))
        return (jax.lax.scan(layer, x, stack["w"])[0] @ stack["head"]).sum()

    args = {"w": models.f32(32, 2048, 2048), "head": models.f32(2048, 8)}, models.f32(128, 2048)
    plan = step_plans.step_plan(loss, args, js.with_quantized_state(optax.adamw(1e-4)), policy)
    assert plan.temp_mib * 2**20 / args[0]["w"].size < gradient_bytes + 1
