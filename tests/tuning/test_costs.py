"""`tune` counts the work of scaling, and picks no format that makes a layer slower."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmp_scaling as js
from jmp_scaling._autocast.options import Options
from jmp_scaling._autocast.transform import analyze_call
from jmp_scaling._tuning.costs import Costs
from tests.helpers import normal

FP8, BF16 = "mixed_float8", "mixed_bfloat16"
ANY_ERROR = dict(max_error=10, progress=False)


def over_bfloat16(policy, width, rows, trained=(0, 1)):
    costs = Costs.create([js.get_policy(policy)], trained, 1)
    args = [jax.ShapeDtypeStruct((n, width), jnp.float32) for n in (width, rows)]

    def time(policy):
        call = analyze_call(Options.create(policy, widen_params=True), lambda w, x: x @ w, args, {})
        ((matmul, choice),) = call.choices
        return costs.of(matmul, choice.rewrite)

    return time(policy) / time(BF16)


@pytest.mark.parametrize("policy", [FP8, "mixed_mxfp8", "mixed_nvfp4", "mixed_int8"])
def test_a_format_pays_only_for_a_wide_layer_on_many_rows(policy):
    assert over_bfloat16(policy, 512, 8192) > 1
    assert over_bfloat16(policy, 4096, 64) > 1
    assert over_bfloat16(policy, 8192, 8192) < 0.8


@pytest.mark.parametrize("trained, products, extra", [((0, 1), 3, 21), ((1,), 2, 19), ((), 1, 12)])
def test_only_the_products_that_run_are_counted(trained, products, extra):
    # All three arrays have one size. Each that is read costs 5 bytes, and each layout 1.
    in_bfloat16 = products * 2 * 4096 / 250
    assert over_bfloat16(FP8, 4096, 4096, trained) == pytest.approx(0.5 + extra / in_bfloat16)


def test_only_the_wide_layer_is_lowered_and_only_at_the_real_batch_size():
    params, x = {"narrow": normal(0, 64, 2048) / 8, "wide": normal(1, 2048, 2048)}, normal(2, 4, 64)
    model = lambda p, x: jnp.tanh(x @ p["narrow"]) @ p["wide"]
    small, large = (
        js.tune(model, [FP8, BF16], by="outputs", batch_factor=n, **ANY_ERROR)(params, x)
        for n in (1, 4096)
    )
    assert (small.policy, small.rules, small.no_gain) == (BF16, {}, (0, 1))
    assert "2 of the matmuls are too small" in str(small)
    assert [row.dtype for row in large.matmuls] == ["bfloat16", "float8_e4m3fn"]
    assert large.no_gain == (0,)


def test_nnx():
    model, loss = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), lambda model, x: jnp.sin(model(x)).mean()
    tuned = js.nnx.tune(loss, [FP8, BF16], batch_factor=1000, **ANY_ERROR)
    assert tuned(model, normal(0, 4, 64)).flop_shares == {"bfloat16": 1}


@pytest.mark.parametrize("bad", [0, -1, float("nan"), float("inf"), "8"])
def test_a_bad_batch_factor(bad):
    with pytest.raises((TypeError, ValueError), match="batch_factor must be"):
        js.tune(jnp.sum, [BF16], batch_factor=bad, **ANY_ERROR)
