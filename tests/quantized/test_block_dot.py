"""What only MXFP8, NVFP4 and int8 do. `test_scaled_dot.py` has what they share with FP8."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jmp_scaling._jax import kernel_check
from jmp_scaling._jax.target import Target
from jmp_scaling._quantized.kernels.int8 import Int8Kernel
from tests import emulation
from tests.constructs import W, X
from tests.helpers import bits, error, matmuls, normal
from tests.quantized.narrow import (
    BFLOAT16_STEP,
    DENSE,
    assert_unbiased,
    cast,
    cotangent,
    dense,
    draws,
    einsum_arguments,
    pullback,
    without_known_weight,
)

every = pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "int8"])


@pytest.mark.parametrize("weight_is_left", [False, True])
def test_nvfp4_gives_a_known_weight_square_blocks(weight_is_left):
    x, w = normal(0, 48, 40), normal(1, 40, 24)
    fn = (lambda w, x: (w.T @ x.T).T) if weight_is_left else dense
    y, dw, dx = draws(cast(fn, "nvfp4"), w, x)
    expected = emulation.products("nvfp4", DENSE, x, w, cotangent(48, 24), square=True)
    assert error(y, expected[0]) < BFLOAT16_STEP
    assert_unbiased((dx, dw), expected[1:])


def test_nvfp4_keeps_small_rows_of_either_operand_if_the_weight_is_unknown():
    x, w = normal(0, 32, 32) * np.tile(np.float32([[1], [2**-6]]), (16, 1)), normal(1, 32, 32)
    fn = jax.jit(without_known_weight(jnp.matmul, "nvfp4"))
    expected = emulation.product("nvfp4", DENSE, x, w)
    for y in np.asarray(fn(x, w)), np.asarray(fn(w.T, x.T)).T:
        assert error(y[1::2], expected[1::2]) < BFLOAT16_STEP


@every
def test_the_backward_pass_keeps_the_input_narrow(name):
    x = normal(0, 64, 8)
    _, back = jax.eval_shape(lambda: jax.vjp(cast(lambda w: (x + w[0, 0]) @ w, name), W))
    assert [y.dtype.itemsize for y in jax.tree.leaves(back) if y.size == x.size] == [1]


@pytest.mark.parametrize("name", ["mxfp8", "int8"])
def test_other_rows_do_not_move_an_output(name):
    fn, x = jax.jit(cast(dense, name)), np.asarray(normal(0, 16, 8))
    first_rows = np.asarray(fn(W, x))[:12]
    assert error(first_rows, emulation.product(name, DENSE, x[:12], W)) < BFLOAT16_STEP
    for factor in [2.5, 1e6]:
        changed = np.concatenate([x[:12], x[12:] * factor])
        assert bits(np.asarray(fn(W, changed))[:12]) == bits(first_rows)


def test_int8_is_three_integer_dots():
    assert matmuls(pullback(cast(dense, "int8")), W, X) == [("int8", "int8")] * 3


def test_a_tpus_compiler_is_given_them_with_int32_sums():
    traced = jax.jit(pullback(cast(dense, "int8"))).trace(W, X)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    dots = re.findall(r"dot_general .*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", text)
    assert dots == [("i8", "i8", "i32")] * 3


@pytest.fixture
def accelerator(monkeypatch):
    """Makes this device select the kernels that a B200 would."""
    monkeypatch.setattr(Target, "capability", (10, 0))
    monkeypatch.setattr(Int8Kernel, "platforms", ("cpu", "cuda"))
    monkeypatch.setattr(kernel_check, "_verdicts", {})


@pytest.mark.parametrize(
    "name, layout",
    [
        ("mxfp8", "abk,kn->abn"),
        ("mxfp8", "bkm,bnk->bmn"),
        ("nvfp4", "abk,kn->abn"),
        ("int8", "bkm,bnk->bmn"),
    ],
)
def test_the_kernels_match_float64(accelerator, name, layout):
    args = einsum_arguments(layout, a=3, b=32, k=64, m=32, n=32)
    fn = without_known_weight(lambda a, b: jnp.einsum(layout, a, b), name)
    lowered = jax.jit(pullback(fn)).lower(*args)
    kernel = r"dot_general .*xi32>" if name == "int8" else r'composite "xla.scaled_dot"'
    assert len(re.findall(kernel, lowered.as_text())) == 3
    assert list(kernel_check._verdicts.values()) == [None]
    ours = lowered.compile()(*args)
    expected = emulation.products(name, layout, *args, cotangent(*ours[0].shape))
    if name == "nvfp4":  # Only the reference has the same random bits.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Target, "capability", ())
            plain = jax.jit(pullback(fn)).lower(*args)
        assert "xla.scaled_dot" not in plain.as_text()
        expected = expected[0], *plain.compile()(*args)[1:]
    assert max(map(error, ours, expected)) < BFLOAT16_STEP


@pytest.mark.parametrize("w_spec", [jax.P(), jax.P("a"), jax.P("b"), jax.P(None, "b")])
def test_the_block_kernel_on_several_devices(accelerator, w_spec):
    grad = jax.jit(pullback(cast(dense, "mxfp8")))
    args = normal(0, 64, 128), normal(1, 4, 32, 64)
    y, dx, dw = emulation.products("mxfp8", "abk,kn->abn", *args[::-1], cotangent(4, 32, 128))
    expected, auto = (y, dw, dx), (jax.sharding.AxisType.Auto,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), auto, devices=jax.devices("cpu"))):
        args = jax.device_put(args, (w_spec, jax.P("a")))
        assert grad.lower(*args).as_text().count("@CustomSPMDPartitioning") == 3
        assert error(grad(*args), expected) < BFLOAT16_STEP


def test_a_wrong_kernel_is_not_used(accelerator, monkeypatch):
    monkeypatch.setattr(
        lax, "scaled_dot", lambda a, b, **_: a.astype("bfloat16") @ b.astype("bfloat16").T
    )
    x, w = normal(0, 32, 32), normal(1, 32, 32)
    with pytest.warns(RuntimeWarning, match="scaled dot kernel gives wrong results"):
        y = jax.jit(cast(dense, "mxfp8"))(w, x)
    assert error(y, emulation.product("mxfp8", DENSE, x, w)) < BFLOAT16_STEP


# The first length is split into shorter int32 sums. The second is a prime, so it cannot be.
@pytest.mark.parametrize("terms, dtype", [(140_000, "i32"), (140_009, "bf16")])
def test_a_long_int8_sum_does_not_overflow(accelerator, terms, dtype):
    x = np.ones((2, terms), np.float32)
    lowered = jax.jit(cast(dense, "int8")).lower(x.T, x)
    assert re.findall(r"dot_general .* -> .*x(\w+)>", lowered.as_text()) == [dtype]
    np.testing.assert_allclose(lowered.compile()(x.T, x), terms, rtol=BFLOAT16_STEP)
