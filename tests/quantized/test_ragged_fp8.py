"""The ragged dot of a mixture of experts in FP8, against the float64 emulation."""

import jax
import numpy as np
import pytest
from jax import lax

import jmp_scaling as js
from tests import emulation
from tests.helpers import error, matmuls, normal
from tests.quantized.narrow import BFLOAT16_STEP, POLICIES, cotangent, pullback

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
SIZES = np.int32([30, 0, 25, 5])  # Four rows belong to no expert.
OWNERS = np.eye(5)[np.repeat(np.arange(5), [*SIZES, 4]), :4]  # One-hot, by row and expert.
W, X, G = np.asarray(normal(0, 4, 64, 80)), np.asarray(normal(1, 64, 64)), cotangent(64, 80)
scalings = pytest.mark.parametrize("name", ["fp8 tensor", "fp8 row"])


def experts(w, x):
    return lax.ragged_dot(x, w, SIZES)


def by_experts(x, w):
    return np.einsum("me,emn->mn", OWNERS, np.float64(x) @ w)


def emulated(name):
    """Returns the result and both gradients. The experts share each column's scale."""
    w, x = emulation.rounded(W, name, (0, 1)), emulation.rounded(X, name, 1)

    def rounded_cotangent(scale, axis):
        used = G * OWNERS.sum(1, keepdims=True)  # Rows in no group do not count for a scale.
        return emulation.rounded(used * scale, name, axis, is_cotangent=True) / scale

    for_w = rounded_cotangent(emulation.scales(np.float64(X), name, 1), 0)
    for_x = rounded_cotangent(emulation.scales(np.float64(W), name, (0, 1))[0], 1)
    return by_experts(x, w), (OWNERS.T[:, None] * x.T) @ for_w, by_experts(for_x, w.mT)


@pytest.mark.parametrize(
    "name, wrap", [("fp8 tensor", lambda fn: fn), ("fp8 tensor", jax.jit), ("fp8 row", jax.jit)]
)
def test_each_product_is_fp8_and_matches_float64(name, wrap):
    both = pullback(js.autocast(experts, POLICIES[name]))
    assert matmuls(both, W, X) == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]
    ours = wrap(both)(W, X)
    assert max(map(error, ours, emulated(name))) < BFLOAT16_STEP
    assert not np.asarray(ours[1])[1].any()  # The idle expert's gradient.


@scalings
def test_transposed_experts_and_forward_mode(name):
    numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    fn = js.autocast(lambda w, x: lax.ragged_dot_general(x, w, SIZES, numbers), POLICIES[name])
    dw, dx = cotangent(4, 80, 64), cotangent(64, 64)
    ours = jax.jit(lambda *xs: (*pullback(fn)(*xs), jax.jvp(fn, xs, (dw, dx))[1]))(W.mT, X)
    y, w_gradient, x_gradient = emulated(name)
    tangent = by_experts(emulation.rounded(X, name, 1), dw.mT)
    tangent += by_experts(dx, emulation.rounded(W, name, (0, 1)))
    assert max(map(error, ours, (y, w_gradient.mT, x_gradient, tangent))) < BFLOAT16_STEP


@scalings
def test_diagnose(name):
    report = js.diagnose(lambda w, x: (experts(w, x) * G).sum(), POLICIES[name])(W, X)
    expected = error(emulated(name)[1], (OWNERS.T[:, None] * X.T) @ G)
    assert report.matmuls[0].info.dtype == E4M3
    assert report.gradient_error == pytest.approx(expected, rel=0.01)
    assert report.cause is None


def test_a_rule_that_cannot_be_followed_says_so_and_gives_bfloat16():
    fn = js.autocast(experts, "mixed_bfloat16", rules={"w": "mixed_mxfp8"})
    with pytest.warns(UserWarning, match=r"rule 'w' cannot be followed.*not mxfp8: a ragged dot"):
        assert matmuls(fn, W, X) == [("bfloat16", "bfloat16")]
