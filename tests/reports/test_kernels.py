import jax
import jax.numpy as jnp
import pytest

import jmp_scaling as js
from jmp_scaling._reports.kernels import read_kernels
from tests.helpers import DATA


def test_a_cpu_falls_back_on_every_fp8_matmul_and_only_those_are_named():
    loss = js.autocast(lambda w, v, x: jnp.sin(x @ w @ v).sum(), "mixed_float8")
    args = jax.device_put(
        (jnp.ones((64, 64)), jnp.ones((64, 2)), jnp.ones((64, 64))), jax.devices("cpu")[0]
    )
    kernels = js.fp8_kernels(jax.jit(jax.grad(loss, (0, 2))).lower(*args).compile())
    assert (kernels.cublaslt, kernels.triton, len(kernels.fell_back)) == (0, 0, 3)
    assert "3 fell back" in str(kernels)


@pytest.mark.parametrize(
    "name, expected", [("cublaslt", (1, 0, 0)), ("triton", (0, 1, 0)), ("fallback", (0, 0, 1))]
)
def test_programs_compiled_for_an_h100(name, expected):
    kernels = read_kernels((DATA / "h100" / f"{name}.hlo").read_text())
    assert (kernels.cublaslt, kernels.triton, len(kernels.fell_back)) == expected


def test_it_needs_a_compiled_program():
    with pytest.raises(TypeError, match=r"\.compile\(\)"):
        js.fp8_kernels(jax.jit(jnp.sin).lower(1.0))


def test_a_tpu_without_fp8_has_no_fp8_kernels():
    kernels = read_kernels((DATA / "h100" / "triton.hlo").read_text(), "TPU v5 lite")
    assert (kernels.cublaslt, kernels.triton, len(kernels.fell_back)) == (0, 0, 1)
    assert "has no FP8" in str(kernels)
