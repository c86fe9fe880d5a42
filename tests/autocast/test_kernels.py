"""The user's own kernels."""

import jax
import jax.numpy as jnp
import pytest

import jmp_scaling as js
from tests.helpers import normal

X = normal(0, 4, 4)


def picky(x, scale=1):
    if x.dtype == jnp.float32:
        raise NotImplementedError("Q must be fp16/bf16, got float32")
    return {"y": x * scale, "bytes": jnp.float32(x.dtype.itemsize)}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_kernel_gets_the_compute_type_and_its_results_are_cast_back(run, dtype):
    out = run(js.autocast(lambda x: js.cast_inputs(picky)(x, scale=2), f"mixed_{dtype}"))(X)
    assert out["y"].dtype == jnp.float32
    assert (out["y"] == 2 * X.astype(dtype)).all()


def test_it_is_differentiable():
    loss = js.autocast(lambda x: js.cast_inputs(picky)(x, 3)["y"].sum(), "mixed_float16")
    assert (jax.grad(loss)(X) == 3).all()


def test_a_jitted_caller_is_traced_again_for_each_policy():
    dtypes = []
    kernel = jax.jit(js.cast_inputs(lambda x: dtypes.append(x.dtype.name) or x))
    for policy in ("mixed_float16", "mixed_bfloat16", "mixed_float8"):
        js.autocast(kernel, policy)(X)
    kernel(X)
    assert dtypes == ["float16", "bfloat16", "float32"]


def test_a_scope_decides_only_inside_autocast():
    size = js.cast_inputs(lambda x: x.dtype.itemsize)

    def fn(x):
        with js.precision_scope("float32"):
            wide = size(x)
        with js.precision_scope("mixed_float16"):
            return wide, size(x), js.autocast(size, "mixed_float16", enabled=False)(x)

    assert js.autocast(fn, "mixed_bfloat16")(X) == (4, 2, 4)
    assert fn(X) == (4, 4, 4)


def test_a_kernel_that_refuses_float32_is_told_what_to_do():
    with pytest.raises(NotImplementedError, match="cast_inputs"):
        js.autocast(picky, "mixed_bfloat16")(X)


def test_other_errors_get_no_such_note():
    with pytest.raises(TypeError) as caught:
        js.autocast(lambda x: x @ x[:3], "mixed_bfloat16")(X)
    assert "cast_inputs" not in str(getattr(caught.value, "__notes__", ""))
